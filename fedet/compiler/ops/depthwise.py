"""Depthwise convolution, where a matrix product of patches would have almost no arithmetic.

With the channels last, the patches are multiplied element by element. With the batch last, a run
of windows reads each position once, and each channel's kernel is spread out into a banded matrix.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedet.compiler.ir.panels import paid_columns
from fedet.compiler.ir.sizes import Shape, numel
from fedet.compiler.ir.value import Value
from fedet.compiler.ops import native, patches
from fedet.compiler.ops.indexing import spread, table, take, zero_extended
from fedet.compiler.ops.layout import CHANNELS_LAST, MULTIPLY, PACK, PASS, Layout, per_element
from fedet.compiler.ops.masks import is_finite_float32
from fedet.compiler.ops.matmul import product_of
from fedet.compiler.ops.reductions import total
from fedet.compiler.ops.shapes import concat
from fedet.compiler.ops.windows import per_axis, sliding

_PRODUCTS, _MOST_PRODUCTS = 2**19, 2**21
"""The floats that `by_rows` makes at a time, and the most that one row of windows may need."""
_RUN = 28
"""Windows at a time. A longer run multiplies by more zeros, and a shorter one has more overhead."""


def _bands(table: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """Runs of windows, the positions that each reads, and the tap (or -1) that links each pair."""
    for run in np.array_split(np.arange(table.shape[1]), math.ceil(table.shape[1] / _RUN)):
        tile = table[:, run]
        tap, window = np.nonzero(tile >= 0)
        positions = np.unique(tile[tap, window]) if len(tap) else np.array([0])
        band = np.full((len(run), len(positions)), -1)
        band[window, np.searchsorted(positions, tile[tap, window])] = tap
        yield run, positions, band


def time(layout: Layout, table: np.ndarray, channels: int, batch: int) -> float:
    """About that of one of the three products."""
    if layout.channels_last:
        return table.size * channels * batch * (1.5 * per_element(channels) + 2 * PASS)
    paid = paid_columns(batch, stacked=True)
    return channels * sum(
        band.size * (paid * MULTIPLY + 2 * PACK)
        + len(read) * (paid * PACK + batch * per_element(batch))
        for _, read, band in _bands(table)
    )


def correlate(
    layout: Layout, kernel: Value, planes: Value, table: np.ndarray, grad: Value | None
) -> tuple[Value, Any]:
    """``out[c, w] = sum(kernel[c, t] * planes[c, table[t, w]])``, and ``kernel``'s gradient."""
    by_tap, parts = Value.of(kernel.transpose().dense()), []
    slope: Any = 0
    if layout.channels_last:
        channels, taps = kernel.shape
        factors = (by_tap * taps).transpose().reshape(1, channels, taps, 1, 1)
        for run, tile in patches.tiles(layout, planes, table, channels):
            terms = _sum_of_products(tile, factors, [2], average=True)
            parts.append(terms.reshape(channels, *tile.shape[3:]))
            if grad:
                own = take(grad, 1, run, shared=False).reshape(1, channels, 1, *tile.shape[3:])
                slope += _sum_of_products(tile, own, [3, 4]).reshape(channels, taps)
        return concat(parts, 1), slope
    for run, positions, band in _bands(table):
        rows, index = zero_extended(by_tap, 0, band.reshape(-1))
        matrix = take(rows, 0, index).reshape(*band.shape, kernel.shape[0]).permute(2, 0, 1)
        parts.append(product_of(matrix, read := take(planes, 1, positions, shared=False)))
        if grad:
            pairs = product_of(take(grad, 1, run), read.transpose())
            pairs = Value.of(pairs.reshape(grad.shape[0], band.size).transpose().dense())
            slope += spread(pairs, 0, band.reshape(-1), len(table)).transpose()
    return concat(parts, 1), slope


def by_rows(shape: Shape, x: Value, weight: Value, *options: Any) -> Value | None:
    """The forward pass with the channels last, where only whole rows are gathered.

    Each position is multiplied by all the taps of its row. XNNPACK's own convolution, with fixed
    weights of 1, then adds up those products that belong to a window.
    """
    stride, padding, dilation = (per_axis(option, x.ndim - 2) for option in options[:3])
    (batch, channels), space, across = x.shape[:2], x.shape[2:], weight.shape[-1]
    is_depthwise = weight.shape[:2] == (options[5], 1) and options[5] > 1 and not options[3]
    if not (is_depthwise and native.is_activation(x) and is_finite_float32(x)) or stride[-1] > 2:
        return None
    rows = sliding(
        space[:-1], shape[2:-1], weight.shape[2:-1], stride[:-1], padding[:-1], dilation[:-1]
    )
    down, order = len(rows), CHANNELS_LAST.order(x.ndim)
    each = down * across * numel((batch, space[-1], channels))
    if each > _MOST_PRODUCTS:
        return None
    image = Value.of(x.dense(order)).reshape(batch, math.prod(space[:-1]), space[-1], 1, channels)
    kernel = Value.of(weight.dense([*order[1:-1], 0, 1])).reshape(1, down, 1, across, channels)
    ones, parts = table(x.graph, np.ones((channels, 1, down, across))), []
    window = [down, stride[-1] * across], [0, padding[-1] * across], [1, dilation[-1] * across + 1]
    for run in np.array_split(rows.T, math.ceil(rows.shape[1] / max(_PRODUCTS // each, 1))):
        inside = table(x.graph, (run >= 0).reshape(*run.shape, 1, 1, 1))
        factors = Value.of((kernel * inside).dense()).reshape(1, run.size, 1, across, channels)
        terms = take(image, 1, run.clip(0).reshape(-1), shared=False) * factors
        terms = terms.reshape(batch, run.size, space[-1] * across, channels).permute(0, 3, 1, 2)
        size = batch, channels, len(run), shape[-1]
        parts.append(native.layer_of(size, terms, ones, None, *window, False, 0, channels))
    return concat(parts, 2).reshape(*shape)


def _sum_of_products(a: Value, b: Value, axes: list[int], *, average: bool = False) -> Value:
    terms = a * b
    terms.node.mixed = True
    return total(terms, axes, average=average)
