"""The one way that every operator family is checked."""

import contextlib

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from torch import nn

from fedet.compiler import check_parity
from fedet.compiler.ops import layout

ROWS = 5
layouts = st.sampled_from(layout.LAYOUTS[::-1])


def few(count):
    return settings(max_examples=count)


@contextlib.contextmanager
def only(chosen):
    """Keep images in this layout, whatever their shapes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "LAYOUTS", [chosen])
        yield


class Lambda(nn.Module):
    """``function(self, *inputs)``, with ``parts`` as submodules, parameters or buffers."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            if type(part) is torch.Tensor:
                self.register_buffer(name, part)
            else:
                setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def check_layer(layer, shape, *, optimize=True, x=None):
    """Check ``layer`` behind a trainable scale, so that the gradient of its input counts too."""
    torch.manual_seed(0)
    for module in layer.modules():
        getattr(module, "reset_parameters", lambda: None)()
    x = torch.randn(ROWS, *shape) if x is None else x
    scale = nn.Parameter(1 + torch.rand(shape[-1]))
    model = Lambda(lambda m, x: m.layer(x * m.scale), layer=layer, scale=scale)
    with torch.no_grad():
        y = torch.randn(model(x).shape)
    return check_parity(model, nn.MSELoss(), (x, y), optimize=optimize)


def check_function(function, shape, **options):
    return check_layer(Lambda(lambda _, x: function(x)), shape, **options)
