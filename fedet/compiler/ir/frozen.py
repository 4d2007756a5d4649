"""Frozen weights that a method is given, so that they can stay in a mapped file."""

from dataclasses import dataclass

import torch

from fedet.compiler.internals import real_tensors
from fedet.compiler.ir.graph import INPUT, Graph, Node, aten


def is_mapped(node: Node) -> bool:
    return node.op is INPUT and node.value is not None


def mapped(graph: Graph, tensor: torch.Tensor) -> Node:
    """The input that holds ``tensor``, which is a frozen weight or some of its rows."""
    with real_tensors():
        key = f"frozen {tensor.data_ptr()} {len(tensor)}"
    node = graph.add(INPUT, (key,), tensor.shape, tensor.dtype)
    # What follows from a known node may be stored, which would turn bytes back into floats.
    node.value, node.known = tensor, tensor.is_floating_point()
    return node


@dataclass(frozen=True)
class Stored:
    """A mapped weight: float32 ``values``, or int8 ones times a ``scale`` by row or by column."""

    values: Node
    scale: Node | None = None

    @classmethod
    def of(cls, node: Node) -> "Stored | None":
        """What ``node`` is the `weight` of, if anything."""
        if is_mapped(node) and node.dtype == torch.float32:
            return cls(node)
        if node.op is aten.mul.Tensor and is_widening(node.args[0]):
            return cls(node.args[0].args[0], node.args[1])
        return None

    def unscaled(self) -> Node:
        """``values`` as float32."""
        values, dtype = self.values, torch.float32
        if values.dtype == dtype:
            return values
        op = aten._to_copy.default
        return values.graph.add(op, (values,), values.shape, dtype, {"dtype": dtype})

    def weight(self) -> Node:
        node = self.unscaled()
        if self.scale is None:
            return node
        return node.graph.add(aten.mul.Tensor, (node, self.scale), node.shape, node.dtype)

    def rows(self, start: int, count: int) -> "Stored":
        """Some rows, as an input of their own. Nothing is copied."""
        graph, values, scale = self.values.graph, self.values.value, self.scale
        assert values is not None
        with real_tensors():
            if scale is not None and scale.value is not None and scale.shape[0] > 1:
                scale = graph.constant(scale.value[start : start + count])
            return Stored(mapped(graph, values[start : start + count]), scale)


def is_widening(node: Node) -> bool:
    """Whether ``node`` turns mapped int8 values into floats."""
    is_cast = node.op is aten._to_copy.default and node.dtype == torch.float32
    return is_cast and is_mapped(node.args[0]) and node.args[0].dtype == torch.int8
