"""Scaling a convolution's weights in place of its result, as for BatchNorm in evaluation.

The weights are live, so they are scaled on every call. That pays where they are the smaller.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from fedet.compiler.ir.graph import VIEW, Graph, Node, aten, flatten, needed, substitute
from fedet.compiler.ir.sizes import Shape, is_static, numel

_SMALLER = 2
"""How many times smaller than the result its weights must be."""
_SUMS = aten.add.Tensor, aten.sub.Tensor
_PRODUCTS = aten.mm.default, aten.bmm.default
_COPIES = aten.cat.default, aten.slice_copy.Tensor, aten.index_select.default


def fold_scales(graph: Graph, outputs: Collection[Node]) -> None:
    """Move a factor for each channel back through sums and copies, onto the products' weights.

    No node changes its value. The readers of a scaled result move to a copy of what made it.
    """
    nodes, readers = graph.nodes, defaultdict(set)
    for node in needed(outputs):
        for operand in node.operands:
            readers[operand].add(node)
    place = {node: i for i, node in enumerate(nodes)}
    scales: set[Node] = set()
    added: dict[Node, list[Node]] = defaultdict(list)
    moved: dict[Node, Node] = {}
    for node in nodes:
        if not (readers[node] and _scales_channels(node) and (steps := _linear(node, readers))):
            continue
        if any(output is node or output in steps for output in outputs):
            continue
        result, scale = node.args
        scales |= needed([scale])
        copies: dict[Node, Node] = {}
        for step in sorted(steps, key=place.__getitem__):
            for weight in (x for x in steps[step] if x not in copies):
                added[step] += _scaled(weight, scale)
                copies[weight] = added[step][-1]
            count = 2 if step.op in _SUMS else 1
            args = *_replaced(step.args[:count], copies), *step.args[count:]
            copies[step] = dataclasses.replace(step, args=args)
            added[step].append(copies[step])
        moved[node] = copies[result]
    if not moved:
        return
    rest = (each for node in nodes if node not in scales for each in (node, *added[node]))
    graph.nodes = [*filter(scales.__contains__, nodes), *rest]
    for node in graph.nodes:
        if not moved.keys().isdisjoint(node.operands):
            node.args = _replaced(node.args, moved)
        if node.op is VIEW:
            node.args = node.args[0].base, *node.args[1:]


def _scales_channels(node: Node) -> bool:
    """Whether ``node`` multiplies each slice of its first axis by a number made from vectors."""
    if node.op is not aten.mul.Tensor or len(node.shape) < 2:
        return False
    (result, scale), channels = node.args, node.shape[0]
    fits = result.shape == node.shape and scale.shape == (channels, *(1,) * len(node.shape[1:]))
    if not (fits and _splits(node.shape[:1], channels)) or scale.may_be_nonfinite:
        return False
    return not any(map(_is_matrix, needed([scale], stop=_is_matrix)))


def _is_matrix(node: Node) -> bool:
    return sum(size != 1 for size in node.shape) > 1


def _linear(scaled: Node, readers: Mapping[Node, set[Node]]) -> dict[Node, list[Node]] | None:
    """The nodes from the weights to the unscaled result, each with the weights that it reads.

    None if that result has other sources or other readers, or if the weights are too many.
    """
    channels, pending = scaled.shape[0], [scaled.args[0]]
    steps: dict[Node, list[Node]] = {}
    while pending:
        if (node := pending.pop()) in steps:
            continue
        terms = flatten(node.args[: 2 if node.op in _SUMS else 1])
        if node.op in _PRODUCTS and _splits(node.shape[:-1], channels):
            steps[node] = terms
        elif node.op in _SUMS and all(_splits(x.shape[:1], channels) for x in terms):
            steps[node] = [x for x in terms if x.shape != node.shape]  # A bias.
        elif node.op is VIEW or (
            node.op in _COPIES and _splits(node.shape[: node.args[1]], channels)
        ):
            steps[node] = []
        else:
            return None
        pending += (x for x in terms if x not in steps[node])
    weights, inside = {x for each in steps.values() for x in each}, {scaled, *steps}
    is_private = weights.isdisjoint(steps) and all(readers[node] <= inside for node in steps)
    is_small = _SMALLER * sum(numel(x.shape) for x in weights) <= numel(scaled.shape)
    is_fixed = all(is_static(x.shape) for x in weights) and not any(x.known for x in steps)
    return steps if is_private and is_small and is_fixed else None


def _splits(axes: Shape, channels: Any) -> bool:
    """Whether each channel has its own part of these leading axes."""
    return is_static((*axes, channels)) and channels > 1 and math.prod(axes) % channels == 0


def _scaled(weight: Node, scale: Node) -> list[Node]:
    """The nodes that multiply each channel's part of ``weight``. The last has the result."""

    def make(op: Any, args: tuple[Any, ...], shape: Shape) -> Node:
        known = all(x.known for x in args if isinstance(x, Node))
        return dataclasses.replace(
            weight, op=op, args=args, kwargs={}, shape=shape, value=None, known=known
        )

    shapes = [(scale.shape[0], numel(x.shape) // scale.shape[0]) for x in (weight, scale)]
    views = [make(VIEW, (x.base, s), s) for x, s in zip((weight, scale), shapes, strict=True)]
    product = make(aten.mul.Tensor, tuple(views), shapes[0])
    return [*views, product, make(VIEW, (product, weight.shape), weight.shape)]


def _replaced(args: tuple[Any, ...], by: Mapping[Node, Node]) -> tuple[Any, ...]:
    return tuple(substitute(args, lambda node: by.get(node, node)))
