"""The optimisers of ``torch.optim``, each as a transform from gradients to a step."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.checks import flag, real
from fedet.errors import ConfigError
from fedet.optim.base import InPlace, Optimizer, Step
from fedet.optim.schedules import Schedule, constant_schedule

_CONSTANT = constant_schedule()


@dataclass(frozen=True, kw_only=True)
class SGD(Optimizer, InPlace):
    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool

    def update(self, gradients: Tensors, velocities: dict[str, Any], step: Step) -> Tensors:
        for name, gradient in gradients.items():
            direction = gradient
            if self.weight_decay:
                gradient += self.weight_decay * step.weights[name]
            if self.momentum:
                if is_new := name not in velocities:
                    velocities[name] = (np.empty_like(gradient),)
                (direction,) = velocities[name]
                if is_new or not step.number:
                    direction[...] = gradient
                else:
                    direction *= self.momentum
                    direction += (1 - self.dampening) * gradient if self.dampening else gradient
                if self.nesterov:
                    direction = gradient + self.momentum * direction
            np.multiply(direction, step.lr, out=gradient)
        return gradients

    def effective_lr(self, rates: Iterable[float]) -> float:
        distance, velocity = 0.0, 1.0
        for rate in rates:
            distance += rate * (1 + self.momentum * velocity if self.nesterov else velocity)
            if self.momentum:
                velocity = self.momentum * velocity + 1 - self.dampening
        return distance


def sgd(
    lr: float = 0.01,
    *,
    momentum: float = 0.0,
    dampening: float = 0.0,
    weight_decay: float = 0.0,
    nesterov: bool = False,
    schedule: Schedule = _CONSTANT,
) -> Optimizer:
    """Stochastic gradient descent, as ``torch.optim.SGD``.

    Args:
        lr: The learning rate.
        momentum: The share of the velocity that each step keeps.
        dampening: The share of each gradient but the first that the velocity leaves out.
        weight_decay: Adds this multiple of each weight to its gradient.
        nesterov: Use Nesterov's momentum.
        schedule: Multiplies `lr`, step by step.

    Example:
        >>> sgd(0.5, momentum=0.5).effective_lr([0.5, 0.5])
        1.25

    Reference:
        Sutskever et al., "On the Importance of Initialization and Momentum in Deep Learning", 2013.
    """
    optimizer = SGD(
        lr=lr,
        schedule=schedule,
        momentum=real("momentum", momentum),
        dampening=real("dampening", dampening, 1),
        weight_decay=real("weight_decay", weight_decay),
        nesterov=flag("nesterov", nesterov),
    )
    if nesterov and (momentum == 0 or dampening != 0):
        raise ConfigError(
            f"nesterov needs momentum above 0 and no dampening, not momentum={momentum} "
            f"and dampening={dampening}."
        )
    return optimizer


@dataclass(frozen=True, kw_only=True)
class Adam(Optimizer, InPlace):
    betas: Sequence[float]
    eps: float
    weight_decay: float
    decoupled: bool
    """Whether the decay shrinks the weights directly, and so stays out of the moments."""

    def __post_init__(self) -> None:
        super().__post_init__()
        is_pair = isinstance(self.betas, tuple | list) and len(self.betas) == 2
        if not is_pair or any(real("betas", beta, 1) == 1 for beta in self.betas):
            raise ConfigError(f"betas must be two numbers in [0, 1), not {self.betas!r}.")
        object.__setattr__(self, "betas", tuple(map(float, self.betas)))
        for name in ("eps", "weight_decay"):
            object.__setattr__(self, name, real(name, getattr(self, name)))

    def update(self, gradients: Tensors, moments: dict[str, Any], step: Step) -> Tensors:
        beta1, beta2 = self.betas
        rate = step.lr / (1 - beta1 ** (step.number + 1))
        correction = math.sqrt(1 - beta2 ** (step.number + 1))
        for name, gradient in gradients.items():
            if name not in moments:
                moments[name] = np.zeros_like(gradient), np.zeros_like(gradient)
            mean, square = moments[name]
            if self.weight_decay and not self.decoupled:
                gradient += self.weight_decay * step.weights[name]
            mean += (1 - beta1) * (gradient - mean)
            square *= beta2
            square += (1 - beta2) * gradient * gradient
            np.divide(rate * mean, np.sqrt(square) / correction + self.eps, out=gradient)
            if self.weight_decay and self.decoupled:
                gradient += step.lr * self.weight_decay * step.weights[name]
        return gradients


def adam(
    lr: float = 0.001,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    schedule: Schedule = _CONSTANT,
) -> Optimizer:
    """Adam, as ``torch.optim.Adam``.

    Args:
        lr: The learning rate.
        betas: The decay rates of the means of the gradient and of its square.
        eps: Added to the denominator.
        weight_decay: Adds this multiple of each weight to its gradient.
        schedule: Multiplies `lr`, step by step.

    Example:
        >>> from fedet import optim
        >>> optim.adam(0.01, schedule=optim.linear_schedule()).lr_at(5, 10)
        0.005

    Reference:
        Kingma and Ba, "Adam: A Method for Stochastic Optimization", 2015.
    """
    return Adam(
        lr=lr, schedule=schedule, betas=betas, eps=eps, weight_decay=weight_decay, decoupled=False
    )


def adamw(
    lr: float = 0.001,
    *,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    schedule: Schedule = _CONSTANT,
) -> Optimizer:
    """Adam with decoupled weight decay, as ``torch.optim.AdamW``, but with no decay by default.

    The arguments are those of `adam`. Each step shrinks the weights by ``lr * weight_decay``.

    Example:
        >>> adamw(3e-4, weight_decay=0.01).lr
        0.0003

    Reference:
        Loshchilov and Hutter, "Decoupled Weight Decay Regularization", 2019.
    """
    return Adam(
        lr=lr, schedule=schedule, betas=betas, eps=eps, weight_decay=weight_decay, decoupled=True
    )
