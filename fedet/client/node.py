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
from fedet.wire.codes import Refusal
from fedet.wire.protocol import Reply, Request, WantsError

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
        request: The one that is being answered, perhaps without its model.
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
    request: Request = field(default=Request())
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

    def failed(self, kind: str, error: Exception) -> Reply | Refusal:
        """What leaves in place of a reply. A simulation gets an error of the user's as it is."""
        if isinstance(error, WantsError) and self.request.terms.version:
            return Reply(details=error.details)
        if (refusal := self.gate.refusal(error)).code != "no-program":
            self.log_failure(kind, error)
        if self.gate.is_simulated and not isinstance(error, FedetError):
            raise error
        return refusal

    def log_failure(self, stage: str, error: Exception) -> None:
        """Keep the whole text of an error on the device, since no more than its code leaves."""
        is_ours = isinstance(error, FedetError)
        if not self.gate.is_simulated:
            _log.warning("The client did not %s: %s", stage, error, exc_info=not is_ours and error)
        if self.device is not None:
            self.device.rounds.add(
                stage,
                outcome="declined" if isinstance(error, DeclinedError) else "failed",
                program=self.request.terms.program,
                reason=str(error) if is_ours else repr(error),
            )
