"""Convolutions as matrix products, since XNNPACK's own cannot run on weights that change.

A table from `windows` links each tap of each window to a position. Three bilinear maps over it are
the forward pass and both gradients, of a convolution and of a transposed one alike.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fedet.compiler.ir.graph import aten
from fedet.compiler.ir.panels import paid_columns
from fedet.compiler.ir.sizes import Shape, largest, numel
from fedet.compiler.ir.value import Value
from fedet.compiler.ops import depthwise, native, patches, winograd
from fedet.compiler.ops.indexing import invert, take
from fedet.compiler.ops.indexing import table as table_of
from fedet.compiler.ops.layout import (
    MULTIPLY,
    PACK,
    PASS,
    RUN,
    Layout,
    fastest,
    from_planes,
    per_element,
    product,
)
from fedet.compiler.ops.masks import is_finite_float32
from fedet.compiler.ops.matmul import product_of
from fedet.compiler.ops.reductions import total
from fedet.compiler.ops.registry import Result, rule
from fedet.compiler.ops.shapes import cast, concat, pad
from fedet.compiler.ops.windows import per_axis, sliding

_SMALLER = 4
"""A weight is worth two more passes if the gradient that it spares one is this much larger."""
_LARGE_BATCH = 32
"""From this size on, a small client's last batch is often far shorter, so that counts too."""
_FEW_WINDOWS = 128
"""Below this many over the batch, the weights take longer to move than the patches."""
_WASTE = 1.3
"""Both gradients share their patches unless the padding makes those this many times as large."""


