"""The simulated clients: a deployed ClientApp, with each one's speed and reliability."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Context, Message

from fedet.client import ExecuTorchClient, client_app
from fedet.client.clock import SimulatedClock
from fedet.client.programs import lending
from fedet.errors import ConfigError, FedetError
from fedet.privacy.mods import Protections
from fedet.program.base import Base
from fedet.simulation.clock import stamp
from fedet.simulation.grid import App
from fedet.wire import messages
from fedet.wire.config import RoundConfig, derive_seed


@dataclass(frozen=True, kw_only=True)
class Clients:
    """All that a worker needs to answer for any client: a `client_fn` or an app, and their pace.

    Attributes:
        base: The server's, for clients that run the program which it sends.
    """

    client_fn: Callable[[Context], ExecuTorchClient] | None
    app: App | None
    base: Base | None
    protections: Protections
    seed: int
    dropout_rates: np.ndarray | None
    speeds: np.ndarray | None

    def build_app(self) -> App:
        client_fn: Any = self.client_fn
        app = self.app or client_app(client_fn, **self.protections._asdict())

        @lending(self.base)
        def answer(message: Message, context: Context) -> Message:
            if self._drops_out(message, context.node_id):
                return messages.error_reply(message, "The client dropped out.")
            if self.speeds is None:
                return app(message, context)
            clock, trains = (
                SimulatedClock(float(self.speeds[context.node_id])),
                messages.asks_to_train(message),
            )
            epochs = _settings(message).local_epochs
            with clock.running():
                reply = app(message, context)
            if trains and reply.has_content() and not clock.examples:
                # A client that is not fedet's does not count the examples as it reads them.
                with contextlib.suppress(FedetError):
                    count = messages.read_metrics(reply.content).get(messages.COUNT, 0)
                    clock.examples = epochs * count
            stamp(reply, clock.seconds())
            return reply

        return answer

    def _drops_out(self, message: Message, index: int) -> bool:
        if self.dropout_rates is None or not messages.asks_to_train(message):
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
