"""The simulated clients: a deployed ClientApp, with each one's speed and reliability."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Context, Message, RecordDict

from fedet.client.app import FedetClientApp
from fedet.client.clock import SimulatedClock
from fedet.client.context import SimulatedContext
from fedet.client.handler import AppOptions
from fedet.data.seeding import derive_seed
from fedet.errors import ConfigError
from fedet.program import Program
from fedet.runtime.cache import LoadedProgram
from fedet.server.nodes import answer_in
from fedet.wire import messages, sizes
from fedet.wire.codes import CODES, Refusal
from fedet.wire.protocol import COUNT, GIVE_MODEL, Reply, Request

App = Callable[[Message, Context], Message]


@dataclass(frozen=True, kw_only=True)
class Clients:
    """All that a worker needs to answer for any client: an app or its options, and their pace.

    Attributes:
        app: A user's app gets messages. fedet's own gets the requests as they are.
        program: The server's, for clients of the user's that run the program which it names.
    """

    app: AppOptions | App
    program: Program | None = None
    method: str | None = None
    seed: int = 0
    dropout_rates: np.ndarray | None = None
    speeds: np.ndarray | None = None

    @property
    def may_repeat(self) -> bool:
        """Whether a job leaves no trace, since no app, `client_fn` or mod of the user's runs."""
        return isinstance(self.app, AppOptions) and not self.app.mods and self.program is None

    def answer(self, request: Request, context: SimulatedContext) -> Reply | Refusal:
        if self.program is not None:
            LoadedProgram.of(self.program, method=self.method)  # So that it need not be sent.
        node, trains = context.node_id, request.trains
        if trains and self.dropout_rates is not None:
            draw = derive_seed(self.seed, request.settings.server_round, node, "dropout") / 2**32
            if draw < self.dropout_rates[node]:
                return Refusal(CODES["dropped"].words, "dropped")
        if self.speeds is not None:
            context.clock = SimulatedClock(float(self.speeds[node]))
        if isinstance(self.app, AppOptions) and request.kind in (request.stage, GIVE_MODEL):
            reply = _as_received(self._own_app.answer(request, context), request)
        else:
            reply = answer_in(self.call(messages.as_message(request, node), context), request)
        # A client that is not fedet's does not count the examples as it reads them.
        count = getattr(reply, "count", None)
        if trains and context.clock and not context.clock.examples and type(count) is int:
            context.clock.examples = request.settings.local_epochs * count
        return reply

    def call(self, message: Message, context: Context) -> Message:
        asked = context.node_id, message.metadata.message_id
        reply = (self._own_app if isinstance(self.app, AppOptions) else self.app)(message, context)
        if (reply.metadata.src_node_id, reply.metadata.reply_to_message_id) != asked:
            raise ValueError("The app's answer is no reply. Build it with reply_to=message.")
        return reply

    @functools.cached_property
    def _own_app(self) -> FedetClientApp:
        assert isinstance(self.app, AppOptions)
        return FedetClientApp(self.app)


def _as_received(reply: Reply | Refusal, request: Request) -> Reply | Refusal:
    """What the server would make of the reply's message. An ordinary one needs no message."""
    if isinstance(reply, Refusal):
        return reply
    is_ordinary = type(reply.count) is int and all(type(v) is float for v in reply.metrics.values())
    if not is_ordinary or COUNT in reply.metrics or reply.records or reply.secagg:
        asked = Message(RecordDict(), 0, request.kind)
        return answer_in(messages.write_answer(reply, request, asked), request)
    reply.size = sizes.of_reply(reply, request)
    if request.envelope.is_legacy:
        reply.metrics = reply.legacy_metrics()
    return reply


def per_client(name: str, given: Any, population: int, *, rates: bool) -> np.ndarray | None:
    """A number for each client: from 0 to 1 if they are `rates`, and else above 0."""
    if given is None:
        return None
    try:
        values = np.broadcast_to(given, population)
    except (TypeError, ValueError):
        values = None
    if values is None or values.dtype.kind not in "iuf":
        raise ConfigError(
            f"{name} is {given!r:.80}, but must be a number, or one for each of the {population} "
            "clients."
        )
    good = (values >= 0) & (values <= 1) if rates else values > 0
    if not good.all():
        wanted = "from 0 to 1" if rates else "above 0"
        raise ConfigError(f"{name} holds {values[~good][0]}, but each must be {wanted}.")
    return values.astype(np.float64)
