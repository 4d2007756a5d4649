"""Clipping and noise for one update, and local DP, which is made of them."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from fedet.accounting import Release, gaussian_delta, least_noise
from fedet.aliases import Tensors
from fedet.checks import require_positive
from fedet.runtime.entropy import gaussian
from fedet.wire.tensors import as_float

STATISTICS_SHARE = math.sqrt(0.1)
"""The most of a clipping norm that running statistics can take. That leaves the parameters 95%."""


@dataclass(frozen=True)
class Clipping:
    """The bound on one update, and so the scale of its noise.

    Running statistics have the scale of the raw data, so their change can be thousands of times
    that of the parameters. They get only `STATISTICS_SHARE` of the norm, and what the parameters
    leave. To let them reach their values all the same, a large one is counted in large units.

    Attributes:
        statistics: Their names, each with the least size that its values are taken to have.
        gain: A value's unit is this times its size before the update, or 1 if that is more.
    """

    norm: float
    statistics: Mapping[str, float] = field(default_factory=dict)
    gain: float = 0

    def __post_init__(self) -> None:
        require_positive("clipping_norm", self.norm)

    def unit(self, name: str, before: np.ndarray) -> np.ndarray | float:
        """The change in each value of a tensor that counts as 1 towards the norm."""
        if not self.gain or name not in self.statistics:
            return 1.0
        return np.maximum(np.maximum(np.abs(before), self.statistics[name]) * self.gain, 1.0)

    def lengths(self, changes: Tensors, before: Tensors) -> tuple[float, float]:
        """The norms of the parameters' changes and of the statistics', in their units."""
        measured = {
            n: c / self.unit(n, before[n]) for n, c in changes.items() if n in self.statistics
        }
        return _norm({n: c for n, c in changes.items() if n not in measured}), _norm(measured)

    def reach(self, before: Tensors) -> float:
        """The furthest that a clipped update can move one value."""
        units = (np.max(self.unit(name, before[name]), initial=1) for name in self.statistics)
        return self.norm * float(max(units, default=1))

    def holds(self, before: Tensors, after: Tensors, error: float) -> bool:
        """Whether an update is within the norm, but for `error` and a rounding in each value."""
        slack = _norm({name: np.abs(np.spacing(array)) + error for name, array in before.items()})
        length = math.hypot(*self.lengths(changes_of(before, after), before))
        return length <= self.norm * (1 + 1e-5) + slack

    def exactly(self, before: Tensors, after: Tensors) -> tuple[Tensors, bool]:
        """`after`, moved to within the norm of `before`, and whether its parameters had to move.

        It is float64, since rounding a large value could take the update beyond the norm.
        """
        changes = changes_of(before, after)
        trained, measured = self.lengths(changes, before)
        reserved = min(measured / self.norm, STATISTICS_SHARE)
        for_trained = self.norm * math.sqrt(1 - reserved**2)
        for_measured = self.norm * math.sqrt(1 - (min(trained, for_trained) / self.norm) ** 2)
        for name, change in changes.items():
            is_measured = name in self.statistics
            length, most = (measured, for_measured) if is_measured else (trained, for_trained)
            change *= most / length if length > most else 1
            change += before[name]
        return changes, trained > for_trained

    def rounded(self, before: Tensors, after: Tensors) -> tuple[Tensors, bool]:
        """As `exactly`, in float32. Each value is rounded towards where it was."""
        exact, moved = self.exactly(before, after)
        for name, array in exact.items():
            start, nearest = as_float(before[name]), as_float(array)
            beyond = np.where(array > start, nearest > array, nearest < array)
            exact[name] = np.where(beyond, np.nextafter(nearest, start), nearest)
        return exact, moved


@dataclass(frozen=True, kw_only=True)
class LocalDP:
    """Makes each update (ε, δ)-differentially private before it leaves the client.

    The update is clipped to `clipping_norm`, so any two differ by at most twice that, and gets
    Gaussian noise to match. The guarantee is for one round; rounds add up in the client's ledger.
    """

    clipping_norm: float
    epsilon: float
    delta: float = 1e-5

    def __post_init__(self) -> None:
        require_positive("clipping_norm", self.clipping_norm)
        require_positive("epsilon", self.epsilon)
        require_positive("delta", self.delta, below=1)

    @property
    def stddev(self) -> float:
        """The standard deviation of the noise on each value."""
        return 2 * self.clipping_norm * _noise_multiplier(self.epsilon, self.delta)

    @property
    def release(self) -> Release:
        """One update, as a ledger counts it."""
        return Release(self.stddev / (2 * self.clipping_norm))

    def apply(
        self, before: Tensors, after: Tensors, statistics: Mapping[str, float] | None = None
    ) -> Tensors:
        """`after`, with its difference from `before` clipped and noised."""
        clipped, _ = Clipping(self.clipping_norm, statistics or {}).exactly(before, after)
        return {name: as_float(a + gaussian(a.shape, self.stddev)) for name, a in clipped.items()}


def distance(before: Tensors, after: Tensors) -> float:
    """The L2 norm of an update."""
    return _norm(changes_of(before, after))


def changes_of(before: Tensors, after: Tensors) -> Tensors:
    """`after` minus `before`, in float64 and with an axis. A frozen infinity has not moved."""
    return {
        name: np.subtract(
            after[name],
            start,
            out=np.zeros(start.shape or 1),
            where=np.isfinite(start),
            dtype=float,
        )
        for name, start in before.items()
    }


def _norm(changes: Tensors) -> float:
    return math.hypot(*(np.linalg.norm(change) for change in changes.values()))


@functools.cache
def _noise_multiplier(epsilon: float, delta: float) -> float:
    """The least noise for (ε, δ), by Theorem 8 of Balle and Wang (2018).

    The classical formula, which Flower's `LocalDpMod` uses, is proven only for ε below 1, and
    adds too little noise for large ε.
    """
    return least_noise(lambda noise: gaussian_delta(epsilon, noise) <= delta, within=1e-12)
