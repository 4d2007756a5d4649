"""The rules by which stock strategies combine updates, each as its paper has it.

A paper knows only parameters. Running statistics may be larger by orders of magnitude, so they
have no part in a distance or a norm.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import FedetError
from fedet.privacy.dp import distance
from fedet.wire.protocol import TRAIN_LOSS, Reply

Evaluate = Callable[[Tensors], tuple[float, Any] | None]

_BLOCK, _MEANS_BLOCK = 1 << 14, 1 << 16
# A client's running statistics are suspect this many times further out than is usual.
_SUSPECT = 10


class NoUpdateError(FedetError):
    """The round leaves the model as it was, and the run goes on."""


class Mean:
    """Sums in float64, in which no finite update can overflow and none drowns another.

    Each tensor's mean is over the updates that have it.
    """

    def __init__(self) -> None:
        self._sums: Tensors = {}
        self._weights: dict[str, float] = {}
        self.weight = 0.0

    def add(self, tensors: Tensors, weight: float) -> None:
        for name, array in tensors.items():
            if name not in self._sums:
                self._sums[name], self._weights[name] = np.zeros(array.shape), 0
            total = self._sums[name]
            if array.size <= _MEANS_BLOCK:
                total += np.multiply(array, weight, dtype=np.float64)
            else:  # A block's product stays in the cache.
                total, values = total.reshape(-1), array.reshape(-1)
                for block in (
                    slice(at, at + _MEANS_BLOCK) for at in range(0, array.size, _MEANS_BLOCK)
                ):
                    total[block] += np.multiply(values[block], weight, dtype=np.float64)
            self._weights[name] += weight
        self.weight += weight

    def result(self) -> Tensors:
        return {name: total / self._weights[name] for name, total in self._sums.items()}


@dataclass
class Rule:
    """Combines one round's updates. A new one goes in `RULES`.

    Attributes:
        strategy: The Flower strategy, of either family, whose settings the rule reads.
        trained: The names of the parameters. All other arrays are measured.
        evaluate: The strategy's own evaluation of a model, if it has one.
        is_mean: Whether the result is the weighted mean, which is all that SecAgg+ reveals.
        is_robust: Whether the rule is there to keep out bad updates.
        goes_by_value: Whether it judges each value by itself.
    """

    strategy: Any
    trained: Sequence[str]
    evaluate: Evaluate

    is_mean: ClassVar[bool] = False
    is_robust: ClassVar[bool] = False
    goes_by_value: ClassVar[bool] = False

    def __post_init__(self) -> None:
        self._updates: list[Tensors] = []
        self._weights: list[float] = []

    @classmethod
    def fewest_clients(cls, strategy: Any) -> int:
        return 1

    def add(self, before: Tensors, after: Tensors, reply: Reply) -> None:
        """Take an update of `before`. Unless a rule does better, they are all kept."""
        self._updates.append(after)
        self._weights.append(reply.weight)

    def result(self) -> tuple[Tensors, Sequence[int] | None]:
        """The combined arrays and, if the rule selects, the positions of the updates it took."""
        raise NotImplementedError


class _Average(Rule):
    """FedAvg (McMahan et al., 2017)."""

    is_mean = True

    def __post_init__(self) -> None:
        self._mean = Mean()

    def add(self, before: Tensors, after: Tensors, reply: Reply) -> None:
        self._mean.add(after, reply.weight)

    def result(self) -> tuple[Tensors, None]:
        return self._mean.result(), None


class _Fair(Rule):
    """q-FedAvg (Li et al., 2020, Algorithm 2): a client weighs as its loss to the power of `q`."""

    def __post_init__(self) -> None:
        self._q = _setting(self.strategy, "q", "q_param")
        self._lr = _setting(self.strategy, "client_learning_rate", "learning_rate")
        self._loss_key = getattr(self.strategy, "train_loss_key", TRAIN_LOSS)
        self._global_score: tuple[float, Any] | None = None
        self._mean, self._curvature = Mean(), 0.0
        self._before: Tensors = {}
        self._problem: str | None = None

    def add(self, before: Tensors, after: Tensors, reply: Reply) -> None:
        loss: Any = reply.metrics.get(self._loss_key)
        if loss is None:  # Flower's legacy QFedAvg gives every client the server's loss.
            self._global_score = self._global_score or self.evaluate(before)
            loss = self._global_score and float(self._global_score[0])
        if not isinstance(loss, int | float) or not loss >= 0:
            self._problem = f"client {reply.client}'s {self._loss_key} is {loss!r:.40}"
            return
        self._before = {name: before[name] for name in self.trained}
        loss = np.float64(loss) + 1e-10
        self._mean.add(after, loss**self._q)
        squared = distance(self._before, after) ** 2
        self._curvature += self._q * loss ** (self._q - 1) * squared / self._lr

    def result(self) -> tuple[Tensors, None]:
        if self._problem:
            raise NoUpdateError(f"QFedAvg needs losses of at least 0, but {self._problem}.")
        mean = self._mean.result()
        share = self._mean.weight / (self._mean.weight + self._curvature)
        return mean | {n: a + share * (mean[n] - a) for n, a in self._before.items()}, None


class _Trimmed(Rule):
    """Each value's trimmed mean, or with no `beta` its median (Yin et al., 2018)."""

    is_robust = goes_by_value = True

    def result(self) -> tuple[Tensors, None]:
        count = len(self._updates)
        cut = min(int(getattr(self.strategy, "beta", 0.5) * count), (count - 1) // 2)
        return _by_value(self._updates, lambda v: np.sort(v, 0)[cut : count - cut].mean(0)), None


class _Krum(Rule):
    """The mean of the updates nearest to their neighbours (Blanchard et al., 2017)."""

    is_robust = True

    def result(self) -> tuple[Tensors, list[int]]:
        keep = max(_setting(self.strategy, "num_nodes_to_select", "num_clients_to_keep"), 1)
        scores = _krum_scores(_distances(self._updates, self.trained), _malicious(self.strategy))
        # Good parameters must not carry ruinous statistics into the model.
        usual = np.median(scores)
        for name in self._updates[0].keys() - set(self.trained):
            excess = _remoteness(self._updates, name) / _SUSPECT**2
            scores = np.where(excess > 1, np.fmax(scores, usual * excess), scores)
        chosen, mean = np.argsort(scores, kind="stable")[:keep].tolist(), Mean()
        for index in chosen:
            mean.add(self._updates[index], self._weights[index])
        return mean.result(), chosen


class _Bulyan(Rule):
    """Krum again and again, then the values nearest to their median (El Mhamdi et al., 2018)."""

    is_robust = goes_by_value = True

    @classmethod
    def fewest_clients(cls, strategy: Any) -> int:
        return 4 * _malicious(strategy) + 3

    def result(self) -> tuple[Tensors, list[int]]:
        count, malicious = len(self._updates), _malicious(self.strategy)
        if count < 4 * malicious + 3:
            raise NoUpdateError(
                f"Bulyan could not aggregate: it needs {4 * malicious + 3} updates to withstand "
                f"{malicious} malicious client(s), and has {count}."
            )
        distances, left, chosen = _distances(self._updates, self.trained), list(range(count)), []
        while len(left) > 2 * malicious:
            scores = _krum_scores(distances[np.ix_(left, left)], malicious)
            chosen.append(left.pop(int(scores.argmin())))

        def near_the_median(values: np.ndarray) -> np.ndarray:
            order = np.argsort(np.abs(values - np.median(values, 0)), 0, kind="stable")
            return np.asarray(np.take_along_axis(values, order[: count - 4 * malicious], 0).mean(0))

        return _by_value([self._updates[index] for index in chosen], near_the_median), chosen


_MEANS = ("FedAvg", "FaultTolerantFedAvg", "FedAvgM", "FedAdam", "FedAdagrad", "FedYogi")
RULES: dict[str, type[Rule]] = dict.fromkeys(_MEANS, _Average) | {
    "QFedAvg": _Fair,
    "FedMedian": _Trimmed,
    "FedTrimmedAvg": _Trimmed,
    "Krum": _Krum,
    "MultiKrum": _Krum,
    "Bulyan": _Bulyan,
}
"""The rule of each stock strategy, by the name of its class. A server optimiser steps after it."""


def _setting(strategy: Any, name: str, legacy_name: str) -> Any:
    return getattr(strategy, name if hasattr(strategy, name) else legacy_name)


def _malicious(strategy: Any) -> int:
    """The number of bad updates that Krum or Bulyan is set to withstand."""
    return int(_setting(strategy, "num_malicious_nodes", "num_malicious_clients"))


def _blocks(updates: Sequence[Tensors], name: str) -> Iterator[np.ndarray]:
    """A tensor of all the updates in float64, one to a row, and a few columns at a time."""
    rows = [update[name].reshape(-1) for update in updates]
    for start in range(0, max(rows[0].size, 1), _BLOCK):
        yield np.stack([row[start : start + _BLOCK] for row in rows], dtype=np.float64)


def _by_value(updates: Sequence[Tensors], combine: Callable[[np.ndarray], np.ndarray]) -> Tensors:
    return {
        name: np.concatenate(list(map(combine, _blocks(updates, name)))).reshape(array.shape)
        for name, array in updates[0].items()
    }


def _distances(updates: Sequence[Tensors], names: Sequence[str]) -> np.ndarray:
    """The squared distance between each two updates.

    About the median, what they have in common cancels before it can drown their differences.
    """
    products = np.zeros((len(updates), len(updates)))
    for name in names:
        for block in _blocks(updates, name):
            block -= np.median(block, 0)
            products += block @ block.T
    squares = products.diagonal()
    return np.asarray(np.maximum(squares[:, None] + squares - 2 * products, 0))


def _krum_scores(distances: np.ndarray, malicious: int) -> np.ndarray:
    neighbours = max(len(distances) - malicious - 2, 1)
    return np.asarray(np.sort(distances, 1)[:, 1 : neighbours + 1].sum(1))


def _remoteness(updates: Sequence[Tensors], name: str) -> np.ndarray:
    """Each update's squared distance from the median of one tensor, over the usual distance."""
    squares = np.sum([np.square(b - np.median(b, 0)).sum(1) for b in _blocks(updates, name)], 0)
    # Where most agree exactly, as counters do, only a departure by the values' own size counts.
    size = np.median([np.square(update[name], dtype=np.float64).sum() for update in updates])
    return np.asarray(squares / (np.median(squares) or size or math.ulp(1)))
