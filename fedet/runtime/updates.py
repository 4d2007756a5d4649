"""From gradients to new weights: small transforms, then an optimiser. All work in place."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import NonFiniteError
from fedet.runtime import bindings
from fedet.runtime.options import FitOptions

Update = Callable[[Tensors], None]


def add_proximal_term(parameters: Tensors, anchor: Mapping[str, np.ndarray], mu: float) -> Update:
    """Add the gradient of ``mu / 2 * |w - anchor|^2``.

    This is FedProx: Li et al., "Federated Optimization in Heterogeneous Networks", 2020.
    """

    def apply(gradients: Tensors) -> None:
        for name in anchor.keys() & gradients.keys():
            pull = parameters[name] - anchor[name]
            pull *= mu
            gradients[name] += pull

    return apply


def clip_by_global_norm(limit: float) -> Update:
    """Scale all gradients as ``torch.nn.utils.clip_grad_norm_`` does."""

    def apply(gradients: Tensors) -> None:
        flat = [gradient.reshape(-1) for gradient in gradients.values()]
        norm = math.sqrt(sum(float(np.einsum("i,i", g, g, dtype=np.float64)) for g in flat))
        if not math.isfinite(norm):
            raise NonFiniteError(f"The gradients' norm is {norm}. Lower lr, or check the loss.")
        if (scale := limit / (norm + 1e-6)) < 1:
            for gradient in flat:
                gradient *= scale

    return apply


class NumPySGD:
    """``torch.optim.SGD`` for the lean runtime: ExecuTorch's own binding links torch."""

    def __init__(self, parameters: Tensors, options: FitOptions) -> None:
        self._parameters, self._options = parameters, options
        self._velocities: Tensors = {}

    def step(self, gradients: Tensors) -> None:
        options = self._options
        for name, gradient in gradients.items():
            parameter, direction = self._parameters[name], gradient
            if options.weight_decay:
                gradient += options.weight_decay * parameter
            if options.momentum:
                if name not in self._velocities:
                    direction = self._velocities[name] = gradient.copy()
                else:
                    direction = self._velocities[name]
                    direction *= options.momentum
                    direction += (
                        (1 - options.dampening) * gradient if options.dampening else gradient
                    )
                if options.nesterov:
                    direction = gradient + options.momentum * direction
            parameter -= np.multiply(direction, options.lr, out=gradient)


class AdamW:
    """``torch.optim.AdamW``: Loshchilov and Hutter, "Decoupled Weight Decay Regularization"."""

    def __init__(self, parameters: Tensors, options: FitOptions) -> None:
        self._parameters, self._options, self._steps = parameters, options, 0
        self._moments = {n: (np.zeros_like(p), np.zeros_like(p)) for n, p in parameters.items()}

    def step(self, gradients: Tensors) -> None:
        options, (beta1, beta2) = self._options, map(float, self._options.betas)
        self._steps += 1
        rate = options.lr / (1 - beta1**self._steps)
        correction = math.sqrt(1 - beta2**self._steps)
        for name, gradient in gradients.items():
            parameter, (mean, square) = self._parameters[name], self._moments[name]
            parameter *= 1 - options.lr * options.weight_decay
            mean += (1 - beta1) * (gradient - mean)
            square *= beta2
            square += (1 - beta2) * gradient * gradient
            parameter -= rate * mean / (np.sqrt(square) / correction + options.eps)


def stepper(
    module: Any, names: Sequence[str], anchor: Mapping[str, np.ndarray], options: FitOptions
) -> Callable[[], None]:
    """A function that moves the parameters ``names`` by the module's latest gradients."""
    live = module.parameters()
    parameters, updates, native = {name: live[name] for name in names}, [], None
    if options.proximal_mu:
        updates.append(add_proximal_term(parameters, anchor, options.proximal_mu))
    if options.clip_norm is not None:
        updates.append(clip_by_global_norm(float(options.clip_norm)))
    if options.optimizer == "adamw":
        updates.append(AdamW(parameters, options).step)
    elif bindings.is_lean():
        updates.append(NumPySGD(parameters, options).step)
    else:
        from fedet.runtime.training_module import native_sgd

        native = native_sgd(module, names, options)

    def step() -> None:
        if updates:
            latest = module.gradients()
            gradients = {name: latest[name] for name in names}
            for update in updates:
                update(gradients)
        if native:
            native()

    return step
