"""Limits on participation, and noise that later rounds partly take back (DP-FTRL).

The noise is the buffered linear Toeplitz mechanism of McMahan, Xu and Zhang (2024). With the
rounds' sums as x and fresh noise z, the server releases x + C⁻¹z, which tells no more than Cx + z.
"""

import functools
import heapq
import math
import random
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fedet.accounting import Ledger, Release
from fedet.aliases import Tensors
from fedet.runtime.entropy import gaussian

# A published θ and ω. `_sensitivities` needs C's coefficients to be positive and never to rise,
# which holds since each θ is in (0, 1], and the ω are positive and sum to less than 1.
_DECAYS = (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778)
_SCALES = (0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734)

Turns = Mapping[int, tuple[int, int]]
"""For each client that has been asked: how often, and how many rounds came before the last time."""


class Participation(NamedTuple):
    """How often a client may be asked, and how many rounds apart. 1 apart is in every round."""

    max_participations: int | None
    min_separation: int

    def allows(self, turn: tuple[int, int] | None, done: int) -> bool:
        """Whether a client with this entry of `Turns` may be asked after `done` rounds."""
        most = self.max_participations or math.inf
        return turn is None or (turn[0] < most and done - turn[1] >= self.min_separation)

    def choose(self, online: Sequence[int], turns: Turns, done: int, count: int) -> list[int]:
        """Up to `count` clients. Those who have waited longest go first, so no turn is wasted."""
        some = random.sample(online, min(len(online), count + len(turns)))
        eligible = (node for node in some if self.allows(turns.get(node), done))
        return heapq.nsmallest(count, eligible, key=lambda node: turns.get(node, (0, 0)))

    def clients_for(self, rounds: int, size: int) -> int:
        """The fewest clients that can fill so many rounds of this size."""
        in_all = math.ceil(size * rounds / (self.max_participations or rounds))
        return max(in_all, size * min(self.min_separation, rounds))

    def sensitivity(self, rounds: int, correlated: bool) -> float:
        """How far one client can move Cx in so many rounds, in clipping norms."""
        return float(_sensitivities(self, 1 << rounds.bit_length(), correlated)[rounds - 1])

    def ledger(self, noise: float, rounds: int, correlated: bool) -> Ledger:
        """The rounds are one Gaussian release. Each gets an equal part of it."""
        each = noise * math.sqrt(rounds) / self.sensitivity(rounds, correlated)
        return Ledger({Release(each): rounds})

    def error(self, rounds: int, correlated: bool) -> float:
        """The root mean square of the noise in the rounds' models, at a fixed ε."""
        impulse = np.eye(1, rounds)[0]
        if correlated:
            buffers = np.zeros(len(_DECAYS))
            impulse = np.array([_correlate(np.array(fresh), buffers) for fresh in impulse])
        variances = np.cumsum(np.cumsum(impulse) ** 2)
        return math.sqrt(variances.mean()) * self.sensitivity(rounds, correlated)


class Noise:
    """Each round's noise, in units of its scale, so that the scale may change between rounds.

    Attributes:
        is_correlated: None until that is decided.
        buffers: They are as secret as the noise, since with the models they give it away.
    """

    def __init__(self, is_correlated: bool | None = False) -> None:
        self.is_correlated = is_correlated
        self.buffers: Tensors = {}

    def keep(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Begin a round. A tensor that skips one starts afresh, or its rounds would seem closer."""
        self.buffers = {n: b for n, b in self.buffers.items() if b.shape[1:] == shapes.get(n)}

    def draw(self, name: str, shape: tuple[int, ...]) -> np.ndarray:
        if not self.is_correlated:
            return gaussian(shape)
        if name not in self.buffers:
            self.buffers[name] = np.zeros((len(_DECAYS), *shape), np.float32)
        return _correlate(gaussian(shape), self.buffers[name])


def _correlate(noise: np.ndarray, buffers: np.ndarray) -> np.ndarray:
    """One row of C⁻¹z. It changes both arguments in place."""
    for index, scale in enumerate(_SCALES):
        noise -= scale * buffers[index]
    for index, decay in enumerate(_DECAYS):
        buffers[index] *= decay
    buffers += noise
    return noise


@functools.lru_cache(maxsize=8)
def _sensitivities(limits: Participation, rounds: int, correlated: bool) -> np.ndarray:
    """That after each round. The worst client is asked as early and as often as it may be."""
    column, gap = np.eye(1, rounds)[0], min(limits.min_separation, rounds)
    if correlated:
        column[1:] = np.power(_DECAYS, np.arange(rounds - 1)[:, None]) @ _SCALES
    total = np.pad(column, (0, -rounds % gap)).reshape(-1, gap).cumsum(axis=0)
    if most := limits.max_participations:
        total[most:] = total[most:] - total[:-most]
    return np.sqrt(np.cumsum(total.ravel() ** 2))
