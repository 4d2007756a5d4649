"""Learning-rate schedules, as the transformers library has them.

A schedule is a function of a step's number, counted from 0, and of the number of steps. Its result
multiplies the learning rate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fedet.checks import whole

Schedule = Callable[[int, int], float]

DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: 0.5 * (1.0 + math.cos(math.pi * progress)),
}


@dataclass(frozen=True)
class WarmupThenDecay:
    """A straight rise from 0 to 1, and then one of `DECAYS` over the steps that are left."""

    decay: str
    warmup_steps: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "warmup_steps", whole("warmup_steps", self.warmup_steps, 0))

    def __call__(self, number: int, total: int) -> float:
        if number < self.warmup_steps:
            return (1 if total == 1 else number) / self.warmup_steps  # One step must move.
        progress = (number - self.warmup_steps) / max(1, total - self.warmup_steps)
        return DECAYS[self.decay](min(progress, 1.0))


def constant_schedule(warmup_steps: int = 0) -> Schedule:
    """Keep the rate, after a warm-up.

    Args:
        warmup_steps: The steps over which the rate rises from 0. The first has a rate of 0, unless
            it is the only one. Then it has the second's.

    Example:
        >>> [constant_schedule(warmup_steps=2)(number, 4) for number in range(4)]
        [0.0, 0.5, 1.0, 1.0]
    """
    return WarmupThenDecay("constant", warmup_steps)


def linear_schedule(warmup_steps: int = 0) -> Schedule:
    """Lower the rate in a straight line, which reaches 0 just after the last step.

    Args:
        warmup_steps: The steps over which the rate first rises from 0.

    Example:
        >>> [linear_schedule()(number, 4) for number in range(4)]
        [1.0, 0.75, 0.5, 0.25]
    """
    return WarmupThenDecay("linear", warmup_steps)


def cosine_schedule(warmup_steps: int = 0) -> Schedule:
    """Lower the rate along half a cosine, which reaches 0 just after the last step.

    Args:
        warmup_steps: The steps over which the rate first rises from 0.

    Example:
        >>> [round(cosine_schedule()(number, 3), 2) for number in range(3)]
        [1.0, 0.75, 0.25]

    Reference:
        Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts", 2017.
    """
    return WarmupThenDecay("cosine", warmup_steps)
