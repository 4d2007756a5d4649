"""The patches of a convolution, gathered a tile at a time."""

import math
from collections.abc import Iterator

import numpy as np

from fedet.compiler.ir.sizes import largest
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.indexing import take, zero_extended
from fedet.compiler.ops.layout import PASS, RUN, Layout, per_element

TILE = 64 * 1024
"""Floats of patches made at a time: they and XNNPACK's copy of them should fit the L2 cache."""
_COLUMNS = 128
"""The fewest columns in a tile, so that a pass over the weights is worth its while."""
_LONGEST = 32 * 1024
"""The most columns where nothing is gathered. A weight's gradient adds them up in one run."""


def most_windows(layout: Layout, channels: int, taps: int, batch: int, groups: int = 1) -> int:
    """How many windows a tile holds. With the channels last, each packs the weights again."""
    fewest = _COLUMNS * (1 + layout.channels_last) // groups
    columns = _LONGEST if taps == 1 else max(TILE // (channels * taps), fewest)
    return max(columns // batch, 1)


def tiles(
    layout: Layout, planes: Value, table: np.ndarray, groups: int
) -> Iterator[tuple[np.ndarray, Value]]:
    """Runs of windows, each with its patches as (groups, channels, taps, windows, batch).

    A single group stands for one of each channel too, which a depthwise convolution has.
    """
    (channels, _, batch), (taps, windows) = planes.shape, table.shape
    most = most_windows(layout, channels, taps, largest(batch), groups)
    planes = layout.grouped(planes, 1 if groups == channels else groups)
    planes, table = zero_extended(planes, 2, table)
    for run in np.array_split(np.arange(windows), math.ceil(windows / most)):
        if layout.channels_last:
            patches = _in_steps(planes, table[:, run].T)
        else:
            patches = take(planes, 2, table[:, run].reshape(-1), shared=False)
        yield run, layout.split(patches, 2, taps, len(run))


def _in_steps(planes: Value, table: np.ndarray) -> Value:
    """The positions of a (windows, taps) table, with the channels last.

    Where those are few, it pays to put some neighbouring taps together first, and to fetch that
    longer run for each window that has it.
    """
    (groups, channels, _, batch), taps = planes.shape, table.shape[1]
    best, least = None, table.size * channels * per_element(channels)
    for width in (n for n in range(2, taps) if taps % n == 0 and channels * PASS < RUN):
        runs, index = np.unique(table.reshape(-1, width), axis=0, return_inverse=True)
        time = runs.size * per_element(channels) + table.size * per_element(width * channels)
        if time * channels < least:
            best, least = (runs, index), time * channels
    if best is None:
        return take(planes, 2, table.reshape(-1), shared=False)
    runs, index = best
    first = take(planes, 2, runs.reshape(-1), shared=False).dense([0, 3, 2, 1])
    first_rows = Value.of(first).reshape(groups, batch, len(runs), runs.shape[1] * channels)
    second = take(first_rows, 2, index.reshape(-1), shared=False)
    return second.reshape(groups, batch, table.size, channels).permute(0, 3, 2, 1)
