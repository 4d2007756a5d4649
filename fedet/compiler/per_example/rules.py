"""What each operator of one example's step does to a batch. Pointwise ones need no rule."""

import math
from typing import Any

import torch

from fedet.compiler.ir.graph import Node, aten, substitute
from fedet.compiler.ir.sizes import numel
from fedet.compiler.ir.value import Value, pointwise, results_of
from fedet.compiler.ops.indexing import one_hot, take
from fedet.compiler.ops.masks import indicator
from fedet.compiler.ops.reductions import total
from fedet.compiler.ops.registry import by_rule
from fedet.compiler.ops.shapes import cast, concat, merged, narrow, split, with_size
from fedet.compiler.per_example.vmap import batch_rule, for_each, is_swapped, rows_of, shared


def _axis(x: Value, axis: int) -> int:
    """Where an axis of one example's tensor is in ``x``."""
    if x.ndim == 1:
        raise NotImplementedError("an axis of a scalar")
    return axis % (x.ndim - 1) + 1


def _ranked(x: Value, rank: int) -> Value:
    """``x`` as broadcasting would see it beside a tensor with ``rank`` axes for each example."""
    return x.reshape(x.shape[0], *(1,) * (rank + 1 - x.ndim), *x.shape[1:])


@batch_rule(aten.permute_copy.default)
def _permute(_: Node, x: Value, axes: list[int]) -> Value:
    return x.permute(0, *(_axis(x, axis) for axis in axes))


@batch_rule(aten.expand_copy.default)
def _expand(node: Node, x: Value, *_: Any, **__: Any) -> Value:
    return _ranked(x, len(node.shape)).expand(x.shape[0], *node.shape)


@batch_rule(aten.slice_copy.Tensor)
def _slice(node: Node, x: Value, axis: int, start: int, _: int, step: int) -> Value:
    return narrow(x, axis + 1, start, node.shape[axis], step)


@batch_rule(aten.cat.default)
def _cat(_: Node, parts: list[Value], axis: int) -> Value:
    return concat([for_each(part, rows_of(*parts)) for part in parts], axis + 1)


@batch_rule(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim, whole=True)
def _reduce(node: Node, x: Value, axes: list[int] | None = None, *_: Any, **__: Any) -> Value:
    reduced = [_axis(x, axis) for axis in axes or range(x.ndim - 1) if x.ndim > 1]
    average = node.op.overloadpacket is aten.mean
    return total(cast(x, node.dtype), reduced, average=average).reshape(x.shape[0], *node.shape)


@batch_rule(aten._softmax.default, aten._log_softmax.default)
def _softmax(node: Node, x: Value, axis: int, _: bool) -> Value:
    axis = _axis(x, axis)
    order = [*(i for i in x.order if i != axis), axis]
    scores = x.dense(order)
    scores = x.graph.view(scores, (math.prod(scores.shape[:-1]), scores.shape[-1]))
    result = x.graph.add(node.op, (scores, 1, False), scores.shape, x.dtype)
    result.may_be_nonfinite = node.may_be_nonfinite
    return Value.of(x.graph.view(result, [x.shape[i] for i in order]), order)


def product(a: Value, b: Value) -> Value:
    """``a @ b`` for each example: (rows, m, k) by (rows, k, n), or stacks of them."""
    if a.ndim == 3:
        result = product(_ranked(a, 3), _ranked(b, 3))
        return result.reshape(result.shape[0], *result.shape[2:])
    if a.shape[0] == 1 != b.shape[0]:
        return product(b.transpose(), a.transpose()).transpose()
    if b.shape[0] != 1:  # The examples join the stack.
        swap = is_swapped(max(a, b, key=lambda x: numel(x.shape)), 0)
        result = _multiplied(merged(a, 0, swap=swap), merged(b, 0, swap=swap))
        return split(result, 0, a.shape[:2], swap=swap)
    a = a.transpose(0, 1)  # The examples join the rows of the left matrix.
    swap = is_swapped(a, 1)
    result = _multiplied(merged(a, 1, swap=swap), shared(b))
    return split(result, 1, a.shape[1:3], swap=swap).transpose(0, 1)


