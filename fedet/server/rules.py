"""The rules by which stock strategies combine updates, each as its paper has it.

A paper knows only parameters. Running statistics may be larger by orders of magnitude, so they
have no part in a distance or a norm.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import FedetError
from fedet.privacy.dp import distance
from fedet.server.flower import strategies
from fedet.server.flower.parts import MEANS, Parts
from fedet.server.mean import GroupedMean, Mean
from fedet.server.reply import Update
from fedet.wire.messages import TRAIN_LOSS

Evaluate = Callable[[Tensors], tuple[float, Any] | None]

_BLOCK = 1 << 14
# A client's running statistics are suspect this many times further out than is usual.
_SUSPECT = 10


class NoUpdateError(FedetError):
    """The round leaves the model as it was, and the run goes on."""


class Rule(Protocol):
    def add(self, update: Update, weight: float) -> None: ...

    def result(self) -> tuple[Tensors, Sequence[int] | None]:
        """The combined arrays and, if the rule selects, the positions of the updates it took."""


def rule_for(
    parts: Parts, trained: Sequence[str], evaluate: Evaluate, groups: Mapping[int, int]
) -> Rule:
    """The rule of a stock strategy.

    Args:
        parts: The strategy.
        trained: The names of the parameters. All other arrays are measured.
        evaluate: The strategy's own evaluation of a model, if it has one.
        groups: As for `GroupedMean`.
    """
    layer = parts.inner
    is_legacy = isinstance(layer, strategies.LegacyStrategy)
    if parts.rule in MEANS:
        return _Average(groups)
    if parts.rule == "QFedAvg" and is_legacy:
        return _Fair(trained, layer.q_param, layer.learning_rate, TRAIN_LOSS, evaluate)
    if parts.rule == "QFedAvg":
        rate = layer.client_learning_rate
        return _Fair(trained, layer.q, rate, layer.train_loss_key, evaluate)
    if parts.rule in ("FedMedian", "FedTrimmedAvg"):
        return _Trimmed(0.5 if parts.rule == "FedMedian" else layer.beta)
    if parts.rule == "Bulyan":
        return _Bulyan(trained, strategies.malicious(layer))
    keep = layer.num_clients_to_keep if is_legacy else layer.num_nodes_to_select
    return _Krum(trained, strategies.malicious(layer), max(keep, 1))


class _Average:
    """FedAvg (McMahan et al., 2017)."""

    def __init__(self, groups: Mapping[int, int]) -> None:
        self._mean = GroupedMean(groups)

    def add(self, update: Update, weight: float) -> None:
        self._mean.add(update, weight)

    def result(self) -> tuple[Tensors, None]:
        return self._mean.result(), None


class _Fair:
    """q-FedAvg (Li et al., 2020, Algorithm 2): a client weighs as its loss to the power of `q`."""

    def __init__(
        self,
        trained: Sequence[str],
        q: float,
        lr: float,
        loss_key: str,
        evaluate: Evaluate,
    ) -> None:
        self._trained, self._q, self._lr = trained, q, lr
        self._loss_key, self._evaluate = loss_key, evaluate
        self._global_score: tuple[float, Any] | None = None
        self._mean, self._curvature = Mean(), 0.0
        self._before: Tensors = {}
        self._problem: str | None = None

    def add(self, update: Update, weight: float) -> None:
        loss: Any = update.reply.metrics.get(self._loss_key)
        if loss is None:  # Flower's legacy QFedAvg gives every client the server's loss.
            self._global_score = self._global_score or self._evaluate(update.before)
            loss = self._global_score and float(self._global_score[0])
        if not isinstance(loss, int | float) or not loss >= 0:
            self._problem = f"client {update.client}'s {self._loss_key} is {loss!r:.40}"
            return
        self._before = {name: update.before[name] for name in self._trained}
        loss = np.float64(loss) + 1e-10
        self._mean.add(update.after, loss**self._q)
        squared = distance(self._before, update.after) ** 2
        self._curvature += self._q * loss ** (self._q - 1) * squared / self._lr

    def result(self) -> tuple[Tensors, None]:
        if self._problem:
            raise NoUpdateError(f"QFedAvg needs losses of at least 0, but {self._problem}.")
        mean = self._mean.result(np.float64)
        share = self._mean.weight / (self._mean.weight + self._curvature)
        return mean | {n: a + share * (mean[n] - a) for n, a in self._before.items()}, None


class _KeepsUpdates:
    """A rule that needs all the updates at once."""

    def __init__(self) -> None:
        self._updates: list[Tensors] = []
        self._weights: list[float] = []

    def add(self, update: Update, weight: float) -> None:
        self._updates.append(update.after)
        self._weights.append(weight)


class _Trimmed(_KeepsUpdates):
    """Each value's trimmed mean, which at a `fraction` of 0.5 is its median (Yin et al., 2018)."""

    def __init__(self, fraction: float) -> None:
        super().__init__()
        self._fraction = fraction

    def result(self) -> tuple[Tensors, None]:
        count = len(self._updates)
        cut = min(int(self._fraction * count), (count - 1) // 2)
        return _by_value(self._updates, lambda v: np.sort(v, 0)[cut : count - cut].mean(0)), None


class _Krum(_KeepsUpdates):
    """The mean of the `keep` updates nearest to their neighbours (Blanchard et al., 2017)."""

    def __init__(self, trained: Sequence[str], malicious: int, keep: int) -> None:
        super().__init__()
        self._trained, self._malicious, self._keep = trained, malicious, keep

    def result(self) -> tuple[Tensors, list[int]]:
        scores = _krum_scores(_distances(self._updates, self._trained), self._malicious)
        # Good parameters must not carry ruinous statistics into the model.
        usual = np.median(scores)
        for name in self._updates[0].keys() - set(self._trained):
            excess = _remoteness(self._updates, name) / _SUSPECT**2
            scores = np.where(excess > 1, np.fmax(scores, usual * excess), scores)
        chosen, mean = np.argsort(scores, kind="stable")[: self._keep].tolist(), Mean()
        for index in chosen:
            mean.add(self._updates[index], self._weights[index])
        return mean.result(np.float64), chosen


class _Bulyan(_KeepsUpdates):
    """Krum again and again, then the values nearest to their median (El Mhamdi et al., 2018)."""

    def __init__(self, trained: Sequence[str], malicious: int) -> None:
        super().__init__()
        self._trained, self._malicious = trained, malicious

    def result(self) -> tuple[Tensors, list[int]]:
        count, malicious = len(self._updates), self._malicious
        if count < 4 * malicious + 3:
            raise NoUpdateError(
                f"Bulyan could not aggregate: it needs {4 * malicious + 3} updates to withstand "
                f"{malicious} malicious client(s), and has {count}."
            )
        distances, left, chosen = _distances(self._updates, self._trained), list(range(count)), []
        while len(left) > 2 * malicious:
            scores = _krum_scores(distances[np.ix_(left, left)], malicious)
            chosen.append(left.pop(int(scores.argmin())))

        def near_the_median(values: np.ndarray) -> np.ndarray:
            order = np.argsort(np.abs(values - np.median(values, 0)), 0, kind="stable")
            return np.asarray(np.take_along_axis(values, order[: count - 4 * malicious], 0).mean(0))

        return _by_value([self._updates[index] for index in chosen], near_the_median), chosen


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
