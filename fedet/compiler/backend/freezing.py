"""Doing at export the work on weights that never change, without storing any of them twice."""

from collections import defaultdict
from collections.abc import Sequence

from fedet.compiler.backend import xnnpack
from fedet.compiler.ir.graph import CONSTANT, Graph, Node, evaluate, needed

_GROWTH, _SMALL = 1.05, 256
"""How much larger than its sources a result may be, and the bytes that never count."""


def freeze(graph: Graph, outputs: Sequence[Node]) -> None:
    """Turn what follows from the weights alone into constants, and mark those that XNNPACK packs.

    A transposed kernel, a weight norm or a merged adapter is then stored in place of its sources.
    """
    readers: dict[Node, list[Node | None]] = defaultdict(list)
    live = needed(outputs)
    for node in (node for node in graph.nodes if node in live and not node.known):
        for operand in xnnpack.operands(node) if xnnpack.supports(node) else node.operands:
            if operand.known and not operand.packed:
                readers[operand].append(node)
    for node in (node for node in outputs if node.known):
        readers[node].append(None)

    def is_packed_by(node: Node, reader: Node | None) -> bool:
        return reader is not None and node in xnnpack.packable(reader)

    values, packed = {}, []
    for sources, results in _related(list(readers)):
        stored = {node.base for node in results}
        fits = _bytes(stored) <= _GROWTH * _bytes(sources) + _SMALL
        # A tied weight that a kernel reads too, as an embedding's does, would be stored again.
        shared = {n.base for n in results if not all(is_packed_by(n, r) for r in readers[n])}
        for node in results if fits else ():
            values[node] = evaluate(node)
            if node.base not in shared:
                packed.append(node)
    for node, value in values.items():
        node.op, node.args, node.kwargs, node.value = CONSTANT, (), {}, value
    for node in packed:
        node.packed = True


def _bytes(nodes: set[Node]) -> int:
    return sum(node.nbytes for node in nodes)


def _related(results: Sequence[Node]) -> list[tuple[set[Node], list[Node]]]:
    """``results`` in groups that have weights in common, each after those weights."""
    groups: list[tuple[set[Node], list[Node]]] = []
    for result in results:
        sources = {n for n in needed([result]) if n.op is CONSTANT and n.nbytes > _SMALL}
        members, apart = [result], []
        for group in groups:
            if sources.isdisjoint(group[0]):
                apart.append(group)
            else:
                sources, members = sources | group[0], members + group[1]
        groups = [*apart, (sources, members)]
    return groups
