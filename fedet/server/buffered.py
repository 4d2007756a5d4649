"""The training of FedBuff's rounds, between which clients go on working."""

import random
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fedet.algorithms import FedBuff
from fedet.aliases import Tensors
from fedet.data.seeding import derive_seed
from fedet.errors import FedetError
from fedet.server.aggregation import Aggregate
from fedet.server.exchange import Tally
from fedet.server.history import Failure, RoundRecord
from fedet.server.nodes import Fleet, wait_for_nodes
from fedet.server.plan import Plan
from fedet.server.rounds import OnUpdate, Rounds
from fedet.server.rules import Mean, NoUpdateError
from fedet.wire.config import merged
from fedet.wire.npy import frozen
from fedet.wire.protocol import Reply, Request
from fedet.wire.tensors import as_float


class _Task(NamedTuple):
    """A request that is under way.

    Attributes:
        round: The round in which it was made, which decides its model and its config.
        version: The steps that this model had behind it.
        repeat: How often its client had already been asked in that round.
        time: When it was made, if time is simulated.
    """

    round: int
    version: int
    repeat: int
    time: float


class BufferedRounds(Rounds):
    """Asks another client whenever one answers, and steps when enough updates have come."""

    def __init__(
        self, plan: Plan, fleet: Fleet, node_timeout: float, on_update: OnUpdate | None = None
    ) -> None:
        super().__init__(plan, fleet, node_timeout, on_update)
        assert plan.fedbuff is not None
        self._settings, self._timeline = plan.fedbuff, fleet.timeline()
        self._exchange = self.exchange("train", self._timeline or fleet.open())
        self._tasks: dict[int, tuple[_Task, Request]] = {}  # By node, in the order of making.
        self._models: dict[int, Tensors] = {}  # By round, while a task has that model.
        self._version = 0

    def train(self, number: int) -> RoundRecord:
        started, sampler = self._now(), _Sampler(self.plan, self.fleet, number)
        self._exchange.tally = tally = Tally()
        self._models[number] = frozen(self.model.arrays)
        buffer, replies = _Buffer(self._settings, self.plan.schema.trainable), list[Reply]()
        self._fill(sampler, number)
        for arrival in self._exchange.receive(self._read):
            task, request = self._tasks.pop(arrival.client)
            if isinstance(arrival, Failure):
                sampler.failed.add(arrival.client)
            else:
                if self.on_update is not None:
                    self.on_update(request, arrival)
                buffer.add(request.arrays, arrival, self._version - task.version)
                replies.append(replace(arrival, arrays={}))
            if len(replies) == self._settings.buffer:
                break
            self._fill(sampler, number)
        self._models = {task.round: self._models[task.round] for task, _ in self._tasks.values()}
        replies.sort(key=lambda reply: reply.client)
        try:
            self.require_usable(replies)
            self.advance(number, Aggregate(buffer.applied_to(self.model.arrays), {}, {}), replies)
            self._version += 1
            record = self.record(number, replies, tally, buffer.metrics())
        except NoUpdateError as error:
            record = self.record(number, replies, tally, buffer.metrics(), str(error))
        has_clock = record.simulated_seconds is not None
        return replace(record, simulated_seconds=self._now() - started if has_clock else None)

    def state_dict(self) -> dict[str, Any]:
        """It also has the requests under way, which a resumed run makes again."""
        training = {
            "version": self._version,
            "time": self._now(),
            "tasks": {node: list(task) for node, (task, _) in self._tasks.items()},
            "models": self._models,
        }
        return super().state_dict() | {"training": training}

    def load_state_dict(self, arrays: Tensors, state: Mapping[str, Any]) -> None:
        super().load_state_dict(arrays, state)
        self._version, saved = state["training"]["version"], state["training"]
        self._models = {number: frozen(model) for number, model in saved["models"].items()}
        online = set(self.fleet.grid.get_node_ids())
        for node, fields in saved["tasks"].items():
            if node in online:
                self._set_time((task := _Task(*fields)).time)
                self._exchange.ask({node: self._request(node, task)})
        self._set_time(saved["time"])

    def unanswered(self) -> list[int]:
        """A simulated client's work counts only once its reply is given."""
        return [] if self._timeline else list(self._tasks)

    def _fill(self, sampler: "_Sampler", number: int) -> None:
        """Bring the number of clients at work back up to the concurrency."""
        requests = {}
        for node in sampler.draw(
            max(self._settings.concurrency - len(self._tasks), 0), self._tasks
        ):
            task = _Task(number, self._version, sampler.asked[node] - 1, self._now())
            requests[node] = self._request(node, task)
        self._exchange.ask(requests)

    def _request(self, node: int, task: _Task) -> Request:
        request = self.requests.complete(Request(arrays=self._models[task.round]), task.round)
        if task.repeat:  # With the same model and seed, a client would send the same update twice.
            seed = derive_seed(request.settings.seed, task.repeat)
            request = replace(request, config=merged(request.config, {"seed": seed}))
        self._tasks[node] = task, request
        return request

    def _read(self, request: Request, reply: Reply) -> Reply:
        task, _ = self._tasks[reply.client]
        if self._version - task.version > self._settings.max_staleness:
            text = f"No reply came within max_staleness={self._settings.max_staleness} steps."
            raise FedetError(text, code="lost")
        return self.screen.update(request, reply)

    def _now(self) -> float:
        return 0.0 if self._timeline is None else self._timeline.now

    def _set_time(self, time: float) -> None:
        if self._timeline is not None:
            self._timeline.now = time


