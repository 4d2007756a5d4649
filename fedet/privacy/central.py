"""Client-level DP as one policy: who is asked, the norm, the weights, the noise and the ε."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedet.accounting import Ledger, Release
from fedet.aliases import Tensors
from fedet.errors import ConfigError, FedetError
from fedet.privacy.dp import STATISTICS_SHARE, Clipping
from fedet.runtime.entropy import gaussian, uniform

REPLACED = 2
"""In a sample of fixed size a client that leaves is replaced, which moves the sum by two norms."""

# A round's noise may change a running statistic by this share of its size.
_NOISE_ON_STATISTICS = 0.02
_SMALLEST_NORM = 1e-30


class BudgetSpentError(FedetError):
    """The next model would cost more ε than the run may spend."""


@dataclass(frozen=True)
class Adaptation:
    """Moves the norm until a `quantile` of the updates is clipped (Andrew et al., 2021)."""

    quantile: float
    count_stddev: float
    rate: float = 0.2


@dataclass(kw_only=True, eq=False)
class CentralDP:
    """DP-FedAvg (McMahan et al., 2018). A round calls `begin`, `clipping` and then `release`.

    The shared tensors and an algorithm's uploads are one vector, which is clipped and noised whole.
    All clients weigh the same, and one that gives no update counts as zero. So every round gives a
    model, even if that is all noise.

    Attributes:
        noise_multiplier: The noise on the sum of updates, in units of `clipping_norm`.
        sample_size: The clients in a round, or their expected number.
        population: The clients in all. Only a policy that knows it reports ε.
        sample_rate: Each client's chance to be in a round, if they are drawn independently.
        clips_on_clients: Whether the clients clip too. The server always does.
        on_release: Is told what each round cost, so that a wrapper of Flower's can follow.
    """

    noise_multiplier: float
    clipping_norm: float
    sample_size: float
    population: int | None = None
    sample_rate: float | None = None
    delta: float = 1e-5
    max_epsilon: float | None = None
    adaptation: Adaptation | None = None
    clips_on_clients: bool = False
    on_release: Callable[[Release, int], None] = lambda *_: None
    ledger: Ledger = field(default_factory=Ledger)
    _cost: Release = field(default=Release(0), init=False)
    _denominator: float = field(default=1, init=False)

    @property
    def is_private(self) -> bool:
        """With no noise the policy only clips, and the strategy weighs clients as it likes."""
        return self.noise_multiplier > 0

    @property
    def has_secret_sample(self) -> bool:
        """Whether ε holds only while nobody knows who was asked."""
        return self.sample_rate is not None and self.sample_rate < 1

    @property
    def epsilon(self) -> float | None:
        return None if self.population is None else self.ledger.epsilon(self.delta)

    @property
    def is_spent(self) -> bool:
        """Whether the budget has no room for a round like the last that was begun."""
        if self.max_epsilon is None or not self._cost.noise_multiplier:
            return False
        return self.ledger.plus(self._cost).epsilon(self.delta) > self.max_epsilon

    @property
    def fewest_online(self) -> int:
        """The clients that a round waits for. With under half, a draw would hardly move a model."""
        return math.ceil((self.population or 0) / 2 if self.sample_rate else self.sample_size)

    def draw(self, online: Sequence[int]) -> list[int]:
        """The clients of the next round. No seed decides a secret sample."""
        if self.sample_rate is None:
            return random.sample(online, int(self.sample_size))
        return [online[i] for i in np.flatnonzero(uniform(len(online)) < self.sample_rate).tolist()]

    def begin(self, asked: int, online: int) -> None:
        """Work out what a round with this many clients costs, and check it against the budget."""
        noise, self._denominator = self.noise_multiplier, asked
        if self.population is None:
            return
        if self.sample_rate and online > 2 * self.population:
            raise ConfigError(
                f"central_dp has clients={self.population}, but {online} are online, so a round "
                "would move the model by several times the mean update. Give their usual number."
            )
        if self.adaptation:  # Their Theorem 1.
            noise = 1 / math.hypot(1 / noise, 0.5 / self.adaptation.count_stddev)
        if self.sample_rate is None and self.sample_size < max(self.population, online):
            noise /= REPLACED
        self._cost, self._denominator = Release(noise, self.sample_rate or 1.0), self.sample_size
        self._afford("The round would spend more than max_epsilon. Raise it, or the noise.")

    def expose_draw(self) -> str | None:
        """Note that the model can show who was drawn. Returns a note, if that changes the cost."""
        if not self.has_secret_sample:
            return None
        note = (
            "SecAgg+ was within one client of its threshold, so the model can show who was drawn, "
            "and the round gets no credit for sampling."
        )
        self._cost = Release(self._cost.noise_multiplier)
        self._afford(f"{note} That would spend more than max_epsilon. Raise sample_rate.")
        return note

    def clipping(self, model: Tensors, statistics: Mapping[str, float]) -> Clipping:
        """The round's bound. It depends only on what is public."""
        if not (size := sum(model[name].size for name in statistics)):
            return Clipping(self.clipping_norm)
        # With this gain a round can double every statistic, unless their noise would be too much.
        gain = math.sqrt(size) / (STATISTICS_SHARE * self.clipping_norm)
        if stddev := self.noise_multiplier * self.clipping_norm / self.sample_size:
            gain = min(gain, _NOISE_ON_STATISTICS / stddev)
        return Clipping(self.clipping_norm, statistics, gain)

    def release(
        self, before: Tensors, mean: Tensors, clipping: Clipping, clipped: Sequence[float]
    ) -> Tensors:
        """Pay for the `mean` of some clipped updates, and return it with its noise.

        Args:
            clipped: For each update, whether it had to be clipped.
        """
        count = self._denominator if self.is_private else len(clipped)
        stddev, noised = self.noise_multiplier * clipping.norm / count, {}
        for name, start in before.items():
            change = np.subtract(mean[name], start, dtype=np.float64) * (len(clipped) / count)
            noise = gaussian(change.shape) * (stddev * clipping.unit(name, start))
            noised[name] = start + change + noise
        if adaptation := self.adaptation:
            # About a half, each client moves the count by a half, and a missing one by nothing.
            total = sum(bit - 0.5 for bit in clipped) + gaussian(1).item() * adaptation.count_stddev
            excess = min(max(0.5 + total / count, -1), 2) - adaptation.quantile
            self.clipping_norm *= math.exp(adaptation.rate * excess)
            self.clipping_norm = max(self.clipping_norm, _SMALLEST_NORM)
        if self.population is not None:
            self.ledger = self.ledger.plus(self._cost)
        self.on_release(self._cost, 1)
        return noised

    def state_dict(self) -> dict[str, Any]:
        return {
            "ledger": None if self.population is None else self.ledger.state_dict(),
            "clipping_norm": self.clipping_norm if self.adaptation else None,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.adaptation and state["clipping_norm"]:
            self.clipping_norm = state["clipping_norm"]
        if state["ledger"] is not None:
            known, self.ledger = dict(self.ledger.counts), Ledger.from_state_dict(state["ledger"])
            for release, count in self.ledger.counts:
                self.on_release(release, count - known.get(release, 0))

    def _afford(self, text: str) -> None:
        if self.is_spent:
            raise BudgetSpentError(text)
