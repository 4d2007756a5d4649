"""A Flower `Grid` whose nodes are simulated."""

import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from fedet.server.nodes import Channel, Timeline
from fedet.simulation import jobs
from fedet.simulation.channels import AsComputed, InSimulatedTime
from fedet.simulation.clients import App, Clients
from fedet.simulation.jobs import RUN_ID, Executor, Job, Outcome
from fedet.simulation.states import States
from fedet.wire.flower import Run, TaskIdentity
from fedet.wire.protocol import Request

_ASKED_FIRST = 16


def claim_identity() -> None:
    """Flower cannot build a Message until its process has an identity."""
    try:
        _ = TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id
    except RuntimeError:
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = RUN_ID


class LocalGrid(Grid):
    """Nodes 0 to `population` - 1, whose jobs `execute` answers in any order.

    It is also a `Fleet`. The few nodes with the highest `cost` are asked first, so that no worker
    starts a long job last. The others are asked in the order given, which is the order in which
    the server can use their replies.

    Attributes:
        elapsed: The simulated seconds since the last lap, or None if the nodes have no speeds.
        identity: Settings of the nodes that a resumed run must share.
        states: The serialised state of each node that has any.
    """

    def __init__(
        self, population: int, execute: Executor, *, cost: Callable[[int], float] = lambda _: 0
    ) -> None:
        self.grid: Grid = self
        self.population: int = population
        self.elapsed: float | None = None
        self.identity: dict[str, object] = {}
        self._execute, self._cost = execute, cost
        self._run = Run.create_empty(RUN_ID)
        self.states = States()
        self._waiting: dict[str, tuple[int, bytes]] = {}
        self._ids = itertools.count(1)
        claim_identity()

    @classmethod
    def serving(cls, app: Clients | App, population: int) -> "LocalGrid":
        """A grid whose nodes run `app` in this process, one after another."""
        return cls(population, functools.partial(map, functools.partial(jobs.run_job, app)))

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def get_node_ids(self) -> Iterable[int]:
        return range(self.population)

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        pushed = {str(next(self._ids)): message for message in messages}
        for key, message in pushed.items():
            self._waiting[key] = message.metadata.dst_node_id, jobs.serialised(message, key)
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        asked, replies = [self._waiting.pop(k) for k in list(message_ids) if k in self._waiting], []
        for outcome in self._execute(itertools.starmap(self._job, asked)):
            self.states[outcome.node] = outcome.state
            replies += [jobs.deserialised(outcome.reply)] if type(outcome.reply) is bytes else []
        return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return self.pull_messages(self.push_messages(messages))

    def open(self) -> Channel:
        return AsComputed(self._work, self.states, self._advance)

    def timeline(self) -> Timeline:
        return InSimulatedTime(self._work, self.states)

    def lap(self) -> float | None:
        seconds, self.elapsed = self.elapsed, self.elapsed and 0.0
        return seconds

    def context(self, node: int) -> Context:
        """A copy of a node's context."""
        return jobs.context_of(node, self.states.get(node, b""), self.population)

    def _advance(self, seconds: float) -> None:
        if self.elapsed is not None:
            self.elapsed += seconds

    def _work(self, requests: Mapping[int, Request]) -> Iterable[Outcome]:
        order = dict.fromkeys([*heapq.nlargest(_ASKED_FIRST, requests, self._cost), *requests])
        return self._execute(self._job(node, requests[node]) for node in order)

    def _job(self, node: int, request: Request | bytes) -> Job:
        return Job(node, self.population, request, self.states.get(node, b""))
