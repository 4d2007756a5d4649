"""Convolutions as matrix products, since XNNPACK's own cannot run on weights that change.

A table from `windows` links each tap of each window to a position. Three bilinear maps over it are
the forward pass and both gradients, of a convolution and of a transposed one alike.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedet.compiler.ir.graph import aten
from fedet.compiler.ir.sizes import Shape, largest, numel
from fedet.compiler.ir.value import Value
from fedet.compiler.ops import depthwise, patches, winograd
from fedet.compiler.ops.indexing import invert, spread, take
from fedet.compiler.ops.masks import is_finite_float32
from fedet.compiler.ops.matmul import matmul
from fedet.compiler.ops.reductions import total
from fedet.compiler.ops.registry import Result, rule
from fedet.compiler.ops.shapes import concat, full, pad
from fedet.compiler.ops.windows import from_planes, per_axis, sliding, to_planes

_SMALLER = 4
"""A weight is worth two more passes if the gradient that it spares one is this much larger."""


@dataclass(frozen=True)
class _Geometry:
    """Between an image, which windows slide over, and a map with one position for each window."""

    table: np.ndarray
    image: Shape
    stride: list[int]
    groups: int

    def correlate(self, image: Value, weight: Value) -> Value:
        """The map of an image."""
        return _gather_multiply(self._grouped(weight), image, self.table)

    def transpose(self, map_: Value, weight: Value) -> Value:
        """The image of a map: each window adds its value, times the kernel, back in."""
        weight, size, taps = self._grouped(weight), math.prod(self.image), _used_taps(self.table)
        groups, outputs, inputs, _ = weight.shape
        inverse = invert(self.table[taps].reshape(-1), size)
        per_input = groups * inverse.size * largest(map_.shape[2])
        chunk = inputs if len(taps) == 1 else min(2 * patches.TILE // per_input, inputs)
        # Scattering moves a row for each input channel, and gathering one for each output channel.
        if len(taps) == 1 or (2 * inputs <= outputs and chunk * len(taps) >= outputs):
            return _multiply_scatter(_take_taps(weight, taps), map_, inverse, chunk)
        # Positions that are equal modulo the stride meet the same taps.
        inverse = np.concatenate([invert(row, size) for row in self.table])
        grid = np.indices(self.image).reshape(len(self.image), -1)
        phase = np.ravel_multi_index(tuple(grid), self.stride, mode="wrap")
        parts = [
            _gather_multiply(weight.transpose(1, 2), map_, inverse[:, phase == p])
            for p in np.unique(phase)
        ]
        return take(concat(parts, 1), 1, np.argsort(np.argsort(phase, kind="stable")))

    def weight_gradient(self, image: Value, map_: Value, shape: Shape) -> Value:
        if shape[:2] == (self.groups, 1) and self.groups > 1:
            return depthwise.kernel_gradient(image, map_, self.table).reshape(*shape)
        taps, result = _used_taps(self.table), None
        for windows, tile in patches.tiles(image, self.table[taps], self.groups):
            rows = take(map_, 1, windows, shared=False)
            rows = rows.reshape(self.groups, map_.shape[0] // self.groups, tile.shape[2])
            part = _product(rows, tile.transpose(), any_layout=len(windows) < map_.shape[1])
            result = part if result is None else result + part
        assert result is not None
        result = result.reshape(shape[0] * shape[1], len(taps))
        if len(taps) < len(self.table):
            result = spread(Value.of(result.dense([1, 0]), [1, 0]), 1, taps, len(self.table))
        return result.reshape(*shape)

    def _grouped(self, weight: Value) -> Value:
        outputs, inputs = weight.shape[:2]
        return weight.reshape(self.groups, outputs // self.groups, inputs, len(self.table))


def _used_taps(table: np.ndarray) -> np.ndarray:
    """The taps that ever leave the padding, or the first if none does."""
    used = np.flatnonzero((table >= 0).any(axis=1))
    return used if len(used) else np.array([0])


def _take_taps(weight: Value, taps: np.ndarray) -> Value:
    if len(taps) == weight.shape[3]:
        return weight
    return take(Value.of(weight.dense([3, 0, 1, 2]), [3, 0, 1, 2]), 3, taps)


def _product(a: Value, b: Value, *, any_layout: bool = False) -> Value:
    """Each group's product. One group goes as plain matrices, which have more kernels."""
    if a.shape[0] > 1:
        return matmul(a, b, any_layout=any_layout)
    a, b = (x.reshape(*x.shape[1:]) for x in (a, b))
    return matmul(a, b, any_layout=any_layout).with_rank(3)


