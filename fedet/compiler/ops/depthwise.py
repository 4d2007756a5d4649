"""Depthwise convolution as small banded matrix products, one for each channel.

With one channel in a group, patches would be copied many times over for very little arithmetic.
Here a run of windows reads each position once, and the kernel is spread out into a matrix.
"""

import math
from collections.abc import Iterator

import numpy as np

from fedet.compiler.ir.value import Value
from fedet.compiler.ops.indexing import spread, take, zero_extended
from fedet.compiler.ops.matmul import product_of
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


def correlate(kernel: Value, planes: Value, table: np.ndarray) -> Value:
    """``out[c, w] = sum(kernel[c, t] * planes[c, table[t, w]])``."""
    by_tap, tiles = Value.of(kernel.transpose().dense()), []
    for _, positions, band in _bands(table):
        rows, index = zero_extended(by_tap, 0, band.reshape(-1))
        matrix = take(rows, 0, index).reshape(*band.shape, kernel.shape[0]).permute(2, 0, 1)
        tiles.append(product_of(matrix, take(planes, 1, positions, shared=False)))
    return concat(tiles, 1)


def kernel_gradient(planes: Value, grad: Value, table: np.ndarray) -> Value:
    """The (channels, taps) gradient of `correlate`."""
    result: Value | int = 0
    for run, positions, band in _bands(table):
        pairs = product_of(take(grad, 1, run), take(planes, 1, positions, shared=False).transpose())
        pairs = Value.of(pairs.reshape(grad.shape[0], band.size).transpose().dense())
        result = spread(pairs, 0, band.reshape(-1), len(table)) + result
    assert isinstance(result, Value)
    return result.transpose()