def _multiplied(a: Value, b: Value) -> Value:
    shape = (*a.shape[:2], b.shape[2])
    if shape[0] == 1:
        return by_rule(aten.mm.default, shape[1:], shared(a), shared(b)).reshape(*shape)
    return by_rule(aten.bmm.default, shape, a, b)


@batch_rule(aten.mm.default, aten.bmm.default, whole=True)
def _product(_: Node, a: Value, b: Value) -> Value:
    return product(a, b)


@batch_rule(aten.addmm.default, aten.baddbmm.default, whole=True)
def _addmm(node: Node, bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    if a.ndim == 3 and rows_of(bias, b) == 1 and bias.ndim == 2:
        swap = is_swapped(a, 0)
        left = merged(a, 0, swap=swap)
        shape = left.shape[0], b.shape[2]
        result = by_rule(node.op, shape, shared(bias), left, shared(b), beta, alpha)
        return split(result, 0, a.shape[:2], swap=swap)
    result = product(a, b) * alpha
    return result + _ranked(bias, len(node.shape)) * beta if beta != 0 else result


@batch_rule(aten.max_pool2d_with_indices.default, aten.adaptive_max_pool2d.default, whole=True)
@batch_rule(aten.max_pool3d_with_indices.default, aten.adaptive_max_pool3d.default, whole=True)
@batch_rule(aten.max_pool2d_with_indices_backward.default, whole=True)
@batch_rule(aten.max_pool3d_with_indices_backward.default, whole=True)
@batch_rule(aten.adaptive_max_pool2d_backward.default, whole=True)
@batch_rule(aten.adaptive_max_pool3d_backward.default, whole=True)
def _pool(node: Node, *args: Any) -> Any:
    rank = 5 if "3d" in node.op.__name__ else 4
    rows = rows_of(*(x for x in args if isinstance(x, Value)))
    images = substitute(args, lambda x: as_images(_ranked(x, rank), rows), Value)
    results = by_rule(node.op, (images[0].shape[0], *node.shape[1 - rank :]), *images)
    return substitute(results, lambda x: x.reshape(rows, *node.shape), Value)


def as_images(x: Value, rows: Any) -> Value:
    """(rows, images of one example, channels, *space), with the first two axes as one."""
    return merged(for_each(x, rows), 0, swap=False)


@batch_rule(aten.index_select.default)
def _index_select(node: Node, x: Value, axis: int, index: Value) -> Value:
    if index.shape[0] == 1:
        return take(x, axis + 1, shared(index), shared=False)
    if x.shape[0] == 1:
        taken = take(shared(x), axis, merged(index, 0, swap=False))
        others = [i for i in range(x.ndim) if i != axis]
        return split(taken, axis, index.shape, swap=False).permute(axis, *others)
    index = index.reshape(index.shape[0], *with_size((1,) * len(node.shape), axis, index.shape[1]))
    return gathered(x, axis + 1, index.expand(x.shape[0], *node.shape))


def gathered(x: Value, axis: int, index: Value) -> Value:
    args = x.dense(), axis, cast(index, torch.int64).dense()
    return Value.of(x.graph.add(aten.gather.default, args, index.shape, x.dtype))


def looked_up(grad: Value, index: Value, padding: int) -> tuple[Value, Value]:
    """An embedding's (rows, tokens) indices, and what each adds to its row of the gradient."""
    rows, tokens = rows_of(grad, index), math.prod(index.shape[1:])
    index = index.reshape(index.shape[0], tokens)
    grad = grad.reshape(grad.shape[0], tokens, grad.shape[-1])
    if padding >= 0:
        counts = pointwise(aten.ne.Scalar, index, extra=(padding,), dtype=torch.bool)
        grad *= indicator(counts).reshape(*index.shape, 1)
    return for_each(index, rows), for_each(grad, rows)


@batch_rule(aten.embedding_dense_backward.default, whole=True)
def _embedding_backward(
    _: Node, grad: Value, index: Value, size: int, padding: int, by_frequency: bool
) -> Value:
    if by_frequency:
        raise NotImplementedError("an embedding with scale_grad_by_freq")
    index, grad = looked_up(grad, index, padding)
    return product(one_hot(index, size).transpose(), grad)


@batch_rule(aten.gather.default, aten.scatter.value, aten.scatter.src, aten.scatter_add.default)
@batch_rule(aten.amax.default, aten.amin.default, aten.max.dim, aten.min.dim, aten.topk.default)
@batch_rule(aten.argmax.default, aten.argmin.default, aten.any.dim, aten.any.dims)
@batch_rule(aten.cumsum.default, aten.prod.dim_int, aten.flip.default, aten.slice_scatter.default)
def _along_axes(node: Node, *args: Any, **options: Any) -> Any:
    """A kernel that works along some axes, and treats the others alike."""
    x, arguments = args[0], node.op._schema.arguments
    place = next(i for i, argument in enumerate(arguments) if argument.name in ("dim", "dims"))
    omitted = (a for a in arguments[len(args) : 3] if not a.kwarg_only)
    given = [*args, *(options.pop(a.name, a.default_value) for a in omitted)]
    if isinstance(axes := given[place], int):
        given[place] = _axis(x, axes)
    elif "List" in str(arguments[place].type):
        given[place] = [_axis(x, axis) for axis in axes or range(x.ndim - 1)]
    else:  # All elements, as if they were in one row.
        given[0], given[place] = x.reshape(x.shape[0], math.prod(x.shape[1:])), 1
    return _kernel(node, node.op, given, options)


@batch_rule(aten.any.default, aten.max.default, aten.min.default)
def _of_all(node: Node, x: Value) -> Value:
    op = {aten.any.default: aten.any.dim, aten.max.default: aten.amax.default}
    axis = 1 if node.op is aten.any.default else [1]
    flat = x.reshape(x.shape[0], math.prod(x.shape[1:]))
    return _kernel(node, op.get(node.op, aten.amin.default), [flat, axis], {})


@batch_rule(aten.repeat.default)
def _repeat(node: Node, x: Value, counts: list[int]) -> Value:
    return _kernel(node, node.op, [_ranked(x, len(counts)), [1, *counts]], {})


def _kernel(node: Node, op: Any, args: list[Any], options: dict[str, Any]) -> Any:
    graph, rows = args[0].graph, rows_of(*(x for x in args if isinstance(x, Value)))
    args = substitute(args, lambda x: for_each(x, rows).dense(), Value)
    result = graph.add(op, args, (rows, *node.shape), node.dtype, options)
    if not node.results:
        return Value.of(result)
    return results_of(result, [((rows, *shape), dtype) for shape, dtype in node.results])


@batch_rule(aten.index.Tensor, aten.index_put.default)
def _index(node: Node, x: Value, indices: list[Value | None], *rest: Any) -> Value:
    """The example's number is one more index. With it in front, all indexed axes come first."""
    used = [i for i, index in enumerate(indices) if index is not None]
    tensors = [index for index in indices if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in tensors):
        raise NotImplementedError("a mask as an index")
    rows, rank = rows_of(x, *tensors, *rest[:1]), max(index.ndim for index in tensors) - 1
    options = {"dtype": torch.int64}
    numbers = x.graph.add(aten.arange.default, (rows,), (rows,), torch.int64, options)
    where = [_ranked(cast(i, torch.int64), rank).dense() for i in (Value.of(numbers), *tensors)]
    # PyTorch leaves the indexed axes in their place if they are neighbours.
    before = used[0] if used[-1] - used[0] < len(used) else 0
    count = x.ndim - 1 - len(used) + rank
    order = [*range(before, before + rank), *range(before), *range(before + rank, count)]
    axes = [0, *(i + 1 for i in used), *(i + 1 for i in range(x.ndim - 1) if i not in used)]
    source = for_each(x, rows).dense(axes)
    if rest:
        values = _ranked(rest[0], count).dense([0, *(i + 1 for i in order)])
        args = source, where, values, *rest[1:]
        return Value.of(x.graph.add(node.op, args, source.shape, x.dtype, node.kwargs), axes)
    shape = rows, *(node.shape[i] for i in order)
    result = x.graph.add(node.op, (source, where), shape, x.dtype)
    return Value.of(result, [0, *(i + 1 for i in order)])
