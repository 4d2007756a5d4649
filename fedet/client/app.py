"""One ClientApp for legacy and Message strategies."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from flwr.app import ArrayRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from fedet.checks import flag
from fedet.client.context import is_in_simulation, node_of
from fedet.client.gate import Gate
from fedet.client.handler import AppOptions, ClientFn, Handler
from fedet.client.legacy import answer_query
from fedet.client.mods import Mod, around, read_mods
from fedet.client.node import Node
from fedet.errors import ConfigError
from fedet.privacy.dp import LocalDP
from fedet.runtime import RecordDP
from fedet.wire import messages, packing
from fedet.wire.arrays import content_of, copied
from fedet.wire.codes import Refusal
from fedet.wire.flower import MessageTypeLegacy
from fedet.wire.protocol import GIVE_MODEL, Reply, Request

_ROUND = (MessageType.TRAIN, MessageType.EVALUATE)
# Flower's decorators cannot register the two legacy queries.
_QUERIES = (MessageTypeLegacy.GET_PARAMETERS, MessageTypeLegacy.GET_PROPERTIES)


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
            node = self._node(context)
            message.content = packing.unpack(message.content)
            node.request = messages.read_head(message)
            message.content = messages.without_attached(message.content)
            if kind not in (*_ROUND, GIVE_MODEL):  # A handler of the user's gets real bytes.
                message.content = content_of({k: copied(r) for k, r in message.content.items()})
            is_ours = kind in (GIVE_MODEL, *_QUERIES)
            with node.at_work():
                reply = (self._serve if is_ours else super().__call__)(message, context)
            if kind != MessageType.TRAIN and reply.has_content() and _has_arrays(reply.content):
                node.gate.refuse_bare_arrays(kind, node.device)
        except Exception as error:
            node = node or Node(gate=Gate(is_simulated=is_in_simulation(context)))
            return messages.write_answer(node.failed(kind, error), node.request, message)
        if packed and reply.has_content():
            message.content, node.request = RecordDict(), Request()  # Freed before the next copy.
            reply.content = packing.pack(reply.content)
        return reply

    def answer(self, request: Request, context: Context) -> Reply | Refusal:
        """What the app answers to a request that needs no decoding, as in a simulation."""
        node = self._node(context)
        node.request = request
        try:
            with node.at_work():
                return Handler(self._options, node, context).answer(request)
        except Exception as error:
            return node.failed(request.kind, error)

    def with_mod(self, mod: Mod) -> "FedetClientApp":
        """An app like this one, with `mod` next to the client."""
        return FedetClientApp(replace(self._options, mods=(*self._options.mods, mod)))

    def _node(self, context: Context) -> Node:
        node = node_of(context)
        node.is_own_app, node.has_mods = True, bool(self._options.mods)
        node.gate.required = self._options.protections
        return node

    def _serve(self, message: Message, context: Context) -> Message:
        node = Node.answering()
        assert node is not None
        head, mods = node.request, self._options.mods
        handler = Handler(self._options, node, context)
        if head.kind in _QUERIES:
            query = around(mods, lambda inner: answer_query(handler.client(), inner), node)
            return query(message, context)
        is_plain = head.secagg is None and not node.gate.changes_updates(head.config)
        if mods and is_plain and not (head.terms.version or head.terms.compression):
            return self._in_any_form(message, context, handler, node)
        request = messages.read_request(message, head)
        return messages.write_answer(handler.answer(request), request, message)

    def _in_any_form(
        self, message: Message, context: Context, handler: Handler, node: Node
    ) -> Message:
        """A mod may decode what a strategy of the user's has encoded, and encode the reply."""
        has_asked = False

        def answer(inner: Message) -> Message:
            nonlocal has_asked
            request = replace(messages.read_request(inner), received=node.request.received)
            reply, has_asked = node.gate.select(handler.ask(request)), True
            return messages.write_answer(reply, request, inner)

        reply = around(self._options.mods, answer, node)(message, context)
        messages.require_content(reply)
        if not has_asked:
            handler.admit(node.request)
        return reply


def _has_arrays(content: RecordDict) -> bool:
    return any(messages.records(content, ArrayRecord).values())