def _gather_multiply(weight: Value, planes: Value, table: np.ndarray) -> Value:
    """``out[o, w] = sum(weight[o, c, t] * planes[c, table[t, w]])`` within each group."""
    (groups, outputs, inputs, _), batch = weight.shape, planes.shape[2]
    if table.max() < 0:
        return full(weight.graph, (groups * outputs, table.shape[1], batch), 0, weight.dtype)
    if inputs == outputs == 1 < groups:
        return depthwise.correlate(weight.reshape(groups, len(table)), planes, table)
    taps = _used_taps(table)
    kernel = Value.of(_take_taps(weight, taps).dense()).reshape(groups, outputs, inputs * len(taps))
    tiles = [
        Value.of(_product(kernel, tile).dense()).reshape(groups * outputs, len(run), batch)
        for run, tile in patches.tiles(planes, table[taps], groups)
    ]
    return concat(tiles, 1)


def _multiply_scatter(weight: Value, map_: Value, inverse: np.ndarray, chunk: int) -> Value:
    """Each tap's share of each window, summed where ``inverse`` says, ``chunk`` channels a time."""
    (groups, outputs, inputs, taps), (_, windows, batch) = weight.shape, map_.shape
    if inverse.min() < 0:  # One more window, of zeros, stands for "no contribution".
        inverse = np.where(inverse < 0, windows, inverse + inverse // windows)
        map_, windows = pad(map_, 1, 0, 1), windows + 1
    kernel = Value.of(weight.permute(0, 2, 3, 1).dense())
    parts = []
    for run in np.array_split(np.arange(inputs), math.ceil(inputs / chunk)):
        rows = take(kernel, 1, run).reshape(groups, len(run) * taps, outputs)
        shares = Value.of(_product(rows, map_.reshape(groups, outputs, windows * batch)).dense())
        shares = take(
            shares.reshape(groups, len(run), taps * windows, batch), 2, inverse.reshape(-1)
        )
        parts.append(total(shares.reshape(groups, len(run), *inverse.shape, batch), [2]))
    return concat(parts, 1).reshape(groups * inputs, inverse.shape[1], batch)


def _geometry(x: Shape, y: Shape, weight: Value, options: tuple[Any, ...]) -> _Geometry:
    stride, padding, dilation, transposed, _, groups = options
    image, map_ = (y[2:], x[2:]) if transposed else (x[2:], y[2:])
    table = sliding(image, map_, weight.shape[2:], stride, padding, dilation)
    return _Geometry(table, image, per_axis(stride, len(image)), groups)


@rule(aten.convolution.default)
def _convolution(out: Result, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    geometry, rank = _geometry(x.shape, out.shape, weight, options), x.ndim - 2
    apply = geometry.transpose if options[3] else geometry.correlate
    if fast := winograd.for_output(x, out.shape, weight, *options):
        apply = fast.correlate
    y = from_planes(apply(to_planes(x, rank), weight), out.shape)
    return y if bias is None else y + bias.reshape(bias.shape[0], *(1,) * rank)


@rule(aten.convolution_backward.default)
def _convolution_backward(
    _: Result, grad: Value, x: Value, weight: Value, __: Any, *options: Any
) -> tuple[Value, Value, Value]:
    """All three gradients. Those that nobody wants are dropped as dead code."""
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
    geometry, transposed = _geometry(x.shape, grad.shape, weight, options[:-1]), options[3]
    inputs, grads = to_planes(x, x.ndim - 2), to_planes(grad, x.ndim - 2)
    image, map_ = (grads, inputs) if transposed else (inputs, grads)
    for_bias = total(grads, [1, 2]).reshape(grad.shape[1])
    if fast := winograd.for_gradients(grad, x, weight, *options[:-1]):
        for_x, for_weight = fast.gradients(grads, inputs, weight)
    else:
        for_weight = geometry.weight_gradient(image, map_, weight.shape)
        for_x = (geometry.correlate if transposed else geometry.transpose)(grads, weight)
    return from_planes(for_x, x.shape), for_weight, for_bias
