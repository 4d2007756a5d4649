"""Reading and checking several small batches at once, which saves most of Python's calls."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fedet.data.batch import InputSpec, conform
from fedet.data.source import Source, leaves, map_leaves

_MOST_BYTES, _MOST_BATCHES = 1 << 19, 32


def blocks(
    source: Source, order: np.ndarray, size: int, specs: Sequence[InputSpec]
) -> Iterator[tuple[list[tuple[list[np.ndarray], int]], Any]]:
    """Runs of the rows in ``order``: their checked batches, and their ``y`` as given, but padded.

    A run is a single batch unless the source may be read ahead.
    """
    step, ahead = size, source.may_read_ahead()
    if ahead and len(order) > size and all(spec.batched and not spec.lengths for spec in specs):
        nbytes = sum(math.prod(spec.shape) * np.dtype(spec.dtype).itemsize for spec in specs)
        step *= max(min(_MOST_BYTES // max(nbytes, 1), _MOST_BATCHES), 1)
    for start in range(0, len(order), step):
        x, y = source.take(order[start : start + step])
        arrays, rows = conform(leaves(x, "x") | leaves(y, "y"), specs)
        batches = [
            ([a[i : i + size] for a in arrays] if rows > size else arrays, min(size, rows - i))
            for i in range(0, rows, size)
        ]
        padded = {spec.name: a for spec, a in zip(specs, arrays, strict=True) if spec.lengths}
        yield batches, map_leaves(padded.get, y, "y") if padded else y
