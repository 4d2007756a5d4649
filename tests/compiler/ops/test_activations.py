import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import fedet
from tests.compiler.support import ROWS, Lambda, check_function, check_layer, few

ARGUMENTS = {"Threshold": (0.2, -1.0), "PReLU": (4,), "Softmax": (1,), "Softmin": (2,)}
ARGUMENTS |= {"LogSoftmax": (1,)}
NAMES = sorted(set(nn.modules.activation.__all__) - {"MultiheadAttention"})


def activation(name):
    return getattr(nn, name)(*ARGUMENTS.get(name, ()))


@pytest.mark.parametrize("name", NAMES)
def test_every_activation_of_torch_nn(name):
    torch.manual_seed(0)
    x = 2 * torch.randn(ROWS, 4, 3, 6)
    x[:, 0, 0, 0] = 0  # Where several of them have a kink.
    check_layer(activation(name), (4, 3, 6), x=x)


def test_every_activation_without_a_delegate():
    layers = nn.ModuleList(activation(name) for name in NAMES if name != "GLU")
    together = Lambda(lambda m, x: sum(layer(x) for layer in m.layers), layers=layers)
    check_layer(together, (4, 3, 6), optimize=False)


@few(5)
@given(st.floats(0.1, 3), st.booleans(), st.integers(1, 9))
def test_options(a, inplace, width):
    layers = nn.Linear(width, 3), nn.LeakyReLU(a, inplace), nn.Softplus(a, 1), nn.GELU("tanh")
    layers += nn.Linear(3, 3), nn.ELU(a, inplace), nn.Hardtanh(-a, a), nn.ReLU(inplace)
    check_layer(nn.Sequential(*layers), (2, width))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.relu(x).sqrt(),
        lambda x: torch.where(x > 0, x.detach().log(), x),
        lambda x: F.softplus(x * 100) / 100,
        lambda x: x.masked_fill(torch.arange(6) > 3, -torch.inf).softmax(-1),
        lambda x: F.relu(x * 1e-30) * 1e30,
    ],
    ids=["infinite gradient", "NaN branch", "overflow", "masked softmax", "tiny"],
)
def test_masks_keep_infinities_out(function):
    check_function(function, (6,))


@pytest.mark.parametrize(
    "layer", [nn.ReLU6(), nn.Hardtanh(-3, 3, inplace=True), nn.Hardswish(), nn.SiLU()], ids=repr
)
def test_slopes_at_and_beside_the_corners(layer):
    corners = torch.tensor([-3.0, 0, 3, 6])
    near = [corners.nextafter(torch.tensor(side)) for side in (-9.0, 9.0)]
    x = torch.cat([corners, *near, torch.tensor([1e-30, -1e30, 1e30])])
    x = x[(x == 0) | (x.abs() > 1e-38)]
    model = Lambda(lambda m, zeros: layer(m.x + zeros), x=nn.Parameter(x))
    trainer = fedet.Trainer(fedet.export(model, lambda out, _: out.sum(), (x[None] * 0, None)))
    trainer.forward_backward(x[None] * 0, None)
    (expected,) = torch.autograd.grad(model(x * 0).sum(), model.x)
    torch.testing.assert_close(torch.from_numpy(trainer.named_gradients()["x"]), expected)


@few(6)
@given(st.integers(1, 900), st.sampled_from([1, 2]), st.sampled_from([1, 100]), st.booleans())
def test_log_softmax_of_many_scores(classes, axis, scale, optimize):
    shape = [classes, 900 // classes][:: 1 if axis == 1 else -1]
    shape = [size * 2 for size in shape[:1]] + shape[1:]
    check_function(lambda x: (x * scale).log_softmax(axis) / scale, shape, optimize=optimize)
