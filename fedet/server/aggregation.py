"""From a round's updates to the strategy's new model.

Each update is clipped if there is central DP, and given to the strategy's rule. What the rule
makes of them is noised, and only then does a server optimiser take its step.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from flwr.app import Message
from flwr.serverapp.exception import AggregationError

from fedet.aliases import Tensors
from fedet.privacy.dp import secret_noise
from fedet.server import privacy
from fedet.server.flower import stock, strategies
from fedet.server.flower.parts import MEANS
from fedet.server.flower.replies import for_strategy
from fedet.server.folding import GROUP, Fold
from fedet.server.history import Failure
from fedet.server.mean import GroupedMean, Spool
from fedet.server.plan import Plan
from fedet.server.plausible import Plausible
from fedet.server.reply import Reply, Update
from fedet.server.rules import NoUpdateError, rule_for
from fedet.server.run import Run
from fedet.wire.algorithm import UPLOAD_PREFIX
from fedet.wire.arrays import as_float


@dataclass(frozen=True)
class Aggregate:
    """What a round's updates came to.

    Attributes:
        arrays: The strategy's new model.
        uploads: The mean of what the algorithm had the clients send.
        metrics: The strategy's own.
    """

    arrays: Tensors
    uploads: Tensors
    metrics: dict[str, Any]


class Aggregator(Protocol):
    """Takes one round's updates in order of node id.

    Attributes:
        fold: Is set if only their mean is needed, so that they may come summed.
    """

    fold: Fold | None

    def add(self, update: Update) -> None: ...

    def add_mean(self, replies: Sequence[Reply], before: Tensors, mean: Tensors) -> None:
        """Take all the updates at once, as the weighted mean that SecAgg+ reveals."""

    def finish(self, failures: Sequence[Failure]) -> Aggregate:
        """Have the strategy make the new model, or raise `NoUpdateError`."""


def aggregator_for(run: Run, number: int, requests: Sequence[Message]) -> Aggregator:
    return (_ByRule if run.plan.parts.rule else _ByStrategy)(run, number, requests)


class _Round:
    """What every aggregator does: central DP, and the mean of an algorithm's uploads."""

    def __init__(self, run: Run, number: int, requests: Sequence[Message]) -> None:
        self._plan = plan = run.plan
        self._run, self._number, self._requests = run, number, requests
        self._layer = plan.parts.inner
        self._dp = privacy.PrivateRound(plan) if plan.parts.wrapper else None
        self._replies: list[Reply] = []
        self._before = run.model.arrays
        self._groups: dict[int, int] = {}
        self.fold: Fold | None = None
        if run.fleet.population is not None and _needs_only_the_mean(plan):
            nodes = (request.metadata.dst_node_id for request in requests)
            self._groups = {node: position // GROUP for position, node in enumerate(nodes)}
            if run.on_update is None and not stock.shows_arrays(self._layer):
                self.fold = Fold(run.screen.for_workers(), plan.timeout)
        self._uploads = GroupedMean(self._groups)

    def add(self, update: Update) -> None:
        after, uploads = _split(self._dp.clip(update) if self._dp else update.after)
        weight = privacy.weight_of(self._plan, update.reply)
        self._before = _split(update.before)[0]
        self._replies.append(update.reply)
        self._uploads.add(update.with_arrays(update.before, uploads), weight)
        with np.errstate(all="ignore"):
            self._take(update.with_arrays(self._before, after), weight)

    def add_mean(self, replies: Sequence[Reply], before: Tensors, mean: Tensors) -> None:
        if problem := privacy.beyond_bound(self._plan, replies, before, mean):
            raise NoUpdateError(problem)
        if change := Plausible(self._plan).excess(before, mean):
            raise NoUpdateError(f"the mean update {change}.")
        after, uploads = _split(mean)
        self._before, self._replies = _split(before)[0], list(replies)
        self._uploads.add(Update(replies[0], before, uploads), 1)
        self._take_mean(after)

    def finish(self, failures: Sequence[Failure]) -> Aggregate:
        dp, spec = self._dp, self._run.requests.algorithm
        if dp and (problem := dp.why_no_release(self._replies, len(self._requests))):
            raise NoUpdateError(problem)
        before = self._before | (spec.zeros() if spec else {})
        arrays, metrics = self._combined(failures) if self._replies else (before, {})
        combined = arrays | self._uploads.result()
        if dp:
            self._run.warnings.about_clipped_mean(before, combined)
            combined = dp.release(before, combined, self._replies)
        arrays, uploads = _split({name: as_float(array) for name, array in combined.items()})
        with np.errstate(all="ignore"):
            return Aggregate(self._step(arrays), uploads, metrics)

    def _combined(self, failures: Sequence[Failure]) -> tuple[Tensors, dict[str, Any]]:
        try:
            with np.errstate(all="ignore"):
                return self._combine(failures)
        except (AggregationError, ValueError) as error:
            if not strategies.all_stock(strategy := self._plan.strategy):
                raise
            raise NoUpdateError(
                f"{type(strategy).__name__} could not aggregate: {error}"
            ) from error

    def _take(self, update: Update, weight: float) -> None:
        raise NotImplementedError

    def _take_mean(self, mean: Tensors) -> None:
        raise NotImplementedError

    def _combine(self, failures: Sequence[Failure]) -> tuple[Tensors, dict[str, Any]]:
        raise NotImplementedError

    def _step(self, arrays: Tensors) -> Tensors:
        return arrays

    def _no_result(self) -> NoUpdateError:
        counts = f"{len(self._replies)} of {len(self._requests)}"
        return NoUpdateError(f"{type(self._layer).__name__} gave no result from {counts} clients.")


class _ByRule(_Round):
    """Aggregates for a stock strategy, and holds no update that its rule does not need."""

    def __init__(self, run: Run, number: int, requests: Sequence[Message]) -> None:
        super().__init__(run, number, requests)
        schema = run.plan.schema
        self._moving = schema.moving
        self._rule = rule_for(
            run.plan.parts,
            schema.weights,
            functools.partial(run.driver.evaluate, number),
            self._groups,
        )
        self._shown = Spool() if stock.shows_arrays(self._layer) else None
        self._mean: Tensors | None = None

    def _take(self, update: Update, weight: float) -> None:
        if self._shown is not None:
            self._shown.put(update.client, {n: as_float(a) for n, a in update.after.items()})
        after = {name: array for name, array in update.after.items() if name in self._moving}
        self._rule.add(update.with_arrays(update.before, after), weight)

    def _take_mean(self, mean: Tensors) -> None:
        self._mean = mean

    def _combine(self, failures: Sequence[Failure]) -> tuple[Tensors, dict[str, Any]]:
        plan, replies = self._plan, self._replies
        if not stock.accepts(self._layer, len(replies), len(self._requests)):
            raise self._no_result()
        arrays, chosen = self._rule.result() if self._mean is None else (self._mean, None)
        if not self._dp and (change := Plausible(plan).excess(self._before, arrays)):
            raise NoUpdateError(f"the result of {type(self._layer).__name__} {change}.")
        shown = None
        if self._shown is not None:
            shown = {reply.client: self._mean or {} for reply in replies} | self._shown.views()
        metrics = stock.train_metrics(plan, replies, shown, chosen)
        return plan.schema.mirror(self._before, arrays), metrics

    def _step(self, arrays: Tensors) -> Tensors:
        """A server optimiser moves the parameters. Running statistics keep their mean.

        FedAdam moves each value by about its learning rate, which takes a small variance below 0.
        """
        if strategies.optimizer(self._layer) is None:
            return arrays
        stepped = stock.step(self._layer, self._number, arrays)
        return arrays | {name: stepped[name] for name in self._plan.schema.weights}


class _ByStrategy(_Round):
    """Keeps each update for a strategy that has an aggregation of its own."""

    def __init__(self, run: Run, number: int, requests: Sequence[Message]) -> None:
        super().__init__(run, number, requests)
        self._arrays: dict[int, Tensors] = {}
        # Flower's Message Krum takes distances from dot products, which float32 cannot resolve.
        is_message = isinstance(self._layer, strategies.MessageStrategy)
        has_krum = is_message and strategies.find(self._layer, "MultiKrum", "Bulyan")
        self._dtype = np.float64 if has_krum else np.float32

    def _take(self, update: Update, weight: float) -> None:
        after = privacy.for_hidden_wrapper(self._plan, update)
        self._arrays[update.client] = {
            n: a.astype(self._dtype, copy=False) for n, a in after.items()
        }

    def _take_mean(self, mean: Tensors) -> None:
        self._arrays = {reply.client: mean for reply in self._replies}

    def _combine(self, failures: Sequence[Failure]) -> tuple[Tensors, dict[str, Any]]:
        replies = for_strategy(self._plan, self._requests, self._replies, failures, self._arrays)
        self._arrays = {}
        with secret_noise():  # Any strategy may draw noise.
            arrays, metrics = self._run.driver.aggregate("train", self._number, replies)
        if arrays is None:
            raise self._no_result()
        return arrays, metrics


def _needs_only_the_mean(plan: Plan) -> bool:
    """Under central DP the server clips each update itself, and SecAgg+ has its own sum."""
    has_dp = plan.parts.wrapper or plan.weighs_equally
    return plan.parts.rule in MEANS and not has_dp and plan.secagg is None


def _split(tensors: Mapping[str, np.ndarray]) -> tuple[Tensors, Tensors]:
    """The model's arrays, and the algorithm's uploads."""
    uploads = {name: array for name, array in tensors.items() if name.startswith(UPLOAD_PREFIX)}
    return {name: array for name, array in tensors.items() if name not in uploads}, uploads
