"""Code as people write it: views, in-place writes, the batch size, shared and idle parameters."""

from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Bernoulli, Normal
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import fedet
from fedet.compiler import check_parity
from tests.compiler.support import ROWS, Lambda, check_function, check_layer


def write_diagonals(x):
    square = x.flatten(0, 1).T @ x.flatten(0, 1) / 100
    square.diagonal().add_(-1).pow_(2)
    return x @ square + (x[:, 0] @ x[:, 1].T / 20).fill_diagonal_(0).sum(1)[:, None, None]


def write_slices(x):
    y = torch.zeros(x.shape[0], 4, 6)
    y[:, 1:3] = x[:, :2] * 2
    y[..., ::2] += x[..., :3]
    row = y[:, 1]
    y.mul_(3)
    return y + row[:, None]


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x * 4).round() / 4

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


IDIOMS = {
    "len": lambda x: x.view(len(x), -1) / len(x),
    "size": lambda x: x.view(x.size(0), -1),
    "squeeze": lambda x: x.mean((1, 2), keepdim=True).squeeze(),
    "time-major": lambda x: (
        x.transpose(0, 1).reshape(-1, 6).cumsum(0).view(4, -1, 6).transpose(0, 1)
    ),
    "branch on one row": lambda x: x - x.mean(0) if x.shape[0] > 1 else x * 2,
    "branch on size": lambda x: x.sin() if x.shape[0] > 3 else x.cos(),
    "slice of rows": lambda x: x + x[1:].sum(0) + x.flip(0),
    "pad": lambda x: F.pad(x, (1, 2, 0, -1), value=0.5),
    "writes": write_slices,
    "split": lambda x: torch.stack(x.chunk(3, -1), 1).sum(1) * x.split([2, 4], -1)[0],
    "index": lambda x: x[torch.arange(x.shape[0]), x[:, :, 0].argmax(1)] + x[:, [0, 0, 2]].sum(1),
    "gather": lambda x: x.gather(1, x.argmin(1, keepdim=True)) + x.max(1, keepdim=True).values,
    "top k": lambda x: x.topk(2).values + x.amax(-1, keepdim=True),
    "einsum": lambda x: torch.einsum("bij,bkj->bik", x, x).tril(),
    "statistics": lambda x: x.std(1) + x.var(1, unbiased=False) + x.logsumexp(1),
    "normalize": lambda x: F.normalize(x, dim=-1).roll(1, 1).repeat(1, 1, 2),
    "diagonal": lambda x: (x[:, 0] @ x[:, 1].T).diagonal() + x[:, :, :4].diagonal(0, 1, 2).sum(1),
    "unfold": lambda x: x.unfold(2, 3, 2).sum(-1),
    "clamp": lambda x: x.clamp(-0.5, 0.7).abs() + torch.maximum(x, x.flip(1)),
    "products": lambda x: (
        x.tanh().relu().prod(1) + x.sin().cumprod(2)[:, 0] + x[:, 0].cos().prod(-1, keepdim=True)
    ),
    "distances": lambda x: torch.cdist(x, x.sin()) + torch.cdist(x, x.cos(), 1),
    "sort": lambda x: x.sort(descending=True).values + x.argsort(1),
    "bilinear": lambda x: F.bilinear(x, x.sin(), torch.arange(72.0).view(2, 6, 6).cos()),
    "diagonal writes": write_diagonals,
    "distributions": lambda x: (
        Normal(x, x.cos() + 2).log_prob(x.sin()) + Bernoulli(logits=x).entropy()
    ),
    "checkpoint": lambda x: checkpoint(F.layer_norm, x, [6], use_reentrant=False),
    "custom backward": Straight.apply,
}


@pytest.mark.parametrize("name", IDIOMS)
def test_idiom(name):
    check_function(IDIOMS[name], (4, 6))


def test_len_costs_no_trace_of_its_own():
    sizes = [len(check_function(IDIOMS[name], (4, 6)).to_bytes()) for name in ("size", "len")]
    assert sizes[1] < 1.5 * sizes[0]


