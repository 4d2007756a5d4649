"""The frozen layers at the start of a step, as a method of their own whose results can be kept.

That is sound only if each row's result follows from that row alone. So the prefix ends at the first
operator that reads the state or noise, or that is not known to keep the rows apart.
"""

import dataclasses
import math
from typing import NamedTuple

import torch

from fedet.compiler.backend.method import work
from fedet.compiler.capture.trace import Trace
from fedet.compiler.ir import graph as ir
from fedet.compiler.ir.graph import INPUT, VIEW, Graph, Node, aten, needed, substitute
from fedet.compiler.ir.sizes import Varying, is_static, largest, number, numel
from fedet.compiler.ir.value import Value
from fedet.compiler.ops.shapes import concat, narrow

FEATURES = "features"
_ALONG_AXIS = aten.slice_copy.Tensor, aten.index_select.default, aten._softmax.default
# Across the rows, each of these would change the size of the axis that holds them.
_OTHERS = {VIEW, ir.CONVOLUTION, ir.MAX_POOL, *ir.PRODUCTS, aten.permute_copy.default}
_OTHERS |= {aten.cat.default, aten.mean.dim, aten.sum.dim_IntList, aten.expand_copy.default}
_OTHERS |= {aten._to_copy.default, aten.hardswish.default}


class Split(NamedTuple):
    """``features`` has a row for each example. The ``rest`` of the step takes it as `FEATURES`."""

    features: Node
    rest: tuple[Graph, list[Node]]


def split_prefix(trace: Trace, batched: set[str]) -> Split | None:
    """``trace`` cut after its prefix, if that is most of the work. ``batched`` inputs have rows."""
    graph, live = trace.graph, needed(trace.results)
    nodes, rows = [node for node in graph.nodes if node in live], number(graph.sizes)
    strides = _row_strides(nodes, batched, rows)
    inside = {node for node in strides if node.mixed and node.dtype == torch.float32}
    if 2 * sum(map(work, inside)) <= sum(map(work, nodes)):
        return None
    rest = needed(trace.results, stop=lambda node: node in inside and node.op is not VIEW)
    tail, copies, parts = Graph(graph.sizes), {}, []
    ends = [node for node in nodes if node in rest and node in inside and node.op is not VIEW]
    widths = [numel(node.shape) // largest(rows) for node in ends]
    given = Value.of(tail.add(INPUT, (FEATURES,), (rows, sum(widths)), torch.float32))
    for i, (node, width) in enumerate(zip(ends, widths, strict=True)):
        outer, inner = width // strides[node], strides[node]
        parts.append(
            Value.of(node).reshape(outer, rows, inner).transpose(0, 1).reshape(rows, width)
        )
        own = narrow(given, 1, sum(widths[:i]), width).reshape(rows, outer, inner).transpose(0, 1)
        copies[node] = tail.view(own.dense(), node.shape)
    for node in (node for node in nodes if node in rest and node not in copies):
        args, options = substitute((node.args, node.kwargs), copies.__getitem__)
        args = (args[0].base, *args[1:]) if node.op is VIEW else tuple(args)
        copies[node] = dataclasses.replace(node, graph=tail, args=args, kwargs=options)
        tail.nodes.append(copies[node])
    return Split(concat(parts, 1).dense(), (tail, [copies[node] for node in trace.results]))


def _row_strides(nodes: list[Node], batched: set[str], rows: int | Varying) -> dict[Node, int]:
    """The nodes of the prefix, each with the elements from one row's part of it to the next."""
    strides: dict[Node, int] = {}
    fixed: set[Node] = set()  # The same for all rows, and in every step.
    for i, node in enumerate(nodes):
        own = [x for x in node.operands if x in strides]
        is_alike = is_static(node.shape) or node.op in (
            VIEW,
            aten.full.default,
            aten.expand_copy.default,
        )
        if node.op is INPUT and node.args[0] in batched:
            strides[node] = numel(node.shape[1:])
        elif node.value is not None or (
            node.op not in (INPUT, ir.LOOKUP) and is_alike and fixed.issuperset(node.operands)
        ):
            fixed.add(node)
        elif own:
            is_closed = all(x in strides or x in fixed for x in node.operands)
            stride = (
                _stride(node, own, strides)
                if isinstance(rows, Varying)
                else numel(node.shape) * (rows == 1)
            )
            if is_closed and stride and not node.results:
                strides[node] = stride
                continue
            while i and nodes[i - 1].origin == node.origin and nodes[i - 1].op is not INPUT:
                i -= 1  # What this layer has made so far, such as patches, is not worth keeping.
                strides.pop(nodes[i], None)
            break
    return strides


def _stride(node: Node, own: list[Node], strides: dict[Node, int]) -> int:
    """That of ``node``, or 0 unless it treats the axis that holds the rows as a batch axis."""
    axes = {x: _varying(x) for x in (node, *own)}
    is_pointwise = torch.Tag.pointwise in getattr(node.op, "tags", ()) and is_static(node.args)
    if not (is_pointwise or node.op in (*_OTHERS, *_ALONG_AXIS)) or not axes[node]:
        return 0
    if any(len(_varying(x)) > 1 for x in (node, *node.operands)):
        return 0
    if node.op in _ALONG_AXIS and not is_static((node.args[0].shape[node.args[1]],)):
        return 0
    after = {x: math.prod(x.shape[axis + 1 :]) for x, (axis,) in axes.items()}
    size = node.shape[axes[node][0]]
    if node.op is VIEW:
        each, stride = size.values[0] // node.graph.sizes[0], strides[own[0]]
        return stride if stride % after[node] == 0 and each % (stride // after[node]) == 0 else 0
    (length, step), *others = {(x.shape[axes[x][0]], strides[x] // after[x]) for x in own}
    return after[node] * step if length == size and not others else 0


def _varying(node: Node) -> list[int]:
    return [axis for axis, size in enumerate(node.shape) if isinstance(size, Varying)]