@dataclass(frozen=True)
class _Geometry:
    """Between an image, which windows slide over, and a map with one position for each window.

    Both are planes, and a weight is (groups, map's channels, image's channels, taps).
    """

    table: np.ndarray
    image: Shape
    stride: list[int]
    layout: Layout

    def correlate(self, image: Value, weight: Value, bias: Value | None = None) -> Value:
        """The map of an image."""
        return _gather_multiply(self.layout, weight, image, self.table, bias=bias).result

    def with_slope(self, image: Value, weight: Value, map_: Value) -> tuple[Value, Value]:
        """The same, and the weight's gradient if ``map_`` is that of the result."""
        found = _gather_multiply(self.layout, weight, image, self.table, map_)
        return found.result, self._all_taps([found])

    def transpose(
        self, map_: Value, weight: Value, image: Value | None = None
    ) -> tuple[Value, Any]:
        """The image of a map: each window adds its value, times the kernel, back in.

        Given the ``image``'s gradient, it gives the weight's too.
        """
        layout, size, taps = self.layout, math.prod(self.image), _used_taps(self.table)
        groups, outputs, inputs, _ = weight.shape
        inverse = invert(self.table[taps].reshape(-1), size)
        per_input = groups * inverse.size * largest(map_.shape[2])
        chunk = min(max(2 * patches.TILE // per_input, 1), inputs)
        chunk = inputs if len(taps) == 1 or layout.channels_last else chunk
        # Scattering moves a row for each input channel, and gathering one for each output channel.
        scatters = len(taps) == 1 or (2 * inputs <= outputs and chunk * len(taps) >= outputs)
        if numel(map_.shape[1:]) < _FEW_WINDOWS:  # Then gathering would mostly transpose weights.
            scatters, chunk = scatters or inputs > 1, inputs
        shares_patches = not scatters and size <= _WASTE * self.table.shape[1] * math.prod(
            self.stride
        )
        slope = self.with_slope(image, weight, map_)[1] if image and not shares_patches else None
        if scatters:
            return _multiply_scatter(layout, _take_taps(weight, taps), map_, inverse, chunk), slope
        # Positions that are equal modulo the stride meet the same taps.
        inverse = np.concatenate([invert(row, size) for row in self.table])
        grid = np.indices(self.image).reshape(len(self.image), -1)
        phase, parts = np.ravel_multi_index(tuple(grid), self.stride, mode="wrap"), []
        for places in (np.flatnonzero(phase == p) for p in np.unique(phase)):
            own = take(image, 1, places, shared=False) if image and shares_patches else None
            parts.append(
                _gather_multiply(layout, weight.transpose(1, 2), map_, inverse[:, places], own)
            )
        if image and shares_patches:
            slope = self._all_taps(parts).transpose(1, 2)
        order = np.argsort(np.argsort(phase, kind="stable"))
        return take(concat([part.result for part in parts], 1), 1, order), slope

    def _all_taps(self, parts: Sequence["_Gathered"]) -> Value:
        taps, slope = np.concatenate([p.taps for p in parts]), concat([p.slope for p in parts], 3)
        return _mix_taps(slope, np.eye(len(self.table))[taps])


class _Gathered(NamedTuple):
    """Planes, and perhaps the gradient of those ``taps`` of the weight that they depend on."""

    result: Value
    slope: Any
    taps: np.ndarray


def _used_taps(table: np.ndarray) -> np.ndarray:
    """The taps that ever leave the padding, or the first if none does."""
    used = np.flatnonzero((table >= 0).any(axis=1))
    return used if len(used) else np.array([0])


def _take_taps(weight: Value, taps: np.ndarray) -> Value:
    return _mix_taps(weight, np.eye(weight.shape[3])[:, taps])


def _mix_taps(weight: Value, matrix: np.ndarray) -> Value:
    """``weight @ matrix``, several kernels at a time. That is one pass, and a gather takes two."""
    if np.array_equal(matrix, np.eye(len(matrix))):
        return weight
    kernels = math.prod(weight.shape[:3])
    fold = math.gcd(kernels, 16 >> (min(*matrix.shape, 16).bit_length() - 1))
    rows = Value.of(weight.dense()).reshape(kernels // fold, fold * len(matrix))
    picker = cast(table_of(weight.graph, np.kron(np.eye(fold), matrix)), weight.dtype)
    return product_of(rows, picker).reshape(*weight.shape[:3], matrix.shape[1])


def _gather_multiply(
    layout: Layout, weight: Value, planes: Value, table: np.ndarray, grad: Value | None = None,
    bias: Value | None = None,
) -> _Gathered:  # fmt: skip
    """``out[o, w] = sum(weight[o, c, t] * planes[c, table[t, w]]) + bias[o]`` within each group.

    Given the ``grad`` of that, the same patches give the weight's gradient.
    """
    taps, batch = _used_taps(table), planes.shape[2]
    slope: Any = 0
    weight, table = _take_taps(weight, taps), table[taps]
    groups, outputs, inputs, _ = weight.shape
    if inputs == outputs == 1 < groups:
        kernel = weight.reshape(groups, len(taps))
        result, slope = depthwise.correlate(layout, kernel, planes, table, grad)
        result += bias.reshape(groups, 1, 1) if bias else 0
        return _Gathered(result, grad and slope.reshape(*weight.shape), taps)
    kernel, parts = layout.merged(weight, 2), []
    for run, tile in patches.tiles(layout, planes, table, groups):
        tile = layout.merged(layout.merged(tile.reshape(groups, inputs, *tile.shape[2:]), 3), 1)
        parts.append(layout.split(layout.product(kernel, tile, bias), 2, len(run), batch))
        if grad:
            rows = layout.merged(layout.grouped(take(grad, 1, run, shared=False), groups), 2)
            is_free = len(run) < table.shape[1] or (layout.channels_last and len(taps) > 1)
            slope += product(rows, tile.transpose(), any_layout=is_free)
    result = layout.ungrouped(concat(parts, 2))
    return _Gathered(result, grad and layout.split(slope, 2, inputs, len(taps)), taps)


def _multiply_scatter(
    layout: Layout, weight: Value, map_: Value, inverse: np.ndarray, chunk: int
) -> Value:
    """Each tap's share of each window, summed where ``inverse`` says, ``chunk`` channels a time."""
    (groups, _, inputs, taps), (_, windows, batch) = weight.shape, map_.shape
    tap, window = np.where(inverse < 0, [[[0]], [[windows]]], np.divmod(inverse, windows))
    if inverse.min() < 0:  # One more window, of zeros, stands for "no contribution".
        map_, windows = pad(map_, 1, 0, 1), windows + 1
    index = window * taps + tap if layout.channels_last else tap * windows + window
    columns, parts = layout.merged(layout.grouped(map_, groups), 2), []
    kernel = weight.permute(0, 2, 3, 1)
    for run in np.array_split(np.arange(inputs), math.ceil(inputs / chunk)):
        shares = layout.product(layout.merged(take(kernel, 1, run), 1), columns)
        shares = layout.split(layout.split(shares, 2, windows, batch), 1, len(run), taps)
        shares = take(layout.merged(shares, 2), 2, index.reshape(-1))
        summed = total(shares.reshape(groups, len(run), *index.shape, batch), [2])
        parts.append(summed.reshape(groups, len(run), index.shape[1], batch))
    return layout.ungrouped(concat(parts, 1))


def _time(layout: Layout, table: np.ndarray, weight: Shape, batch: int) -> float:
    """About that of one of a step's three products, less what both layouts take alike."""
    (groups, outputs, inputs, _), table = weight, table[_used_taps(table)]
    if inputs == outputs == 1 < groups:
        return depthwise.time(layout, table, groups, batch)
    (taps, windows), elements = table.shape, groups * inputs * table.size * batch
    if taps == 1:  # Both do alike, so only settle a tie, for the layers that follow.
        return per_element(groups * outputs if layout.channels_last else batch)
    if not layout.channels_last:
        return elements * (per_element(batch) + PACK * 2 / 3)
    run = max(inputs, min(inputs * math.sqrt(taps) / 2, RUN / PASS / 2))  # Gathered in two steps.
    unused = min(MULTIPLY * (paid_columns(outputs, stacked=groups > 1) - outputs), PACK)
    tiles = math.ceil(windows / patches.most_windows(layout, groups * inputs, taps, batch, groups))
    weights = inputs * taps * PACK * (1 + tiles)
    broadcasts = 2 * windows * batch * max(per_element(groups * outputs) - 2 * PASS, 0)
    each = per_element(run) + PACK / 3 + unused
    return elements * each + groups * outputs * (weights + broadcasts)


def _geometry(
    x: Value, y: Shape, weight: Value, options: tuple[Any, ...]
) -> tuple[_Geometry, Value]:
    """That of a call, and its weight by groups."""
    stride, padding, dilation, transposed, _, groups = options
    image, map_ = (y[2:], x.shape[2:]) if transposed else (x.shape[2:], y[2:])
    table = sliding(image, map_, weight.shape[2:], stride, padding, dilation)
    weight = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], len(table))
    sizes = [batch, 1] if (batch := largest(y[0])) >= _LARGE_BATCH else [batch]
    layout = fastest(x, lambda each: 3 * sum(_time(each, table, weight.shape, n) for n in sizes))
    return _Geometry(table, image, per_axis(stride, len(image)), layout), weight


@rule(aten.convolution.default)
def _convolution(out: Result, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    if y := native.convolution(out.shape, x, weight, bias, *options):
        return y
    (geometry, grouped), rank = _geometry(x, out.shape, weight, options), x.ndim - 2
    layout, planes = geometry.layout, geometry.layout.planes(x, rank)
    if layout.channels_last and (rows := depthwise.by_rows(out.shape, x, weight, *options)):
        y = rows
    elif fast := winograd.for_output(layout, x, out.shape, weight, *options):
        y = from_planes(fast.correlate(planes, weight), out.shape)
    elif options[3]:
        y = from_planes(geometry.transpose(planes, grouped)[0], out.shape)
    else:
        return from_planes(geometry.correlate(planes, grouped, bias), out.shape)
    return y if bias is None else y + bias.reshape(bias.shape[0], *(1,) * rank)


@rule(aten.convolution_backward.default)
def _convolution_backward(
    _: Result, grad: Value, x: Value, weight: Value, __: Any, *options: Any
) -> tuple[Value, Value, Value]:
    """All three gradients. Those that nobody wants are dropped as dead code."""
    if not options[-1][1] and (for_x := native.input_gradient(x.shape, grad, weight, *options)):
        return for_x, weight, total(grad, [0, *range(2, grad.ndim)]).reshape(grad.shape[1])
    is_small = not options[3] and _SMALLER * numel(weight.shape) < numel(grad.shape)
    if not (is_small and (factors := _channel_factors(grad))):
        return _gradients(grad, x, weight, options)
    # BatchNorm's backward pass ends by scaling each channel. Scale the weight in its place.
    unscaled, scale = factors[0], factors[1].transpose(0, 1)
    for_x, for_weight, for_bias = _gradients(unscaled, x, weight * scale, options)
    return for_x, for_weight * scale, for_bias * scale.reshape(*for_bias.shape)


def _channel_factors(x: Value) -> tuple[Value, Value] | None:
    """``x`` as a tensor times a finite number for each channel, if that is how it was made."""
    if x.node.op is not aten.mul.Tensor or x.compact.shape != x.shape:
        return None
    whole, scale = (Value.of(node, x.order) for node in x.node.args)
    fits = whole.shape == x.shape and scale.shape == (1, x.shape[1], *(1,) * (x.ndim - 2))
    return (whole, scale) if fits and is_finite_float32(scale) else None


def _gradients(
    grad: Value, x: Value, weight: Value, options: tuple[Any, ...]
) -> tuple[Value, Value, Value]:
    *options_of_call, (wants_x, *_) = options
    geometry, grouped = _geometry(x, grad.shape, weight, tuple(options_of_call))
    inputs, grads = (geometry.layout.planes(each, x.ndim - 2) for each in (x, grad))
    for_bias = total(grads, [1, 2]).reshape(grad.shape[1])
    if fast := winograd.for_gradients(geometry.layout, grad, x, weight, *options_of_call):
        for_x, for_weight = fast.gradients(grads, inputs, weight)
    elif options[3]:
        for_x, for_weight = geometry.with_slope(grads, grouped, inputs)
    elif wants_x:
        for_x, for_weight = geometry.transpose(grads, grouped, inputs)
    else:
        for_x, for_weight = inputs, geometry.with_slope(inputs, grouped, grads)[1]
    for_weight = Value.of(for_weight.reshape(*weight.shape).dense())  # While it is in the cache.
    return from_planes(for_x, x.shape), for_weight, for_bias
