"""Tensors as the model sees them, over memory laid out as suits the kernels.

Transposing, broadcasting and most reshaping only change a `Value`'s description. Data moves when
an operator asks for a particular order, so a layout survives from layer to layer, and transposes
that undo each other never run.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fedet.compiler.ir.graph import CONSTANT, ITEM, Graph, Node, aten, evaluate_array
from fedet.compiler.ir.sizes import Shape, broadcast, largest, numel

Order = Sequence[int]
_SHORT = 64


@dataclass(frozen=True, eq=False)
class Value:
    """Axis ``order[i]`` of the value is axis ``i`` of ``node``, where a size of 1 is broadcast."""

    node: Node
    order: tuple[int, ...]
    shape: Shape

    @classmethod
    def of(cls, node: Node, order: Order | None = None) -> "Value":
        order = tuple(range(len(node.shape)) if order is None else order)
        return cls(node, order, tuple(node.shape[order.index(i)] for i in range(len(order))))

    @property
    def graph(self) -> Graph:
        return self.node.graph

    @property
    def dtype(self) -> torch.dtype:
        return self.node.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def compact(self) -> "Value":
        """The value with its broadcast axes at size 1."""
        return Value.of(self.node, self.order)

    def permute(self, *axes: int) -> "Value":
        order = tuple(axes.index(axis) for axis in self.order)
        return Value(self.node, order, tuple(self.shape[axis] for axis in axes))

    def transpose(self, first: int = -2, second: int = -1) -> "Value":
        axes = list(range(self.ndim))
        if axes:
            axes[first], axes[second] = axes[second], axes[first]
        return self.permute(*axes)

    def with_rank(self, rank: int) -> "Value":
        return self.reshape(*(1,) * (rank - self.ndim), *self.shape)

    def expand(self, *shape: Any) -> "Value":
        value = self.with_rank(len(shape))
        return Value(value.node, value.order, shape)

    def is_laid_out(self, order: Order) -> bool:
        """Whether memory already runs in ``order``."""
        stored = self.compact.shape
        return [i for i in order if stored[i] != 1] == [i for i in self.order if stored[i] != 1]

    def dense(self, order: Order | None = None) -> Node:
        """A node that holds every element, with the axes in ``order`` (by default, their own)."""
        order = range(self.ndim) if order is None else order
        graph, node, stored = self.graph, self.node, self.compact.shape
        if not self.is_laid_out(order):
            if self.ndim > 6:  # XNNPACK's limit; axes of size 1 need not count.
                kept = [i for i in self.order if stored[i] != 1]
                node = graph.view(node, [stored[i] for i in kept])
            else:
                kept = list(self.order)
            axes = [kept.index(i) for i in order if i in kept]
            moved = [node.shape[axis] for axis in axes]
            node = graph.add(aten.permute_copy.default, (node, axes), moved, self.dtype)
        node = graph.view(node, [stored[i] for i in order])
        return _filled(node, tuple(self.shape[i] for i in order))

    def reshape(self, *shape: Any) -> "Value":
        if shape == self.shape:
            return self
        stored = self.compact.shape
        rank = {axis: i for i, axis in enumerate(a for a in self.order if self.shape[a] != 1)}
        groups = _groups(self.shape, shape)
        if not all(
            [rank[i] - rank[old[0]] for i in old] == [*range(len(old))] for old, _ in groups
        ):
            return Value.of(self.graph.view(self.dense(), shape))
        if any(len({stored[i] == 1 for i in old}) > 1 for old, _ in groups):
            return Value.of(self.dense(self.order), self.order).reshape(*shape)
        groups.sort(key=lambda group: rank[group[0][0]])
        order = [axis for _, new in groups for axis in new]
        for axis in (i for i, size in enumerate(shape) if size == 1):
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
        absent = {axis for old, new in groups if stored[old[0]] == 1 for axis in new}
        node = self.graph.view(self.node, [1 if i in absent else shape[i] for i in order])
        return Value(node, tuple(order), shape)

    def __add__(self, other: Any) -> "Value":
        return self if _is(other, 0) else pointwise(aten.add.Tensor, self, other)

    def __mul__(self, other: Any) -> "Value":
        return self if _is(other, 1) else pointwise(aten.mul.Tensor, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Any) -> "Value":
        return self if _is(other, 0) else pointwise(aten.sub.Tensor, self, other)

    def __rsub__(self, other: Any) -> "Value":
        return pointwise(aten.sub.Tensor, other, self)

    def __truediv__(self, other: Any) -> "Value":
        return self if _is(other, 1) else pointwise(aten.div.Tensor, self, other)

    def __rtruediv__(self, other: Any) -> "Value":
        return pointwise(aten.div.Tensor, other, self)

    def __neg__(self) -> "Value":
        return pointwise(aten.neg.default, self)


def results_of(node: Node, results: Iterable[tuple[Shape, torch.dtype]]) -> list[Value]:
    """Those of an operator that has several, given the shape and dtype of each."""
    node.results = tuple(results)
    return [Value.of(node.graph.add(ITEM, (node, i), *meta)) for i, meta in enumerate(node.results)]


def pointwise(
    op: Any, *operands: Any, extra: Iterable[Any] = (), dtype: Any = None, **kwargs: Any
) -> Value:
    """``op(*operands, *extra)`` in the layout of the largest operand. Numbers become tensors."""
    tensors = [operand for operand in operands if isinstance(operand, Value)]
    graph, rank = tensors[0].graph, max(tensor.ndim for tensor in tensors)
    values = [
        (v if isinstance(v, Value) else Value.of(graph.scalar(v, tensors[-1].dtype, rank)))
        for v in operands
    ]
    values = [value.with_rank(rank) for value in values]
    order = common_order(values)
    nodes = [value.compact.dense(order) for value in values]
    stored = broadcast(*(node.shape for node in nodes))
    nodes = [_in_long_runs(node, stored) for node in nodes]
    node = graph.add(op, (*nodes, *extra), stored, dtype or tensors[-1].dtype, kwargs)
    return Value(node, order, broadcast(*(value.shape for value in values)))


def _in_long_runs(node: Node, result: Shape) -> Node:
    """A small operand, repeated along a short last axis so that XNNPACK need not start anew."""
    real = [axis for axis, size in enumerate(result) if size != 1]
    if len(real) < 3 or node.dtype != torch.float32 or largest(result[last := real[-1]]) > _SHORT:
        return node
    shape = *node.shape[:last], *result[last:]
    helps = node.shape[real[-2]] != 1 and 8 * numel(shape) <= numel(result)
    return _filled(node, shape) if helps else node


def common_order(values: Sequence[Value]) -> tuple[int, ...]:
    """The layout of one of the largest ``values`` that moves the least data."""

    def cost(candidate: Value) -> tuple[int, int]:
        moved = [value for value in values if not value.is_laid_out(candidate.order)]
        return -numel(candidate.node.shape), sum(numel(value.node.shape) for value in moved)

    return min(values, key=cost).order


def _is(operand: Any, number: int) -> bool:
    return isinstance(operand, int | float) and operand == number


def _filled(node: Node, shape: Shape) -> Node:
    """``node`` broadcast to ``shape`` in memory."""
    graph, dtype = node.graph, node.dtype
    if node.shape == shape:
        return node
    is_number = node.op is CONSTANT and numel(node.shape) == 1 and not node.may_be_nonfinite
    if dtype == torch.float32 and is_number:
        fill = evaluate_array(node).item()
        return graph.add(aten.full.default, (shape, fill), shape, dtype, {"dtype": dtype})
    if dtype != torch.float32 or node.shape[-1] == shape[-1] != 1:
        return graph.add(aten.expand_copy.default, (node, shape), shape, dtype)
    # expand_copy goes element by element along a broadcast last axis.
    missing = [1 if have == want else want for have, want in zip(node.shape, shape, strict=True)]
    ones = graph.add(aten.full.default, (missing, 1.0), missing, dtype, {"dtype": dtype})
    return graph.add(aten.mul.Tensor, (node, ones), shape, dtype)


def _groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that a reshape maps onto each other, less those of size 1."""
    if 0 in old:
        return [
            ([i for i, n in enumerate(old) if n != 1], [i for i, n in enumerate(new) if n != 1])
        ]
    left, right = ([i for i, size in enumerate(shape) if size != 1] for shape in (old, new))
    groups = []
    while left:
        a, b = [left.pop(0)], [right.pop(0)]
        while (p := math.prod(old[i] for i in a)) != (q := math.prod(new[i] for i in b)):
            if left and (largest(p) <= largest(q) or not right):
                a.append(left.pop(0))
            else:
                b.append(right.pop(0))
        groups.append((a, b))
    return groups
