"""From a round's updates to the strategy's new model.

Each update is clipped if there is central DP, and given to the strategy's rule. What the rule
makes of them is noised, and only then does a server optimiser take its step.
"""

import contextlib
import functools
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedet.aliases import Tensors
from fedet.server.flower.drivers import Driver
from fedet.server.history import Failure
from fedet.server.plan import Plan
from fedet.server.rules import Mean, NoUpdateError
from fedet.server.screening import Screen
from fedet.server.spool import Spool
from fedet.wire.protocol import NORM_BIT, UPLOAD_PREFIX, Reply, Request
from fedet.wire.tensors import as_float


class Aggregate(NamedTuple):
    """The strategy's new model, the mean of the algorithm's uploads, and the strategy's metrics."""

    arrays: Tensors
    uploads: Tensors
    metrics: dict[str, Any]


class Aggregation:
    """Takes one round's updates in order of node id, and holds none that it does not need.

    Args:
        before: The model, and zeros for each upload.

    Attributes:
        replies: Those that were added, without their arrays.
    """

    def __init__(
        self,
        plan: Plan,
        driver: Driver,
        number: int,
        requests: Mapping[int, Request],
        before: Tensors,
    ) -> None:
        self._plan, self._driver, self._number, self._requests = plan, driver, number, requests
        self._before, info, schema = before, plan.strategy, plan.schema
        evaluate = functools.partial(driver.evaluate, number)
        self._rule = info.rule(info.inner, schema.weights, evaluate) if info.rule else None
        self._clipping = plan.dp and plan.dp.clipping(before, schema.statistics)
        self._clipped: list[float] = []
        # Buffers get the plain mean too, where the user's own optimiser would step them.
        self._mean = Mean()
        self._averaged = {name for name in before if name.startswith(UPLOAD_PREFIX)}
        if info.rule is None and info.optimizer is not None:
            self._averaged |= schema.moving.intersection(before, schema.buffers)
        self._whole: dict[int, Tensors] = {}  # For a strategy with an aggregation of its own.
        self._shown = Spool()
        self.replies: list[Reply] = []

    def add(self, reply: Reply) -> None:
        schema, request = self._plan.schema, self._requests[reply.client]
        after, reply.arrays = reply.arrays, {}
        if self._clipping:  # Even if the client should have: ε must not rest on the clients.
            clipped, bit = self._clipping.exactly(schema.independent(request.before), after)
            told = reply.metrics.get(NORM_BIT, bit) if self._plan.clips_on_clients else bit
            self._clipped.append(bool(told))  # No client may count for more than another.
            after = schema.completed(request.before, clipped)
        self.replies.append(reply)
        with np.errstate(all="ignore"):
            if self._averaged:
                self._mean.add({name: after[name] for name in self._averaged}, reply.weight)
            if self._rule:
                self._rule.add(
                    request.arrays, {n: a for n, a in after.items() if n in schema.moving}, reply
                )
        if self._rule and self._driver.shows_arrays:
            shown = {name: as_float(after[name]) for name in request.arrays if name in after}
            self._shown[reply.client] = pickle.dumps(shown, protocol=5)
        elif not self._rule:
            self._whole[reply.client] = {n: after[n].astype(self._dtype) for n in request.arrays}

    def finish(self, failures: Sequence[Failure], screen: Screen) -> Aggregate:
        """Have the strategy make the new model, or raise `NoUpdateError`."""
        plan, schema, before = self._plan, self._plan.schema, self._before
        with np.errstate(all="ignore"):
            arrays, metrics = self._combine(failures) if self.replies else ({}, {})
        mean = before | arrays | self._mean.result()
        if plan.dp and self._clipping:
            start = schema.independent(before)
            noised = plan.dp.release(start, mean, self._clipping, self._clipped)
            mean = schema.completed(before, noised)
        elif self._rule and (change := screen.excess(before, arrays)):
            raise NoUpdateError(f"the result of {plan.strategy.name} {change}.")
        uploads = {name: array for name, array in mean.items() if name.startswith(UPLOAD_PREFIX)}
        model = {name: as_float(array) for name, array in mean.items() if name not in uploads}
        if self._rule and plan.strategy.optimizer is not None:
            # Running statistics keep their mean: FedAdam's step would take a variance below 0.
            with np.errstate(all="ignore"):
                stepped = self._driver.step(self._number, model := schema.mirror(model, model))
            model |= {name: stepped[name] for name in schema.weights}
        return Aggregate(model, uploads, metrics)

    @property
    def _dtype(self) -> type:
        """Flower's Message Krum takes distances from dot products, which float32 cannot resolve."""
        info = self._plan.strategy
        has_krum = not info.is_legacy and hasattr(info.layers[-1], "num_malicious_nodes")
        return np.float64 if has_krum else np.float32

    def _combine(self, failures: Sequence[Failure]) -> tuple[Tensors, dict[str, Any]]:
        driver, requests, replies = self._driver, self._requests, self.replies
        inner = self._plan.strategy.inner
        no_result = (
            f"{type(inner).__name__} gave no result from {len(replies)} of {len(requests)} clients."
        )
        if self._rule is None:
            whole = [replace(reply, arrays=self._whole.pop(reply.client)) for reply in replies]
            with _secret_noise():
                arrays, metrics = driver.aggregate("train", self._number, requests, whole, failures)
            if arrays is None:
                raise NoUpdateError(no_result)
            return arrays, metrics
        needed = getattr(inner, "completion_rate_fit", not getattr(inner, "accept_failures", True))
        if len(replies) / len(requests) < needed:
            raise NoUpdateError(no_result)
        arrays, chosen = self._rule.result()
        replies = replies if chosen is None else [replies[index] for index in chosen]
        return arrays, driver.train_metrics(requests, replies, self._shown)


@contextlib.contextmanager
def _secret_noise() -> Iterator[None]:
    """A strategy may draw noise from NumPy's global generator, which scripts often seed."""
    state = np.random.get_state()
    np.random.seed(np.random.SeedSequence().generate_state(8))
    try:
        yield
    finally:
        np.random.set_state(state)
