"""From a round's updates to the strategy's new model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from flwr.app import Message
from flwr.serverapp.exception import AggregationError

from fedet.aliases import Tensors
from fedet.errors import FedetError
from fedet.privacy.dp import secret_noise
from fedet.server import privacy
from fedet.server.flower import buffers, strategies, strategy_state
from fedet.server.flower.drivers import Driver
from fedet.server.flower.replies import for_strategy
from fedet.server.history import Failure
from fedet.server.mean import Mean
from fedet.server.plan import Plan
from fedet.server.screening import Reply, Update
from fedet.wire.algorithm import UPLOAD_PREFIX


class NoUpdateError(FedetError):
    """The round leaves the model as it was, and the run goes on."""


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
    """Takes one round's updates in order of node id."""

    def add(self, update: Update) -> None: ...

    def add_mean(self, replies: Sequence[Reply], before: Tensors, mean: Tensors) -> None:
        """Take all the updates at once, as the weighted mean that SecAgg+ reveals."""

    def finish(self, failures: Sequence[Failure]) -> Aggregate:
        """Have the strategy make the new model, or raise `NoUpdateError`."""


def aggregator_for(
    plan: Plan, driver: Driver, number: int, requests: Sequence[Message]
) -> Aggregator:
    return _EveryUpdate(plan, driver, number, requests)


class _EveryUpdate:
    """Keeps each update until the strategy has seen them all."""

    def __init__(
        self, plan: Plan, driver: Driver, number: int, requests: Sequence[Message]
    ) -> None:
        self._plan, self._driver, self._number, self._requests = plan, driver, number, requests
        self._replies: list[Reply] = []
        self._arrays: dict[int, Tensors] = {}
        self._uploads = Mean()

    def add(self, update: Update) -> None:
        self._keep(update.reply, privacy.bounded(self._plan, update))

    def add_mean(self, replies: Sequence[Reply], before: Tensors, mean: Tensors) -> None:
        if problem := privacy.beyond_bound(self._plan, replies, before, mean):
            raise NoUpdateError(problem)
        for reply in replies:
            self._keep(reply, mean)

    def finish(self, failures: Sequence[Failure]) -> Aggregate:
        plan, strategy = self._plan, self._plan.strategy
        strategy_state.mark_used(strategy)
        stock = strategies.all_stock(strategy)
        replies = for_strategy(plan, self._requests, self._replies, failures, self._arrays)
        names = list(next(iter(self._arrays.values())))
        try:
            with (
                secret_noise(),  # Any strategy may draw noise, however it is wrapped.
                buffers.averaged(strategy, names, plan.schema.buffers),
                np.errstate(all="ignore"),
            ):
                arrays, metrics = self._driver.aggregate("train", self._number, replies)
        except (AggregationError, ValueError) as error:
            # A stock strategy raises when too few replies are left, or one lacks its metric.
            if not stock:
                raise
            raise NoUpdateError(
                f"{type(strategy).__name__} could not aggregate: {error}"
            ) from error
        if arrays is None:
            counts = f"{len(self._replies)} of {len(replies)}"
            raise NoUpdateError(f"{type(strategy).__name__} gave no result from {counts} clients.")
        return Aggregate(arrays, self._uploads.result(), metrics)

    def _keep(self, reply: Reply, arrays: Tensors) -> None:
        uploads = {n: array for n, array in arrays.items() if n.startswith(UPLOAD_PREFIX)}
        self._uploads.add(uploads, privacy.weight_of(self._plan, reply))
        self._replies.append(reply)
        self._arrays[reply.client] = {n: a for n, a in arrays.items() if n not in uploads}
