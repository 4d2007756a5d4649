"""A device's accountant: privacy loss distributions in NumPy alone.

It gives the figures of `fedet.accounting`, whose `dp_accounting` and SciPy are too large for a
node, and the tests hold it to them. Each approximation can only raise ε.

A release's loss is put on a grid as in Doroshenko et al., "Connect the Dots" (2022), and releases
are composed by the FFT as in Koskela et al. (2020).
"""

import functools
import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from fedet.accounting import (
    LEAST_SAMPLED_NOISE,
    Counts,
    Ledger,
    Release,
    as_one_release,
    gaussian_delta,
)

_POINTS = 2**17  # The most points on the grid, which bounds the memory.
_KINDS = 24  # The most kinds of release that are composed apart, which bounds the time.
_MOST_RELEASES = 10**8
_DEVIATIONS = 10
_TAIL = 1e-18
_TILTS = 2.0 ** np.arange(-5, 8)


class _Loss(NamedTuple):
    """The chances of the losses at `first`, `first + 1`, ... steps, and of an infinite one."""

    first: int
    chances: np.ndarray
    infinite: float


def epsilon(ledger: Ledger, delta: float) -> float:
    """An upper bound on the ε of `ledger` at `delta`."""
    return _epsilon(ledger.counts, delta) if ledger else 0.0


@functools.lru_cache(maxsize=256)
def _epsilon(counts: Counts, delta: float) -> float:
    if not all(release.noise_multiplier for release, _ in counts):
        return math.inf
    unsampled = _gaussian_epsilon(as_one_release(counts), delta)
    sampled = [(release, n) for release, n in counts if release.sample_rate < 0.999]
    if not sampled or sum(n for _, n in sampled) > _MOST_RELEASES:
        return unsampled
    kinds = _fewer(sampled)
    if whole := [(release, n) for release, n in counts if release.sample_rate >= 0.999]:
        kinds += ((Release(as_one_release(whole)), 1),)
    if min(release.noise_multiplier for release, _ in kinds) < LEAST_SAMPLED_NOISE:
        return unsampled
    return min(max(_one_way(kinds, delta, adding) for adding in (False, True)), unsampled)


def _gaussian_epsilon(noise: float, delta: float) -> float:
    low, high = 0.0, (0.5 / noise + math.sqrt(-2 * math.log(delta))) / noise
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if gaussian_delta(middle, noise) > delta else (low, middle)
    return high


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


def _one_way(counts: Counts, delta: float, adding: bool) -> float:
    """The ε against a data set with one unit fewer or, if `adding`, with one more."""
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
            return math.inf
    size = 1 << (high - low).bit_length()
    spectrum, beyond = np.ones(size // 2 + 1, complex), _TAIL
    for release, n in counts:
        first, chances, infinite = _loss(release, step, adding)
        spectrum *= (
            np.fft.rfft(np.bincount((first + np.arange(len(chances))) % size, chances, size)) ** n
        )
        beyond += n * infinite
    rounding = 8 * math.ulp(1) * (total + 32) * float(np.linalg.norm(spectrum))
    # What lies below the window wraps round to a higher loss, and what lies above it is `beyond`.
    chances = np.roll(np.fft.irfft(spectrum, size), -low % size).clip(0)
    return _solve(step * (low + np.arange(size)), chances, delta - beyond - rounding)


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


def _solve(losses: np.ndarray, chances: np.ndarray, delta: float) -> float:
    """The least ε at which the mean of 1 - exp(ε - loss), where that is positive, is `delta`."""
    if delta <= 0:
        return math.inf
    low, high = 0.0, max(float(losses[-1]), 0)
    for _ in range(36):
        above = np.searchsorted(losses, middle := (low + high) / 2)
        too_much = -(chances[above:] * np.expm1(middle - losses[above:])).sum() > delta
        low, high = (middle, high) if too_much else (low, middle)
    return high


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
