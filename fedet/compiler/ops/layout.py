"""The two ways to keep images in memory, and which of them a layer runs faster in.

Convolution and pooling see images as planes of (channels, positions, batch), and fetch positions
by a table. One fetch copies a run of memory, which should be long. So planes are kept either as
they are written, with the batch last, or the other way round, with the channels last.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fedet.compiler.ir.sizes import Shape, largest, numel
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.matmul import matmul, with_bias
from fedet.compiler.ops.shapes import merged, split

# Picoseconds on a core with AVX-512. Only their ratios matter.
RUN = 2000
"""To start on a run of memory, in a gather or in a broadcast."""
PASS, PACK, MULTIPLY = 60, 125, 8.5
"""For one element: an elementwise operator or a copy, a transpose or a packing, and a product."""


def per_element(run: float) -> float:
    """The time of a pass that goes in runs of this many elements."""
    return max(RUN / run, PASS)


@dataclass(frozen=True)
class Layout:
    channels_last: bool

    def order(self, rank: int) -> list[int]:
        """That in memory of the axes of (batch, channels, *space)."""
        return [0, *range(2, rank), 1] if self.channels_last else [*range(1, rank), 0]

    def planes(self, x: Value, rank: int) -> Value:
        """(batch, channels, *space), or (channels, *space), as planes."""
        x = x.with_rank(rank + 2)
        x = Value.of(x.dense(self.order(x.ndim)), self.order(x.ndim))
        return x.reshape(*x.shape[:2], math.prod(x.shape[2:])).permute(1, 2, 0)

    def laid(self, x: Value) -> Value:
        """(groups, ...) in memory, where the channels come last if the other axes are reversed."""
        order = [0, *range(1, x.ndim)[:: -1 if self.channels_last else 1]]
        return Value.of(x.dense(order), order)

    def grouped(self, planes: Value, groups: int) -> Value:
        return self.laid(planes.reshape(groups, planes.shape[0] // groups, *planes.shape[1:]))

    def ungrouped(self, x: Value) -> Value:
        order = [3, 2, 0, 1] if self.channels_last else [0, 1, 2, 3]
        return Value.of(x.dense(order), order).reshape(x.shape[0] * x.shape[1], *x.shape[2:])

    def merged(self, x: Value, axis: int) -> Value:
        """``x`` with ``axis`` and the next as one, which moves nothing if ``x`` is `laid`."""
        return merged(x, axis, swap=self.channels_last)

    def split(self, x: Value, axis: int, *sizes: int) -> Value:
        return split(x, axis, sizes, swap=self.channels_last)

    def product(self, a: Value, b: Value, bias: Value | None = None) -> Value:
        """Each group's ``a @ b``, `laid`, plus a ``bias`` for each row."""
        if not self.channels_last:
            result = self.laid(product(a, b))
            return result + bias.reshape(*result.shape[:2], 1) if bias else result
        rows = Value.of(product(b.transpose(), a.transpose()).dense())
        if bias and rows.shape[0] == 1:
            rows = with_bias(rows.reshape(*rows.shape[1:]), bias).with_rank(3)
        elif bias:
            rows += bias.reshape(rows.shape[0], 1, rows.shape[2])
        return rows.transpose()


BATCH_LAST, CHANNELS_LAST = LAYOUTS = Layout(False), Layout(True)


def fastest(x: Value, time: Callable[[Layout], float]) -> Layout:
    """The layout with the least ``time``, counting that to bring ``x`` and its gradient there."""

    rows = largest(x.shape[0])
    moving = 2 * numel(x.shape) * max(PACK, per_element(rows) if rows > 1 else 0)

    def total(layout: Layout) -> float:
        return time(layout) + moving * (not x.is_laid_out(layout.order(x.ndim)))

    return min(LAYOUTS, key=total)


def from_planes(planes: Value, shape: Shape) -> Value:
    return planes.permute(2, 0, 1).reshape(*shape)


def product(a: Value, b: Value, *, any_layout: bool = False) -> Value:
    """Each group's product. One group goes as plain matrices, which have more kernels."""
    if a.shape[0] > 1:
        return matmul(a, b, any_layout=any_layout)
    a, b = (x.reshape(*x.shape[1:]) for x in (a, b))
    return matmul(a, b, any_layout=any_layout).with_rank(3)
