"""Computing a tensor again where it is needed, in place of keeping it until then."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from fedet.compiler.backend.arena import owner, result_offsets
from fedet.compiler.ir.frozen import is_mapped
from fedet.compiler.ir.graph import INPUT, LOOKUP, Graph, Node, needed, substitute

_BUDGETS = 2 ** -np.arange(0, 10, 0.25)
"""The sizes of a segment to try, as shares of all that the backward pass reads."""


def recompute_weights(graph: Graph) -> None:
    """Work out what follows from mapped weights, such as their floats, anew in each layer."""
    derived = _derived_from_weights(graph)
    _repeat(graph, derived, lambda node: None if node in derived else node.origin, adopt=True)


def recompute_activations(graph: Graph, outputs: Sequence[Node]) -> None:
    """Keep only some of the forward pass, and have the backward pass work out the rest again.

    The forward pass is cut into segments where little crosses from one to the next, and only that
    is kept (Chen et al., "Training Deep Nets with Sublinear Memory Cost", 2016).
    """
    live, free = needed(outputs), _derived_from_weights(graph)
    backward = {node for node in graph.nodes[graph.backward_start :] if node in live} - free
    forward = [
        node
        for node in graph.nodes[: graph.backward_start]
        if node in live and not (node in free or node.known or owner(node).op in (INPUT, LOOKUP))
    ]
    place = {node: i for i, node in enumerate(forward)}
    last_read = np.arange(len(forward))
    for i, node in enumerate(forward):
        last_read[[place[x] for x in map(owner, node.operands) if x in place]] = i
    saved = {owner(operand) for node in backward for operand in node.operands}
    sizes = np.array([result_offsets(n)[-1] * (owner(n) is n) for n in forward], dtype=np.int64)
    kept = _kept(sizes, np.array([node in saved for node in forward]), last_read)
    dropped = {node for node in forward if not kept[place[owner(node)]]}
    _repeat(graph, dropped, lambda node: "backward" if node in backward else None)


def _kept(sizes: np.ndarray, is_saved: np.ndarray, last_read: np.ndarray) -> np.ndarray:
    """Which forward nodes to keep, for the lowest peak. The last segment is kept whole."""
    places = np.arange(len(sizes))
    before = np.concatenate([[0], np.cumsum(sizes * is_saved)])
    changes = np.zeros(len(sizes) + 1, np.int64)
    np.add.at(changes, places + 1, sizes)
    np.subtract.at(changes, last_read + 1, sizes)
    crossing = np.cumsum(changes)  # The bytes that a cut before each node would have to keep.

    def plan(budget: float) -> tuple[int, np.ndarray]:
        cuts = [0]
        while before[-1] - before[cuts[-1]] > budget:
            low, high = np.searchsorted(before, before[cuts[-1]] + np.array([budget / 2, budget]))
            cuts.append(int(low + crossing[low : max(high, low + 1)].argmin()))
        segment, last_segment = np.searchsorted(cuts, [places, last_read], "right") - 1
        crosses = last_segment > segment
        held = np.cumsum(np.bincount(segment, sizes * crosses, len(cuts)))
        own = np.bincount(segment, sizes * (is_saved & ~crosses), len(cuts))
        return int((held + own).max()), crosses | (segment == len(cuts) - 1)

    return min((plan(share * before[-1]) for share in _BUDGETS), key=lambda found: found[0])[1]


def _derived_from_weights(graph: Graph) -> set[Node]:
    derived: set[Node] = set()
    for node in graph.nodes:
        others = [x for x in node.operands if x not in derived and not is_mapped(x)]
        if len(others) < len(node.operands) and all(x.known for x in others):
            derived.add(node)
    return derived


def _repeat(
    graph: Graph, dropped: set[Node], group: Callable[[Node], Hashable | None], adopt: bool = False
) -> None:
    """Give nodes their own copies of the ``dropped`` ones, made just before the first use.

    Successive nodes of one ``group`` share the copies. Those of no group keep the originals. With
    ``adopt``, a copy belongs to the layer that reads it.
    """
    place = {node: i for i, node in enumerate(graph.nodes)}
    nodes: list[Node] = []
    copies: dict[Node, Node] = {}
    current = None

    def redirect(node: Node) -> Node:
        args, node.kwargs = substitute((node.args, node.kwargs), lambda x: copies.get(x, x))
        node.args = tuple(args)
        return node

    def is_there(node: Node) -> bool:
        return node in copies or node not in dropped

    for node in graph.nodes:
        if (own := group(node)) is not None:
            if own != current:
                current = own
                copies.clear()
            missing = [x for x in needed(node.operands, stop=is_there) if not is_there(x)]
            for original in sorted(missing, key=place.__getitem__):
                copies[original] = redirect(dataclasses.replace(original))
                if adopt:
                    copies[original].origin = node.origin
                nodes.append(copies[original])
            if any(operand in copies for operand in node.operands):
                redirect(node)
        nodes.append(node)
    graph.nodes = nodes
