"""Reductions. Sums and means run over whichever axes of memory hold the reduced ones."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch

from fedet.compiler.ir.graph import Node, aten
from fedet.compiler.ir.sizes import Size, largest, numel, spread
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.registry import Result, decomposes, replaces, rule
from fedet.compiler.ops.shapes import cast, full

# XNNPACK only offers a mean. Smaller sums, such as counts, stay exact on ExecuTorch's kernel.
_SMALL = 256
_LANES = 64


def total(x: Value, axes: Iterable[int], *, average: bool = False) -> Value:
    """The sum or mean over ``axes``, which stay at size 1."""
    reduced = {axis % x.ndim for axis in axes} if x.ndim else set()
    shape = tuple(1 if i in reduced else size for i, size in enumerate(x.shape))
    count = math.prod(x.shape[i] for i in reduced)
    repeats = math.prod(x.shape[i] for i in reduced if x.compact.shape[i] == 1)
    node, stored = x.node, list(x.node.shape)
    exact = x.dtype != torch.float32 or (numel(node.shape) <= _SMALL and not average)
    real = [i for i, size in enumerate(stored) if size != 1]
    for is_reduced, group in itertools.groupby(real, key=lambda i: x.order[i] in reduced):
        if is_reduced:
            run = list(group)
            before, after = math.prod(stored[: run[0]]), math.prod(stored[run[-1] + 1 :])
            grid = before, math.prod(stored[i] for i in run), after
            node = _middle(aten.sum.dim_IntList, node, *grid) if exact else _mean(node, *grid)
            stored = [1 if i in run else size for i, size in enumerate(stored)]
    result = Value.of(node)
    if exact:
        result = result * repeats / (count if average else 1)
    elif not average:
        result *= count
    return Value(x.graph.view(result.node, stored), x.order, shape)


def _middle(op: Any, node: Node, before: Size, length: Size, after: Size) -> Node:
    grid = node.graph.view(node, (before, length, 1, after))
    return node.graph.add(op, (grid, [1, 2], True), (before, 1, 1, after), node.dtype)


def _mean(node: Node, before: Size, length: Size, after: Size) -> Node:
    """XNNPACK vectorises across ``after``. Without one, fold the axis, and end in a product."""
    graph = node.graph
    if after != 1:
        return _middle(aten.mean.dim, node, before, length, after)
    common = math.gcd(*spread(length, 1))
    folds = max(n for n in range(1, largest(length) // _LANES + 2) if common % n == 0)
    if folds > 2:
        length //= folds
        node = _middle(aten.mean.dim, node, before, folds, length)
    weights = full(graph, (length, 1), 1 / length).dense()
    rows = graph.view(node, (before, length))
    return graph.add(aten.mm.default, (rows, weights), (before, 1), node.dtype)


@rule(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
def _reduce(out: Result, x: Value, axes: list[int] | None = None, *_: Any, **__: Any) -> Value:
    if 0 in x.shape:
        return NotImplemented
    average = out.op.overloadpacket is aten.mean
    return total(cast(x, out.dtype), axes or range(x.ndim), average=average).reshape(*out.shape)


@replaces(torch.cumprod, torch.Tensor.cumprod)
def _running_product(_: Any, input: torch.Tensor, dim: int, dtype: Any = None) -> torch.Tensor:
    """Each pass doubles the run of factors that an element holds."""
    x, run = input.to(dtype or torch.result_type(input, 1)).movedim(dim, 0), 1
    while run < x.shape[0]:
        x, run = torch.cat([x[:run], x[run:] * x[:-run]]), 2 * run
    return x.movedim(0, dim)


@replaces(torch.prod, torch.Tensor.prod)
def _product(
    _: Any, input: torch.Tensor, dim: int | None = None, keepdim: bool = False, **options: Any
) -> torch.Tensor:
    if dim is None:
        input, dim = input.flatten(), 0
    last = _running_product(None, input, dim, **options).select(dim, -1)
    return last.unsqueeze(dim) if keepdim else last


@replaces(torch.cdist)
def _distances(_: Any, x1: torch.Tensor, x2: torch.Tensor, p: float = 2.0, **__: Any) -> Any:
    return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)


@decomposes(aten.sort.default)
def _sort(x: torch.Tensor, axis: int = -1, descending: bool = False) -> Any:
    return x.topk(x.shape[axis], axis, largest=descending)


@rule(aten.var.correction, aten.var_mean.correction)
def _variance(
    out: Result, x: Value, axes: list[int] | None = None, *, correction: Any = None, **_: Any
) -> Any:
    reduced = axes or range(x.ndim)
    mean = total(x, reduced, average=True)
    freedom = math.prod(x.shape[i] for i in reduced) - (1 if correction is None else correction)
    variance = (total((x - mean) * (x - mean), reduced) / freedom).reshape(*out.shape)
    return variance if out.op is aten.var.correction else (variance, mean.reshape(*out.shape))
