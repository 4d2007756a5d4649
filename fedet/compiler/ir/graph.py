"""A straight-line graph of ATen operators on contiguous tensors."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from fedet.compiler.internals import real_tensors
from fedet.compiler.ir.sizes import Shape, Varying, is_static, numel

aten = torch.ops.aten

# Nodes that are not ATen operators, with their arguments.
INPUT = "input"  # (key,): something that the method is given or owns
CONSTANT = "constant"  # (): holds its tensor in `value`
# XNNPACK's own layers, channels last. A convolution with an output_padding is a transposed one.
CONVOLUTION = "convolution"  # (x, weight, bias, stride, padding, dilation, groups, output_padding)
MAX_POOL = "max_pool"  # (x, kernel, stride, padding)
LOOKUP = "lookup"  # (Varying,): a one-element tensor that depends on the batch size
ITEM = "item"  # (node, position): one result of an operator that has several
UNSUPPORTED = "unsupported"  # (reason, operands): a reason to refuse, if the result is needed
VIEW = aten.view.default
PRODUCTS = aten.mm.default, aten.addmm.default, aten.bmm.default

_NESTED = list, tuple, dict
_SINGULAR = {aten.log, aten.log1p, aten.log2, aten.log10, aten.exp, aten.expm1, aten.pow}
_SINGULAR |= {aten.sqrt, aten.reciprocal, aten.tan, aten.atanh, aten.logit, aten.sinh, aten.cosh}
_SINGULAR |= {aten.acos, aten.asin, aten.acosh, aten._log_softmax}
_SINGULAR |= {aten.fmod, aten.remainder, aten.floor_divide}
_ROUNDING = {aten.ceil, aten.floor, aten.round, aten.trunc, aten.sign}
_BOUNDED = {aten.mm, aten.addmm, aten.bmm, aten._softmax, aten.sigmoid, aten.tanh}
_BOUNDED |= {aten.convolution, aten.convolution_backward}  # Kept whole in one example's step.


@dataclass(eq=False, repr=False)
class Node:
    graph: "Graph"
    op: Any
    args: tuple[Any, ...]
    shape: Shape
    dtype: torch.dtype
    kwargs: dict[str, Any] = field(default_factory=dict)
    origin: str = ""
    """The user's layer, for errors and profiles."""
    value: torch.Tensor | None = None
    packed: bool = False
    """Whether XNNPACK holds this constant itself, in the layout that it makes at load."""
    known: bool = False
    """Whether the value follows from constants alone."""
    may_be_nonfinite: bool = False
    """Whether sound data can make this infinite or NaN, as a division or a mask of -inf does."""
    mixed: bool = False
    """Whether it comes, unrounded, from a matrix product. Other data may hold whole numbers."""
    results: tuple[tuple[Shape, torch.dtype], ...] = ()
    """For an operator with several results, the shape and dtype of each."""

    @property
    def operands(self) -> list["Node"]:
        return [leaf for leaf in flatten((self.args, self.kwargs)) if isinstance(leaf, Node)]

    @property
    def base(self) -> "Node":
        """The node whose memory this one uses."""
        return self.args[0] if self.op is VIEW else self

    @property
    def nbytes(self) -> int:
        return numel(self.shape) * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{self.op}{list(self.shape)}"


class Total(NamedTuple):
    """What a sum or a mean over the batch is of."""

    terms: Node
    is_mean: bool


def flatten(tree: Any) -> list[Any]:
    if not isinstance(tree, _NESTED):
        return [tree]
    leaves = []
    for item in tree.values() if isinstance(tree, dict) else tree:
        if isinstance(item, _NESTED):
            leaves += flatten(item)
        else:
            leaves.append(item)
    return leaves


def substitute(tree: Any, function: Any, kind: Any = Node) -> Any:
    """``tree`` with ``function`` applied to each leaf of ``kind``."""
    if isinstance(tree, (list, tuple)):
        return [substitute(item, function, kind) for item in tree]
    if isinstance(tree, dict):
        return {key: substitute(item, function, kind) for key, item in tree.items()}
    return function(tree) if isinstance(tree, kind) else tree


