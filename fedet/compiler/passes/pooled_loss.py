"""The loss of all rows at once, from sums that add up over batches.

A loss is a small formula of sums over the batch: a quotient of two for class weights or a mask, a
root for RMSE. The mean of such losses is not the loss of all the rows. So evaluation returns the
sums, and a method of its own applies the formula to their totals.
"""

import functools
import math
from typing import Any

import torch

from fedet.compiler.ir.graph import INPUT, LOOKUP, Graph, Node, aten, evaluate, needed, substitute
from fedet.compiler.ir.sizes import is_static, number, numel
from fedet.compiler.ir.value import Value, pointwise
from fedet.compiler.ops.shapes import cast, concat, full, narrow

SUMS, ROWS = "sums", "rows"
"""The inputs of the formula."""
_MOST = 4096
"""The elements of a tensor within the formula, as where there is a sum for each class."""
_SCALING = aten.mul.Tensor, aten.div.Tensor, aten.neg.default, aten.permute_copy.default


class PooledLoss:
    """Divides the graph of ``loss`` at its sums over the batch.

    Attributes:
        sums: A batch's sums, as one vector in the graph of the loss.
        denominators: Those sums that the loss divides by.
    """

    def __init__(self, loss: Node) -> None:
        self._loss, self._totals = loss, loss.graph.totals
        self._parts: dict[Node, Value] = {}
        self._formula: set[Node] = set()
        self._after_sums = {*self._totals}
        for node in loss.graph.nodes:
            if not self._after_sums.isdisjoint(node.operands):
                self._after_sums.add(node)
        self.denominators: dict[Node, None] = {}
        pending, seen = [(loss, False)], set()
        while pending:
            if (item := pending.pop()) not in seen:
                seen.add(item)
                pending += self._visit(*item)
        self.sums = concat([*self._parts.values()] or [full(loss.graph, (1,), 0)], 0).dense()

    @property
    def layout(self) -> list[tuple[Any, bool]]:
        """Equal for graphs whose sums can be added to each other."""
        return [(numel(node.shape), self._is_mean(node)) for node in self._parts]

    @property
    def is_needed(self) -> bool:
        """False if the loss is a plain mean over rows."""
        return bool(self._parts) and not (self._loss.base in self._parts and self.layout[0][1])

    def formula(self) -> tuple[Graph, list[Node]]:
        """From `SUMS` and `ROWS`, the loss and the weight that it has in a mean of such losses."""
        graph, sizes = Graph((1,)), [size for size, _ in self.layout]
        sums = Value.of(graph.add(INPUT, (SUMS,), (sum(sizes),), torch.float32))
        rows = Value.of(graph.add(INPUT, (ROWS,), (), torch.float32))
        parts = {n: narrow(sums, 0, sum(sizes[:i]), sizes[i]) for i, n in enumerate(self._parts)}

        @functools.cache
        def pooled(node: Node) -> Node:
            if node in self._formula:
                args, options = substitute((node.args, node.kwargs), pooled)
                if node.base is not node:
                    return graph.view(args[0], node.shape)
                copy = graph.add(node.op, args, node.shape, node.dtype, options)
                copy.results = node.results
                return copy
            if node in parts:
                value = parts[node] / rows if self._is_mean(node) else parts[node]
                for divisor in self._divisors(node):
                    value /= Value.of(pooled(divisor)).reshape()
            elif node.known:
                return graph.constant(evaluate(node))
            else:
                value = rows * _per_row(node)
            return cast(value, node.dtype).reshape(*node.shape).dense()

        weight = parts[next(iter(self.denominators))] if self._is_quotient() else rows
        return graph, [pooled(self._loss), weight.reshape().dense()]

    def _is_quotient(self) -> bool:
        """Whether the loss divides by a sum, and has no other term that is a mean over rows."""
        others = (n for n in self._parts if n not in self.denominators and not self._divisors(n))
        by_rows = any(self._is_mean(node) and _reads_batch(node) for node in others)
        are_numbers = {numel(node.shape) for node in self.denominators} == {1}
        return are_numbers and (not by_rows or all(map(self._is_mean, self.denominators)))

    def _visit(self, node: Node, divides: bool) -> list[tuple[Node, bool]]:
        """Make ``node`` a step of the formula or one of its sums. Gives what that depends on."""
        if node.known or (node not in self._totals and _per_row(node)):
            return []
        operands = node.operands
        is_small = all(is_static(x.shape) and numel(x.shape) <= _MOST for x in operands)
        if node not in self._totals and node in self._after_sums and is_small:
            self._formula.add(node)
            below = {aten.div.Tensor: 1, aten.reciprocal.default: 0}.get(node.op)
            return [(operand, divides or i == below) for i, operand in enumerate(operands)]
        if divides and node in self._totals:
            self.denominators[node] = None
        graph, part = node.graph, cast(Value.of(node), torch.float32).reshape(numel(node.shape))
        for divisor in map(Value.of, self._divisors(node)):
            has_any = pointwise(aten.ne.Scalar, divisor.reshape(), extra=(0,), dtype=torch.bool)
            part = pointwise(aten.where.self, has_any, part * divisor.reshape(), full(graph, (), 0))
        self._parts[node] = part * number(graph.sizes) if self._is_mean(node) else part
        return [(divisor, True) for divisor in self._divisors(node)]

    def _is_mean(self, node: Node) -> bool:
        """What is no sum, such as a penalty on the weights, is averaged over the rows as well."""
        return node not in self._totals or self._totals[node].is_mean

    def _divisors(self, node: Node) -> list[Node]:
        """The batch's own sums that each term of a sum was divided by, as in ``w / w.sum()``."""
        found, pending = [], [self._totals[node].terms] if node in self._totals else []
        while pending:
            term = pending.pop().base
            if term.op in _SCALING and not is_static(term.shape):
                operands = term.operands
                below = operands.pop() if term.op is aten.div.Tensor else None
                if below in self._after_sums and numel(below.shape) == 1:
                    found.append(below)
                pending += operands
        return found


def _per_row(node: Node) -> float:
    """What ``node`` is for one row, if it only counts the rows. Otherwise 0."""
    if node.op is not LOOKUP:
        return 0
    each = [value / rows for value, rows in zip(node.args[0].values, node.graph.sizes, strict=True)]
    return each[0] if all(math.isclose(value, each[0]) for value in each) else 0


def _reads_batch(node: Node) -> bool:
    return any(x.op is INPUT and x.args[0][0] in "xy" for x in needed([node]))
