"""The runtime where torch is present: ExecuTorch's ``TrainingModule`` and native SGD."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from executorch.extension.training import TrainingModule, get_sgd_optimizer

from fedet.aliases import Tensors
from fedet.optim.optimizers import SGD


class TorchModule(TrainingModule):
    """A ``TrainingModule`` that reads its metadata once and clones no gradient."""

    def __init__(self, module: Any, names: Sequence[str]) -> None:
        super().__init__(module)
        self._names = names
        self.named_params: dict[str, torch.Tensor] | None = None

    def forward_backward(self, method_name: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        outputs, count = self._run(method_name, inputs), len(self._names)
        self.named_grads = dict(zip(self._names, outputs[-2 * count : -count], strict=True))
        if self.named_params is None:
            self.named_params = dict(zip(self._names, outputs[-count:], strict=True))
        return [output.numpy() for output in outputs[: -2 * count]]

    def run(self, method_name: str, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        return [output.numpy() for output in self._run(method_name, inputs)]

    def gradients(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self.named_gradients().items()}

    def parameters(self) -> dict[str, np.ndarray]:
        return {name: tensor.numpy() for name, tensor in self.named_parameters().items()}

    def _run(self, method_name: str, inputs: Sequence[Any]) -> list[torch.Tensor]:
        return self.model.run_method(method_name, inputs, clone_outputs=False)


def native_sgd(
    module: TorchModule, names: Sequence[str], optimizer: SGD
) -> Callable[[Tensors], None]:
    """A step of ExecuTorch's SGD on the parameters ``names``, at a constant rate."""
    sgd = get_sgd_optimizer(
        {name: module.named_parameters()[name] for name in names},
        optimizer.lr,
        optimizer.momentum,
        optimizer.dampening,
        optimizer.weight_decay,
        optimizer.nesterov,
    )
    return lambda gradients: sgd.step({name: torch.from_numpy(gradients[name]) for name in names})
