import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedet.compiler.ops import convolution
from tests.compiler.support import check_layer, few


@st.composite
def geometry(draw):
    rank = draw(st.sampled_from([2, 1, 2]))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    groups = draw(st.sampled_from([1, 1, 2, 3]))
    options = {
        "in_channels": groups * draw(st.integers(1, 3)),
        "out_channels": groups * draw(st.integers(1, 4)),
        "kernel_size": each(1, 4),
        "stride": each(1, 3),
        "padding": each(0, 2),
        "dilation": each(1, 2),
        "groups": groups,
        "bias": draw(st.booleans()),
    }
    return rank, options, (options["in_channels"], *each(7, 10))


@few(16)
@given(geometry(), st.booleans(), st.sampled_from(["zeros", "reflect", "replicate", "circular"]))
def test_convolution(case, optimize, mode):
    rank, options, shape = case
    layer = getattr(nn, f"Conv{rank}d")(**options, padding_mode=mode)
    check_layer(layer, shape, optimize=optimize)


@few(10)
@given(geometry(), st.booleans(), st.booleans())
def test_transposed_convolution(case, optimize, extend):
    rank, options, shape = case
    extra = [extend * (stride - 1) for stride in options["stride"]]
    layer = getattr(nn, f"ConvTranspose{rank}d")(**options, output_padding=extra)
    check_layer(layer, shape, optimize=optimize)


@few(5)
@given(geometry())
def test_convolution_in_many_tiles(case):
    rank, options, shape = case
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(convolution, "_TILE", 200)
        patch.setattr(convolution, "_COLUMNS", 35)
        check_layer(getattr(nn, f"Conv{rank}d")(**options), shape)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Conv2d(2, 3, (4, 3), padding="same", dilation=(1, 2)), (2, 6, 5)),
        (nn.Conv2d(4, 4, 3, padding=1, groups=4), (4, 6, 5)),
        (nn.Conv2d(3, 3, (3, 2), (2, 3), (4, 1), (1, 2), groups=3), (3, 17, 16)),
        (nn.ConvTranspose1d(3, 3, 2, stride=3, groups=3), (3, 31)),
        (nn.Conv2d(4, 8, 3, stride=2, padding=1, groups=4), (4, 6, 5)),
        (nn.Conv2d(3, 2, 3, padding=1), (3, 1, 1)),
        (nn.Conv2d(3, 2, 1, stride=2), (3, 4, 4)),
        (nn.Conv3d(2, 3, 2, padding=(1, 0, 1)), (2, 3, 4, 3)),
    ],
    ids=[
        "same",
        "depthwise",
        "depthwise strided",
        "depthwise transposed",
        "multiplier",
        "one pixel",
        "strided 1x1",
        "3-D",
    ],
)
def test_special_convolutions(layer, shape):
    check_layer(layer, shape)
