"""The training of FedBuff's rounds, between which clients go on working."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, RecordDict

from fedet.algorithms import FedBuff
from fedet.aliases import Tensors
from fedet.errors import FedetError, NonFiniteError
from fedet.server.delivery import Delivery
from fedet.server.exchange import Exchange
from fedet.server.fleet import wait_for_nodes
from fedet.server.history import Failure, RoundRecord
from fedet.server.mean import Mean
from fedet.server.reply import Reply, Update
from fedet.server.run import Run
from fedet.server.training import training_record
from fedet.wire.arrays import from_record, to_record
from fedet.wire.config import RoundConfig, derive_seed
from fedet.wire.messages import COUNT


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


class BufferedTraining:
    """Asks another client whenever one answers, and steps when enough updates have come."""

    def __init__(self, run: Run, settings: FedBuff) -> None:
        self._run, self._settings = run, settings
        self._timeline = run.fleet.timeline()
        self._channel = self._timeline or run.fleet.open()
        self._tasks: dict[int, _Task] = {}  # By node, in the order in which they were made.
        self._models: dict[int, ArrayRecord] = {}  # By round, while a task has that model.
        self._deliveries: dict[int, Delivery] = {}
        self._version = 0

    def train(self, number: int) -> RoundRecord:
        run, exchange, started = self._run, self._exchange(), self._now()
        self._models[number] = to_record(run.model.arrays)
        sampler = _Sampler(run, number)
        buffer = _Buffer(self._settings, run.plan.schema.trainable)
        replies: list[Reply] = []
        self._fill(exchange, sampler, number)
        for arrival in exchange.receive(self._read):
            task = self._tasks.pop(arrival.client)
            if isinstance(arrival, Failure):
                sampler.failed.add(arrival.client)
            else:
                if run.on_update is not None:
                    run.on_update(arrival)
                buffer.add(arrival, self._version - task.version)
                replies.append(arrival.reply)
            if len(replies) == self._settings.buffer:
                break
            self._fill(exchange, sampler, number)
        self._models = {task.round: self._models[task.round] for task in self._tasks.values()}
        problem = self._step(number, buffer, replies)
        return training_record(
            number,
            sorted(replies, key=lambda reply: reply.client),
            exchange,
            metrics=buffer.metrics(),
            problem=problem,
            simulated_seconds=None if run.fleet.lap() is None else self._now() - started,
        )

    def state_dict(self) -> dict[str, Any]:
        """The requests under way, which a resumed run makes again."""
        return {
            "version": self._version,
            "time": self._now(),
            "tasks": {node: list(task) for node, task in self._tasks.items()},
            "models": {number: from_record(model) for number, model in self._models.items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._version = state["version"]
        self._models = {number: to_record(arrays) for number, arrays in state["models"].items()}
        online, exchange = set(self._run.fleet.grid.get_node_ids()), self._exchange()
        for node, fields in state["tasks"].items():
            if node in online:
                self._set_time((task := _Task(*fields)).time)
                exchange.send([self._request(node, task)])
        self._set_time(state["time"])

    def _fill(self, exchange: Exchange, sampler: "_Sampler", number: int) -> None:
        """Bring the number of clients at work back up to the concurrency."""
        requests = []
        for node in sampler.draw(
            max(self._settings.concurrency - len(self._tasks), 0), self._tasks
        ):
            task = _Task(number, self._version, sampler.asked[node] - 1, self._now())
            requests.append(self._request(node, task))
        exchange.send(requests)

    def _request(self, node: int, task: _Task) -> Message:
        plan, self._tasks[node] = self._run.plan, task
        config = plan.round_config(task.round)
        # With the same model and the same seed, a client would send the same update twice.
        seed = RoundConfig.parse({"seed": plan.seed} | config).seed
        own: Any = {"seed": derive_seed(seed, task.repeat)} if task.repeat else {}
        content = RecordDict({"arrays": self._models[task.round], "config": ConfigRecord(own)})
        request = Message(content, node, "train", group_id=str(task.round))
        shared = {key: value for key, value in config.items() if key not in own}
        return self._run.requests.complete([request], "train", task.round, shared)[0]

    def _read(self, request: Message, content: RecordDict) -> Update:
        staleness = self._version - self._tasks[request.metadata.dst_node_id].version
        if staleness > self._settings.max_staleness:
            raise FedetError(
                f"No reply came within max_staleness={self._settings.max_staleness} steps."
            )
        return self._run.screen.update(request, content)

    def _step(self, number: int, buffer: "_Buffer", replies: Sequence[Reply]) -> str | None:
        """Move the model by the buffer. Returns why that was not possible, if so."""
        if not replies:
            return "no client gave a usable update."
        run = self._run
        run.warnings.about_updates(replies, complete=False)
        weights = {reply.client: reply.metrics[COUNT] for reply in replies}
        try:
            run.advance(number, buffer.applied_to(run.model.arrays), {}, weights)
        except NonFiniteError as error:
            return f"the buffer's step was refused. {error}"
        self._version += 1
        return None

    def _exchange(self) -> Exchange:
        program, timeout = self._run.requests.program, self._run.plan.timeout
        return Exchange(self._channel, "train", program, timeout, self._deliveries)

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

    def add(self, update: Update, staleness: int) -> None:
        examples, discount = update.reply.metrics[COUNT], self._settings.discount(staleness)
        changes = {
            name: np.subtract(array, update.before[name], dtype=np.float64) * discount
            for name, array in update.after.items()
            if name in self._trainable
        }
        self._changes.add(changes, examples)
        others = {name: array for name, array in update.after.items() if name not in changes}
        self._statistics.add(others, examples * discount)
        self._stalenesses.append(staleness)

    def applied_to(self, model: Tensors) -> Tensors:
        rate = float(self._settings.server_lr)
        with np.errstate(all="ignore"):
            stepped = {name: model[name] + rate * c for name, c in self._changes.result().items()}
            return self._statistics.result() | stepped

    def metrics(self) -> dict[str, float]:
        if not (seen := self._stalenesses):
            return {}
        return {"mean_staleness": sum(seen) / len(seen), "max_staleness": max(seen)}


class _Sampler:
    """Draws the clients of one round, uniformly from those that are idle.

    Attributes:
        failed: These are not asked again before the next round, so a round always ends.
    """

    def __init__(self, run: Run, number: int) -> None:
        self._run, self._random = run, random.Random(derive_seed(run.plan.seed, number, "FedBuff"))
        self.asked: Counter[int] = Counter()
        self.failed: set[int] = set()

    def draw(self, count: int, busy: Mapping[int, object]) -> list[int]:
        fleet, barred = self._run.fleet, self.failed.union(busy)
        # With nobody at work and nobody to ask, there is nothing to do but wait.
        nodes = wait_for_nodes(fleet.grid, 0 if barred else 1, self._run.plan.timeout)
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
