"""From Flower's `Context` to the `Node` that a client works with."""

import hashlib
import inspect
import sys
from collections.abc import Mapping
from pathlib import Path

from flwr.app import ArrayRecord, Context, RecordDict
from flwr.clientapp import ClientApp

from fedet.aliases import Tensors
from fedet.client.clock import SimulatedClock
from fedet.client.gate import Gate
from fedet.client.node import Node
from fedet.device import Device
from fedet.errors import ConfigError
from fedet.storage import state_folder
from fedet.wire import messages
from fedet.wire.arrays import from_record, to_record
from fedet.wire.config import canonical
from fedet.wire.protocol import Request

# The node config belongs to whoever starts the SuperNode. No server can set it.
DEVICE_KEY = "fedet-device"


class SimulatedContext(Context):
    """The context of a simulated node. It needs no folder, and its data is the user's own."""

    clock: SimulatedClock | None = None


class ContextStore:
    """A store in Flower's `context.state`, which belongs to one node and lasts for one run."""

    def __init__(self, state: RecordDict) -> None:
        self._state = state

    def get(self, key: str, /) -> Tensors | None:
        record = self._state.get(f"fedet.{key}")
        return from_record(record) if isinstance(record, ArrayRecord) else None

    def __setitem__(self, key: str, tensors: Tensors, /) -> None:
        self._state[f"fedet.{key}"] = to_record(tensors)


def node_of(context: Context) -> Node:
    named, is_simulated = named_device(context.node_config), is_in_simulation(context)
    return Node(
        id=str(context.node_config.get("partition-id", context.node_id)),
        run=str(context.run_id),
        run_config=context.run_config,
        store=ContextStore(context.state),
        device=named or (None if is_simulated else Device(_default_folder(context))),
        may_choose=named is None,
        clock=getattr(context, "clock", None),
        gate=Gate(is_simulated=is_simulated),
    )


def find_node(context: Context | None) -> Node | None:
    """The node of the app that is answering a message, or else that of `context`."""
    return Node.answering() or _of_stock_app() or (node_of(context) if context else None)


def is_in_simulation(context: Context) -> bool:
    """Whether the node is one of fedet's simulated ones, or an actor of Flower's own engine."""
    if isinstance(context, SimulatedContext):
        return True
    ray = sys.modules.get("ray")
    return bool(ray and ray.is_initialized() and ray.get_runtime_context().get_actor_id())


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


def default_folder(*identity: object) -> Path:
    """The folder of the node that `identity` tells from the others of this user."""
    return state_folder() / "nodes" / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


def _default_folder(context: Context) -> Path:
    """A SuperNode with no key has a new id after each restart, but keeps its config and place."""
    if context.node_config:
        return default_folder(sorted(context.node_config.items()), str(Path.cwd()))
    return default_folder(context.node_id)


def _of_stock_app() -> Node | None:
    """The node for which Flower's own `ClientApp` is answering a message, if it is.

    That app gives its clients no context. If `client_fn` does not pass one on either, only the call
    stack has it. Without it the owner's limits would not hold, and all nodes would shuffle alike.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code is not ClientApp.__call__.__code__:
        frame = frame.f_back
    if frame is None:
        return None
    node, content = node_of(frame.f_locals["context"]), frame.f_locals["message"].content
    node.request = Request(received=from_record(content.get(messages.RECEIVED, {})))
    node.gate.masks = "flower" if messages.SECAGG in content else None
    node.has_mods = True  # It may have some, and there is no way to tell.
    return node
