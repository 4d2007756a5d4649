"""Unmodified peft models of several architectures, built small from their configs."""

import pytest
import torch

import fedet
from tests.compiler.language import cosine_of_changes, next_token, tokens

pytestmark = [pytest.mark.online, pytest.mark.pretrained]

SIZES = {"vocab_size": 5000, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
GROUPED = {"intermediate_size": 96, "num_key_value_heads": 2}
CONFIGS = {
    "llama": GROUPED | {"tie_word_embeddings": True},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "gemma2": GROUPED | {"head_dim": 16},
    "gpt_neox": {"intermediate_size": 96},
}


def build(kind, dtype=torch.float32):
    import peft
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES, **CONFIGS[kind])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, task_type="CAUSAL_LM"))


def as_tokenised(rows):
    return {"input_ids": rows, "attention_mask": [[1] * len(row) for row in rows], "labels": rows}


@pytest.mark.parametrize(
    ("kind", "variant"),
    [
        *((kind, "own loss") for kind in CONFIGS),
        ("gpt2", "logits"),
        ("llama", "checkpointed bfloat16"),
    ],
)
def test_an_adapter_trains_on_int8_weights_in_little_memory(kind, variant):
    model, reference = (
        build(kind, torch.bfloat16 if "bfloat16" in variant else torch.float32),
        build(kind),
    )
    if "checkpointed" in variant:
        reference.load_state_dict(model.state_dict())
        model.gradient_checkpointing_enable({"use_reentrant": False})
    x, rows = tokens(1, 64)[0], [tokens(1, n, seed=n)[0][0].tolist() for n in (9, 64, 16, 30)]
    if variant == "logits":
        example, loss, data = (x, x), lambda out, y: next_token(out.logits, y), (rows, rows)
    else:
        inputs = {"input_ids": x, "attention_mask": torch.ones_like(x), "labels": x}
        example, loss, data = (inputs, None), lambda out, _: out.loss, (as_tokenised(rows), None)
    options = {"quantize": "int8", "recompute": True, "lengths": [16, 64], "weight_by": "tokens"}
    program = fedet.export(model, loss, example, **options)
    assert program.signatures["fedet_evaluate"].arena_bytes < 4 * 64 * 5000

    trainer = fedet.Trainer(program)
    start = trainer.state_dict()
    trainer.fit(data, lr=0.1, shuffle=False)
    own = {name: p for name, p in reference.named_parameters() if p.requires_grad}
    optimizer = torch.optim.SGD(own.values(), 0.1)
    for row in rows:
        optimizer.zero_grad()
        reference(torch.tensor([row]), labels=torch.tensor([row])).loss.backward()
        optimizer.step()
    expected = {name: p.detach().numpy() for name, p in own.items()}
    assert cosine_of_changes(start, trainer.state_dict(), expected) > 0.99
    assert trainer.evaluate(data).num_tokens == sum(map(len, rows)) - len(rows)
