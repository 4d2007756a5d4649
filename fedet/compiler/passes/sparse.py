"""Gradients of large tables as the rows that a batch uses, which spares the rest of the table."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fedet.compiler.capture.trace import Trace
from fedet.compiler.ir.graph import INPUT, VIEW, Graph, Node, aten, needed
from fedet.compiler.ir.sizes import largest

_FEWEST_BYTES = 2**18
_OTHER_WORK = 4
"""Sparse steps pay while the rest of a step writes at most this many times the tables' bytes."""


class LookUp(NamedTuple):
    """One use of a table: the numbers of the rows read, and the gradient of each of those rows."""

    numbers: Node
    rows: Node


class Sparse(NamedTuple):
    """The table of each look-up, and each branch of the method that gives their gradients."""

    tables: list[str]
    branches: list[tuple[Graph, list[Node]]]


def with_sparse_gradients(traces: Sequence[Trace]) -> Sparse | None:
    """``traces`` with look-ups in place of the tables' gradients, if that makes a step quicker."""
    found = [{name: _look_ups(node) for name, node in t.gradients.items()} for t in traces]
    tables = {
        name: gradient.nbytes
        for name, gradient in traces[0].gradients.items()
        if {len(each[name]) for each in found} == {len(found[0][name])} != {0}
        and sum(largest(use.numbers.shape[0]) for use in found[0][name]) < gradient.shape[0]
    }
    branches = []
    for trace, look_ups in zip(traces, found, strict=True):
        results = trace.results[: -len(trace.gradients)]
        results += [node for name, node in trace.gradients.items() if name not in tables]
        results += [node for name in tables for use in look_ups[name] for node in use]
        branches.append((trace.graph, results))
    written = sum(n.nbytes for n in needed(branches[0][1]) if n.op not in (INPUT, VIEW))
    if sum(tables.values()) < max(_FEWEST_BYTES, written / _OTHER_WORK):
        return None
    return Sparse([name for name in tables for _ in found[0][name]], branches)


def _look_ups(gradient: Node) -> list[LookUp]:
    """What ``gradient`` is the sum of, or nothing if any part of it is dense."""
    if gradient.op is aten.add.Tensor and not gradient.kwargs:
        parts = [_look_ups(x) if x.shape == gradient.shape else [] for x in gradient.args]
        return [use for part in parts for use in part] if all(parts) else []
    match gradient.op, gradient.args, gradient.shape:
        case aten.scatter_add.default, (start, 0, index, rows), (_, width):  # Of an embedding.
            index = index.args[0] if index.op is aten.expand_copy.default else index
            by_rows = index.shape == (rows.shape[0], 1) and rows.shape[1] == width
        case aten.index_put.default, (start, [Node() as index], rows, True), (_, width):  # Of x[i].
            by_rows = rows.shape == (*index.shape, width)
        case _:
            return []
    is_zero = start.base.op is aten.full.default and start.base.args[1] == 0
    if not (by_rows and is_zero and index.dtype == torch.int64):
        return []
    count, view = math.prod(index.shape), gradient.graph.view
    return [LookUp(view(index, (count,)), view(rows, (count, width)))]
