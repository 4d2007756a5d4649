"""The simulated clients: a deployed ClientApp, with each one's speed and reliability."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Context, Message

from fedet.client.app import FedetClientApp
from fedet.client.clock import SimulatedClock
from fedet.client.context import SimulatedContext
from fedet.client.handler import AppOptions
from fedet.data.seeding import derive_seed
from fedet.errors import ConfigError, FedetError
from fedet.program import Program
from fedet.runtime.cache import LoadedProgram
from fedet.simulation.grid import App
from fedet.wire import messages
from fedet.wire.config import RoundConfig


@dataclass(frozen=True, kw_only=True)
class Clients:
    """All that a worker needs to answer for any client: an app or its options, and their pace.

    Attributes:
        program: The server's, for clients of the user's that run the program which it names.
    """

    app: AppOptions | App
    program: Program | None
    method: str | None
    seed: int
    dropout_rates: np.ndarray | None
    speeds: np.ndarray | None

    def build_app(self) -> App:
        app = FedetClientApp(self.app) if isinstance(self.app, AppOptions) else self.app
        if self.program is None and self.dropout_rates is None and self.speeds is None:
            return app
        return functools.partial(self._answer, app)

    def _answer(self, app: App, message: Message, context: Context) -> Message:
        if self.program is not None:
            LoadedProgram.of(self.program, method=self.method)  # So that it need not be sent.
        trains = messages.asks_to_train(message)
        if trains and self._drops_out(message, context.node_id):
            return messages.error_reply(message, "The client dropped out.", "dropped")
        if self.speeds is None or not isinstance(context, SimulatedContext):
            return app(message, context)
        context.clock = clock = SimulatedClock(float(self.speeds[context.node_id]))
        epochs, reply = _settings(message).local_epochs, app(message, context)
        if trains and reply.has_content() and not clock.examples:
            # A client that is not fedet's does not count the examples as it reads them.
            with contextlib.suppress(FedetError):
                clock.examples = epochs * (messages.read_reply(reply.content, None).count or 0)
        return reply

    def _drops_out(self, message: Message, index: int) -> bool:
        if self.dropout_rates is None:
            return False
        draw = derive_seed(self.seed, _settings(message).server_round, index, "dropout") / 2**32
        return bool(draw < self.dropout_rates[index])


def _settings(message: Message) -> RoundConfig:
    return RoundConfig.parse(messages.read_config(message.content))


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
