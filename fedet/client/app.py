"""One ClientApp for legacy and Message strategies."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from flwr.app import ArrayRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from fedet.checks import flag
from fedet.client.context import is_in_simulation, node_of
from fedet.client.gate import Gate
from fedet.client.handler import AppOptions, ClientFn, Handler
from fedet.client.mods import Mod, read_mods
from fedet.client.node import Node
from fedet.errors import ConfigError, FedetError
from fedet.privacy.dp import LocalDP
from fedet.runtime import RecordDP
from fedet.wire import delivery, messages, packing
from fedet.wire.arrays import serialised
from fedet.wire.flower import MessageTypeLegacy, content_of
from fedet.wire.protocol import Terms, WantsError

# Flower's decorators cannot register the two legacy queries.
_UNREGISTERED = (MessageTypeLegacy.GET_PARAMETERS, MessageTypeLegacy.GET_PROPERTIES)


def client_app(
    client_fn: ClientFn,
    *,
    require_secagg: bool = False,
    require_strong_masks: bool = False,
    local_dp: LocalDP | None = None,
    record_dp: RecordDP | None = None,
    metric_names: Mapping[str, str] | None = None,
    mods: Iterable[Mod] = (),
) -> "FedetClientApp":
    """Build a Flower `ClientApp` that serves any strategy, legacy or Message.

    It also answers SecAgg+, client-side clipping and compression when a server asks for them.
    A node keeps its programs and state in the folder that its config names as `fedet-device`, or
    else in one of its own in the user's state directory, and obeys that folder's `device.toml`.
    From a real node an error leaves only as a code, and its text goes to the device's log.

    Args:
        client_fn: Builds the node's `ExecuTorchClient` from its `Context`, once per message.
        require_secagg: Send weights and scores only through SecAgg+, with strong masks.
        require_strong_masks: The same.
        local_dp: Clip and noise every update, and send nothing else that depends on the data.
        record_dp: Train with DP-SGD, and send no loss and no score. A `target_epsilon` covers all
            the rounds.
        metric_names: New names for metrics, to match the other clients of a mixed fleet.
        mods: Flower mods. They see the plain update, before it is noised, masked or compressed.

    Example:
        >>> app = fedet.client_app(lambda context: fedet.ExecuTorchClient(program, train=(x, y)))
    """
    if not callable(client_fn):
        raise ConfigError(
            f"client_app takes a function, not a {type(client_fn).__name__}. "
            "Pass lambda context: fedet.ExecuTorchClient(...)."
        )
    if not isinstance(metric_names, Mapping | None):
        raise ConfigError(f"metric_names is {metric_names!r:.80}, but must be a dict of names.")
    protections, others = read_mods(
        mods,
        require_secagg=flag("require_strong_masks", require_strong_masks) or require_secagg,
        local_dp=local_dp,
        record_dp=record_dp,
    )
    return FedetClientApp(AppOptions(client_fn, protections, others, dict(metric_names or {})))


class FedetClientApp(ClientApp):
    """The app that `client_app` builds. `@app.query()` adds handlers to it as usual."""

    def __init__(self, options: AppOptions) -> None:
        super().__init__()
        self._options = options
        self.train()(self._serve)
        self.evaluate()(self._serve)

    def __call__(self, message: Message, context: Context) -> Message:
        # Flower routes "train.default" to the same handler as "train", but its SecAgg+ mod
        # would let that spelling pass unmasked.
        kind = message.metadata.message_type.removesuffix(".default")
        message.metadata.message_type = kind
        packed, node = packing.is_packed(message.content), None
        try:
            node = node_of(context)
            self._open(message, node, packed)
            is_ours = kind == messages.GIVE_MODEL or kind in _UNREGISTERED
            with node.at_work():
                reply = (self._serve if is_ours else super().__call__)(message, context)
            if kind != MessageType.TRAIN and reply.has_content() and _has_arrays(reply.content):
                node.gate.refuse_bare_arrays(kind, node.device)
        except Exception as error:
            node = node or Node(gate=Gate(is_simulated=is_in_simulation(context)))
            return _failed(message, node, error)
        if reply.has_content() and packed:
            message.content = RecordDict()  # Frees the request before the reply is copied.
            reply.content = packing.pack_reply(reply.content)
        elif reply.has_content():
            arrays = messages.records(reply.content, ArrayRecord)
            whole = dict(reply.content.items()) | {k: serialised(r) for k, r in arrays.items()}
            reply.content = content_of(whole)
        return reply

    def with_mod(self, mod: Mod) -> "FedetClientApp":
        """An app like this one, with `mod` next to the client."""
        return FedetClientApp(replace(self._options, mods=(*self._options.mods, mod)))

    def _open(self, message: Message, node: Node, packed: bool) -> None:
        """Move fedet's records from the request to the node. Mods see what the strategy sent."""
        node.is_own_app, node.has_mods = True, bool(self._options.mods)
        node.gate.required = self._options.protections
        if packed:  # Mods get Flower's own arrays, which they may keep or send on.
            message.content = packing.unpack(message.content, copy=node.has_mods)
        node.config = messages.read_config(message.content)
        node.terms = Terms.read(node.config)
        node.program, node.piece = delivery.detach(message.content, node.terms)
        node.received = messages.received_in(message.content)
        message.content.pop(messages.RECEIVED, None)

    def _serve(self, message: Message, context: Context) -> Message:
        node = Node.answering()
        assert node is not None
        return Handler(self._options, node, context).answer(message)


def _has_arrays(content: RecordDict) -> bool:
    return any(messages.records(content, ArrayRecord).values())


def _failed(message: Message, node: Node, error: Exception) -> Message:
    if isinstance(error, WantsError) and node.terms.version:
        messages.write_details(content := RecordDict(), error.details)
        return Message(content, reply_to=message)
    text, code = node.gate.refusal(error)
    if code != "no-program":
        node.log_failure(message.metadata.message_type, error)
    if node.gate.is_simulated and not isinstance(error, FedetError):
        raise error
    return messages.error_reply(message, text, code)
