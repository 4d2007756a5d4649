"""The ε that a series of noised sums spends, by `dp_accounting`'s privacy loss distributions.

Neighbouring inputs differ by adding or removing one unit: a client, or a record. `dp_accounting`
brings SciPy with it, so it is imported only when a figure is asked for.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from fedet.errors import ConfigError

_VERSION = 1
# With less noise ε is in the hundreds, and sampling gets no credit.
LEAST_SAMPLED_NOISE = 0.05


class Release(NamedTuple):
    """One sum with Gaussian noise.

    Attributes:
        noise_multiplier: The noise's standard deviation, over the most that one unit moves the sum.
        sample_rate: The chance of each unit to be in the sum, drawn independently and in secret.
    """

    noise_multiplier: float
    sample_rate: float = 1.0

    @property
    def spread(self) -> float:
        """Roughly, the standard deviation of this release's privacy loss."""
        noise, rate = self
        return min(rate * math.sqrt(math.expm1(noise**-2)), 1 / noise)


Counts = tuple[tuple[Release, int], ...]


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
        return _epsilon(self.counts, delta) if self else 0.0

    def delta(self, epsilon: float) -> float:
        """An upper bound on the δ at `epsilon`."""
        return float(_composed(self.counts).get_delta_for_epsilon(epsilon)) if self else 0.0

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


def least_noise(suffices: Callable[[float], bool]) -> float:
    """The least noise multiplier that `suffices`, within 0.1%. There must be one."""
    high = 1.0
    while not suffices(high):
        high *= 2
    while suffices(low := high / 2):
        high = low
    while high > low * 1.001:
        middle = math.sqrt(low * high)
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high


def gaussian_delta(epsilon: float, noise_multiplier: float) -> float:
    """The δ at `epsilon` of one release with no sampling (Balle and Wang, 2018, Theorem 8)."""

    def cdf(x: float) -> float:
        return math.erfc(-x / math.sqrt(2)) / 2

    half, shift = 0.5 / noise_multiplier, epsilon * noise_multiplier
    tail = cdf(-half - shift)
    return cdf(half - shift) - (math.exp(epsilon + math.log(tail)) if tail else 0.0)


def as_one_release(counts: Iterable[tuple[Release, int]]) -> float:
    """The noise multiplier of the one release that equals all of `counts`, with no sampling."""
    return 1 / math.hypot(*(math.sqrt(n) / release.noise_multiplier for release, n in counts))


def library() -> ModuleType:
    """`dp_accounting`, or a `ConfigError` that says how to get it."""
    try:
        import dp_accounting
    except ImportError as error:
        raise ConfigError("Reporting ε needs an extra: pip install 'fedet[dp]'.") from error
    return dp_accounting  # type: ignore[no-any-return]


@functools.lru_cache(maxsize=256)
def _epsilon(counts: Counts, delta: float) -> float:
    unsampled = float(library().get_epsilon_gaussian(as_one_release(counts), delta))
    if not _gets_credit(counts):
        return unsampled
    return min(float(_composed(counts).get_epsilon_for_delta(delta)), unsampled)


def _composed(counts: Counts) -> Any:
    if not _gets_credit(counts):
        return library().pld.privacy_loss_mechanism.GaussianPrivacyLoss(as_one_release(counts))
    interval = _interval([release for release, _ in counts])
    parts = (_distribution(release, interval).self_compose(count) for release, count in counts)
    return functools.reduce(lambda first, second: first.compose(second), parts)


def _gets_credit(counts: Counts) -> bool:
    noises, rates = zip(*(release for release, _ in counts), strict=True)
    return bool(min(rates) < 1 and min(noises) >= LEAST_SAMPLED_NOISE)


def _interval(releases: list[Release]) -> float:
    """The step to which privacy losses are rounded up, which can only raise ε.

    It is small beside the spread of one release's loss, unless that would take too many steps to
    cover the loss's range.
    """
    spread = min(release.spread for release in releases)
    least = min(noise for noise, _ in releases)
    return max(spread / 50, (0.5 / least**2 + 10 / least) / 50_000)


@functools.lru_cache(maxsize=16)
def _distribution(release: Release, interval: float) -> Any:
    return library().pld.privacy_loss_distribution.from_gaussian_mechanism(
        release.noise_multiplier,
        sampling_prob=release.sample_rate,
        value_discretization_interval=interval,
    )
