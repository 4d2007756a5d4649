"""The graph of one example as a graph of many, in which no example can affect another.

Each node becomes a `Value` with one more axis in front. That axis has an entry for each example, or
a single one if they share the node. Views and transposes move no data, so layouts are chosen anew.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from fedet.compiler.ir.frozen import is_mapped, mapped
from fedet.compiler.ir.graph import CONSTANT, INPUT, ITEM, VIEW, Graph, Node, aten, substitute
from fedet.compiler.ir.sizes import Size, number, numel
from fedet.compiler.ir.value import Value, pointwise, results_of
from fedet.compiler.ops.registry import RULES, Result
from fedet.compiler.ops.shapes import cast

BatchRule = Callable[..., Any]

BATCH_RULES: dict[Any, BatchRule] = {}
WHOLE: dict[Any, Any] = {}
"""Rules for tracing one example. They leave an operator whole, to be lowered for the batch."""


def batch_rule(*ops: Any, whole: bool = False) -> Callable[[BatchRule], BatchRule]:
    """Register ``function(node, *args)``, which gets a `Value` in place of each operand."""

    def register(function: BatchRule) -> BatchRule:
        BATCH_RULES.update(dict.fromkeys(ops, function))
        WHOLE.update(dict.fromkeys(ops if whole else (), _keep_whole))
        return function

    return register


def _keep_whole(out: Result, *args: Any, **options: Any) -> Any:
    values = [x for x in args if isinstance(x, Value)]
    is_odd = out.dtype != torch.float32 or any(0 in x.shape for x in values)
    if is_odd or all(x.node.known for x in values):
        return RULES[out.op](out, *args, **options)
    node = out.graph.add(out.op, substitute(args, _operand, Value), out.shape, out.dtype, options)
    node.mixed |= "convolution" in out.op.__name__
    if out.op is aten.convolution_backward.default:
        grad, x, weight = values
        return results_of(node, [(s, out.dtype) for s in (x.shape, weight.shape, grad.shape[1:2])])
    if len(out.op._schema.returns) == 2:  # Maxima, and their positions.
        return results_of(node, [(out.shape, out.dtype), (out.shape, torch.int64)])
    return Value.of(node)


def _operand(x: Value) -> Node:
    node = x.compact.dense()
    if node.shape == x.shape:
        return node
    return x.graph.add(aten.expand_copy.default, (node, x.shape), x.shape, x.dtype)


def rows_of(*values: Value) -> Size:
    """The length of the first axis, which is 1 if all examples share all of ``values``."""
    return next((x.shape[0] for x in values if x.shape[0] != 1), 1)


def for_each(x: Value, rows: Size) -> Value:
    return x.expand(rows, *x.shape[1:])


def shared(x: Value) -> Value:
    """A tensor that all examples share, without the axis in front."""
    if x.shape[0] != 1:
        raise NotImplementedError("a weight that differs from example to example")
    return x.reshape(*x.shape[1:])


class Examples:
    """The nodes of one example's ``step``, for each batch size up to ``most``.

    Args:
        own: The keys of the inputs of which each example has its own, besides the noise.

    Raises:
        NotImplementedError: An operator has no rule for a batch.
    """

    def __init__(self, step: Graph, live: Collection[Node], own: Collection[str], most: int):
        self.graph = graph = Graph(tuple(range(1, most + 1)))
        self.rows, graph.length = number(graph.sizes), step.length
        graph.delegates, graph.packs, self._own = step.delegates, step.packs, own
        self._values: dict[Node, Any] = {}
        for i, node in enumerate(step.nodes):
            if i == step.backward_start:
                graph.backward_start = len(graph.nodes)
                if step.has_forgotten:
                    graph.forget_forward()
            if node in live:
                graph.origin = node.origin
                self._values[node] = self._batched(node)

    def __getitem__(self, node: Node) -> Any:
        return self._values[node]

    def _batched(self, node: Node) -> Any:
        if node.op is INPUT or node.op is CONSTANT:
            return self._leaf(node)
        args, options = substitute((node.args, node.kwargs), self._values.__getitem__)
        if node.op is ITEM:
            return args[0][args[1]]
        if node.op is VIEW:
            return args[0].reshape(args[0].shape[0], *node.shape)
        if node.op in BATCH_RULES:
            return BATCH_RULES[node.op](node, *args, **options)
        if not node.results and rows_of(*map(self._values.__getitem__, node.operands)) == 1:
            args, options = substitute((args, options), lambda x: shared(x).dense(), Value)
            result = Value.of(self.graph.add(node.op, args, node.shape, node.dtype, options))
            result.node.may_be_nonfinite = node.may_be_nonfinite
            return result.reshape(1, *node.shape)
        if node.op is aten._to_copy.default:
            return cast(args[0], node.dtype)
        return _pointwise(node, args, options)

    def _leaf(self, node: Node) -> Value:
        graph, rows = self.graph, 1
        if node.value is not None:
            leaf = mapped(graph, node.value) if is_mapped(node) else graph.constant(node.value)
        else:
            if node.args[0] in self._own or node.args[0].startswith("noise "):
                rows = self.rows
            shape = (rows * node.shape[0], *node.shape[1:]) if node.shape else ()
            leaf = graph.add(INPUT, node.args, shape, node.dtype)
            leaf.may_be_nonfinite = node.may_be_nonfinite
        return Value.of(leaf).reshape(rows, *node.shape)


def _pointwise(node: Node, args: Sequence[Any], options: dict[str, Any]) -> Value:
    """Axes of size 1 are left out, so that the one in front does not pass XNNPACK's limit."""
    count, rank = len(node.operands), len(node.shape)
    is_tagged = torch.Tag.pointwise in getattr(node.op, "tags", ())
    is_pointwise = (is_tagged and not node.results) or node.op is aten.floor_divide.default
    if not (is_pointwise and numel(node.shape) and all(isinstance(x, Value) for x in args[:count])):
        raise NotImplementedError(f"{node.op} in {node.origin}")

    def squeezed(x: Value) -> Value:
        sizes = zip((1,) * (rank + 1 - x.ndim) + x.shape[1:], node.shape, strict=True)
        return x.reshape(x.shape[0], *(size for size, whole in sizes if whole != 1))

    operands = map(squeezed, args[:count])
    result = pointwise(node.op, *operands, extra=args[count:], dtype=node.dtype, **options)
    result.node.may_be_nonfinite = node.may_be_nonfinite
    return result.reshape(result.shape[0], *node.shape)


def is_swapped(x: Value, axis: int) -> bool:
    """Whether `merged` moves less data with ``swap``."""
    return x.order.index(axis) > x.order.index(axis + 1)
