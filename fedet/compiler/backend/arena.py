"""Where each tensor lives in a method's one block of memory."""

from collections.abc import Sequence

import numpy as np

from fedet.compiler.backend.schedule import Step
from fedet.compiler.ir.graph import ITEM, VIEW, Node
from fedet.compiler.ir.sizes import numel

_ALIGNMENT = 64
START = 48
"""Where the first tensor goes. The bytes before it pass scalars along.

ExecuTorch takes the arena from malloc, and glibc starts a large block 16 bytes into a page. So
this puts each tensor at the start of a cache line, and no vector of it straddles two.
"""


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


def plan(
    steps: Sequence[Step], outputs: Sequence[Node], placed: dict[Node, int]
) -> tuple[dict[Node, int], int]:
    """The offset of each block and the total size: largest first, each in the lowest gap.

    The nodes in ``placed`` have their memory elsewhere, and keep those offsets.
    """
    spans: dict[Node, list[int]] = {}
    for time, step in enumerate([*steps, Step([], reads=list(outputs))]):
        spans.update({node: [time, time] for node in step.writes if node.op not in (VIEW, ITEM)})
        for block in filter(spans.__contains__, map(owner, step.reads)):
            spans[block][1] = time
    sizes = {node: result_offsets(node)[-1] for node in spans}
    blocks = sorted(
        (node for node in spans if node not in placed), key=sizes.__getitem__, reverse=True
    )
    born, last = np.array([spans[node] for node in blocks]).reshape(-1, 2).T
    starts, ends = np.zeros((2, len(blocks)), dtype=np.int64)
    for i, node in enumerate(blocks):
        rivals = np.flatnonzero((born[:i] <= last[i]) & (last[:i] >= born[i]))
        rivals = rivals[np.argsort(starts[rivals])]
        floors = np.maximum.accumulate(np.append(0, ends[rivals]))
        starts[i] = floors[np.append(starts[rivals] - floors[:-1] >= sizes[node], True).argmax()]
        ends[i] = starts[i] + sizes[node]
    return dict(zip(blocks, starts.tolist(), strict=True)) | placed, int(ends.max(initial=0))
