"""Where each tensor lives in a method's one block of memory."""

from collections.abc import Sequence

from fedet.compiler.backend.schedule import Step
from fedet.compiler.ir.graph import ITEM, VIEW, Node
from fedet.compiler.ir.sizes import numel

_ALIGNMENT = 64


def aligned(size: int) -> int:
    return -(-max(size, 1) // _ALIGNMENT) * _ALIGNMENT


def result_offsets(node: Node) -> list[int]:
    """Where each result of a node starts within its block, and last where the block ends."""
    offsets = [0]
    for shape, dtype in node.results or [(node.shape, node.dtype)]:
        offsets.append(offsets[-1] + aligned(numel(shape) * dtype.itemsize))
    return offsets


def owner(node: Node) -> Node:
    return node.base.args[0] if node.base.op is ITEM else node.base


def plan(steps: Sequence[Step], outputs: Sequence[Node]) -> tuple[dict[Node, int], int]:
    """The offset of each block and the total size: largest first, each in the lowest gap."""
    spans: dict[Node, list[int]] = {}
    for time, step in enumerate([*steps, Step([], reads=list(outputs))]):
        spans.update({node: [time, time] for node in step.writes if node.op not in (VIEW, ITEM)})
        for block in filter(spans.__contains__, map(owner, step.reads)):
            spans[block][1] = time
    sizes = {node: result_offsets(node)[-1] for node in spans}
    occupied: list[list[tuple[int, int]]] = [[] for _ in range(len(steps) + 1)]
    offsets = {}
    for node in sorted(spans, key=sizes.__getitem__, reverse=True):
        times, offset = occupied[spans[node][0] : spans[node][1] + 1], 0
        for start, end in sorted(set().union(*times)):
            if start - offset >= sizes[node]:
                break
            offset = max(offset, end)
        offsets[node] = offset
        for blocks in times:
            blocks.append((offset, offset + sizes[node]))
    return offsets, max((offsets[node] + sizes[node] for node in spans), default=0)
