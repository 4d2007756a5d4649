"""Clipping and noise for one update, and local DP, which is made of them."""

import contextlib
import functools
import math
import secrets
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedet.accounting import Release, gaussian_delta
from fedet.aliases import Tensors
from fedet.checks import require_positive
from fedet.wire.arrays import as_float
from fedet.wire.flower import differential_privacy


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

    def apply(self, before: Tensors, after: Tensors) -> Tensors:
        """`after`, with its difference from `before` clipped and noised."""
        # Clip in float64: rounding a large value to float32 could move it by more than the norm.
        clipped, _ = clip_exactly(before, after, self.clipping_norm)
        secret = np.random.default_rng()
        return {name: as_float(secret.normal(a, self.stddev)) for name, a in clipped.items()}


def clip(before: Tensors, after: Tensors, norm: float) -> tuple[Tensors, bool]:
    """`after`, moved to within `norm` of `before`, and whether it had to move."""
    clipped, moved = clip_exactly(before, after, norm)
    return {name: _rounded_towards(as_float(before[name]), a) for name, a in clipped.items()}, moved


def clip_exactly(before: Tensors, after: Tensors, norm: float) -> tuple[Tensors, bool]:
    """As `clip`, in float64."""
    require_positive("clipping_norm", norm)
    start = {name: as_float(array) for name, array in before.items()}
    deltas = _deltas(start, after)
    length = differential_privacy.get_norm(deltas)
    for delta, array in zip(deltas, start.values(), strict=True):
        delta *= norm / max(length, norm)
        delta += array
    return dict(zip(start, deltas, strict=True)), length > norm


def distance(before: Tensors, after: Tensors) -> float:
    """The L2 norm of an update."""
    return float(differential_privacy.get_norm(_deltas(before, after)))


def nonzero(before: Tensors, after: Tensors) -> Tensors:
    """`after`, one rounding step off `before` if they are equal.

    Flower's server-side clipping divides by the norm of the update.
    """
    if differential_privacy.get_norm([after[name] - array for name, array in before.items()]):
        return after
    name = next(name for name, array in after.items() if array.size)
    nudged = after[name].copy()
    nudged.flat[0] += max(abs(np.spacing(nudged.flat[0])), 1e-12)
    return after | {name: nudged}


@contextlib.contextmanager
def secret_noise() -> Iterator[None]:
    """Reseed NumPy's global generator from the system for a while.

    Flower draws its noise from that generator, which scripts often seed with a constant.
    """
    state = np.random.get_state()
    np.random.seed(np.frombuffer(secrets.token_bytes(32), np.uint32))
    try:
        yield
    finally:
        np.random.set_state(state)


def _rounded_towards(start: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """`exact` in float32. Rounding to the nearest could double a small change of a large value."""
    rounded = as_float(exact)
    beyond = np.where(exact > start, rounded > exact, rounded < exact)
    return np.where(beyond, np.nextafter(rounded, start), rounded)


def _deltas(before: Tensors, after: Tensors) -> list[np.ndarray]:
    """`after` minus `before` in float64. A frozen infinity has not moved."""
    return [
        np.subtract(
            after[name], array, out=np.zeros(array.shape), where=np.isfinite(array), dtype=float
        )
        for name, array in before.items()
    ]


@functools.cache
def _noise_multiplier(epsilon: float, delta: float) -> float:
    """The least noise for (ε, δ), by Theorem 8 of Balle and Wang (2018).

    The classical formula, which Flower's `LocalDpMod` uses, is proven only for ε below 1, and
    adds too little noise for large ε.
    """
    low, high = 1e-12, 1e12
    for _ in range(100):
        middle = math.sqrt(low * high)
        low, high = (middle, high) if gaussian_delta(epsilon, middle) > delta else (low, middle)
    return high
