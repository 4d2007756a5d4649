"""The ε that a series of noised sums spends.

Neighbouring inputs differ by adding or removing one unit: a client, or a record.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from fedet.accounting.losses import Counts, Release, delta_of, epsilon_of, gaussian_delta

__all__ = ["Ledger", "Release", "gaussian_delta", "least_noise", "noise_for"]

_VERSION = 1


class Ledger:
    """The releases made so far. Their ε depends only on how many there are of each kind.

    Example:
        >>> ledger = Ledger().plus(Release(noise_multiplier=1.0, sample_rate=0.001), 1000)
        >>> round(ledger.epsilon(delta=1e-5), 2)
        0.15
    """

    def __init__(self, counts: Mapping[Release, int] | None = None) -> None:
        self._counts = +Counter(counts)

    def __len__(self) -> int:
        return self._counts.total()

    @property
    def counts(self) -> Counts:
        """Each kind of release with its number, in a fixed order."""
        return tuple(sorted(self._counts.items()))

    def plus(self, release: Release, count: int = 1) -> "Ledger":
        """A new ledger, with `count` more of `release`."""
        return Ledger(self._counts + Counter({release: count}))

    def epsilon(self, delta: float) -> float:
        """An upper bound on the ε at `delta`."""
        return epsilon_of(self.counts, delta) if self else 0.0

    def delta(self, epsilon: float) -> float:
        """An upper bound on the δ at `epsilon`."""
        return delta_of(self.counts, epsilon) if self else 0.0

    def state_dict(self) -> dict[str, Any]:
        """The ledger as JSON."""
        rows = [[*release, count] for release, count in self._counts.items()]
        return {"version": _VERSION, "releases": rows}

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> "Ledger":
        if state.get("version") != _VERSION:
            raise ValueError(f"the ledger has version {state.get('version')!r}, not {_VERSION}")
        return cls({Release(noise, rate): count for noise, rate, count in state["releases"]})


def noise_for(epsilon: float, delta: float, *, sample_rate: float, count: int) -> float:
    """The least noise multiplier, within 0.1%, at which `count` releases spend at most ε."""

    def suffices(noise: float) -> bool:
        return Ledger({Release(noise, sample_rate): count}).epsilon(delta) <= epsilon

    return least_noise(suffices)


def least_noise(suffices: Callable[[float], bool], within: float = 0.001) -> float:
    """The least noise multiplier that `suffices`, `within` that share. There must be one."""
    high = 1.0
    while not suffices(high):
        high *= 2
    while suffices(low := high / 2):
        high = low
    while high > low * (1 + within):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
