"""Encoded examples. A sparse matrix stays sparse, and only a batch is ever dense."""

from typing import Any

import numpy as np

from fedet.data.arrays import map_leaves
from fedet.data.base import Source
from fedet.data.names import Groups, Names


class SparseRows:
    """A SciPy matrix as three plain arrays, which worker processes can share."""

    def __init__(self, matrix: Any) -> None:
        rows = matrix.tocsr(copy=True)
        rows.sum_duplicates()
        self.shape, self.data = rows.shape, rows.data.astype(np.float32)
        self._starts, self._columns = rows.indptr, rows.indices

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        starts, ends = self._starts[:-1][indices], self._starts[1:][indices]
        counts = ends - starts
        stored = np.arange(counts.sum()) + np.repeat(ends - counts.cumsum(), counts)
        dense = np.zeros((len(indices), self.shape[1]), np.float32)
        dense[np.repeat(np.arange(len(indices)), counts), self._columns[stored]] = self.data[stored]
        return dense


class Encoded(Source):
    may_draw = False

    def __init__(self, x: Any, y: Any, length: int, groups: Groups, encoding: str) -> None:
        self._x, self._y, self._length = x, y, length
        self.groups, self.names = groups, Names.of(groups, encoding=encoding)

    def __len__(self) -> int:
        return self._length

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        return map_leaves(lambda _, rows: rows[indices], self._x, "x"), self.targets(indices)

    def targets(self, indices: np.ndarray) -> Any:
        return map_leaves(lambda _, rows: rows[indices], self._y, "y")