class Graph:
    """Nodes in the order they were made, valid for the batch sizes in ``sizes``."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes = sizes
        self.length: int | None = None
        """That of the sequences, if the program takes several."""
        self.nodes: list[Node] = []
        self.backward_start: int | None = None
        """How many nodes the forward pass has, once the backward pass has begun."""
        self.origin = ""
        self.rules: dict[Any, Any] = {}
        """For some operators, a rule that takes the place of the usual one."""
        self.limits: dict[Any, tuple[int, int | None]] = {}
        """For inputs that serve as indices: their exclusive limit, and a value that is exempt."""
        self.extents: dict[Any, int] = {}
        """For the same inputs, and those that may also count from the end: the axis's length."""
        self.noise: list[tuple[str, Any]] = []
        """The distribution and the count of each random input."""
        self.products: Counter[Node] = Counter()
        """How many matrix products have read each node."""
        self.delegates = False
        """Whether XNNPACK will run the graph, so that it may use XNNPACK's own layers."""
        self.packs = False
        """Whether memory allows those layers a copy of each frozen weight."""
        self.packable: set[Node] = set()
        """Frozen weights for which memory allows a `packed` copy in each product."""
        self.totals: dict[Node, Total] = {}
        """The results of sums and means over the batch."""
        self.lowered: list[Any] = []
        """Each operator that the recorder turned into nodes, to find the cause of a mismatch."""
        self._seen: dict[Any, Node] = {}
        self.has_forgotten = False

    def add(
        self,
        op: Any,
        args: Iterable[Any],
        shape: Iterable[Any],
        dtype: torch.dtype,
        kwargs: dict[str, Any] | None = None,
        *,
        shared: bool = True,
    ) -> Node:
        """A node for ``op``. An equal one is reused, unless recomputing beats keeping it alive."""
        node = Node(self, op, tuple(args), tuple(shape), dtype, kwargs or {}, self.origin)
        leaves = tuple(flatten((node.args, node.kwargs)))
        key = (op, leaves, tuple(node.kwargs), node.shape, dtype)
        if shared and key in self._seen:
            return self._seen[key]
        operands = [leaf for leaf in leaves if isinstance(leaf, Node)]
        node.known = (
            op not in (INPUT, UNSUPPORTED)
            and all(operand.known for operand in operands)
            and is_static(leaves + node.shape)
        )
        node.may_be_nonfinite = dtype.is_floating_point and _may_be_nonfinite(node, leaves)
        is_whole = not dtype.is_floating_point or getattr(op, "overloadpacket", None) in _ROUNDING
        is_product = op in (*PRODUCTS, CONVOLUTION)
        node.mixed = not is_whole and (is_product or any(x.mixed for x in operands))
        if shared:
            self._seen[key] = node
        self.nodes.append(node)
        return node

    def forget_forward(self) -> None:
        """Reuse no result of the forward pass from now on, so that it need not be kept."""
        if not self.has_forgotten:
            self._seen = {k: n for k, n in self._seen.items() if n.op in (INPUT, CONSTANT)}
            self.has_forgotten = True

    def constant(self, tensor: torch.Tensor) -> Node:
        with real_tensors():
            tensor = tensor.detach().contiguous()
            small = tensor.numel() <= 1 << 12
            content = tensor.reshape(-1).view(torch.uint8).numpy().tobytes() if small else None
            node = self.add(CONSTANT, (content,), tensor.shape, tensor.dtype, shared=small)
            node.value, node.may_be_nonfinite = tensor, not bool(tensor.isfinite().all())
        return node

    def packed(self, node: Node) -> Node:
        """A node with the value of a ``known`` one, for XNNPACK's fully connected layer alone."""
        copy = self.add(CONSTANT, ("packed", id(node)), node.shape, node.dtype)
        copy.value, copy.packed = evaluate(node), True
        return copy

    def scalar(self, value: Any, dtype: torch.dtype, rank: int = 0) -> Node:
        if isinstance(value, Varying):
            return self.add(LOOKUP, (value,), (1,) * rank, dtype)
        key = (CONSTANT, value, dtype, rank)
        if key not in self._seen:
            with real_tensors():
                tensor = torch.tensor(value, dtype=None if isinstance(value, int) else torch.double)
                self._seen[key] = self.constant(tensor.to(dtype).view((1,) * rank))
        return self._seen[key]

    def view(self, node: Node, shape: Iterable[Any]) -> Node:
        shape = tuple(shape)
        if shape == node.base.shape:
            return node.base
        return self.add(VIEW, (node.base, shape), shape, node.dtype)


def _may_be_nonfinite(node: Node, leaves: tuple[Any, ...]) -> bool:
    family = getattr(node.op, "overloadpacket", None)
    if family is aten.mm and node.shape[1] == 1:  # A sum, which a mask may still remove.
        return node.args[0].may_be_nonfinite
    if family in _BOUNDED or node.op is CONVOLUTION:
        return False
    if family in _SINGULAR or (family is aten.div and not _is_positive(node.args[1])):
        return True
    if family is aten._to_copy and node.dtype == torch.float16:  # It ends at 65,504.
        return True
    if family is aten.rsqrt:  # Normalisation adds an epsilon first.
        total = node.args[0].base
        return not (total.op is aten.add.Tensor and any(map(_is_positive, total.args)))
    return any(
        leaf.may_be_nonfinite
        if isinstance(leaf, Node)
        else isinstance(leaf, float) and not math.isfinite(leaf)
        for leaf in leaves
    )


def _is_positive(operand: Any) -> bool:
    if not isinstance(operand, Node):
        return False
    with real_tensors():
        base = operand.base
        return base.op is LOOKUP or (base.value is not None and bool((base.value > 0).all()))


def needed(outputs: Iterable[Node], stop: Any = lambda node: False) -> set[Node]:
    """``outputs`` and all that they depend on, not looking past nodes that ``stop`` accepts."""
    found, pending = set(), list(outputs)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            if not stop(node):
                pending += node.operands
    return found


def evaluate(node: Node) -> Any:
    """The value of a node that is ``known``."""
    if node.value is not None:
        return node.value
    required = needed([node], stop=lambda n: n.value is not None)
    values: dict[Node, Any] = {n: n.value for n in required if n.value is not None}
    with real_tensors():
        for step in (n for n in node.graph.nodes if n in required and n.value is None):
            args, kwargs = substitute((step.args, step.kwargs), values.__getitem__)
            result = args[0][args[1]] if step.op is ITEM else step.op(*args, **kwargs)
            values[step] = result if step.results else result.contiguous().view(step.shape)
    return values[node]


def evaluate_array(node: Node) -> np.ndarray:
    with real_tensors():
        return evaluate(node).numpy()