class _Buffer:
    """The mean of some updates. Running statistics are averaged as they are, and not stepped."""

    def __init__(self, settings: FedBuff, trainable: frozenset[str]) -> None:
        self._settings, self._trainable = settings, trainable
        self._changes, self._statistics = Mean(), Mean()
        self._stalenesses: list[int] = []

    def add(self, before: Tensors, reply: Reply, staleness: int) -> None:
        discount = self._settings.discount(staleness)
        changes = {
            name: np.subtract(array, before[name], dtype=np.float64) * discount
            for name, array in reply.arrays.items()
            if name in self._trainable
        }
        self._changes.add(changes, reply.weight)
        others = {name: array for name, array in reply.arrays.items() if name not in changes}
        self._statistics.add(others, reply.weight * discount)
        self._stalenesses.append(staleness)

    def applied_to(self, model: Tensors) -> Tensors:
        rate = float(self._settings.server_lr)
        with np.errstate(all="ignore"):
            changes = {name: as_float(array) for name, array in self._changes.result().items()}
            stepped = {name: model[name] + rate * change for name, change in changes.items()}
            return model | self._statistics.result() | stepped

    def metrics(self) -> dict[str, float]:
        if not (seen := self._stalenesses):
            return {}
        return {"mean_staleness": sum(seen) / len(seen), "max_staleness": max(seen)}


class _Sampler:
    """Draws the clients of one round, uniformly from those that are idle.

    Attributes:
        failed: These are not asked again before the next round, so a round always ends.
    """

    def __init__(self, plan: Plan, fleet: Fleet, number: int) -> None:
        self._grid, self._timeout = fleet.grid, plan.options.timeout
        self._random = random.Random(derive_seed(plan.options.seed, number, "FedBuff"))
        self.asked: Counter[int] = Counter()
        self.failed: set[int] = set()

    def draw(self, count: int, busy: Mapping[int, object]) -> list[int]:
        barred = self.failed.union(busy)
        # With nobody at work and nobody to ask, there is nothing to do but wait.
        nodes = wait_for_nodes(self._grid, 0 if barred else 1, self._timeout)
        if count + len(barred) > len(nodes) // 2:
            nodes = [node for node in nodes if node not in barred]
            drawn = self._random.sample(nodes, min(count, len(nodes)))
        else:  # Listing a large population for each reply would take longer than the training.
            drawn = []
            while len(drawn) < count:
                if (node := self._random.choice(nodes)) not in barred:
                    barred.add(node)
                    drawn.append(node)
        self.asked.update(drawn)
        return drawn
