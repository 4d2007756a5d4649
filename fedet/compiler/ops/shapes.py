"""Operators that make, rearrange, cut and join tensors."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from fedet.compiler.ir.frozen import Stored
from fedet.compiler.ir.graph import Graph, aten
from fedet.compiler.ir.sizes import Narrowed, Shape, apply, is_static, largest, spread
from fedet.compiler.ir.value import Value, common_order
from fedet.compiler.ops.registry import Result, rule


def full(graph: Graph, shape: Shape, fill: Any, dtype: torch.dtype = torch.float32) -> Value:
    return Value.of(graph.scalar(fill, dtype, len(shape))).expand(*shape)


def cast(x: Value, dtype: torch.dtype) -> Value:
    if x.dtype == dtype:
        return x
    node = x.graph.add(aten._to_copy.default, (x.node,), x.node.shape, dtype, {"dtype": dtype})
    return Value(node, x.order, x.shape)


def with_size(shape: Shape, axis: int, size: Any) -> Shape:
    return (*shape[:axis], size, *shape[axis:][1:])


def narrow(
    x: Value, axis: int, start: Any, length: Any, step: int = 1, *, shared: bool = True
) -> Value:
    axis %= x.ndim
    shape, at = with_size(x.shape, axis, length), x.order.index(axis)
    if shape == x.shape or x.node.shape[at] == 1:
        return Value(x.node, x.order, shape)
    is_rows = (at, step) == (0, 1) and length and is_static((start, length))
    if is_rows and (stored := Stored.of(x.node)):
        return Value(stored.rows(start, length).weight(), x.order, shape)
    args = (x.node, at, start, start + (length - 1) * step + 1, step)
    node = x.graph.add(
        aten.slice_copy.Tensor, args, with_size(x.node.shape, at, length), x.dtype, shared=shared
    )
    return Value(node, x.order, shape)


def concat(parts: Sequence[Value], axis: int) -> Value:
    parts = [part for part in parts if 0 not in part.shape] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    order = common_order(parts)
    at = order.index(axis % parts[0].ndim)
    nodes = [part.dense(order) for part in parts]
    shape = with_size(nodes[0].shape, at, sum(node.shape[at] for node in nodes))
    return Value.of(nodes[0].graph.add(aten.cat.default, (nodes, at), shape, nodes[0].dtype), order)


def pad(x: Value, axis: int, before: Any, after: Any, fill: Any = 0) -> Value:
    sides = [full(x.graph, with_size(x.shape, axis, n), fill, x.dtype) for n in (before, after)]
    return concat([sides[0], Value.of(x.dense(x.order), x.order), sides[1]], axis)


def embed(base: Value, part: Value, axis: int, start: Any, step: int = 1) -> Value:
    """``base`` with ``part`` written over a slice."""
    axis %= base.ndim
    end = start + (part.shape[axis] - 1) * step + 1
    if step == 1:
        tail = narrow(base, axis, end, base.shape[axis] - end)
        return concat([narrow(base, axis, 0, start), part, tail], axis)
    nodes = base.dense(part.order), part.dense(part.order)
    args = (*nodes, part.order.index(axis), start, end, step)
    node = base.graph.add(aten.slice_scatter.default, args, nodes[0].shape, base.dtype)
    return Value.of(node, part.order)


def merged(x: Value, axis: int, *, swap: bool) -> Value:
    """``x`` with ``axis`` and the next as one, of which the next is the outer part if ``swap``."""
    x = x.transpose(axis, axis + 1) if swap else x
    return x.reshape(*x.shape[:axis], math.prod(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])


def split(x: Value, axis: int, sizes: Shape, *, swap: bool) -> Value:
    """The inverse of `merged`."""
    x = x.reshape(*x.shape[:axis], *sizes[:: -1 if swap else 1], *x.shape[axis + 1 :])
    return x.transpose(axis, axis + 1) if swap else x


def _position(index: Any, size: Any) -> Any:
    return apply(lambda i, n: min(max(i + n if i < 0 else i, 0), n), index or 0, size)


@rule(aten.view.default, aten._unsafe_view, aten.squeeze, aten.unsqueeze, aten._reshape_alias)
def _reshape(out: Result, x: Value, *_: Any) -> Value:
    return x.reshape(*out.shape)


@rule(aten.clone, aten.alias, aten.detach, aten.lift_fresh, aten.lift_fresh_copy, aten.expand)
def _same(out: Result, x: Value, *_: Any, **__: Any) -> Value:
    return cast(x, out.dtype).expand(*out.shape)


@rule(aten.copy.default)
def _copy(out: Result, _: Value, source: Value, *__: Any) -> Value:
    return _same(out, source)


@rule(aten.permute)
def _permute(_: Result, x: Value, axes: list[int]) -> Value:
    return x.permute(*(axis % x.ndim for axis in axes))


@rule(aten.transpose.int, aten.t)
def _transpose(_: Result, x: Value, first: int = 0, second: int = -1) -> Value:
    return x.transpose(first, second)


@rule(aten.slice.Tensor)
def _slice(
    out: Result, x: Value, axis: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Value:
    # PyTorch reasons as if a batch had two rows or more, so that x[:2] would always have two.
    length = apply(lambda n, a, b: len(range(n)[a:b:step]), x.shape[axis], start, end)
    if length != out.shape[axis]:
        sizes = out.graph.sizes
        holds = spread(apply(operator.eq, length, out.shape[axis]), len(sizes))
        raise Narrowed(tuple(itertools.compress(sizes, holds)))
    return narrow(x, axis, _position(start, x.shape[axis]), length, step)


@rule(aten.select.int)
def _select(out: Result, x: Value, axis: int, index: Any) -> Value:
    return narrow(x, axis, _position(index, x.shape[axis]), 1).reshape(*out.shape)


@rule(aten.unbind.int)
def _unbind(out: Result, x: Value, axis: int = 0) -> list[Value]:
    axis %= x.ndim
    order = [axis, *(i for i in x.order if i != axis)]  # So that each part is one run of memory.
    x = Value(x.compact.dense(order), tuple(order), x.shape)
    return [_select(out, x, axis, i) for i in range(x.shape[axis])]


@rule(aten.split_with_sizes, aten.unsafe_split_with_sizes)
def _split_with_sizes(_: Result, x: Value, sizes: list[Any], axis: int = 0) -> list[Value]:
    starts = itertools.accumulate(sizes, initial=0)
    return [narrow(x, axis, start, size) for start, size in zip(starts, sizes, strict=False)]


@rule(aten.split.Tensor, aten.unsafe_split.Tensor)
def _split(out: Result, x: Value, size: Any, axis: int = 0) -> list[Value]:
    whole = (largest(x.shape[axis]) - 1) // largest(size)
    return _split_with_sizes(out, x, [size] * whole + [x.shape[axis] - size * whole], axis)


@rule(aten.cat.default)
def _cat(out: Result, parts: list[Value], axis: int = 0) -> Value:
    return concat([cast(part, out.dtype) for part in parts], axis)


@rule(aten.stack.default)
def _stack(out: Result, parts: list[Value], axis: int = 0) -> Value:
    axis %= len(out.shape)
    order = [axis, *(i + (i >= axis) for i in common_order(parts))]
    layers = [cast(part, out.dtype).reshape(*with_size(out.shape, axis, 1)) for part in parts]
    return concat([Value.of(layer.dense(order), order) for layer in layers], axis)


@rule(aten.slice_scatter.default)
def _slice_scatter(
    _: Result, base: Value, part: Value, axis: int = 0, start: Any = None, __: Any = None,
    step: int = 1,
) -> Value:  # fmt: skip
    return embed(base, cast(part, base.dtype), axis, _position(start, base.shape[axis]), step)


@rule(aten.select_scatter.default)
def _select_scatter(out: Result, base: Value, part: Value, axis: int, index: Any) -> Value:
    return _slice_scatter(out, base, part.reshape(*with_size(out.shape, axis, 1)), axis, index)


@rule(aten.constant_pad_nd.default)
def _constant_pad(_: Result, x: Value, widths: list[Any], fill: Any = 0) -> Value:
    for axis, before, after in zip(range(x.ndim)[::-1], widths[::2], widths[1::2], strict=False):
        cuts = [apply(lambda n: max(-n, 0), width) for width in (before, after)]
        x = narrow(x, axis, cuts[0], x.shape[axis] - cuts[0] - cuts[1])
        x = pad(x, axis, before + cuts[0], after + cuts[1], fill)
    return x


@rule(aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided)
@rule(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero.default, aten.empty_permuted)
def _zeros(out: Result, *_: Any, **__: Any) -> Value:
    return full(out.graph, out.shape, 0, out.dtype)


@rule(aten.ones, aten.ones_like, aten.new_ones)
def _ones(out: Result, *_: Any, **__: Any) -> Value:
    return full(out.graph, out.shape, 1, out.dtype)


@rule(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor, aten.fill)
def _full(out: Result, *args: Any, **_: Any) -> Value:
    if isinstance(args[-1], Value):
        return _same(out, args[-1])
    return full(out.graph, out.shape, args[-1], out.dtype)
