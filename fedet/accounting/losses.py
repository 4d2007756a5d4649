"""Privacy loss distributions of the sampled Gaussian mechanism. Each approximation only raises ε.

A release's loss is put on a grid as in Doroshenko et al., "Connect the Dots" (2022), and releases
are composed by the FFT as in Koskela et al. (2020).
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

import numpy as np

_POINTS = 2**17  # The most points on the grid, which bounds the memory.
_KINDS = 24  # The most kinds of release that are composed apart, which bounds the time.
_MOST_RELEASES = 10**8
_LEAST_SAMPLED_NOISE = 0.05  # With less, ε is in the hundreds, and sampling gets no credit.
_DEVIATIONS = 10
_TAIL = 1e-18
_TILTS = 2.0 ** np.arange(-5, 8)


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


class _Loss(NamedTuple):
    """The chances of the losses at `first`, `first + 1`, ... steps, and of an infinite one."""

    first: int
    chances: np.ndarray
    infinite: float


class _Total(NamedTuple):
    """The chances of the summed losses, and a bound on all that the grid has missed of them."""

    losses: np.ndarray
    chances: np.ndarray
    missed: float

    def delta(self, epsilon: float) -> float:
        """The mean of 1 - exp(ε - loss), where that is positive."""
        above = np.searchsorted(self.losses, epsilon)
        excess = self.chances[above:] * np.expm1(epsilon - self.losses[above:])
        return self.missed - float(excess.sum())

    def epsilon(self, delta: float) -> float:
        if self.missed >= delta:
            return math.inf
        return _least_epsilon(self.delta, delta, max(float(self.losses[-1]), 0))


_UNKNOWN = _Total(np.zeros(1), np.zeros(1), missed=1.0)


@functools.lru_cache(maxsize=256)
def epsilon_of(counts: Counts, delta: float) -> float:
    """An upper bound on the ε of some releases at `delta`."""
    if not (noise := _as_one_release(counts)):
        return math.inf
    ceiling = (0.5 / noise + math.sqrt(-2 * math.log(delta))) / noise
    unsampled = _least_epsilon(
        functools.partial(gaussian_delta, noise_multiplier=noise), delta, ceiling
    )
    # The FFT's rounding grows with the releases, and must stay well below δ.
    precise = sum(n for _, n in counts) > delta * 1e9
    return min(unsampled, max(total.epsilon(delta) for total in _totals(counts, precise)))


def delta_of(counts: Counts, epsilon: float) -> float:
    """An upper bound on the δ of some releases at `epsilon`."""
    if not (noise := _as_one_release(counts)):
        return 1.0
    sampled = max(total.delta(epsilon) for total in _totals(counts, precise=True))
    return min(gaussian_delta(epsilon, noise), sampled)


def gaussian_delta(epsilon: float, noise_multiplier: float) -> float:
    """The δ at `epsilon` of one release with no sampling (Balle and Wang, 2018, Theorem 8)."""

    def cdf(x: float) -> float:
        return math.erfc(-x / math.sqrt(2)) / 2

    half, shift = 0.5 / noise_multiplier, epsilon * noise_multiplier
    if (far := half + shift) < 30:
        return cdf(half - shift) - math.exp(epsilon) * cdf(-far)
    # There exp(ε) overflows and the tail underflows. Mills's ratio bounds their product from below.
    density = math.exp(-(half - shift) * (half - shift) / 2) / math.sqrt(2 * math.pi)
    return cdf(half - shift) - density / (far + 1 / far)


def _as_one_release(counts: Collection[tuple[Release, int]]) -> float:
    """The noise multiplier of the one release that equals all of `counts`, with no sampling."""
    if not all(release.noise_multiplier for release, _ in counts):
        return 0.0
    return 1 / math.hypot(*(math.sqrt(n) / release.noise_multiplier for release, n in counts))


def _least_epsilon(delta_at: Callable[[float], float], delta: float, high: float) -> float:
    """The least ε up to `high` whose δ is at most `delta`, by bisection."""
    low = 0.0
    for _ in range(48):
        middle = (low + high) / 2
        low, high = (middle, high) if delta_at(middle) > delta else (low, middle)
    return high


def _totals(counts: Counts, precise: bool) -> Iterator[_Total]:
    """The summed loss for a unit removed, and for one added, if sampling can get credit."""
    sampled = [(release, n) for release, n in counts if release.sample_rate < 0.999]
    kinds = _fewer(sampled)
    if whole := [(release, n) for release, n in counts if release.sample_rate >= 0.999]:
        kinds += ((Release(_as_one_release(whole)), 1),)
    least = min(release.noise_multiplier for release, _ in kinds)
    if least < _LEAST_SAMPLED_NOISE or not 0 < sum(n for _, n in sampled) <= _MOST_RELEASES:
        yield _UNKNOWN
    else:
        yield from (_total(kinds, adding, precise) for adding in (False, True))


def _fewer(counts: list[tuple[Release, int]]) -> Counts:
    """Merge kinds that are alike into one with their least noise and their highest rate."""
    merged, width = counts, 0.002
    while len(merged) > _KINDS:
        groups: dict[tuple[int, ...], list[tuple[Release, int]]] = {}
        for release, n in counts:
            cell = tuple(math.floor(math.log(value) / width) for value in release)
            groups.setdefault(cell, []).append((release, n))
        worst = Counter[Release]()
        for group in groups.values():
            noises, rates = zip(*(release for release, _ in group), strict=True)
            worst[Release(min(noises), max(rates))] += sum(n for _, n in group)
        merged, width = list(worst.items()), width * 1.5
    return tuple(merged)


def _total(counts: Counts, adding: bool, precise: bool) -> _Total:
    """The loss against a data set with one unit fewer or, if `adding`, with one more."""
    variance = sum(n * release.spread**2 for release, n in counts)
    total = sum(n for _, n in counts)
    widest = max(np.ptp(_loss_range(release)) for release, _ in counts)
    # A step well below a release's spread costs no accuracy, if the grid has room for it.
    step = max(math.sqrt(variance / total) / 30, 2 * widest / _POINTS, 1e-9)
    while True:
        low, high = _window(counts, step, adding, math.sqrt(variance))
        if high - low < _POINTS:
            break
        if (step := step * 1.1 * (high - low) / _POINTS) > 10:
            return _UNKNOWN
    size = 1 << (high - low).bit_length()
    precision = np.longdouble if precise else np.float64
    spectrum, beyond = np.ones(size // 2 + 1, complex), _TAIL
    for release, n in counts:
        first, chances, infinite = _loss(release, step, adding)
        wrapped = np.bincount((first + np.arange(len(chances))) % size, chances, size)
        spectrum = spectrum * np.fft.rfft(wrapped.astype(precision)) ** n
        beyond += n * infinite
    rounding = float(8 * np.finfo(spectrum.dtype).eps * (total + 32) * np.linalg.norm(spectrum))
    # What lies below the window wraps round to a higher loss, and what lies above it is `beyond`.
    chances = np.roll(np.fft.irfft(spectrum, size).astype(float), -low % size).clip(0)
    return _Total(step * (low + np.arange(size)), chances, beyond + rounding)


def _window(counts: Counts, step: float, adding: bool, spread: float) -> tuple[int, int]:
    """The steps between which the sum of the losses lies, by Chernoff's bound."""
    tilts = np.concatenate([_TILTS, -_TILTS]) / min(max(spread, step), 1)
    moments = np.zeros(len(tilts))
    for release, n in counts:
        first, chances, _ = _loss(release, step, adding)
        (places,) = np.nonzero(chances)
        losses, logs = step * (first + places), np.log(chances[places])
        for index, tilt in enumerate(tilts):
            top = (terms := logs + tilt * losses).max()
            moments[index] += n * (top + math.log(np.exp(terms - top).sum()))
    above, below = np.split((moments - math.log(_TAIL)) / tilts / step, 2)
    return math.floor(below.max()), math.ceil(above.min())


