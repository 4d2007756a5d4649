"""Convolutions over a batch of examples, with a gradient of the weight for each."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedet.compiler.ir.graph import Node, aten
from fedet.compiler.ir.sizes import Size, numel
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.indexing import take, zero_extended
from fedet.compiler.ops.layout import BATCH_LAST, CHANNELS_LAST
from fedet.compiler.ops.reductions import total
from fedet.compiler.ops.registry import by_rule
from fedet.compiler.ops.shapes import concat
from fedet.compiler.ops.windows import sliding
from fedet.compiler.per_example.rules import as_images, product
from fedet.compiler.per_example.vmap import batch_rule, rows_of, shared

_WIDE = 16
"""From this many channels on, those of one position are a run of memory that is worth copying."""
_TILE, _COLUMNS = 256 * 1024, 64
"""Floats of patches made at a time, and the fewest columns that are worth a product."""


@dataclass(frozen=True)
class Windows:
    """What a weight's gradient is the sum over: each window of an image, times its place in a map.

    Both are planes, whose last axis holds the images of all ``rows`` examples.
    """

    image: Value
    map_: Value
    table: np.ndarray
    groups: int
    rows: Size

    def factors(self) -> tuple[Value, Value]:
        """(images, groups, windows, outputs), and the patches as (..., inputs x taps)."""
        patches = self._patches(self.table)
        return self._map(), patches.reshape(*patches.shape[:3], math.prod(patches.shape[3:]))

    def tiles(self) -> list[Value]:
        """Each example's gradient as (rows, groups, outputs, inputs, taps), in runs of taps."""
        taps, windows = self.table.shape
        (channels, _, images), inputs = self.image.shape, self.image.shape[0] // self.groups
        if channels == self.map_.shape[0] == self.groups > 1:
            planes, table = zero_extended(self.image, 1, self.table)
            sums = [total(take(planes, 1, row, shared=False) * self.map_, [1]) for row in table]
            tiles = [concat(sums, 1).permute(2, 0, 1).reshape(images, channels, 1, 1, taps)]
        else:
            most = max(_TILE // numel((channels, windows, images)), math.ceil(_COLUMNS / inputs))
            tiles = [*map(self._tile, np.array_split(self.table, math.ceil(taps / most)))]
        each = images // self.rows
        by_example = (tile.reshape(self.rows, each, *tile.shape[1:]) for tile in tiles)
        return [total(x, [1]).reshape(self.rows, *x.shape[2:]) for x in by_example]

    def _tile(self, table: np.ndarray) -> Value:
        patches = self._patches(table)
        swap = patches.order.index(3) > patches.order.index(4)
        patches = patches.transpose() if swap else patches
        columns = patches.reshape(*patches.shape[:3], math.prod(patches.shape[3:]))
        result = product(self._map().transpose(), columns)
        result = result.reshape(*result.shape[:3], *patches.shape[3:])
        return result.transpose() if swap else result

    def _map(self) -> Value:
        return self._grouped(self.map_).permute(3, 0, 2, 1)

    def _patches(self, table: np.ndarray) -> Value:
        """(images, groups, windows, inputs, taps)."""
        image, table = zero_extended(self._grouped(self.image), 2, table)
        groups, inputs, _, images = image.shape
        if inputs < _WIDE:
            patches = take(image, 2, table.reshape(-1), shared=False)
            return patches.reshape(groups, inputs, *table.shape, images).permute(4, 0, 3, 1, 2)
        image = Value.of(image.dense([3, 0, 2, 1]))
        patches = take(image, 2, table.T.reshape(-1), shared=False)
        return patches.reshape(images, groups, *table.T.shape, inputs).transpose()

    def _grouped(self, planes: Value) -> Value:
        return planes.reshape(self.groups, planes.shape[0] // self.groups, *planes.shape[1:])


def _planes(images: Value, rank: int) -> Value:
    is_last = images.is_laid_out(CHANNELS_LAST.order(images.ndim)) and images.shape[1] >= _WIDE
    return (CHANNELS_LAST if is_last else BATCH_LAST).planes(images, rank)


def windows_of(grad: Value, x: Value, weight: Value, _: Any, *options: Any) -> Windows:
    """Takes the arguments of ``convolution_backward``."""
    stride, padding, dilation, transposed, _, groups, _ = options
    rows, rank = rows_of(grad, x), x.ndim - 3
    image, map_ = (grad, x) if transposed else (x, grad)
    table = sliding(image.shape[3:], map_.shape[3:], weight.shape[3:], stride, padding, dilation)
    image, map_ = (_planes(as_images(each, rows), rank) for each in (image, map_))
    return Windows(image, map_, table, groups, rows)


@batch_rule(aten.convolution.default, whole=True)
def _convolution(node: Node, x: Value, weight: Value, bias: Value | None, *options: Any) -> Value:
    images = as_images(x, x.shape[0])
    shape = images.shape[0], *node.shape[1:]
    y = by_rule(node.op, shape, images, shared(weight), bias and shared(bias), *options)
    return y.reshape(x.shape[0], *node.shape)


@batch_rule(aten.convolution_backward.default, whole=True)
def _backward(node: Node, grad: Value, x: Value, weight: Value, *options: Any) -> list[Value]:
    rows = rows_of(grad, x)
    tiles = windows_of(grad, x, weight, *options).tiles()
    for_bias = total(grad, [1, *range(3, grad.ndim)]).reshape(grad.shape[0], grad.shape[2])
    images = as_images(grad, rows), as_images(x, rows)
    for_x = by_rule(node.op, images[1].shape, *images, shared(weight), *options)[0]
    for_weight = concat(tiles, 4).reshape(rows, *weight.shape[1:])
    return [for_x.reshape(rows, *x.shape[1:]), for_weight, for_bias]
