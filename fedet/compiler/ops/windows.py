"""Sliding windows as tables of positions, for any rank, kernel, stride, padding and dilation."""

from collections.abc import Sequence

import numpy as np

from fedet.compiler.ir.sizes import Shape


def per_axis(option: Sequence[int] | int, rank: int) -> list[int]:
    values = [option] if isinstance(option, int) else list(option)
    return values * rank if len(values) == 1 else values


def sliding(
    size: Shape, count: Shape, kernel: Sequence[int], *options: Sequence[int] | int
) -> np.ndarray:
    """A (taps, windows) table of flat positions, given stride, padding and dilation.

    A tap that falls in the padding is -1.
    """
    columns = [per_axis(option, len(size)) for option in (kernel, *options)]
    axes = []
    for length, windows, taps, stride, padding, dilation in zip(size, count, *columns, strict=True):
        position = np.arange(taps)[:, None] * dilation + np.arange(windows) * stride - padding
        axes.append(np.where((position >= 0) & (position < length), position, -1))
    return combine(axes, size)


def combine(axes: Sequence[np.ndarray], size: Shape) -> np.ndarray:
    """One (taps, windows) table over all axes from a table for each."""
    table = np.zeros((1, 1), dtype=np.int64)
    for axis, length in zip(axes, size, strict=True):
        outer, inner = table[:, None, :, None], axis[None, :, None, :]
        table = np.where((outer < 0) | (inner < 0), -1, outer * length + inner)
        table = table.reshape(table.shape[0] * table.shape[1], -1)
    return table
