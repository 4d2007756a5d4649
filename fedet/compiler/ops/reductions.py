"""Reductions. Sums and means run over whichever axes of memory hold the reduced ones."""

import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch

from fedet.compiler.ir.graph import Node, Total, aten
from fedet.compiler.ir.sizes import Size, apply, is_static, largest, numel, spread
from fedet.compiler.ir.value import Value, pointwise
from fedet.compiler.ops.registry import Result, rule
from fedet.compiler.ops.shapes import cast, full, narrow, pad

LONG = 4096
"""The most terms that a product or a softmax adds up in one run, whose error grows with them."""
_RUN = 256
"""The same for a sum or a mean. Terms that are alike all round the same way, and normalisation
magnifies that by subtracting the mean from them."""
_SMALL = 256
"""Sums of up to this many elements go to ExecuTorch's kernel."""
_LANES, _WIDE = 64, 16


def total(x: Value, axes: Iterable[int], *, average: bool = False) -> Value:
    """The sum or mean over ``axes``, which stay at size 1.

    XNNPACK only offers a mean, which rounds even a count. So data that may hold whole numbers is
    multiplied by ones instead, which is exact and a little slower.
    """
    reduced = {axis % x.ndim for axis in axes} if x.ndim else set()
    shape = tuple(1 if i in reduced else size for i, size in enumerate(x.shape))
    count = math.prod(x.shape[i] for i in reduced)
    repeats = math.prod(x.shape[i] for i in reduced if x.compact.shape[i] == 1)
    node, stored = x.node, list(x.node.shape)
    is_small = numel(node.shape) <= _SMALL and not (average and node.mixed)
    by_kernel = x.dtype != torch.float32 or is_small
    real = [i for i, size in enumerate(stored) if size != 1]
    for is_reduced, group in itertools.groupby(real, key=lambda i: x.order[i] in reduced):
        if is_reduced:
            run = list(group)
            before, after = math.prod(stored[: run[0]]), math.prod(stored[run[-1] + 1 :])
            grid = before, math.prod(stored[i] for i in run), after
            if by_kernel:
                node = _middle(aten.sum.dim_IntList, node, *grid)
            else:
                node = _in_stages(node, *grid, average=average and x.node.mixed)
            stored = [1 if i in run else size for i, size in enumerate(stored)]
    result = Value.of(node)
    if by_kernel or not (average and x.node.mixed):
        result = result / (count // repeats) if average else result * repeats
    if (
        reduced
        and is_static(shape)
        and _spans_batch(count, x.graph.sizes)
        and not result.node.known
    ):
        x.graph.totals[result.node.base] = Total(x.node, average)
    return Value(x.graph.view(result.node, stored), x.order, shape)


def _spans_batch(count: Size, sizes: tuple[int, ...]) -> bool:
    """For a graph of one batch size this is a guess, which export checks before it relies on it."""
    return count % sizes[0] == 0 if len(sizes) == 1 else not is_static((count,))


def _middle(op: Any, node: Node, before: Size, length: Size, after: Size) -> Node:
    graph, shape, base = node.graph, (before, length, 1, after), node.base
    if op is aten.mean.dim and base.op is aten.mul.Tensor and base.args[0] is base.args[1]:
        # With no view between the two, XNNPACK squares as it adds, and writes no squares.
        grid = graph.add(base.op, [graph.view(base.args[0], shape)] * 2, shape, node.dtype)
    else:
        grid = graph.view(node, shape)
    return graph.add(op, (grid, [1, 2], True), (before, 1, 1, after), node.dtype)


def _in_stages(node: Node, before: Size, length: Size, after: Size, *, average: bool) -> Node:
    """The sum or mean over the middle axis of ``node`` as (before, length, after).

    The axis is folded first if it is long, or if there is no ``after`` to vectorise across.
    """
    graph, mixed = node.graph, node.mixed
    gain = 1 / length if average else 1
    in_blocks = mixed and largest(after) >= _WIDE  # Neighbours first, in one sweep.
    while largest(length) > _RUN or (after == 1 and mixed):
        common = math.gcd(*spread(length, 1))
        most = _RUN // 2 if in_blocks else min(largest(length) // _LANES + 1, _RUN // 2)
        part = max(n for n in range(1, most + 1) if common % n == 0)
        if part <= 2 and (common <= 2 or largest(length) <= _RUN):
            break
        if part <= 2 and length == common:  # No good divisor, so add zeros.
            short = Value.of(graph.view(node, (before, length, after)))
            node = pad(short, 1, 0, -length % _LANES).dense()
            length += -length % _LANES
            continue
        part = part if part > 2 else common
        length //= part
        stage = (before * length, part, after) if in_blocks else (before, part, length * after)
        node, gain = _in_stages(node, *stage, average=mixed), gain * part if mixed else gain
    if after == 1:
        args = graph.view(node, (before, length)), full(graph, (length, 1), gain).dense()
        node = graph.add(aten.mm.default, args, (before, 1), node.dtype)
    elif mixed:
        mean = Value.of(_middle(aten.mean.dim, node, before, length, after))
        node = (mean * apply(lambda n: round(n, 9), gain * length)).node
    else:
        grid = graph.view(node, (before, length, after))
        args = full(graph, (before, 1, length), gain).dense(), grid
        node = graph.add(aten.bmm.default, args, (before, 1, after), node.dtype)
        node.may_be_nonfinite = grid.may_be_nonfinite
    node.mixed = mixed
    return node


@rule(aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim)
def _reduce(out: Result, x: Value, axes: list[int] | None = None, *_: Any, **__: Any) -> Value:
    if 0 in x.shape:
        return NotImplemented
    average = out.op.overloadpacket is aten.mean
    return total(cast(x, out.dtype), axes or range(x.ndim), average=average).reshape(*out.shape)


@rule(aten.var.correction, aten.var_mean.correction, aten.std.correction, aten.std_mean.correction)
def _variance(
    out: Result, x: Value, axes: list[int] | None = None, *, correction: Any = None, **_: Any
) -> Any:
    reduced = axes or range(x.ndim)
    first = x
    for axis in reduced if x.ndim else ():
        first = narrow(first, axis, 0, 1)
    centred = x - first  # So that equal elements give exactly zero, as in PyTorch.
    centred -= total(centred, reduced, average=True)
    count = math.prod(x.shape[i] for i in reduced) if x.ndim else 1
    freedom = apply(max, count - (1 if correction is None else correction), 0)
    if out.op.overloadpacket in (aten.var, aten.var_mean):
        result = total(centred * centred, reduced) / freedom
    else:  # In units of the mean distance, no square overflows or vanishes.
        unit = total(pointwise(aten.abs.default, centred), reduced, average=True)
        unit += torch.finfo(x.dtype).tiny
        centred /= unit
        result = pointwise(aten.sqrt.default, total(centred * centred, reduced) / freedom) * unit
    if out.op.overloadpacket in (aten.var, aten.std):
        return result.reshape(*out.shape)
    return result.reshape(*out.shape), total(x, reduced, average=True).reshape(*out.shape)
