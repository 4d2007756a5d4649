import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import fedet
from fedet.compiler.ops import convolution, depthwise, layout, patches, winograd
from tests.compiler.support import check_layer, few, layouts, only


@st.composite
def geometry(draw):
    rank = draw(st.sampled_from([2, 1, 2]))

    def each(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * rank))

    groups = draw(st.sampled_from([1, 1, 2, 3]))
    is_depthwise = groups > 1 and draw(st.booleans())
    options = {
        "in_channels": groups * (is_depthwise or draw(st.integers(1, 3))),
        "out_channels": groups * (is_depthwise or draw(st.integers(1, 4))),
        "kernel_size": each(1, 4),
        "stride": each(1, 3),
        "padding": each(0, 2),
        "dilation": each(1, 2),
        "groups": groups,
        "bias": draw(st.booleans()),
    }
    return rank, options, (options["in_channels"], *each(7, 10))


modes = st.sampled_from(["zeros", "reflect", "replicate", "circular"])


def transposed(rank, options, extend):
    extra = [extend * (stride - 1) for stride in options["stride"]]
    return getattr(nn, f"ConvTranspose{rank}d")(**options, output_padding=extra)


@few(16)
@given(geometry(), layouts, st.booleans(), modes)
def test_convolution(case, chosen, optimize, mode):
    rank, options, shape = case
    layer = getattr(nn, f"Conv{rank}d")(**options, padding_mode=mode)
    with only(chosen):
        check_layer(layer, shape, optimize=optimize)


@few(10)
@given(geometry(), layouts, st.booleans(), st.booleans())
def test_transposed_convolution(case, chosen, optimize, extend):
    rank, options, shape = case
    with only(chosen):
        check_layer(transposed(rank, options, extend), shape, optimize=optimize)


@few(10)
@given(geometry(), layouts)
def test_convolution_of_many_windows_in_many_tiles(case, chosen):
    rank, options, shape = case
    with only(chosen), pytest.MonkeyPatch.context() as patch:
        patch.setattr(patches, "TILE", 200)
        patch.setattr(patches, "_COLUMNS", 35)
        patch.setattr(convolution, "_FEW_WINDOWS", 0)
        check_layer(getattr(nn, f"Conv{rank}d")(**options), shape)


@few(6)
@given(geometry(), st.sampled_from([1, 10**6]))
def test_depthwise_convolution_a_few_rows_at_a_time(case, products):
    rank, options, shape = case
    options |= dict.fromkeys(("in_channels", "out_channels", "groups"), 3)
    with only(layout.CHANNELS_LAST), pytest.MonkeyPatch.context() as patch:
        patch.setattr(depthwise, "_PRODUCTS", products)
        check_layer(getattr(nn, f"Conv{rank}d")(**options), (3, *shape[1:]))


@few(10)
@given(geometry(), st.booleans(), st.booleans(), st.booleans())
def test_frozen_convolution_on_xnnpacks_own(case, is_transposed, keeps_stride, bias_trains):
    rank, options, shape = case
    options |= {} if keeps_stride else {"stride": (1,) * rank}
    plain = getattr(nn, f"Conv{rank}d")(**options)
    layer = (transposed(rank, options, True) if is_transposed else plain).requires_grad_(False)
    if layer.bias is not None:
        layer.bias.requires_grad_(bias_trains)
    program = check_layer(layer, shape)
    assert "XNNPACK convolution" in program.signatures["fedet_labels"].outputs[0]


@pytest.mark.parametrize(("rows", "channels", "is_last"), [(1, 32, True), (32, 2, False)])
def test_the_layout_follows_from_the_shapes(monkeypatch, rows, channels, is_last):
    used, planes = set(), layout.Layout.planes
    monkeypatch.setattr(layout.Layout, "planes", lambda *args: used.add(args[0]) or planes(*args))
    layer = nn.Sequential(nn.Conv1d(channels, channels, 5), nn.MaxPool1d(2))
    check_layer(layer, (channels, 200), x=torch.randn(rows, channels, 200))
    assert used == {layout.Layout(channels_last=is_last)}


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
    for chosen in layout.LAYOUTS:
        with only(chosen):
            check_layer(layer, shape)


@pytest.fixture
def filterings(monkeypatch):
    """Winograd's form at any size. The list gets the rows in each step of each use of it."""
    for name in ("_CHANNELS", "_ROW", "_IMAGE"):
        monkeypatch.setattr(winograd, name, 1)
    made, filtering = [], winograd.Filtering
    monkeypatch.setattr(
        winograd,
        "Filtering",
        lambda *args: made.append(len(args[1].result)) or filtering(*args),
    )
    return made


@pytest.mark.parametrize(
    ("layer", "shape", "tile", "steps"),
    [
        (nn.Conv2d(2, 3, 3, padding=1), (2, 19, 4), 10**5, {2, 4}),
        (nn.Conv2d(3, 2, (5, 2), padding=(4, 3), dilation=(1, 2)), (3, 5, 3), 60, {2}),
        (nn.Conv3d(2, 2, (7, 2, 1)), (2, 14, 3, 2), 150, {2, 3}),
    ],
    ids=["long bands", "wide padding, in tiles", "3-D, in parts"],
)
def test_convolution_in_fewer_multiplications(filterings, monkeypatch, layer, shape, tile, steps):
    monkeypatch.setattr(patches, "TILE", tile)
    monkeypatch.setattr(patches, "_COLUMNS", 10)
    for chosen in layout.LAYOUTS:
        with only(chosen):
            check_layer(layer, shape)
    assert set(filterings) == steps


@pytest.mark.parametrize("chosen", layout.LAYOUTS)
def test_fewer_multiplications_keep_zeros_and_ties(filterings, chosen):
    """A ReLU and a max-pool after it would otherwise pass other gradients than PyTorch's."""
    torch.manual_seed(0)
    x = torch.randn(2, 3, 24, 5)
    x[0, :, 3:16], x[1, :, 3:16] = 0, x[1, :, 3:4]
    layer = nn.Conv2d(3, 4, 5, bias=False)
    with only(chosen):
        y = fedet.Trainer(fedet.export(layer, nn.MSELoss(), (x, layer(x).detach()))).predict(x)
    assert filterings
    assert not y[0, :, 3:12].any()
    assert (np.diff(y[1, :, 3:12], axis=1) == 0).all()
