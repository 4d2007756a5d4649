"""The runtime where torch is absent: ``TrainingModule``'s protocol on NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np


class LeanModule:
    def __init__(self, module: Any, names: Sequence[str]) -> None:
        self.model = module
        self._names = names
        self._tensors: list[np.ndarray] = []

    def forward_backward(self, method_name: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs, split = self.run(method_name, inputs), -2 * len(self._names)
        self._tensors = outputs[split:]
        return outputs[:split]

    def run(self, method_name: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        arrays = [array.reshape(-1).reshape(array.shape) for array in inputs]
        outputs = self.model.run_method(method_name, arrays, clone_outputs=False)
        return [np.asarray(output) for output in outputs]

    def gradients(self) -> dict[str, np.ndarray]:
        return dict(zip(self._names, self._tensors[: len(self._names)], strict=True))

    def parameters(self) -> dict[str, np.ndarray]:
        return dict(zip(self._names, self._tensors[len(self._names) :], strict=True))
