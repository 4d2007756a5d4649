"""One simulated node's turn: a pure function of values, which may run in any process.

A node is nothing but its saved `context.state`.
"""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from flwr.app import Message, RecordDict

from fedet.client.context import SimulatedContext
from fedet.simulation.clients import App, Clients
from fedet.wire.codes import Refusal
from fedet.wire.flower import MessageProto, RecordDictProto, serde
from fedet.wire.messages import error_reply
from fedet.wire.protocol import Request

RUN_ID = 1


class Job(NamedTuple):
    """A request for one of `population` nodes, with that node's serialised state.

    A message that a strategy sends by itself is no `Request`. It and its reply are serialised.
    """

    node: int
    population: int
    request: Request | bytes
    state: bytes


class Outcome(NamedTuple):
    """A node's reply or refusal, its new state, and the simulated seconds that it took."""

    node: int
    reply: Any
    state: bytes
    seconds: float = 0


Executor = Callable[[Iterable[Job]], Iterable[Outcome]]


def run_job(app: Clients | App, job: Job) -> Outcome:
    """Answer a job as a SuperNode would: an exception is a refusal, and changes no state."""
    clients = app if isinstance(app, Clients) else Clients(app=app)
    context = context_of(job.node, job.state, job.population)
    try:
        if isinstance(job.request, bytes):
            reply: Any = serialised(clients.call(deserialised(job.request), context))
        else:
            reply = clients.answer(job.request, context)
        state = _serialised_state(context.state)
    except Exception as error:
        return failed(job, reason_for(error))
    seconds = context.clock.seconds() if context.clock and not isinstance(reply, Refusal) else 0
    return Outcome(job.node, reply, state, seconds)


def failed(job: Job, reason: str) -> Outcome:
    if isinstance(job.request, bytes):
        reply = error_reply(deserialised(job.request), reason, "failed")
        return Outcome(job.node, serialised(reply), job.state)
    return Outcome(job.node, Refusal(reason, "failed"), job.state)


def context_of(node: int, state: bytes, population: int) -> SimulatedContext:
    records = serde.recorddict_from_proto(RecordDictProto.FromString(state)) if state else None
    config: Any = {"partition-id": node, "num-partitions": population}
    return SimulatedContext(RUN_ID, node, config, records or RecordDict(), {})


def size_of(outcomes: Iterable[Outcome]) -> int:
    return sum(getattr(outcome.reply, "size", 0) for outcome in outcomes)


def reason_for(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def serialised(message: Message, message_id: str = "") -> bytes:
    proto = serde.message_to_proto(message)
    proto.metadata.message_id = message_id
    return bytes(proto.SerializeToString())


def _serialised_state(state: RecordDict) -> bytes:
    return serde.recorddict_to_proto(state).SerializeToString() if state else b""


def deserialised(data: bytes) -> Message:
    return serde.message_from_proto(MessageProto.FromString(data))
