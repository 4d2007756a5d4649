"""What a transform is, and how several become one."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.checks import all_finite, real
from fedet.errors import ConfigError, NonFiniteError, StateError
from fedet.optim.schedules import Schedule, constant_schedule

Weights = Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Step:
    """What a transform knows of the optimiser step that it is a part of."""

    number: int
    """The steps taken before this one in this call of `fit`."""
    total: int
    """The steps that `fit` takes unless it is stopped early."""
    lr: float
    """This step's learning rate, with the schedule applied."""
    loss: float
    """The mean loss of this step's rows."""
    weights: Weights = field(repr=False)
    """Read-only views of the live state, buffers included. Copy one to keep its value."""
    gradients_at: Callable[[Weights], Tensors] = field(repr=False)
    """The gradients of this step's batches, with other weights in place of some or all of the live
    ones. The dropout masks are the same, and the live state stays as it is."""


class Transform(ABC):
    """A function of each step's gradients, with explicit state.

    A transform only describes the work. What changes from step to step lives in the state that
    `init` returns, so one transform serves any number of calls of `fit`.

    Example:
        >>> class Smooth(Transform):
        ...     def init(self, weights):
        ...         return {name: np.zeros_like(weight) for name, weight in weights.items()}
        ...
        ...     def update(self, gradients, state, step):
        ...         for name, gradient in gradients.items():
        ...             state[name] += 0.1 * (gradient - state[name])
        ...         return {name: state[name] for name in gradients}
    """

    def init(self, weights: Weights) -> Any:
        """The state at the start of a `fit`, given read-only views of the live weights.

        The default is an empty dict.
        """
        return {}

    @abstractmethod
    def update(self, gradients: Tensors, state: Any, step: Step) -> Weights:
        """The new gradients, under the same names and in the same shapes.

        Args:
            gradients: One for each weight that trains. They are yours to change or to keep.
            state: What `init` returned. Change it in place.
            step: The step's number and rate, and the live weights.
        """

    def frozen(self, names: Collection[str]) -> Collection[str]:
        """Those of the parameters `names` that must not move. No transform gets their gradients."""
        return ()


class InPlace(Transform):
    """One of fedet's own transforms, which is trusted with the program's own gradient memory."""


@dataclass(frozen=True, kw_only=True)
class Optimizer(Transform):
    """The last transform of a step. What its `update` returns is subtracted from the weights.

    Attributes:
        lr: The learning rate. `update` finds the scheduled one in `step.lr`.
        schedule: A function of the step's number and the number of steps, whose result
            multiplies `lr`.
    """

    lr: float
    schedule: Schedule = field(default_factory=constant_schedule)

    def __post_init__(self) -> None:
        object.__setattr__(self, "lr", real("lr", self.lr))
        if not callable(self.schedule):
            raise ConfigError(
                f"schedule is {self.schedule!r:.80}, but must be a function of (step, total), "
                "such as optim.cosine_schedule()."
            )

    def lr_at(self, number: int, total: int) -> float:
        """The learning rate of step `number`, counted from 0, of `total`."""
        return self.lr * real("The schedule's result", self.schedule(number, total))

    def effective_lr(self, rates: Iterable[float]) -> float | None:
        """How far steps at `rates` move a weight whose gradient is always 1.

        It is None for an optimiser whose steps are not linear in the gradients.
        """
        return None


TransformLike = Transform | Callable[[Tensors, Step], Weights]


@dataclass(frozen=True)
class Chain(InPlace):
    links: tuple[Transform, ...]

    def init(self, weights: Weights) -> list[Any]:
        return [link.init(weights) for link in self.links]

    def update(self, gradients: Tensors, state: list[Any], step: Step) -> Tensors:
        for link, own in zip(self.links, state, strict=True):
            if isinstance(link, InPlace):
                link.update(gradients, own, step)
            else:
                # The program reuses its memory, which would change what a transform has kept.
                copies = {name: gradient.copy() for name, gradient in gradients.items()}
                _write_back(link, link.update(copies, own, step), gradients, step)
        return gradients

    def frozen(self, names: Collection[str]) -> set[str]:
        return {name for link in self.links for name in link.frozen(names)}


def chain(*transforms: TransformLike) -> Chain:
    """Apply transforms one after another.

    Args:
        transforms: Transforms, or plain functions as for `from_function`. Only the last may be
            an optimiser.

    Example:
        >>> from fedet import optim
        >>> step = optim.chain(optim.freeze("body.*"), optim.clip_by_global_norm(1), optim.adam())
        >>> len(step.links)
        3
    """
    links: list[Transform] = []
    for given in transforms:
        link = given if isinstance(given, Transform) else from_function(given)
        links += link.links if isinstance(link, Chain) else [link]
    if early := [link for link in links[:-1] if isinstance(link, Optimizer)]:
        raise ConfigError(
            f"{_name(early[0])} is an optimiser, so it must come last, but {_name(links[-1])} "
            "follows it."
        )
    return Chain(tuple(links))


@dataclass(frozen=True)
class Function(Transform):
    function: Callable[[Tensors, Step], Weights]

    def update(self, gradients: Tensors, state: Any, step: Step) -> Weights:
        return self.function(gradients, step)


def from_function(function: Callable[[Tensors, Step], Weights]) -> Transform:
    """Make a transform with no state. `chain` and `Trainer.fit` do this to a plain function.

    Args:
        function: Takes the gradients and the `Step`, and returns the new gradients.

    Example:
        >>> @from_function
        ... def signs(gradients, step):
        ...     return {name: np.sign(gradient) for name, gradient in gradients.items()}
    """
    if isinstance(function, type) or not callable(function):
        raise ConfigError(
            "A transform must be an instance of optim.Transform, or a function of "
            f"(gradients, step), not {function!r:.80}. Join several with optim.chain."
        )
    try:
        inspect.signature(function).bind("gradients", "step")
    except TypeError:
        raise ConfigError(
            f"The transform {_name(Function(function))} must take (gradients, step), not "
            f"{inspect.signature(function)}."
        ) from None
    return Function(function)


def _name(link: Transform) -> str:
    named = link.function if isinstance(link, Function) else link
    return getattr(named, "__name__", type(named).__name__)


def _write_back(link: Transform, result: Any, gradients: Tensors, step: Step) -> None:
    """Put what a user's transform returned into `gradients`, or say what is wrong with it."""
    if not isinstance(result, Mapping):
        raise StateError(
            f"The transform {_name(link)} returned {type(result).__name__}, but must return the "
            "gradients, as a dict by name."
        )
    if result.keys() != gradients.keys():
        problems = [f"{name} is missing" for name in gradients if name not in result]
        problems += [f"{name} does not train" for name in result if name not in gradients]
        raise StateError(
            f"The transform {_name(link)} must return the names that it was given, but "
            f"{', '.join(problems[:5])}. To hold a weight still, use optim.freeze."
        )
    for name, gradient in gradients.items():
        array = np.asarray(result[name])
        if array.shape != gradient.shape or array.dtype.kind not in "biuf":
            raise StateError(
                f"The transform {_name(link)} returned {name} as {array.dtype} of shape "
                f"{array.shape}, but it must be real numbers of shape {gradient.shape}."
            )
        gradient[...] = array
        if not all_finite(gradient):
            raise NonFiniteError(
                f"The gradient of {name} is not finite after the transform {_name(link)}, in "
                f"step {step.number}. Check the transform, or lower lr."
            )
