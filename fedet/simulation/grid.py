"""A Flower `Grid` whose nodes are simulated.

A node is nothing but its saved `context.state`. Answering a message is a pure function of
serialised values, so it may run here or in any other process.
"""

import contextlib
import functools
import heapq
import itertools
import logging
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid

from fedet.client.context import SimulatedContext
from fedet.server.fleet import Channel, Timeline
from fedet.simulation.channels import AsComputed, InSimulatedTime, Worked
from fedet.simulation.codec import Body, Packet, decode_message, encode_message, encode_requests
from fedet.simulation.states import StateFile
from fedet.wire.flower import RecordDictProto, Run, TaskIdentity, serde
from fedet.wire.messages import error_reply

App = Callable[[Message, Context], Message]

_RUN_ID = 1
_ASKED_FIRST = 16


class Job(NamedTuple):
    """A serialised message for one of `population` nodes, with that node's serialised state."""

    node: int
    population: int
    message: Packet
    state: bytes


class Outcome(NamedTuple):
    """A node's reply unless that was lost, its new state, and the simulated seconds it took."""

    node: int
    reply: Packet | None
    state: bytes
    seconds: float = 0

    @property
    def size(self) -> int:
        """The bytes of its reply, roughly."""
        records, arrays, _ = Body() if self.reply is None else self.reply.body
        lists = (v for *_, values in records for v in values.values() if type(v) is list)
        parts = [*(array[-1] for array in arrays), *itertools.chain.from_iterable(lists)]
        return sum(len(part) for part in parts if type(part) is bytes)


Executor = Callable[[Iterable[Job]], Iterable[Outcome]]


def run_job(app: App, job: Job) -> Outcome:
    """Answer a job as a SuperNode would: an exception is an error reply, and changes no state."""
    message = decode_message(job.message)
    node_config = {"partition-id": job.node, "num-partitions": job.population}
    context = SimulatedContext(_RUN_ID, job.node, dict(node_config), _decode_state(job.state), {})
    try:
        asked, reply = message.metadata.message_id, app(message, context)
        if (reply.metadata.src_node_id, reply.metadata.reply_to_message_id) != (job.node, asked):
            raise ValueError("The app's answer is no reply. Build it with reply_to=message.")
        seconds = context.clock.seconds() if context.clock and reply.has_content() else 0
        return Outcome(job.node, encode_message(reply), _encode_state(context.state), seconds)
    except Exception as error:
        return failed(job, reason_for(error))


def context_of(node: int, state: bytes) -> Context:
    return SimulatedContext(_RUN_ID, node, {}, _decode_state(state), {})


def reason_for(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def failed(job: Job, reason: str) -> Outcome:
    reply = error_reply(decode_message(job.message), reason, "failed")
    return Outcome(job.node, encode_message(reply), job.state)


def claim_identity() -> None:
    """Flower cannot build a Message until its process has an identity."""
    try:
        _ = TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id
    except RuntimeError:
        TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = _RUN_ID


class LocalGrid(Grid):
    """Nodes 0 to `population` - 1, whose messages `execute` answers in any order.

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
        self._run = Run.create_empty(_RUN_ID)
        self.states = StateFile()
        self._waiting: dict[str, Message] = {}
        self._ids = itertools.count(1)
        claim_identity()

    @classmethod
    def serving(cls, app: App, population: int) -> "LocalGrid":
        """A grid whose nodes run `app` in this process, one after another."""
        return cls(population, lambda jobs: (run_job(app, job) for job in jobs))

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
        pushed = self._with_ids(messages)
        self._waiting |= pushed
        return list(pushed)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        asked = {key: self._waiting.pop(key) for key in list(message_ids) if key in self._waiting}
        answers = (finished.answer(math.inf) for finished in self._work_on(asked))
        return [answer.reply for answer in answers if answer.reply is not None]

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        channel = self.open()
        channel.send(list(messages), timeout or math.inf)
        return [each.reply for each in iter(channel.receive, None) if each.reply is not None]

    def open(self) -> Channel:
        return AsComputed(self._work, self._advance)

    def timeline(self) -> Timeline:
        return InSimulatedTime(self._work)

    def lap(self) -> float | None:
        seconds, self.elapsed = self.elapsed, self.elapsed and 0.0
        return seconds

    def context(self, node: int) -> Context:
        """A copy of a node's context."""
        return context_of(node, self.states.get(node, b""))

    def _advance(self, seconds: float) -> None:
        if self.elapsed is not None:
            self.elapsed += seconds

    def _work(self, requests: Sequence[Message]) -> Iterator[Worked]:
        return self._work_on(self._with_ids(requests))

    def _work_on(self, asked: Mapping[str, Message]) -> Iterator[Worked]:
        """Each request as soon as its node is done with it, and last those that got no reply."""
        keys, requests = list(asked), list(asked.values())
        costs = [self._cost(request.metadata.dst_node_id) for request in requests]
        positions = range(len(requests))
        order = dict.fromkeys(
            [*heapq.nlargest(_ASKED_FIRST, positions, costs.__getitem__), *positions]
        )
        packets = encode_requests((keys[position], requests[position]) for position in order)
        jobs = (Job(n, self.population, packet, self.states.get(n, b"")) for n, packet in packets)
        unanswered = dict(asked)
        for outcome in self._execute(jobs) if asked else ():
            commit = functools.partial(self.states.__setitem__, outcome.node, outcome.state)
            if outcome.reply is not None:
                reply = decode_message(outcome.reply)
                request = unanswered.pop(reply.metadata.reply_to_message_id)
                yield Worked(request, reply, outcome.seconds, commit)
            else:
                commit()
        yield from (Worked(request, None, 0, lambda: None) for request in unanswered.values())

    def _with_ids(self, messages: Iterable[Message]) -> dict[str, Message]:
        return {str(next(self._ids)): message for message in messages}


@contextlib.contextmanager
def quiet_flower() -> Iterator[None]:
    """Keep only the Flower log lines that the history does not make redundant."""

    def matters(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING and "_aggregation_fn" not in str(record.msg)

    logger = logging.getLogger("flwr")
    logger.addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)


def _encode_state(state: RecordDict) -> bytes:
    return serde.recorddict_to_proto(state).SerializeToString() if state else b""


def _decode_state(data: bytes) -> RecordDict:
    return serde.recorddict_from_proto(RecordDictProto.FromString(data)) if data else RecordDict()
