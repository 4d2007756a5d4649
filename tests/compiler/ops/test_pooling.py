import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from tests.compiler.support import Lambda, check_function, check_layer, few, layouts, only

ranks = st.sampled_from([2, 1])


@st.composite
def window(draw):
    rank = draw(ranks)
    kernel = draw(st.tuples(*[st.integers(2, 4)] * rank))
    options = {
        "kernel_size": kernel,
        "stride": draw(st.tuples(*[st.integers(1, 3)] * rank)),
        "padding": tuple(draw(st.integers(0, size // 2)) for size in kernel),
        "ceil_mode": draw(st.booleans()),
    }
    return rank, options, (2, *draw(st.tuples(*[st.integers(7, 10)] * rank)))


@few(8)
@given(window(), layouts, st.integers(1, 2), st.booleans())
def test_max_pool(case, chosen, dilation, optimize):
    rank, options, shape = case
    layer = getattr(nn, f"MaxPool{rank}d")(**options, dilation=dilation)
    with only(chosen):
        check_layer(
            nn.Sequential(getattr(nn, f"Conv{rank}d")(2, 3, 1), layer), shape, optimize=optimize
        )


@few(8)
@given(window(), st.booleans(), st.sampled_from([None, 3]), st.booleans())
def test_average_pool(case, count_padding, divisor, optimize):
    rank, options, shape = case
    options |= {"count_include_pad": count_padding} | (
        {"divisor_override": divisor} if rank > 1 else {}
    )
    check_layer(getattr(nn, f"AvgPool{rank}d")(**options), shape, optimize=optimize)


@few(8)
@given(st.sampled_from(["Max", "Avg"]), ranks, st.integers(1, 8), st.integers(3, 9), st.booleans())
def test_adaptive_pool(kind, rank, size, length, optimize):
    layer = getattr(nn, f"Adaptive{kind}Pool{rank}d")(size if rank == 1 else (size, 2))
    check_layer(layer, (2, length, 7)[: rank + 1], optimize=optimize)


@few(8)
@given(
    st.sampled_from(["nearest", "nearest-exact", "linear", "bilinear", "bicubic", "area"]),
    st.sampled_from([2, 1.5, 0.6]),
    st.booleans(),
    st.booleans(),
)
def test_upsample(mode, factor, corners, optimize):
    corners = corners if mode.endswith(("linear", "cubic")) else None
    layer = nn.Upsample(scale_factor=factor, mode=mode, align_corners=corners)
    check_layer(layer, (2, 6) if mode == "linear" else (2, 5, 6), optimize=optimize)


def test_the_first_of_equal_maxima_takes_the_gradient():
    weight = nn.Parameter(torch.zeros(1, 5, 5))
    layer = Lambda(lambda m, x: F.max_pool2d(x * 0 + m.weight, 3, 2, 1), weight=weight)
    check_layer(layer, (1, 5, 5))


def test_max_pool_over_masked_infinities():
    mask = torch.arange(8) >= 5
    check_function(lambda x: F.max_pool1d(x.masked_fill(mask, -torch.inf), 4), (2, 8))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.max_pool2d(x, 2, return_indices=True)[1] * 0.1 + F.max_pool2d(x, 2),
        lambda x: F.lp_pool2d(x, 2, 2),
        lambda x: F.max_pool1d(x[:, 0, 0], 2),
        lambda x: F.pixel_shuffle(x, 2),
    ],
    ids=["indices", "lp", "batch as channels", "pixel shuffle"],
)
def test_relatives(function):
    check_function(function, (4, 4, 6))
