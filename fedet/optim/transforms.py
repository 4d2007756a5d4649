"""The built-in transforms that come before an optimiser."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.checks import all_finite, patterns_in, real, require_positive
from fedet.data.source import as_array
from fedet.errors import ConfigError, NonFiniteError, StateError
from fedet.optim.base import InPlace, Step, Transform, Weights


@dataclass(frozen=True, eq=False)
class Add(InPlace):
    tensors: Weights = field(repr=False)

    def init(self, weights: Weights) -> Tensors:
        return _matched("optim.add", self.tensors, weights)

    def update(self, gradients: Tensors, tensors: Tensors, step: Step) -> Tensors:
        for name in tensors.keys() & gradients.keys():
            gradients[name] += tensors[name]
        return gradients


def add(tensors: Weights) -> Transform:
    """Add tensors to the gradients of the same names, as SCAFFOLD does with its correction.

    Args:
        tensors: For some or all of the state. One for a weight that does not train has no effect.

    Example:
        >>> shared, own = {"bias": np.ones(3)}, {"bias": np.zeros(3)}
        >>> correction = add({name: shared[name] - own[name] for name in shared})

    Reference:
        Karimireddy et al., "SCAFFOLD: Stochastic Controlled Averaging for Federated Learning",
        2020.
    """
    return Add(tensors)


@dataclass(frozen=True, eq=False)
class Proximal(InPlace):
    anchor: Weights = field(repr=False)
    mu: float

    def init(self, weights: Weights) -> Tensors:
        return _matched("optim.proximal", self.anchor, weights)

    def update(self, gradients: Tensors, anchor: Tensors, step: Step) -> Tensors:
        for name in anchor.keys() & gradients.keys():
            pull = step.weights[name] - anchor[name]
            pull *= self.mu
            gradients[name] += pull
        return gradients


def proximal(anchor: Weights, mu: float) -> Transform:
    """Add the gradient of ``mu / 2 * |w - anchor|^2``, which pulls the weights to `anchor`.

    Args:
        anchor: For some or all of the state. Other weights are not pulled. `Trainer.weights`
            stands for the values that `fit` starts with.
        mu: The strength of the pull.

    Example:
        >>> pull = proximal({"bias": np.zeros(3)}, mu=0.01)

    Reference:
        Li et al., "Federated Optimization in Heterogeneous Networks", 2020.
    """
    return Proximal(anchor, real("mu", mu))


@dataclass(frozen=True)
class ClipByGlobalNorm(InPlace):
    max_norm: float

    def update(self, gradients: Tensors, state: Any, step: Step) -> Tensors:
        flat = (gradient.reshape(-1) for gradient in gradients.values())
        norm = math.sqrt(sum(float(np.einsum("i,i", g, g, dtype=np.float64)) for g in flat))
        if not math.isfinite(norm):
            raise NonFiniteError(f"The gradients' norm is {norm}. Lower lr, or check the loss.")
        if (factor := self.max_norm / (norm + 1e-6)) < 1:
            for gradient in gradients.values():
                gradient *= factor
        return gradients


def clip_by_global_norm(max_norm: float) -> Transform:
    """Scale all gradients down together, as ``torch.nn.utils.clip_grad_norm_`` does.

    Args:
        max_norm: The largest joint L2 norm to let through.

    Example:
        >>> clip_by_global_norm(1.0)
        ClipByGlobalNorm(max_norm=1.0)

    Reference:
        Pascanu et al., "On the Difficulty of Training Recurrent Neural Networks", 2013.
    """
    require_positive("max_norm", max_norm)
    return ClipByGlobalNorm(float(max_norm))


@dataclass(frozen=True)
class Scale(InPlace):
    factor: float
    patterns: tuple[str, ...]

    def init(self, weights: Weights) -> set[str]:
        return _matching("optim.scale", self.patterns, weights)

    def update(self, gradients: Tensors, names: set[str], step: Step) -> Tensors:
        for name in names & gradients.keys():
            gradients[name] *= self.factor
        return gradients


def scale(factor: float, patterns: str | Iterable[str] = "*") -> Transform:
    """Multiply gradients by a number.

    Args:
        factor: Any finite number. A negative one climbs the loss.
        patterns: The names whose gradients to scale, such as ``"head.*"``. The default is all.

    Example:
        >>> scale(0.1, "body.*")
        Scale(factor=0.1, patterns=('body.*',))
    """
    return Scale(real("factor", factor, signed=True), patterns_in("patterns", patterns))


@dataclass(frozen=True)
class Freeze(InPlace):
    patterns: tuple[str, ...]
    exclude: tuple[str, ...]

    def frozen(self, names: Collection[str]) -> set[str]:
        chosen, spared = (
            _matching("optim.freeze", p, names) for p in (self.patterns, self.exclude)
        )
        return chosen - spared

    def update(self, gradients: Tensors, state: Any, step: Step) -> Tensors:
        return gradients


def freeze(patterns: str | Iterable[str], *, exclude: str | Iterable[str] = ()) -> Transform:
    """Hold parameters still, as ``requires_grad_(False)`` does.

    Wherever it stands in a chain, no transform gets their gradients. So they count in no norm, and
    neither weight decay nor momentum moves them. A layer's running statistics still change.

    Args:
        patterns: Their names, such as ``"body.*"``. Each pattern must match a parameter.
        exclude: Patterns for those among them that train all the same.

    Example:
        >>> only_the_head = freeze("*", exclude="head.*")
    """
    return Freeze(patterns_in("patterns", patterns), patterns_in("exclude", exclude))


def _matching(who: str, patterns: Iterable[str], names: Collection[str]) -> set[str]:
    found: set[str] = set()
    for pattern in patterns:
        if not (matches := {n for n in names if n == pattern or fnmatchcase(n, pattern)}):
            raise ConfigError(
                f"The pattern {pattern!r} of {who} matches no parameter. The first names are "
                f"{list(names)[:6]}."
            )
        found |= matches
    return found


def _matched(who: str, tensors: Any, weights: Weights) -> Tensors:
    """`tensors` as arrays that fit `weights`, and that do not move with them."""
    if not isinstance(tensors, Mapping):
        raise StateError(f"{who} takes a dict of arrays by name, not a {type(tensors).__name__}.")
    arrays = {}
    for name, tensor in tensors.items():
        if name not in weights:
            raise StateError(
                f"{who} has {name}, which is not in the program's state. The first names are "
                f"{list(weights)[:6]}."
            )
        array, weight = as_array(name, tensor), weights[name]
        if array.shape != weight.shape:
            raise StateError(f"{who} has {name} in shape {array.shape}, not {weight.shape}.")
        arrays[name] = array.astype(weight.dtype, copy=np.may_share_memory(array, weight))
        if not all_finite(arrays[name]):
            raise NonFiniteError(f"{who} has {name} with a value that is not finite.")
    return arrays
