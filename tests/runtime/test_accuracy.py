"""Accuracy exists for classifiers alone, and equals PyTorch's."""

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


def time_major(out):
    return out.transpose(0, 1).flatten(0, 1)


@pytest.mark.parametrize(
    ("arrange", "loss"),
    [
        (lambda out: out.transpose(1, 2), F.cross_entropy),
        (time_major, lambda out, y: F.cross_entropy(out, y.t().flatten())),
        (lambda out: (-out, out), lambda out, y: F.cross_entropy(out[1].mT, y)),
        (lambda out: -out, lambda out, y: F.nll_loss((-out).log_softmax(2).mT, y)),
        (
            lambda out: (out * 2, out.cos()),
            lambda o, y: sum(F.cross_entropy(h.mT, y) for h in o[::-1]),
        ),
    ],
    ids=["plain", "time-major", "second output", "distances", "auxiliary head"],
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


def test_shifted_targets():
    metrics, output = scores(
        (ROWS, BATCH), lambda out, y: F.cross_entropy(out[:, :-1].mT, y[:, 1:]), TOKENS
    )
    hits = output[:, :-1].argmax(2) == TOKENS[:, 1:]
    assert metrics["accuracy"] == pytest.approx(hits.float().mean().item())


@pytest.mark.parametrize(
    "pick",
    [
        lambda out, y: out.gather(1, y[:, None]),
        lambda out, y: out[torch.arange(y.shape[0]), y],
        lambda out, y: out * F.one_hot(y, 3),
        lambda out, y: -F.cross_entropy(out - 3 * F.one_hot(y, 3), y),
    ],
)
def test_a_loss_of_ones_own_that_picks_by_label(pick):
    y = TOKENS[:, 0]
    metrics, output = scores((ROWS,), lambda out, y: -pick(out.log_softmax(1), y).mean(), y)
    assert metrics["accuracy"] == pytest.approx((output.argmax(1) == y).float().mean().item())


@pytest.mark.parametrize(
    ("loss", "y"),
    [
        (lambda out, y: (out[:, 0] - y).square().mean(), TOKENS[:, 0]),
        (F.binary_cross_entropy_with_logits, torch.rand(ROWS, 3)),
        (lambda out, _: F.cross_entropy(out, out.detach().argmin(1)), TOKENS[:, 0]),
        (lambda out, y: F.cross_entropy(out, y[0]) + F.cross_entropy(-out, y[1]), None),
    ],
    ids=["counts", "pixels", "own targets", "two tasks"],
)
def test_what_is_not_one_classification_has_no_accuracy(loss, y):
    x, y = torch.randn(BATCH, 5), (TOKENS[:BATCH, 0], TOKENS[:BATCH, 1]) if y is None else y[:BATCH]
    program = fedet.export(nn.Linear(5, 3), loss, (x, y), optimize=False)
    assert fedet.Trainer(program).evaluate((x, y)).metrics == {}


def test_a_batch_with_no_target_counts_for_nothing():
    model, x, y = nn.Linear(5, 3), torch.randn(5, 5), torch.tensor([0, 1, 2, 0, -100])
    trainer = fedet.Trainer(fedet.export(model, F.cross_entropy, (x[:4], y[:4])))
    assert trainer.evaluate((x, y)).loss == pytest.approx(F.cross_entropy(model(x), y).item())
    with pytest.raises(fedet.DataError, match="nothing to score"):
        trainer.evaluate((x[4:], y[4:]))
