"""Real models from the Hugging Face hub, unmodified, and the examples built on them."""

import importlib
import math

import pytest
import torch

from fedet.compiler import check_parity

pytestmark = [pytest.mark.online, pytest.mark.pretrained]


@pytest.mark.parametrize("full", [False, pytest.param(True, marks=pytest.mark.long)])
def test_resnet18(full):
    example = importlib.import_module("examples.resnet18")
    torch.manual_seed(0)
    batch = torch.randn(8, 3, 32, 32), torch.randint(0, 10, (8,))
    model = example.build_model(full)
    program = check_parity(model, torch.nn.CrossEntropyLoss(), batch, lr=1e-3)
    assert len(program.to_bytes()) < 1.1 * sum(t.nbytes for t in model.state_dict().values())

    accuracy, result = example.main(full)
    assert list(result.state_dict) == (
        list(model.state_dict()) if full else ["fc.weight", "fc.bias"]
    )
    assert accuracy == pytest.approx(result.history[-1].metrics["accuracy"], abs=0.004)
    assert accuracy > (0.9 if full else 0.7)


def test_minilm_with_lora():
    example = importlib.import_module("examples.minilm_lora")
    torch.manual_seed(0)
    batch = example.reviews(["film", "long day out"], [["bad"], ["very good indeed"]])
    model = example.build_model()
    program = check_parity(model, example.loss, batch)
    assert len(program.to_bytes()) < 1.1 * sum(t.nbytes for t in model.state_dict().values())

    accuracy, share = example.main()
    assert accuracy > 0.8
    assert share < 0.02


@pytest.mark.long
def test_smollm_with_lora(tmp_path):
    example = importlib.import_module("examples.smollm_lora")
    if not example.FORTUNES.exists():
        pytest.skip("needs Debian's fortunes")
    before, after, lines = example.main(tmp_path, lengths=[32], rounds=1, steps=4, held_out=8)
    assert after < 0.9 * before
    for line, prompt in zip(lines, example.PROMPTS, strict=True):
        assert line.startswith(prompt)
        assert len(line) > len(prompt)

    # The saved adapter in PyTorch, on the same rounded weights and on rows with no padding.
    base = example.pretrained()
    for weight in (weight.data for weight in base.parameters() if weight.dim() == 2):
        scale = weight.abs().amax(1, keepdim=True) / 127
        weight.div_(scale).round_().mul_(scale)
    model = example.PeftModel.from_pretrained(base, tmp_path / "adapter")
    _, test = example.split(example.AutoTokenizer.from_pretrained(example.NAME), 32, 8)
    rows = [torch.tensor([row]) for row in test]
    with torch.no_grad():
        total = sum(example.loss(model(row), row).item() * (row.numel() - 1) for row in rows)
    assert after == pytest.approx(math.exp(total / sum(len(row) - 1 for row in test)), rel=1e-3)