@pytest.mark.parametrize("optimize", [True, False])
def test_tied_unused_scalar_and_frozen_parameters(optimize):
    def forward(m, x):
        return m.second(m.frozen(m.first(x))) * m.gain + (m.a + m.b)

    layers = {name: nn.Linear(3, 3) for name in ("first", "second", "frozen", "unused")}
    layers["second"].weight = layers["first"].weight
    layers["frozen"].requires_grad_(False)
    pair = {name: nn.Parameter(torch.randn(3)) for name in "ab"}
    model = Lambda(forward, gain=nn.Parameter(torch.tensor(2.0)), **pair, **layers)
    example = torch.randn(ROWS, 3), torch.randn(ROWS, 3)
    program = check_parity(model, nn.MSELoss(), example, optimize=optimize)

    trainer = fedet.Trainer(program)
    assert list(trainer.state_dict()) == [n for n, p in model.named_parameters() if p.requires_grad]
    trainer.fit(example, lr=0.1)
    frozen = model.frozen.weight.clone()
    fedet.apply_state(model, trainer.state_dict())
    np.testing.assert_allclose(model(example[0]).detach(), trainer.predict(example[0]), atol=1e-5)
    assert torch.equal(model.frozen.weight, frozen)


def test_buffers_that_forward_updates():
    def forward(m, x):
        if m.training:
            m.calls += 1
            m.replaced = 0.9 * m.replaced + 0.1 * x.detach().mean(0)
            m.through_data.data = m.through_data.data + 1
            m.part[1:].add_(x.detach().sum(0)[1:])
        return x - m.replaced + m.through_data + m.part.clone() / (1 + m.calls)

    buffers = {name: torch.rand(3) for name in ("replaced", "through_data", "part")}
    program = check_layer(Lambda(forward, calls=torch.tensor(0), **buffers), (3,))
    assert len(program.manifest.buffers) == 4


def test_parametrised_weights():
    norms = nn.utils.parametrizations
    layers = norms.weight_norm(nn.Linear(3, 4)), norms.spectral_norm(nn.Linear(4, 2))
    check_parity(nn.Sequential(*layers), nn.MSELoss(), (torch.randn(ROWS, 3), torch.randn(ROWS, 2)))


def test_dict_inputs_of_mixed_dtypes_and_several_outputs():
    def forward(m, tokens, values, keep, table):
        hidden = m.embed(tokens).mean(1) + values.float() / 255 * keep + table.sum(0)
        return OrderedDict(size=hidden.norm(), logits=m.head(hidden), hidden=hidden)

    x = {
        "tokens": torch.randint(0, 9, (ROWS, 2), dtype=torch.int32),
        "values": torch.randint(0, 255, (ROWS, 3), dtype=torch.uint8),
        "keep": torch.rand(ROWS, 3) > 0.5,
        "table": torch.randn(2, 3),
    }
    model, y = (
        Lambda(forward, embed=nn.Embedding(9, 3), head=nn.Linear(3, 2)),
        torch.arange(ROWS) % 2,
    )
    program = check_parity(
        model, lambda out, y: F.cross_entropy(out["logits"], y) + out["size"], (x, y)
    )

    trainer, backwards = fedet.Trainer(program), dict(reversed(x.items()))
    expected = {name: output.detach() for name, output in model(**x).items()}
    np.testing.assert_allclose(trainer.predict(backwards), expected["logits"], atol=1e-5)
    np.testing.assert_allclose(trainer.predict(x, output="hidden"), expected["hidden"], atol=1e-5)
    accuracy = (expected["logits"].argmax(1) == y).float().mean().item()
    assert trainer.evaluate((backwards, y)).metrics["accuracy"] == pytest.approx(accuracy)
    with pytest.raises(fedet.DataError, match=r"x\.tokens holds 9"):
        trainer.predict(x | {"tokens": torch.full((ROWS, 2), 9)})


def test_a_batch_size_of_one():
    check_parity(nn.Linear(3, 2), nn.MSELoss(), (torch.randn(1, 3), torch.randn(1, 2)))
