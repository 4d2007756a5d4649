"""The node that a client runs on: its identity, its store and its device."""

import contextlib
import inspect
import warnings
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field

from flwr.app import Context, Message
from flwr.clientapp import ClientApp

from fedet.aliases import Config, Stage, Tensors
from fedet.client.protection import Protection
from fedet.client.store import ContextStore, Store
from fedet.device import Device
from fedet.errors import ConfigError, FedetWarning
from fedet.program import Manifest
from fedet.wire import algorithm, delivery, messages, run_config
from fedet.wire.config import canonical

# The node config belongs to whoever starts the SuperNode. No server can set it.
DEVICE_KEY = "fedet-device"


@dataclass(kw_only=True)
class NodeContext:
    """What a client takes from its node, and from the message that the node is answering.

    Attributes:
        context: Flower's own, unless the client runs outside any `ClientApp`.
        id: The node's `partition-id`, or else its node id.
        store: The node's `context.state`.
        device: The device that the node config names, if any.
        config: Under `client_app`, the request's config.
        program: Under `client_app`, the files of a program that came with the request.
        piece: Under `client_app`, the piece of a base, if the message brings one.
        received: What the server half of an algorithm sent.
        is_own_app: Whether `client_app` is answering, which protects all that a client returns.
        has_mods: Whether mods of the user's see the message.
        protection: What `client_app` will do to this message's update.
    """

    context: Context | None = None
    id: str = "0"
    store: Store = field(default_factory=dict[str, Tensors])
    device: Device | None = None
    config: Config = field(default_factory=dict)
    program: Tensors | None = None
    piece: delivery.Piece | None = None
    received: Tensors = field(default_factory=dict)
    is_own_app: bool = False
    has_mods: bool = False
    protection: Protection = field(default_factory=Protection)

    @classmethod
    def of(cls, context: Context) -> "NodeContext":
        return cls(
            context=context,
            id=str(context.node_config.get("partition-id", context.node_id)),
            store=ContextStore(context),
            device=named_device(context.node_config),
        )

    def with_run_config(self, config: Config, manifest: Manifest, stage: Stage) -> Config:
        """A request's config, with the training keys of Flower's run config beneath its own."""
        if self.context is None or not self.context.run_config:
            return config
        config, ignored = run_config.beneath(config, self.context.run_config, manifest)
        for text in ignored if stage == "train" else ():
            warnings.warn(text, FedetWarning, stacklevel=2)
        return config

    def device_or(self, own: Device | None) -> Device | None:
        """The node's folder wins over the app's, since its limits are the owner's."""
        named = self.device
        return own if named is None or (own is not None and own.folder == named.folder) else named


_answering: ContextVar[NodeContext | None] = ContextVar("answering", default=None)


@contextlib.contextmanager
def answering(message: Message, context: Context, *, has_mods: bool) -> Iterator[NodeContext]:
    """Make this the node of each client that is built or called in the block.

    fedet's own records are moved from the request to the node, so mods see what the strategy sent.
    """
    node = NodeContext.of(context)
    node.program, node.received = delivery.detach(message.content), algorithm.read(message.content)
    node.piece = delivery.detach_piece(message.content)
    message.content.pop(algorithm.RECORD, None)
    node.config = messages.read_config(message.content)
    node.is_own_app, node.has_mods = True, has_mods
    token = _answering.set(node)
    try:
        yield node
    finally:
        _answering.reset(token)


def current_protection() -> Protection:
    """How `client_app` protects the current message, whichever node the client was built for."""
    node = _answering.get()
    return Protection() if node is None else node.protection


def find_node(context: Context | None) -> NodeContext | None:
    """The node of `context`. With none given, that of the app which is answering a message."""
    node = _answering.get() or _of_stock_app()
    if context is None or (node is not None and node.context is context):
        return node
    return NodeContext.of(context)


def _of_stock_app() -> NodeContext | None:
    """The node for which Flower's own `ClientApp` is answering a message, if it is.

    That app gives its clients no context. If `client_fn` does not pass one on either, only the call
    stack has it.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not ClientApp.__call__.__code__:
        frame = frame.f_back
    if frame is None:
        return None
    node = NodeContext.of(frame.f_locals["context"])
    node.received = algorithm.read(frame.f_locals["message"].content)
    node.has_mods = True  # It may have some, and there is no way to tell.
    return node


def named_device(node_config: Mapping[str, object]) -> Device | None:
    """The node config's device. A mistyped key is an error, since it would lift the limits."""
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
