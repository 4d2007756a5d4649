"""The runtime where torch is present: ExecuTorch's ``TrainingModule`` and native SGD."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from executorch.extension.training import TrainingModule, get_sgd_optimizer

from fedet.runtime.options import FitOptions


class TorchModule(TrainingModule):
    """A ``TrainingModule`` that reads its metadata once and clones no gradient."""

    def __init__(self, module: Any, names: Sequence[str]) -> None:
        super().__init__(module)
        self._names = names

    def forward_backward(self, method_name: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs, count = self._run(method_name, inputs), len(self._names)
        self.named_grads = dict(zip(self._names, outputs[-2 * count : -count], strict=True))
        self.named_params = dict(zip(self._names, outputs[-count:], strict=True))
        return [output.numpy() for output in outputs[: -2 * count]]

    def run(self, method_name: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [output.numpy() for output in self._run(method_name, inputs)]

    def gradients(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self.named_gradients().items()}

    def parameters(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self.named_parameters().items()}

    def _run(self, method_name: str, inputs: Sequence[np.ndarray]) -> list[torch.Tensor]:
        # A view gives axes of size 1 their usual strides, from which the bindings guess the layout.
        tensors = [torch.from_numpy(array.reshape(-1).reshape(array.shape)) for array in inputs]
        return self.model.run_method(method_name, tensors, clone_outputs=False)


class NativeSGD:
    """ExecuTorch's SGD over ``parameters``, stepping with the module's latest gradients."""

    def __init__(self, parameters: dict[str, np.ndarray], options: FitOptions) -> None:
        self._parameters = {name: torch.from_numpy(p) for name, p in parameters.items()}
        self._native = get_sgd_optimizer(
            self._parameters,
            options.lr,
            options.momentum,
            options.dampening,
            options.weight_decay,
            options.nesterov,
        )

    def step(self, gradients: dict[str, np.ndarray]) -> None:
        self._native.step({name: torch.from_numpy(g) for name, g in gradients.items()})
