"""Which `Value` each traced tensor holds, through views and in-place writes.

Tensors that share storage are described by their strides against the one that owns it. That one
rule serves every kind of view, and the ``as_strided`` calls that autograd makes for them.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedet.compiler.ir.sizes import Shape, apply, is_static, largest
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.indexing import take
from fedet.compiler.ops.shapes import concat, embed, narrow


@dataclass(frozen=True)
class Window:
    """The part of a storage that a tensor covers."""

    shape: Shape
    strides: Shape
    offset: Any

    @property
    def outermost_first(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -largest(self.strides[axis]))


@dataclass
class Storage:
    owner: Window
    views: dict[Window, Value] = field(default_factory=dict)

    def read(self, window: Window) -> Value:
        if window not in self.views:
            self.views[window] = _read(self._flat(), window)
        return self.views[window]

    def write(self, window: Window, value: Value) -> None:
        whole = value
        if window != self.owner:
            order = self.owner.outermost_first
            whole = _write(self._flat(), window, value)
            whole = whole.reshape(*(self.owner.shape[axis] for axis in order))
            whole = whole.permute(*(order.index(axis) for axis in range(len(order))))
        self.views = {self.owner: whole, window: value}

    def _flat(self) -> Value:
        whole = self.views[self.owner]
        return whole.permute(*self.owner.outermost_first).reshape(math.prod(whole.shape))


def _as_slices(total: Any, window: Window) -> tuple[list[int], Shape, list[Any], Shape] | None:
    """``window`` as a box in the storage seen as a grid: its axes, the grid, a corner and sizes."""
    axes = [i for i in window.outermost_first if window.shape[i] != 1 and window.strides[i] != 0]
    grid, corner, outer, offset = [], [], total, window.offset
    sizes = (*(window.shape[axis] for axis in axes), 1)
    for stride, size in zip([*(window.strides[axis] for axis in axes), 1], sizes, strict=True):
        count, start = (apply(lambda a, b: a // b, n, stride) for n in (outer, offset))
        if count * stride != outer or apply(lambda a, b: a <= b, start + size, count) is not True:
            return None
        grid.append(count)
        corner.append(start)
        outer, offset = stride, offset - start * stride
    return axes, tuple(grid), corner, sizes


def _positions(window: Window) -> np.ndarray:
    if not is_static((*window.shape, *window.strides, window.offset)):
        raise NotImplementedError("an overlapping or diagonal view that spans the batch")
    return np.tensordot(window.strides, np.indices(window.shape), 1).reshape(-1) + window.offset


def _read(flat: Value, window: Window) -> Value:
    box = _as_slices(flat.shape[0], window)
    if box is None:
        return take(flat, 0, _positions(window)).reshape(*window.shape)
    axes, grid, corner, sizes = box
    value = flat.reshape(*grid)
    for axis, (start, size) in enumerate(zip(corner, sizes, strict=True)):
        value = narrow(value, axis, start, size)
    value = value.permute(*(axes.index(axis) for axis in sorted(axes)), len(axes))
    stored = [size if axis in axes else 1 for axis, size in enumerate(window.shape)]
    return value.reshape(*stored).expand(*window.shape)


def _write(flat: Value, window: Window, value: Value) -> Value:
    box = _as_slices(flat.shape[0], window)
    if box is None or math.prod(box[3]) != math.prod(window.shape):
        positions = _positions(window)
        if len(np.unique(positions)) < len(positions) or not is_static(flat.shape):
            raise NotImplementedError("a write to a view that overlaps itself")
        source = np.arange(flat.shape[0])
        source[positions] = len(source) + np.arange(len(positions))
        return take(concat([flat, value.reshape(len(positions))], 0), 0, source)
    _, grid, corner, sizes = box
    boxes = [flat.reshape(*grid)]
    for axis in range(len(grid) - 1):
        boxes.append(narrow(boxes[-1], axis, corner[axis], sizes[axis]))
    value = value.permute(*window.outermost_first).reshape(*sizes)
    for axis in reversed(range(len(grid))):
        value = embed(boxes[axis], value, axis, corner[axis])
    return value
