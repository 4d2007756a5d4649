"""Accuracy exists where outputs and targets line up, and equals PyTorch's."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedet
from tests.compiler.support import Lambda

ROWS, BATCH = 150, 4  # Several blocks of batches, then a short batch.
torch.manual_seed(0)
TOKENS = torch.randint(0, 3, (ROWS, BATCH))
MASKED = TOKENS.masked_fill(torch.arange(BATCH) > torch.randint(0, BATCH, (ROWS, 1)), -100)


def scores(shape, loss, y, arrange=lambda output: output):
    torch.manual_seed(0)
    model, x = Lambda(lambda m, x: arrange(m.head(x)), head=nn.Linear(5, 3)), torch.randn(*shape, 5)
    program = fedet.export(model, loss, (x[:BATCH], y[:BATCH]))
    return fedet.Trainer(program).evaluate((x, y)).metrics, model.head(x)


@pytest.mark.parametrize(
    ("arrange", "loss"),
    [
        (lambda out: out, lambda out, y: F.cross_entropy(out.transpose(1, 2), y)),
        (lambda out: out.transpose(1, 2), F.cross_entropy),
        (lambda out: out.flatten(0, 1), lambda out, y: F.cross_entropy(out, y.flatten())),
    ],
)
def test_per_token_accuracy_leaves_out_ignored_targets(arrange, loss):
    metrics, output = scores((ROWS, BATCH), loss, MASKED, arrange)
    hits = (output.argmax(2) == MASKED)[MASKED != -100]
    assert metrics == {"accuracy": pytest.approx(hits.float().mean().item())}


def test_binary_and_soft_targets():
    y = torch.rand(ROWS, 3)
    metrics, output = scores((ROWS,), F.binary_cross_entropy_with_logits, y.round())
    assert metrics["accuracy"] == pytest.approx(((output > 0) == y.round()).float().mean().item())
    metrics, output = scores((ROWS,), F.cross_entropy, y.softmax(1))
    hits = output.argmax(1) == y.argmax(1)
    assert metrics["accuracy"] == pytest.approx(hits.float().mean().item())


@pytest.mark.parametrize(
    ("arrange", "loss"),
    [
        (lambda out: out.transpose(0, 1), lambda out, y: F.cross_entropy(out.permute(1, 2, 0), y)),
        (
            lambda out: out.transpose(0, 1).flatten(0, 1),
            lambda out, y: F.cross_entropy(out, y.t().flatten()),
        ),
        (lambda out: out, lambda out, y: F.cross_entropy(out[:, :-1].transpose(1, 2), y[:, 1:])),
    ],
    ids=["time-major", "flat time-major", "shifted"],
)
def test_no_accuracy_is_better_than_a_wrong_one(arrange, loss):
    assert scores((ROWS, BATCH), loss, TOKENS, arrange)[0] == {}
