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
from fedet.privacy.participation import Noise, Participation
from fedet.runtime.entropy import uniform

REPLACED = 2
"""In a sample of fixed size a client that leaves is replaced, which moves the sum by two norms."""

# A round's noise may change a running statistic by this share of its size.
_NOISE_ON_STATISTICS = 0.02
_SMALLEST_NORM = 1e-30
_COUNT = ""  # Names the noise on the count of clipped updates, since no tensor has this name.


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
        population: The clients in all. Without it or `limits`, the policy reports no ε.
        sample_rate: Each client's chance to be in a round, if they are drawn independently.
        limits: With these, the neighbouring federation has zeros for one client's updates.
        max_rounds: Under `limits`, the rounds that share the budget.
        clips_on_clients: Whether the clients clip too. The server always does.
        on_release: Is told what each round cost, so that a wrapper of Flower's can follow.
    """

    noise_multiplier: float
    clipping_norm: float
    sample_size: float
    population: int | None = None
    sample_rate: float | None = None
    limits: Participation | None = None
    max_rounds: int | None = None
    noise: Noise = field(default_factory=Noise)
    delta: float = 1e-5
    max_epsilon: float | None = None
    adaptation: Adaptation | None = None
    clips_on_clients: bool = False
    on_release: Callable[[Release, int], None] = lambda *_: None
    ledger: Ledger = field(default_factory=Ledger)
    _turns: dict[int, tuple[int, int]] = field(default_factory=dict, init=False)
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
    def accounting(self) -> str | None:
        """What a resumed run must share for its ε to be right. None if no ε is reported."""
        if self.limits:
            return f"by {self.limits} with a noise multiplier of {self._joint_noise:.9g}"
        return None if self.population is None else "on"

    @property
    def epsilon(self) -> float | None:
        return self.ledger.epsilon(self.delta) if self.accounting else None

    @property
    def is_spent(self) -> bool:
        """Whether the budget has no room for a round like the last that was begun."""
        return bool(self.limits or self._cost.noise_multiplier) and not self.affords(1)

    @property
    def fewest_online(self) -> int:
        """The clients that a round waits for. With under half, a draw would hardly move a model."""
        return math.ceil((self.population or 0) / 2 if self.sample_rate else self.sample_size)

    def affords(self, rounds: int) -> bool:
        """Whether the budget has room for so many more rounds."""
        if len(self.ledger) + rounds > (self.max_rounds or math.inf):
            return False
        return not self.max_epsilon or self._after(rounds).epsilon(self.delta) <= self.max_epsilon

    def choose_noise(self, rounds: int) -> None:
        """Unless it is decided, take the kind that leaves less in the models of so many rounds."""
        if self.limits and self.noise.is_correlated is None:
            error = self.limits.error
            self.noise.is_correlated = error(rounds, True) < error(rounds, False)

    def may_ask(self, node: int) -> bool:
        return not self.limits or self.limits.allows(self._turns.get(node), len(self.ledger))

    def draw(self, online: Sequence[int]) -> list[int]:
        """The clients of the next round. No seed decides a secret sample."""
        if self.limits:
            turns, done = self._turns, len(self.ledger)
            nodes = self.limits.choose(online, turns, done, int(self.sample_size))
            turns |= {node: (turns.get(node, (0, 0))[0] + 1, done) for node in nodes}
            return nodes
        if self.sample_rate is None:
            return random.sample(online, int(self.sample_size))
        return [online[i] for i in np.flatnonzero(uniform(len(online)) < self.sample_rate).tolist()]

    def begin(self, asked: int, online: int) -> None:
        """Work out what a round with this many clients costs, and check it against the budget."""
        self._denominator = self.sample_size if self.accounting else asked
        if self.limits or self.population is None:
            return
        if self.sample_rate and online > 2 * self.population:
            raise ConfigError(
                f"central_dp has clients={self.population}, but {online} are online, so a round "
                "would move the model by several times the mean update. Give their usual number."
            )
        noise = self._joint_noise
        if self.sample_rate is None and self.sample_size < max(self.population, online):
            noise /= REPLACED
        self._cost = Release(noise, self.sample_rate or 1.0)
        self.require_budget()

    def expose_draw(self) -> str | None:
        """Note that the model can show who was drawn. Returns a note, if that changes the cost."""
        if not self.has_secret_sample:
            return None
        note = (
            "SecAgg+ was within one client of its threshold, so the model can show who was drawn, "
            "and the round gets no credit for sampling."
        )
        self._cost = Release(self._cost.noise_multiplier)
        self.require_budget(f"{note} That would spend more than max_epsilon. Raise sample_rate.")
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
        self.noise.keep({name: start.shape for name, start in before.items()} | {_COUNT: ()})
        for name, start in before.items():
            change = np.subtract(mean[name], start, dtype=np.float64) * (len(clipped) / count)
            noise = self.noise.draw(name, start.shape) * (stddev * clipping.unit(name, start))
            noised[name] = start + change + noise
        if adaptation := self.adaptation:
            # About a half, each client moves the count by a half, and a missing one by nothing.
            total = sum(bit - 0.5 for bit in clipped)
            total += self.noise.draw(_COUNT, ()).item() * adaptation.count_stddev
            excess = min(max(0.5 + total / count, -1), 2) - adaptation.quantile
            self.clipping_norm *= math.exp(adaptation.rate * excess)
            self.clipping_norm = max(self.clipping_norm, _SMALLEST_NORM)
        if self.accounting:
            self.ledger = self._after(1)
        if self.noise.buffers and self.is_spent:
            self.noise.buffers = {}
        self.on_release(self._cost, 1)
        return noised

    def state_dict(self) -> dict[str, Any]:
        """All but the noise's buffers, which must be kept apart."""
        state: dict[str, Any] = {
            "ledger": self.ledger.state_dict() if self.accounting else None,
            "clipping_norm": self.clipping_norm if self.adaptation else None,
        }
        if self.limits:
            turns = np.array([(node, *turn) for node, turn in self._turns.items()], np.uint64)
            state |= {"turns": turns, "correlated": self.noise.is_correlated}
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.adaptation and state["clipping_norm"]:
            self.clipping_norm = state["clipping_norm"]
        if state["ledger"] is not None:
            known, self.ledger = dict(self.ledger.counts), Ledger.from_state_dict(state["ledger"])
            for release, count in self.ledger.counts:
                self.on_release(release, count - known.get(release, 0))
        if self.limits:
            if self.noise.is_correlated not in (None, state["correlated"]):
                raise ConfigError(f"Cannot resume: give correlated_noise={state['correlated']}.")
            self.noise.is_correlated = state["correlated"]
            self._turns = {node: (count, last) for node, count, last in state["turns"].tolist()}

    def require_budget(
        self, text: str = "The round would spend more than max_epsilon. Raise it, or the noise."
    ) -> None:
        if self.is_spent:
            raise BudgetSpentError(text)

    @property
    def _joint_noise(self) -> float:
        """The multiplier of the sum and the count together (Andrew et al., Theorem 1)."""
        if self.adaptation is None:
            return self.noise_multiplier
        return 1 / math.hypot(1 / self.noise_multiplier, 0.5 / self.adaptation.count_stddev)

    def _after(self, rounds: int) -> Ledger:
        if self.limits is None:
            return self.ledger.plus(self._cost, rounds)
        rounds += len(self.ledger)
        return self.limits.ledger(self._joint_noise, rounds, bool(self.noise.is_correlated))
