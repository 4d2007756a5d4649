"""The runtime where torch is absent: ``TrainingModule``'s protocol on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class LeanModule:
    def __init__(self, module: Any, names: Sequence[str]) -> None:
        self.model = module
        self._names = names
        self._results: list[Any] = []

    def forward_backward(self, method_name: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        results, split = self._run(method_name, inputs), -2 * len(self._names)
        self._results = results[split:]
        return [*map(np.asarray, results[:split])]

    def run(self, method_name: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [*map(np.asarray, self._run(method_name, inputs))]

    def gradients(self) -> dict[str, np.ndarray]:
        return self._named(self._results[: len(self._names)])

    def parameters(self) -> dict[str, np.ndarray]:
        return self._named(self._results[len(self._names) :])

    def _named(self, results: Sequence[Any]) -> dict[str, np.ndarray]:
        return dict(zip(self._names, map(np.asarray, results), strict=True))

    def _run(self, method_name: str, inputs: Sequence[np.ndarray]) -> list[Any]:
        arrays = [array.reshape(-1).reshape(array.shape) for array in inputs]
        return self.model.run_method(method_name, arrays, clone_outputs=False)
