"""A transformer's sparse output. It stays sparse, and only a batch is ever dense."""

from typing import Any

import numpy as np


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