@functools.lru_cache(maxsize=1)
def _loss(release: Release, step: float, adding: bool) -> _Loss:
    """One release's privacy loss, on a grid of `step`.

    The chance of a loss between two points is split between them, in the one way that keeps its
    total under both data sets.
    """
    (noise, rate), (least, most) = release, _loss_range(release)
    first, last = math.floor(least / step), math.ceil(most / step)
    losses = step * np.arange(first, last + 1)
    with np.errstate(divide="ignore"):
        ratio = losses if rate == 1 else np.log(np.maximum(np.expm1(losses) / rate + 1, 0))
    outputs = noise**2 * ratio + 0.5  # Those at which the loss is at each point.
    absent = _stretches(outputs / noise)
    own, other = (1 - rate) * absent + rate * _stretches((outputs - 1) / noise), absent
    if adding:
        own, other, losses, first = other[::-1], own[::-1], -losses[::-1], -last
    inner = own[1:-1]
    upper = ((inner - other[1:-1] * np.exp(losses[:-1])) / -math.expm1(-step)).clip(0, inner)
    return _Loss(first, np.append(inner - upper, 0) + np.append(own[0], upper), float(own[-1]))


def _stretches(edges: np.ndarray) -> np.ndarray:
    """A standard normal's chance to be below the first edge, between each two, and above all."""
    tails = np.fromiter(map(math.erfc, np.abs(edges) / math.sqrt(2)), float, len(edges)) / 2
    # The whole numbers are kept apart, so that a small tail is never subtracted from 1.
    is_upper = edges > 0
    fractions = np.diff(np.where(is_upper, -tails, tails), prepend=0, append=0)
    return (fractions + np.diff(is_upper.astype(float), prepend=0, append=1)).clip(0)


def _loss_range(release: Release) -> np.ndarray:
    noise, rate = release
    ratios = np.array([-1, 1]) * (0.5 / noise + _DEVIATIONS) / noise
    return ratios if rate == 1 else np.log1p(rate * np.expm1(ratios))
