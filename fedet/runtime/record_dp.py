"""The settings of DP-SGD, and what a `fit` spends under them."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from fedet import accounting
from fedet.checks import real, require_positive, whole
from fedet.errors import ConfigError

_USED_UP = 0.99
"""Past this share of a target, further steps would be all noise."""


@dataclass(frozen=True)
class Spending:
    """The noised steps of one `fit`. They follow from its options and the number of examples.

    Attributes:
        noise_multiplier: The noise's standard deviation, over the clipping norm.
        sample_rate: The chance of each example to be in a step.
        steps: How many there are, empty ones included.
        delta: The δ at which `epsilon` is given.
        earlier: The noised steps that the same trainer took before these.
    """

    noise_multiplier: float
    sample_rate: float
    steps: int
    delta: float
    earlier: accounting.Ledger = field(default_factory=accounting.Ledger, compare=False, repr=False)

    @property
    def release(self) -> accounting.Release:
        """One step, as a ledger counts it."""
        return accounting.Release(self.noise_multiplier, self.sample_rate)

    @property
    def ledger(self) -> accounting.Ledger:
        """These steps and the earlier ones."""
        return self.earlier.plus(self.release, self.steps)

    @property
    def epsilon(self) -> float:
        """The ε of these steps and the earlier ones, for adding or removing one example."""
        return _epsilon(self.ledger, self.delta)


@dataclass(frozen=True, kw_only=True)
class RecordDP:
    """DP-SGD, which protects each example. It needs a program exported with ``per_example=True``.

    Each step draws a Poisson sample, clips each example's gradient, adds Gaussian noise to their
    sum, and divides by the sample's expected size. Give ``noise_multiplier`` or ``target_epsilon``.

    Attributes:
        clipping_norm: The largest L2 norm of one example's gradient, over all parameters.
        noise_multiplier: The noise's standard deviation, over ``clipping_norm``.
        target_epsilon: Use the least noise that keeps ε within this, over all of a trainer's calls.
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

    def spending(
        self, *, sample_rate: float, steps: int, earlier: Sequence[Spending] = ()
    ) -> Spending:
        """What a `fit` of ``steps`` spends after ``earlier`` ones. See also `Trainer.spending`.

        Raises:
            ConfigError: They have used up the target.
        """
        ledger = earlier[-1].ledger if earlier else accounting.Ledger()
        noise = self.noise_multiplier
        if noise is None:
            noise = self._noise_for_target(ledger, len(earlier), sample_rate, steps)
        return Spending(noise, sample_rate, steps, self.delta, ledger)

    def _noise_for_target(
        self, ledger: accounting.Ledger, calls: int, rate: float, steps: int
    ) -> float:
        """An equal share of the target, or of what is left of it if earlier calls took more."""
        target, rounds = self.target_epsilon, self.rounds or 1
        assert target is not None
        share, to_come = _noise_for(target, self.delta, rate, steps * rounds), rounds - calls

        def suffices(noise: float) -> bool:
            after = ledger.plus(accounting.Release(noise, rate), steps * max(to_come, 1))
            return _epsilon(after, self.delta) <= target

        if suffices(share):
            return share
        if (spent := _epsilon(ledger, self.delta)) > _USED_UP * target:
            raise ConfigError(
                f"This trainer has spent ε = {spent:.3g} in {calls} call(s) of fit, which leaves "
                f"nothing of its target_epsilon of {target:g}. To share a target among several "
                "calls, give RecordDP their number as rounds= from the first call on."
            )
        return accounting.least_noise(suffices)


def _epsilon(ledger: accounting.Ledger, delta: float) -> float:
    is_noised = all(release.noise_multiplier for release, _ in ledger.counts)
    return ledger.epsilon(delta) if is_noised else math.inf


@functools.lru_cache(maxsize=1024)
def _noise_for(epsilon: float, delta: float, sample_rate: float, count: int) -> float:
    return accounting.noise_for(epsilon, delta, sample_rate=sample_rate, count=count)
