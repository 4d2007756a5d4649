"""`evaluate` gives the loss of all rows as one batch, whatever that loss is a mean over."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedet

torch.manual_seed(0)
X, LABELS = torch.randn(23, 4, 5), torch.randint(3, (23, 5))
LABELS[torch.rand(23, 5) < 0.4], LABELS[4:8] = -100, -100  # One batch has no target at all.
CLASSES, WEIGHTS = LABELS.clamp(min=0)[:, 0], torch.tensor([1.0, 7.0, 0.2])
VALUES, ROW_WEIGHTS, MASK = torch.randn(23, 3, 5), torch.rand(23) ** 3, (LABELS >= 0).float()
MODEL = nn.Conv1d(4, 3, 1)


def errors(out, y):
    return (out - y[0]).square().mean(1)


def by_class(out, y, **options):
    return F.cross_entropy(out[..., 0], y, WEIGHTS, **options)


def dice(out, y):
    p, truth = out.softmax(1), (y > 0).float()
    return 1 - ((2 * (p * truth).sum((0, 2)) + 1) / ((p + truth).sum((0, 2)) + 1)).mean()


QUOTIENTS = {
    "class weights": (by_class, CLASSES),
    "smoothed": (lambda out, y: by_class(out, y, label_smoothing=0.2), CLASSES),
    "a penalty": (lambda out, y: by_class(out, y) + MODEL.weight.square().sum(), CLASSES),
    "ignored tokens": (F.cross_entropy, LABELS),
    "weighted tokens": (nn.CrossEntropyLoss(WEIGHTS), LABELS),
    "a mask": (lambda o, y: (errors(o, y) * y[1]).sum() / y[1].sum(), (VALUES, MASK)),
    "row weights": (
        lambda o, y: (errors(o, y).mean(1) * y[1]).mean() / y[1].mean(),
        (VALUES, ROW_WEIGHTS),
    ),
    "normalised weights": (
        lambda o, y: (errors(o, y).mean(1) * (y[1] / y[1].sum())).sum(),
        (VALUES, ROW_WEIGHTS),
    ),
    "rows": (lambda out, y: (out - y).abs().sum() / len(y), VALUES),
}
OTHERS = {
    "a floor": (
        lambda o, y: (errors(o, y) * y[1]).sum() / y[1].bool().sum().clamp(min=1),
        (VALUES, MASK),
    ),
    "a root": (lambda out, y: F.mse_loss(out, y).sqrt(), VALUES),
    "dice": (dice, VALUES),
    "two tasks": (lambda o, y: F.cross_entropy(o, y[1]) + F.l1_loss(o, y[0]), (VALUES, LABELS)),
    "a sum": (nn.MSELoss(reduction="sum"), VALUES),
}


def rows(y, chosen):
    return X[chosen], tuple(part[chosen] for part in y) if isinstance(y, tuple) else y[chosen]


def trainer_for(loss, y, size, **options):
    return fedet.Trainer(fedet.export(MODEL, loss, rows(y, slice(9, 9 + size)), **options))


@pytest.mark.parametrize("name", [*QUOTIENTS, *OTHERS])
def test_the_loss_is_that_of_all_rows(name):
    loss, y = (QUOTIENTS | OTHERS)[name]
    trainer, expected = trainer_for(loss, y, 4), pytest.approx(loss(MODEL(X), y).item(), rel=1e-5)
    assert trainer.evaluate((X, y)).loss == expected
    if name in QUOTIENTS:
        parts = [trainer.evaluate(rows(y, part)) for part in (slice(3), slice(3, None))]
        assert np.average([p.loss for p in parts], weights=[p.weight for p in parts]) == expected


@pytest.mark.parametrize("name", ["class weights", "row weights", "rows", "a root"])
def test_also_at_a_batch_of_one_row(name):
    loss, y = (QUOTIENTS | OTHERS)[name]
    expected = loss(MODEL(X), y).item()
    assert trainer_for(loss, y, 1).evaluate((X, y)).loss == pytest.approx(expected, rel=1e-5)


def test_a_loss_over_pairs_of_rows_is_the_mean_over_batches():
    def spread(out, y):
        flat = out.flatten(1)
        return (flat @ flat.T).square().sum() / len(y)

    expected = np.mean([spread(MODEL(x), x).item() for x in X[:20].split(4)])
    score = trainer_for(spread, VALUES, 4).evaluate(rows(VALUES, slice(20)))
    assert (score.loss, score.weight) == (pytest.approx(expected, rel=1e-5), 20)


@pytest.mark.parametrize(
    "name", ["class weights", "smoothed", "weighted tokens", "row weights", "normalised weights"]
)
def test_weights_that_one_example_alone_would_lose_are_refused(name):
    with pytest.raises(fedet.ExportError, match=r"weight would cancel.*reduction='none'"):
        trainer_for(*QUOTIENTS[name], 4, per_example=True)


def test_weights_count_under_record_dp_when_written_as_the_refusal_says():
    def loss(out, y):
        return by_class(out, y, reduction="none").mean()

    trainer, data = trainer_for(loss, CLASSES, 8, per_example=True), rows(CLASSES, slice(8))
    trainer.fit(data, lr=1.0, record_dp=fedet.RecordDP(clipping_norm=1e4, noise_multiplier=0.0))
    (gradient,) = torch.autograd.grad(loss(MODEL(data[0]), data[1]), MODEL.bias)
    np.testing.assert_allclose(trainer.weights["bias"], (MODEL.bias - gradient).detach(), atol=1e-5)


def test_a_mean_over_each_examples_tokens_may_be_private():
    assert trainer_for(*QUOTIENTS["a mask"], 4, per_example=True).manifest.clip_rows
