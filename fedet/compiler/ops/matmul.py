"""Matrix products, turned whichever way moves the least data."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fedet.compiler.ir.frozen import Stored
from fedet.compiler.ir.graph import INPUT, aten
from fedet.compiler.ir.panels import PANEL, paid_columns
from fedet.compiler.ir.sizes import is_static, largest, numel, spread
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.reductions import LONG, total
from fedet.compiler.ops.registry import Result, replaces, rule
from fedet.compiler.ops.shapes import concat, full, narrow

# XNNPACK reads the left operand in place, row by row. It copies the right one, stored either way
# round, into panels of columns on every call. Costs are in cycles an element.
_PACK, _TRANSPOSE, _MULTIPLY = 0.6, 1.0, 1 / 22
_REUSED = 4
"""An operand of this many products, such as a recurrent weight, is worth transposing once."""
_BLOCK, _MOST_BLOCKS = 1024, 128
_TILE = 2**20
"""The most weights in one product, which XNNPACK may have to widen and pack."""


def matmul(a: Value, b: Value, *, any_layout: bool = False) -> Value:
    """``a @ b`` for two matrices, or two stacks of them.

    Computing the transpose instead is charged for turning it back, unless ``any_layout``.
    """
    a.graph.products.update((a.node, b.node))
    size = numel((*a.shape[:-1], b.shape[-1]))
    if _cost(b.transpose(), a.transpose()) + (not any_layout) * _TRANSPOSE * size < _cost(a, b):
        return product_of(b.transpose(), a.transpose()).transpose()
    return product_of(a, b)


def _cost(a: Value, b: Value) -> float:
    order = range(a.ndim)
    panels = numel(b.shape[:-1]) * paid_columns(largest(b.shape[-1]), stacked=b.ndim > 2)
    cost = panels * (_PACK + _MULTIPLY * largest(a.shape[-2]))
    if not a.is_laid_out(order) and a.graph.products[a.node] < _REUSED:
        cost += _TRANSPOSE * numel(a.shape)
    if not (b.is_laid_out(order) or b.transpose().is_laid_out(order)):
        cost += _TRANSPOSE * numel(b.shape)
    return cost


def product_of(a: Value, b: Value) -> Value:
    """``a @ b`` as it stands, with the result in its own order."""
    order = range(b.ndim)
    if not b.is_laid_out(order) and b.order[-1] == b.ndim - 2:
        # Leave a plain transpose as the last step, which the backend folds into the product.
        b = Value.of(b.transpose().dense()).transpose()
    op = aten.mm.default if a.ndim == 2 else aten.bmm.default
    return Value.of(a.graph.add(op, (a.dense(), b.dense()), (*a.shape[:-1], b.shape[-1]), a.dtype))


@replaces(torch.bilinear)
def _bilinear(_: Any, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2)
    return torch.nn.functional.linear(product, weight.flatten(1), bias)


@rule(aten.mm.default, aten.bmm.default)
def _mm(out: Result, a: Value, b: Value) -> Value:
    if 0 in a.shape or 0 in b.shape:
        return full(out.graph, out.shape, 0, out.dtype)
    if _is_stored(b):
        return _by_stored(a, b)
    if _is_stored(a):
        return _by_stored(b.transpose(), a.transpose()).transpose()
    if _is_huge(b) and not _is_packable(b):
        return _in_tiles(a, b)
    if _is_huge(a) and not _is_packable(a):
        return _in_tiles(b.transpose(), a.transpose()).transpose()
    if largest(a.shape[-1]) > LONG and out.dtype == torch.float32:
        return _in_blocks(a, b)
    if _is_packable(b) and not a.node.known:
        return _by_packed(a, b)
    if _is_packable(a) and not b.node.known:
        return _by_packed(b.transpose(), a.transpose()).transpose()
    return a * b if a.shape[-1] == 1 else matmul(a, b)


def _is_packable(x: Value) -> bool:
    return x.node in x.graph.packable and x.ndim == 2 and min(x.node.shape) > 1


def _by_packed(x: Value, weight: Value) -> Value:
    return product_of(x, Value.of(x.graph.packed(weight.node), weight.order))


def _is_stored(x: Value) -> bool:
    """Whether ``x`` is a mapped matrix, either way round, or a stack that only repeats one."""
    stored, sizes = Stored.of(x.node.base), x.compact.shape
    as_stored = tuple(x.shape[axis] for axis in x.order if axis >= x.ndim - 2)
    return bool(stored) and x.node.base.shape == as_stored and sizes[-2:] == x.shape[-2:]


def _by_stored(x: Value, weight: Value) -> Value:
    """``x @ weight``, a tile of the stored rows at a time. The scales go on the activations."""
    if x.ndim == 3:
        rows = x.reshape(x.shape[0] * x.shape[1], x.shape[2])
        product = _by_stored(rows, weight.compact.reshape(*weight.shape[1:]))
        return product.reshape(*x.shape[:2], weight.shape[2])
    stored = Stored.of(weight.node.base)
    assert stored is not None
    scale = Value.of(stored.scale, weight.order) if stored.scale else None
    if scale and scale.shape[0] > 1:
        x, scale = x * scale.transpose(), None
    product = _in_tiles(
        x, weight, lambda *rows: Value.of(stored.rows(*rows).unscaled(), weight.order)
    )
    return product * scale if scale else product


def _is_huge(x: Value) -> bool:
    """Whether ``x`` is a weight, either way round, whose packed copy would take much memory."""
    is_whole = x.ndim == 2 and x.node.base.op is INPUT and x.compact.shape == x.shape
    return is_whole and is_static(x.shape) and numel(x.shape) > 4 * _TILE


def _in_tiles(x: Value, weight: Value, rows: Callable[[int, int], Value] | None = None) -> Value:
    """``x @ weight``, with so many of its stored ``rows`` at a time that they stay in the cache."""
    axis = weight.order[0]
    height, width = weight.shape[axis], weight.shape[1 - axis]
    is_summed = axis == 0  # Whether the stored rows run along the axis that is summed.
    size = _TILE if rows else _TILE // 2  # A slice is a copy, which needs room in the cache too.
    most = max(min(size // width, LONG if is_summed else height), 1)
    step = min(-(-math.ceil(height / math.ceil(height / most)) // PANEL) * PANEL, most)
    parts: list[Value] = []
    for start in range(0, height, step):
        count = min(step, height - start)
        tile = rows(start, count) if rows else narrow(weight, axis, start, count, shared=False)
        if is_summed:
            parts = [sum(parts, matmul(narrow(x, 1, start, count, shared=False), tile))]
        else:
            parts.append(_in_blocks(x, tile) if width > 2 * LONG else matmul(x, tile))
    return concat(parts, 1)


def _in_blocks(a: Value, b: Value) -> Value:
    """``a @ b`` as a sum of shorter products, since XNNPACK adds up each in one run."""
    length = a.shape[-1]
    count = min(math.ceil(largest(length) / _BLOCK), _MOST_BLOCKS)
    if is_static((length,)):
        edges = [length * i // count for i in range(count + 1)]
        parts = (
            matmul(*(narrow(x, i, start, end - start, shared=False) for x, i in ((a, -1), (b, -2))))
            for start, end in itertools.pairwise(edges)
        )
        return sum(parts, next(parts))
    # The axis grows with the batch, so the blocks must divide it at every size.
    common = math.gcd(*spread(length, 1))
    count = max(n for n in range(1, count + 1) if common % n == 0)
    stack, rows, columns = math.prod(a.shape[:-2]), a.shape[-2], b.shape[-1]
    left = a.reshape(stack, rows, count, length // count).transpose(1, 2)
    parts_at_once = matmul(
        left.reshape(stack * count, rows, length // count),
        b.reshape(stack * count, length // count, columns),
    )
    summed = total(parts_at_once.reshape(stack, count, rows, columns), [1])
    return summed.reshape(*a.shape[:-1], columns)


@rule(aten.addmm.default, aten.baddbmm.default)
def _addmm(out: Result, bias: Value, a: Value, b: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    product = _mm(out, a, b) * alpha
    is_row = beta == 1 and bias.shape == out.shape[1:]
    # XNNPACK packs a bias with its weight, or else neither of them.
    is_packed = _is_packable(b) and not a.node.known
    fuses = is_row and (bias.node.known or not is_packed)
    if fuses:
        return with_bias(product, bias, packed=is_packed)
    return product + bias * beta if beta != 0 else product


def with_bias(product: Value, bias: Value, *, packed: bool = False) -> Value:
    """``product`` plus a row, which XNNPACK adds as it multiplies if it can."""
    node, graph = product.node, product.graph
    if node.op is not aten.mm.default or product.order != (0, 1):
        return product + bias
    args = graph.packed(bias.dense()) if packed else bias.dense(), *node.args
    return Value.of(graph.add(aten.addmm.default, args, node.shape, node.dtype))
