"""One ClientApp for legacy and Message strategies."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from flwr.app import ArrayRecord, Context, Message, MessageType, RecordDict
from flwr.clientapp import ClientApp

from fedet.checks import flag
from fedet.client.context import NodeContext, answering
from fedet.client.handler import AppOptions, ClientFn, Handler
from fedet.device import Device, Limits
from fedet.errors import ConfigError, FedetError
from fedet.privacy.dp import LocalDP
from fedet.privacy.mods import Mod, read_mods
from fedet.runtime import RecordDP
from fedet.wire import messages, packing
from fedet.wire.arrays import serialise
from fedet.wire.delivery import ProgramWantedError
from fedet.wire.flower import MessageTypeLegacy

_LEGACY_QUERIES = (MessageTypeLegacy.GET_PARAMETERS, MessageTypeLegacy.GET_PROPERTIES)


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
    A node whose config names a folder as `fedet-device` keeps its programs and state there, and
    obeys the limits in that folder's `device.toml`.

    Args:
        client_fn: Builds the node's `ExecuTorchClient` from its `Context`, once per message.
        require_secagg: Refuse every message that would return weights outside SecAgg+.
        require_strong_masks: Require SecAgg+, and refuse Flower's masks, whose seeds are short.
        local_dp: Clip and noise every update, and refuse to return weights in any other way.
        record_dp: Train with DP-SGD, and send no loss, no score and no error text that may quote
            the data. A `target_epsilon` covers all the rounds.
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
    strong = flag("require_strong_masks", require_strong_masks)
    protections = read_mods(
        mods, require_secagg=require_secagg or strong, local_dp=local_dp, record_dp=record_dp
    )
    return FedetClientApp(
        AppOptions(
            client_fn=client_fn,
            require_strong_masks=strong,
            metric_names=dict(metric_names or {}),
            **protections._asdict(),
        )
    )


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
        packed = packing.is_packed(message.content)
        try:
            if packed:  # Mods get Flower's own arrays, which they may keep or send on.
                message.content = packing.unpack(message.content, copy=bool(self._options.mods))
            # Flower's decorators cannot register the two legacy queries.
            handle = self._serve if kind in _LEGACY_QUERIES else super().__call__
            reply = handle(message, context)
            if _has_bare_arrays(kind, reply):
                self._refuse_if_private(kind, NodeContext.of(context).device)
        except ProgramWantedError as wanted:
            return wanted.reply(message)
        except FedetError as error:
            return messages.error_reply(message, str(error))
        if reply.has_content() and packed:
            message.content = RecordDict()  # Frees the request before the reply is copied.
            reply.content = packing.pack_reply(reply.content)
        elif reply.has_content():
            for record in messages.records(reply.content, ArrayRecord).values():
                serialise(record)
        return reply

    def with_mod(self, mod: Mod) -> "FedetClientApp":
        """An app like this one, with `mod` next to the client."""
        return FedetClientApp(replace(self._options, mods=(*self._options.mods, mod)))

    def _serve(self, message: Message, context: Context) -> Message:
        with answering(message, context, has_mods=bool(self._options.mods)) as node:
            handler, kind = Handler(self._options, node, context), message.metadata.message_type
            if _has_bare_arrays(kind, reply := handler.answer(message)):
                self._refuse_if_private(kind, handler.device)
            return reply

    def _refuse_if_private(self, kind: str, device: Device | None) -> None:
        options, limits = self._options, Limits() if device is None else device.limits
        masks = options.require_secagg or limits.require_secagg or limits.require_strong_masks
        if masks or options.local_dp or options.record_dp or limits.requires_dp:
            what = "SecAgg+" if masks else "local DP" if options.local_dp else "DP"
            raise ConfigError(
                f"This client requires {what}, so "
                f"it returns no arrays to a {kind!r} message. Give the server its initial "
                "weights with fedet.initial_arrays(program)."
            )


def _has_bare_arrays(kind: str, reply: Message) -> bool:
    """Whether the reply has unprotected arrays. Only a train reply gets masks or noise."""
    return kind != MessageType.TRAIN and reply.has_content() and bool(reply.content.array_records)
