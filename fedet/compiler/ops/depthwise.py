"""Depthwise convolution, where a matrix product of patches would have almost no arithmetic.

With the channels last, the patches are multiplied element by element. With the batch last, a run
of windows reads each position once, and each channel's kernel is spread out into a banded matrix.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fedet.compiler.ir.panels import paid_columns
from fedet.compiler.ir.value import Value
from fedet.compiler.ops import patches
from fedet.compiler.ops.indexing import spread, take, zero_extended
from fedet.compiler.ops.layout import MULTIPLY, PACK, PASS, Layout, per_element
from fedet.compiler.ops.matmul import product_of
from fedet.compiler.ops.reductions import total
from fedet.compiler.ops.shapes import concat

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


def _sum_of_products(a: Value, b: Value, axes: list[int], *, average: bool = False) -> Value:
    terms = a * b
    terms.node.mixed = True
    return total(terms, axes, average=average)
