"""Gathering and scattering along one axis, and the embeddings that are built on them."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from fedet.compiler.internals import real_tensors
from fedet.compiler.ir.frozen import Stored
from fedet.compiler.ir.graph import INPUT, Graph, aten, evaluate_array
from fedet.compiler.ir.sizes import is_static
from fedet.compiler.ir.value import Value, pointwise
from fedet.compiler.ops.fallback import call_kernel
from fedet.compiler.ops.matmul import matmul
from fedet.compiler.ops.precision import widened
from fedet.compiler.ops.reductions import total
from fedet.compiler.ops.registry import Result, replaces, rule
from fedet.compiler.ops.shapes import cast, full, narrow, pad, with_size

_ONE_HOT_ROWS = 256
"""Up to this many rows, a matrix product accumulates faster than the scatter kernel."""


def table(graph: Graph, array: np.ndarray) -> Value:
    """A constant. Integers become indices, and all else float32."""
    dtype = np.int32 if array.dtype.kind in "iu" else np.float32
    with real_tensors():
        return Value.of(graph.constant(torch.from_numpy(np.array(array, dtype, order="C"))))


def take(x: Value, axis: int, index: Value | np.ndarray, *, shared: bool = True) -> Value:
    """The slices of ``x`` at a flat ``index``. Fast when each is a long run of memory."""
    if isinstance(index, np.ndarray):
        if np.array_equal(index, np.arange(index[0], index[0] + len(index))):
            return narrow(x, axis, int(index[0]), len(index), shared=shared)
        index = table(x.graph, index)
    node, at = x.dense(x.order), x.order.index(axis)
    if at == 0 and (stored := Stored.of(node)) and stored.scale:  # Widen only the rows in use.
        values, scale = (Value.of(part, x.order) for part in (stored.values, stored.scale))
        scale = take(scale, axis, index) if scale.shape[axis] > 1 else scale
        return cast(take(values, axis, index), x.dtype) * scale
    shape = with_size(node.shape, at, index.shape[0])
    args = (node, at, index.dense())
    return Value.of(
        x.graph.add(aten.index_select.default, args, shape, x.dtype, shared=shared), x.order
    )


def zero_extended(x: Value, axis: int, index: np.ndarray) -> tuple[Value, np.ndarray]:
    """``x`` and ``index``, changed so that an entry of -1 takes a slice of zeros."""
    if index.min() >= 0:
        return x, index
    return pad(x, axis, 0, 1), np.where(index < 0, x.shape[axis], index)


def invert(index: np.ndarray, size: int) -> np.ndarray:
    """Column ``j`` lists the positions where the flat ``index`` equals ``j``, filled up with -1."""
    positions = np.flatnonzero(index >= 0)
    positions = positions[np.argsort(index[positions], kind="stable")]
    targets = index[positions]
    depth = np.arange(len(targets)) - np.searchsorted(targets, targets)
    inverse = np.full((depth.max(initial=0) + 1, size), -1)
    inverse[depth, targets] = positions
    return inverse


def spread(x: Value, axis: int, index: np.ndarray, size: int) -> Value:
    """The transpose of `take`: slice ``i`` of ``x`` is added to slice ``index[i]`` of zeros."""
    x, inverse = zero_extended(x, axis, invert(index, size))
    layers = take(x, axis, inverse.reshape(-1))
    layers = layers.reshape(*x.shape[:axis], *inverse.shape, *x.shape[axis + 1 :])
    return total(layers, [axis]).reshape(*with_size(x.shape, axis, size))


def note_limit(index: Value, limit: Any, ignore: int | None = None) -> None:
    """If ``index`` is a whole input, have the trainer check its range before each step."""
    if name := _note_extent(index, limit):
        earlier, _ = index.graph.limits.get(name, (limit, ignore))
        if limit <= earlier:
            index.graph.limits[name] = limit, ignore


def _note_extent(index: Value, length: Any) -> str | None:
    """The name of the input that ``index`` holds, if it does, and ``length`` is fixed."""
    node = index.node.base
    while node.op in (aten.permute_copy.default, aten._to_copy.default):
        if node.args[0].dtype.is_floating_point:
            return None
        node = node.args[0].base
    if node.op is not INPUT or not is_static((length,)):
        return None
    node.graph.extents[node.args[0]] = length
    return node.args[0]


def _flat(index: Value) -> Value:
    return index.reshape(math.prod(index.shape))


@rule(aten.index_select.default)
def _index_select(out: Result, x: Value, axis: int, index: Value) -> Value:
    if not x.ndim:
        return NotImplemented
    note_limit(index, x.shape[axis])
    return take(x, axis % x.ndim, _flat(index))


@rule(aten.gather.default, aten.scatter.value, aten.scatter.src, aten.scatter_add.default)
def _along_axis(out: Result, x: Value, axis: int, index: Value, *rest: Any, **options: Any) -> Any:
    if x.ndim:
        note_limit(index, x.shape[axis])
    return call_kernel(out.op, [out], [x, axis, cast(index, torch.int64), *rest], options)


@rule(aten.index.Tensor)
def _index(_: Result, x: Value, indices: list[Value | None]) -> Any:
    for length, index in zip(x.shape, indices, strict=False):
        if index is not None:
            _note_extent(index, length)
    return NotImplemented


@rule(aten.index_add.default)
def _index_add(
    out: Result, base: Value, axis: int, index: Value, x: Value, alpha: Any = 1
) -> Value:
    if not x.ndim:
        return _index_add(out, base.reshape(1), 0, index, x.reshape(1), alpha).reshape()
    axis %= x.ndim
    size = base.shape[axis]
    if index.node.known and is_static((size, *index.shape)):
        positions = evaluate_array(_flat(index).dense())
        if np.bincount(positions).max() * size <= 16 * len(positions):
            return base + spread(x, axis, positions, size) * alpha
    along = _flat(cast(index, torch.int64)).reshape(*with_size((1,) * x.ndim, axis, x.shape[axis]))
    args = (base.dense(), axis, along.expand(*x.shape).dense(), (x * alpha).dense())
    return Value.of(x.graph.add(aten.scatter_add.default, args, base.shape, x.dtype))


@rule(aten.embedding.default)
def _embedding(out: Result, weight: Value, index: Value, *_: Any) -> Value:
    note_limit(index, weight.shape[0])
    return take(Value.of(weight.dense()), 0, _flat(index)).reshape(*out.shape)


@rule(aten.embedding_dense_backward.default)
def _embedding_backward(
    out: Result, grad: Value, index: Value, rows: int, padding: int, by_frequency: bool
) -> Value:
    if by_frequency:
        return NotImplemented
    order = [axis for axis in grad.order if axis != index.ndim]  # Any order of tokens will do.
    grad, index = grad.permute(*order, index.ndim), _flat(index.permute(*order))
    grad = grad.reshape(index.shape[0], out.shape[1])
    if rows > _ONE_HOT_ROWS:
        if padding >= 0:
            counts = pointwise(aten.ne.Tensor, index, padding, dtype=torch.bool)
            grad = grad * cast(counts, grad.dtype).reshape(index.shape[0], 1)
        return _index_add(out, full(out.graph, out.shape, 0, grad.dtype), 0, index, grad)
    chosen = one_hot(index, rows).transpose()
    if padding >= 0:
        chosen = chosen * table(out.graph, np.arange(rows)[:, None] != padding)
    return matmul(cast(chosen, grad.dtype), grad)


def one_hot(index: Value, classes: int) -> Value:
    """A float for each class, on a new last axis. An index out of range gives all zeros."""
    column = cast(index, torch.float32).reshape(*index.shape, 1)
    options = {"dtype": torch.float32}
    steps = index.graph.add(aten.arange.default, (classes,), (classes,), torch.float32, options)
    distance = pointwise(aten.abs.default, column - Value.of(steps))
    return pointwise(aten.clamp.default, 1 - distance, extra=(0, None))


@replaces(torch.Tensor.fill_diagonal_)
def _fill_diagonal(original: Any, x: torch.Tensor, fill_value: Any, wrap: bool = False) -> Any:
    if x.dim() != 2 or wrap:
        return original(x, fill_value, wrap)
    return x.masked_fill_(torch.arange(x.shape[0])[:, None] == torch.arange(x.shape[1]), fill_value)


@replaces(functional.one_hot)
def _checked_one_hot(original: Any, input: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
    """A trace of the original has no range check. A look-up has one."""
    if num_classes < 0:
        raise NotImplementedError("one_hot takes its width from the data, so give num_classes")
    input = torch.arange(num_classes).index_select(0, input.flatten()).view(input.shape)
    return original(input, num_classes)


@replaces(functional.embedding)
def _dense_embedding(original: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    return original(*args[:6], **{**kwargs, "sparse": False})


@replaces(functional.embedding_bag)
def _embedding_bag(
    _: Any,
    input: torch.Tensor,
    weight: torch.Tensor,
    offsets: torch.Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> torch.Tensor:
    """An embedding, then a reduction over the members of each bag."""
    rows = functional.embedding(input, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq)
    rows = widened(rows)
    if per_sample_weights is not None:
        rows = rows * per_sample_weights[..., None]
    member = torch.ones_like(input, dtype=torch.bool)
    if padding_idx is not None:
        member = input != padding_idx % weight.shape[0]
    if input.dim() == 1 and offsets is not None:
        if not include_last_offset:
            offsets = torch.cat([offsets, offsets.new_full((1,), input.shape[0])])
        position = torch.arange(input.shape[0])
        member = member & (position >= offsets[:-1, None]) & (position < offsets[1:, None])
    member = member[..., None]
    if mode == "max":
        peak = torch.where(member, rows, torch.finfo(rows.dtype).min).max(1).values
        return torch.where(member.any(1), peak, 0).to(weight.dtype)
    weights = member.to(rows.dtype)
    summed = (rows * weights).sum(1)
    return (summed if mode == "sum" else summed / weights.sum(1).clamp(min=1)).to(weight.dtype)
