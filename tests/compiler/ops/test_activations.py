import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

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
