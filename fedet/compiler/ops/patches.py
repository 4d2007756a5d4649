"""The patches of a convolution, gathered a tile at a time."""

import math
from collections.abc import Iterator

import numpy as np

from fedet.compiler.ir.sizes import largest
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.indexing import take, zero_extended

TILE = 64 * 1024
"""Floats of patches made at a time: they and XNNPACK's copy of them should fit the L2 cache."""
_COLUMNS = 128
"""The fewest columns in a tile, so that a pass over the weights is worth its while."""
_LONGEST = 32 * 1024
"""The most columns where nothing is gathered. A weight's gradient adds them up in one run."""


def most_windows(channels: int, taps: int, batch: int, groups: int = 1) -> int:
    """How many windows a tile holds."""
    columns = _LONGEST if taps == 1 else max(TILE // (channels * taps), _COLUMNS // groups)
    return max(columns // batch, 1)


def tiles(planes: Value, table: np.ndarray, groups: int) -> Iterator[tuple[np.ndarray, Value]]:
    """Runs of windows, each with its (groups, channels x taps, windows x batch) patches."""
    (channels, _, batch), (taps, windows) = planes.shape, table.shape
    planes, table = zero_extended(planes, 1, table)
    count = math.ceil(windows / most_windows(channels, taps, largest(batch), groups))
    for run in np.array_split(np.arange(windows), count):
        patches = take(planes, 1, table[:, run].reshape(-1), shared=False)
        yield run, patches.reshape(groups, channels // groups * taps, len(run) * batch)
