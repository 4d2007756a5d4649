"""One message's stay on a node: the node's device and store, and the server's program."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar

from flwr.app import Context, Message

from fedet.client.store import ContextStore, serving_context
from fedet.device import Device, Limits
from fedet.device.limits import admit
from fedet.device.readiness import require_ready
from fedet.errors import ConfigError, ProgramError
from fedet.program import Program
from fedet.wire import delivery, messages
from fedet.wire.config import canonical

# The node config belongs to whoever starts the SuperNode. No server can set it.
DEVICE_KEY = "fedet-device"
_PROGRAM = "program"

_current: ContextVar["Visit | None"] = ContextVar("visit", default=None)


class Visit:
    """What a client that `client_fn` builds takes from the message and the node.

    Attributes:
        node: The node's identity.
        store: The node's `context.state`.
        device: The device that the node config names, if any.
    """

    def __init__(self, message: Message, context: Context) -> None:
        self._content = message.content
        self._delivered = delivery.detach(message.content)
        self.node = str(context.node_config.get("partition-id", context.node_id))
        self.store = ContextStore(context)
        self.device = _named_device(context.node_config)

    @staticmethod
    def current() -> "Visit | None":
        return _current.get()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    def choose_device(self, own: Device | None) -> Device | None:
        return _chosen(self.device, own)

    def program(self, device: Device | None) -> Program | None:
        """The program that the request names, from the device or from the request itself."""
        offer = delivery.Offer.read(messages.read_config(self._content))
        if offer is None:
            return None
        limits = Limits() if device is None else device.limits
        size = sum(part.nbytes for part in (self._delivered or {}).values())
        admit(limits, offer.digest, max(offer.size, size), offer.memory)
        if self._delivered is not None:
            program = delivery.unpack(offer.digest, self._delivered)
            admit(limits, program.digest, size, program.working_memory)
            if device is None:
                self.store[_PROGRAM] = self._delivered
            else:
                device.programs.cache(program)
            return program
        if (
            kept := self._kept(offer.digest)
            if device is None
            else device.programs.find(offer.digest)
        ):
            return kept
        if device is not None:
            device.programs.require_room(offer.size)
            require_ready(limits)
        raise delivery.ProgramWantedError(
            f"This client lacks the program {offer.digest[:12]}. Run fedet.server_app, which "
            "sends it, or put it on the device with `fedet install`."
        )

    def _kept(self, digest: str) -> Program | None:
        try:
            return delivery.unpack(digest, self.store.get(_PROGRAM) or {})
        except ProgramError:
            return None


def serving_device(own: Device | None) -> Device | None:
    """`Visit.choose_device` for a stock `ClientApp`, whose messages make no visit."""
    context = serving_context()
    return own if context is None else _chosen(_named_device(context.node_config), own)


def _chosen(named: Device | None, own: Device | None) -> Device | None:
    """The node's folder wins over the app's, since its limits are the owner's."""
    return own if named is None or (own is not None and own.folder == named.folder) else named


def _named_device(node_config: Mapping[str, object]) -> Device | None:
    """A mistyped key must not pass as a node with no limits."""
    ours = {key: value for key, value in node_config.items() if canonical(key).startswith("fedet")}
    if not ours:
        return None
    if [canonical(key) for key in ours] != [DEVICE_KEY]:
        raise ConfigError(
            f"The node config has {list(ours)}, but fedet's one key is {DEVICE_KEY!r}. "
            "Give it once, and rename the others."
        )
    (folder,) = ours.values()
    if not isinstance(folder, str):
        raise ConfigError(f"The node config's {DEVICE_KEY} is {folder!r}, not a folder's path.")
    return Device(folder)
