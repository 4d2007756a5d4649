"""Federated LoRA fine-tuning of SmolLM2-135M, on clients that each hold one subject's sayings.

    python examples/smollm_lora.py [FOLDER]

Needs the `pretrained` extra, and downloads HuggingFaceTB/SmolLM2-135M. The text is the collection
of BSD's fortune, as kept by fortune-mod and Debian: `apt install fortunes`. Its sources and terms
are in /usr/share/doc/fortunes/copyright.
"""

import math
import random
import sys
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import fedet

NAME = "HuggingFaceTB/SmolLM2-135M"
FORTUNES = Path("/usr/share/games/fortunes")
SUBJECTS = ("computers", "science", "work", "wisdom")
PROMPTS = ("A computer", "Science is", "Never")
BATCH = 4


def pretrained():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


def loss(output, y):
    return torch.nn.functional.cross_entropy(
        output.logits[:, :-1].flatten(0, 1), y[:, 1:].flatten()
    )


def sayings(subject, tokenizer, longest):
    """The token ids of each saying that fits, between two end marks, in a shuffled order."""
    if not (path := FORTUNES / subject).exists():
        sys.exit(f"{path} is missing. Install Debian's package with: apt install fortunes")
    texts = {" ".join(text.split()) for text in path.read_text(encoding="utf-8").split("\n%\n")}
    end = tokenizer.eos_token_id
    rows = [[end, *ids, end] for ids in tokenizer(sorted(texts - {""})).input_ids]
    rows = [row for row in rows if len(row) <= longest]
    random.Random(0).shuffle(rows)
    return rows


def split(tokenizer, longest, held_out):
    """Each client's rows, and `held_out` rows of each subject that no client has."""
    subjects = [sayings(subject, tokenizer, longest) for subject in SUBJECTS]
    test = sorted((row for rows in subjects for row in rows[:held_out]), key=len)
    return [[row for row in rows if row not in test] for rows in subjects], test


def generate(model, tokenizer, prompt):
    tokens = tokenizer(tokenizer.eos_token + prompt, return_tensors="pt")
    ids = model.generate(
        **tokens, max_new_tokens=32, do_sample=True, top_k=10, pad_token_id=tokenizer.eos_token_id
    )
    return " ".join(tokenizer.decode(ids[0], skip_special_tokens=True).split())


def main(folder="smollm-lora", *, lengths=(32, 64), rounds=3, steps=6, held_out=24):
    torch.manual_seed(0)
    folder, tokenizer = Path(folder), AutoTokenizer.from_pretrained(NAME)
    clients, test = split(tokenizer, max(lengths), held_out)

    adapter = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["q_proj", "v_proj"])
    model = get_peft_model(pretrained(), adapter).train()
    # Any full batch serves as the example. Each later one is padded at its end, where a causal
    # model needs no mask, to the first of `lengths` that fits it.
    text = torch.tensor([token for row in clients[0] for token in row])
    example = text[: BATCH * max(lengths)].view(BATCH, -1)
    fedet.export(
        model,
        loss,
        (example, example),
        quantize="int8",
        recompute=True,
        lengths=lengths,
        weight_by="tokens",
    ).save(folder / "program.pte")
    program = fedet.load(folder / "program.pte")  # All workers map the frozen weights of this file.

    before = math.exp(fedet.Trainer(program).evaluate((test, test)).loss)
    print(f"Held-out perplexity before: {before:.1f}")
    config = {"optimizer": "adamw", "lr": 3e-3, "local-steps": steps}
    partitions = [(rows, rows) for rows in clients]
    result = fedet.simulate(program, partitions, rounds=rounds, test=(test, test), config=config)
    after = math.exp(result.history[-1].loss)
    print(f"Held-out perplexity after: {after:.1f}")

    fedet.apply_state(model, result.state_dict)
    model.save_pretrained(folder / "adapter")
    tuned = PeftModel.from_pretrained(pretrained(), folder / "adapter")
    lines = [generate(tuned, tokenizer, prompt) for prompt in PROMPTS]
    print(f"With the adapter in {folder / 'adapter'}:", *lines, sep="\n  ")
    return before, after, lines


if __name__ == "__main__":
    main(*sys.argv[1:2])
