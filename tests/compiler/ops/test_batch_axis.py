"""Operators along the batch axis, whose length varies, at every batch size."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import fedet
from tests.compiler.support import Lambda

ROWS = 6


def first(rows, data):
    return tuple(first(rows, part) for part in data) if isinstance(data, tuple) else data[:rows]


def assert_matches_at_every_size(model, loss, example, data):
    trainer = fedet.Trainer(fedet.export(model, loss, example))
    start = trainer.state_dict()
    for rows in range(1, ROWS + 1):
        x, y = first(rows, data)
        expected = loss(model(x), y)
        gradients = torch.autograd.grad(expected, [*model.parameters()])
        trainer.load_state_dict(start)
        assert trainer.evaluate((x, y)).loss == pytest.approx(expected.item(), 1e-4, 1e-6)
        trainer.fit((x, y), lr=1.0, shuffle=False)
        for (name, after), gradient in zip(trainer.state_dict().items(), gradients, strict=True):
            np.testing.assert_allclose(start[name] - after, gradient, 1e-4, 1e-5)


def write_rows(x):
    x = x.clone()
    x[:2] *= 3
    return x


def cox(risk, days):
    risk = risk[days.sort(descending=True).indices]
    return risk - risk.logcumsumexp(0)


def by_class(x, y):
    index = y[:, None].expand_as(x)
    peaks = x.new_zeros(3, 3).scatter_reduce(0, index, x, "amax", include_self=False)
    return peaks[y] * y.bincount(minlength=3)


FUNCTIONS = {
    "first two": lambda x, y: x + x[:2].sum(0),
    "last three": lambda x, y: x + x[-3:].mean(0),
    "from the third": lambda x, y: x + x[2:].sum(0),
    "every other": lambda x, y: x + x[::2].sum(0) - x[1::2].sum(0),
    "halves": lambda x, y: x + x[: len(x) // 2].sum(0) * x.chunk(2)[-1].mean(0),
    "written": lambda x, y: write_rows(x),
    "cox": cox,
    "scans": lambda x, y: x.cummax(0).values + x.cumprod(0),
    "median": lambda x, y: x - x.median(0).values * x.median(),
    "by class": by_class,
    "off the diagonal": lambda x, y: x + (x @ x.T).diagonal(1).sum(),
}


@pytest.mark.filterwarnings("ignore:The loss changes with the order")
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.filterwarnings("ignore:The program reports no accuracy")
def test_along_the_batch(name):
    torch.manual_seed(0)
    example = torch.randn(ROWS, 3), torch.arange(ROWS) % 3
    data = torch.randn(ROWS, 3), torch.tensor([2, 2, 0, 2, 0, 2])

    def loss(x, y):
        return FUNCTIONS[name](x, y).sin().mean()

    assert_matches_at_every_size(nn.Linear(3, 3), loss, example, data)


def test_ctc_with_lengths_that_are_data():
    def loss(scores, y):
        return nn.CTCLoss(zero_infinity=True)(F.log_softmax(scores, 2).transpose(0, 1), *y)

    torch.manual_seed(0)
    model, whole = Lambda(lambda m, x: m.layer(x), layer=nn.Linear(3, 4)), torch.ones(ROWS).long()
    example = torch.randn(ROWS, 5, 3), (torch.arange(1, 4).repeat(ROWS, 1), 5 * whole, 3 * whole)
    # Repeated labels, padding, an empty target, and a target too long for its input.
    labels = torch.tensor([[1, 1, 2], [3, -1, -1], [0, 0, 0], [2, 2, 2], [1, 3, 0], [3, 2, 3]])
    lengths = torch.tensor([5, 2, 4, 4, 2, 5]), torch.tensor([3, 1, 0, 3, 2, 3])
    assert_matches_at_every_size(
        model, loss, example, (torch.randn(ROWS, 5, 3), (labels, *lengths))
    )
