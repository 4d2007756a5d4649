"""What a client takes from the node that it runs on, and from the message being answered."""

import contextlib
import logging
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from fedet.aliases import Config, Tensors
from fedet.client.clock import SimulatedClock
from fedet.client.gate import Gate
from fedet.client.state import Store
from fedet.device import Device
from fedet.errors import DeclinedError, FedetError
from fedet.wire.protocol import Piece, Terms

_log = logging.getLogger("flwr")
_answering: ContextVar["Node | None"] = ContextVar("answering", default=None)


@dataclass(kw_only=True)
class Node:
    """The defaults are those of a client that is called directly, outside any `ClientApp`.

    Attributes:
        id: The node's `partition-id`, or else its node id.
        run: Flower's id of the run.
        store: The node's `context.state`.
        device: The device that the node config names or, if `may_choose`, a real node's default.
        may_choose: Whether a device that the client names takes its place.
        clock: A simulated node's, if it has a speed.
        config: The request's config, and `terms` are fedet's keys in it.
        program: The files of a program that came with the request.
        piece: The piece of a base, if the message brings one.
        received: What the server half of an algorithm sent.
        is_own_app: Whether `client_app` is answering, which protects all that a client returns.
        has_mods: Whether mods of the user's may see the message.
    """

    id: str = "0"
    run: str = ""
    run_config: Config = field(default_factory=dict)
    store: Store = field(default_factory=dict[str, Tensors])
    device: Device | None = None
    may_choose: bool = True
    clock: SimulatedClock | None = None
    gate: Gate = field(default_factory=Gate)
    config: Config = field(default_factory=dict)
    terms: Terms = field(default=Terms())
    program: Tensors | None = None
    piece: Piece | None = None
    received: Tensors = field(default_factory=dict)
    is_own_app: bool = False
    has_mods: bool = False

    @staticmethod
    def answering() -> "Node | None":
        """The node for which `client_app` is at work."""
        return _answering.get()

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        """Make this the node of each client that is built or called in the block."""
        token = _answering.set(self)
        try:
            yield
        finally:
            _answering.reset(token)

    def choose(self, own: Device | None) -> Device | None:
        """The device of a client that names `own`. The node config's wins, as it is the owner's."""
        if own is not None and (self.may_choose or (self.device or own).folder == own.folder):
            self.device = own
        return self.device

    def log_failure(self, stage: str, error: Exception) -> None:
        """Keep the whole text of an error on the device, since no more than its code leaves."""
        is_ours = isinstance(error, FedetError)
        if not self.gate.is_simulated:
            _log.warning("The client did not %s: %s", stage, error, exc_info=not is_ours and error)
        if self.device is not None:
            self.device.rounds.add(
                stage,
                outcome="declined" if isinstance(error, DeclinedError) else "failed",
                program=self.terms.program,
                reason=str(error) if is_ours else repr(error),
            )
