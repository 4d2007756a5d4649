"""The settings of DP-SGD, and what a `fit` spends under them."""

import functools
import math
from dataclasses import dataclass

from fedet import accounting
from fedet.checks import real, require_positive, whole
from fedet.errors import ConfigError


@dataclass(frozen=True)
class Spending:
    """The noised steps of one `fit`. They follow from its options and the number of examples.

    Attributes:
        noise_multiplier: The noise's standard deviation, over the clipping norm.
        sample_rate: The chance of each example to be in a step.
        steps: How many there are, empty ones included.
        delta: The δ at which `epsilon` is given.
    """

    noise_multiplier: float
    sample_rate: float
    steps: int
    delta: float

    @property
    def release(self) -> accounting.Release:
        """One step, as a ledger counts it."""
        return accounting.Release(self.noise_multiplier, self.sample_rate)

    @property
    def epsilon(self) -> float:
        """The ε of these steps alone, for adding or removing one example."""
        if not self.noise_multiplier:
            return math.inf
        return accounting.Ledger({self.release: self.steps}).epsilon(self.delta)


@dataclass(frozen=True, kw_only=True)
class RecordDP:
    """DP-SGD, which protects each example. It needs a program exported with ``per_example=True``.

    Each step draws a Poisson sample, clips each example's gradient, adds Gaussian noise to their
    sum, and divides by the sample's expected size. Give ``noise_multiplier`` or ``target_epsilon``.

    Attributes:
        clipping_norm: The largest L2 norm of one example's gradient, over all parameters.
        noise_multiplier: The noise's standard deviation, over ``clipping_norm``.
        target_epsilon: Use the least noise that keeps ε within this.
        delta: The δ of the target, and of each ε that is reported.
        rounds: How many equal calls of `Trainer.fit` share the target. None stands for one.

    Example:
        >>> private = RecordDP(clipping_norm=1.0, noise_multiplier=1.1)
        >>> round(private.spending(sample_rate=0.01, steps=1000).epsilon, 1)
        1.5

    Reference:
        Abadi et al., "Deep Learning with Differential Privacy", 2016.
    """

    clipping_norm: float
    noise_multiplier: float | None = None
    target_epsilon: float | None = None
    delta: float = 1e-5
    rounds: int | None = None

    def __post_init__(self) -> None:
        require_positive("clipping_norm", self.clipping_norm)
        require_positive("delta", self.delta, below=1)
        if (self.noise_multiplier is None) == (self.target_epsilon is None):
            raise ConfigError("RecordDP takes exactly one of noise_multiplier and target_epsilon.")
        if self.target_epsilon is not None:
            require_positive("target_epsilon", self.target_epsilon)
        elif self.rounds is not None:
            raise ConfigError("rounds shares out target_epsilon, so it has no effect without it.")
        for name in ("clipping_norm", "noise_multiplier", "target_epsilon", "delta"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, real(name, value))
        if self.rounds is not None:
            object.__setattr__(self, "rounds", whole("rounds", self.rounds, 1))

    def spending(self, *, sample_rate: float, steps: int) -> Spending:
        """What a `fit` of ``steps`` spends. `Trainer.spending` finds both arguments for you."""
        noise = self.noise_multiplier
        if noise is None:
            count = steps * (self.rounds or 1)
            noise = _noise_for(self.target_epsilon, self.delta, sample_rate, count)
        return Spending(noise, sample_rate, steps, self.delta)


@functools.lru_cache(maxsize=1024)
def _noise_for(epsilon: float, delta: float, sample_rate: float, count: int) -> float:
    return accounting.noise_for(epsilon, delta, sample_rate=sample_rate, count=count)
