"""The order of a graph's work, with runs of XNNPACK operators merged into delegate calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fedet.compiler.backend import xnnpack
from fedet.compiler.ir.graph import CONSTANT, INPUT, ITEM, LOOKUP, VIEW, Graph, Node, aten, evaluate
from fedet.compiler.ir.sizes import numel

_FOLD = 1 << 14
"""Constants up to this many elements are computed now. Larger ones would store a weight twice."""


@dataclass
class Step:
    """One instruction: a kernel, a view, or a delegate call."""

    nodes: list[Node]
    delegated: bool = False
    reads: list[Node] = field(default_factory=list)
    writes: list[Node] = field(default_factory=list)


def own_outputs(graph: Graph, outputs: Sequence[Node], *, alone: bool) -> list[Node]:
    """``outputs``, copied where one has no memory of its own. Optimisers write to gradients.

    With ``alone``, none shares its block with another result of the same kernel.
    """
    owned, taken = [], set()
    for node in outputs:
        is_shared = node.base in taken or (alone and node.base.op is ITEM)
        if node.known or node.base.op is INPUT or is_shared:
            node = graph.add(aten.alias_copy.default, (node,), node.shape, node.dtype, shared=False)
            node.known = False
        taken.add(node.base)
        owned.append(node)
    return owned


def is_folded(node: Node) -> bool:
    small = numel(node.shape) <= _FOLD and not node.results
    return node.op is CONSTANT or (node.known and node.op is not VIEW and small)


def schedule(graph: Graph, outputs: Sequence[Node], delegate: bool) -> list[Step]:
    def reads(node: Node) -> list[Node]:
        return xnnpack.operands(node) if delegate and xnnpack.supports(node) else node.operands

    live, order = set(outputs), []
    for node in reversed(graph.nodes):
        if node in live and is_folded(node):
            node.value = evaluate(node)
        elif node in live and node.op is not INPUT:
            live.update(reads(node))
            order.append(node)

    steps: list[Step] = []
    run: dict[Node, None] = {}
    views: dict[Node, None] = {}  # Views of what the run makes; they wait until it ends.

    def close() -> None:
        if run:
            steps.append(Step(list(run), delegated=True))
        steps.extend(Step([view]) for view in views)
        run.clear()
        views.clear()

    for node in reversed(order):
        if node.op is VIEW and node.base in run:
            views[node] = None
        elif node.op in (VIEW, LOOKUP):
            steps.append(Step([node]))
        elif delegate and xnnpack.supports(node):
            if any(operand in views for operand in reads(node)) or xnnpack.ends_run(run, node):
                close()
            run[node] = None
        else:
            close()
            steps.append(Step([node]))
    close()

    wanted = set(outputs)
    for step in reversed(steps):
        inside = set(step.nodes)
        step.writes = [node for node in step.nodes if node in wanted]
        operands = (operand for node in step.nodes for operand in reads(node))
        step.reads = list(dict.fromkeys(x for x in operands if x not in inside))
        wanted.update(step.reads)
    return steps
