"""A client's mods. The user's own run on messages, and Flower's privacy mods are read as settings.

Each of those works in one API. The DP ones also skip 0-dim arrays, and crash on integers and on a
zero update. So a client never calls them, and gives the same protection by its own steps.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flwr.app import ArrayRecord, Context, Message, MessageType
from flwr.client import mod as legacy
from flwr.clientapp import mod as current

from fedet.checks import flag
from fedet.client.gate import Masks, Protections
from fedet.client.node import Node
from fedet.errors import ConfigError, StateError
from fedet.privacy.dp import LocalDP
from fedet.runtime import RecordDP
from fedet.wire import messages
from fedet.wire.protocol import CLIPPING_NORM, Details, Reply, Request

CallNext = Callable[[Message, Context], Message]
Mod = Callable[[Message, Context, CallNext], Message]

_MASKING = (legacy.secagg_mod, legacy.secaggplus_mod)
_NOISING = (legacy.LocalDpMod, current.LocalDpMod)
_CLIPPING = (
    legacy.fixedclipping_mod,
    legacy.adaptiveclipping_mod,
    current.fixedclipping_mod,
    current.adaptiveclipping_mod,
)


def around(mods: Sequence[Mod], answer: Callable[[Message], Message], node: Node) -> CallNext:
    def innermost(message: Message, _: Context) -> Message:
        with node.at_work():  # A mod may call from another thread.
            return answer(message)

    return legacy.make_ffn(innermost, list(mods))


def through_mods(
    mods: Sequence[Mod],
    request: Request,
    node: Node,
    context: Context,
    ask: Callable[[Request], Reply],
) -> Reply:
    """The reply of `ask` as the mods leave it. It has details only if they did ask."""
    details: Details | None = None

    def answer(inner: Message) -> Message:
        nonlocal details
        reply = ask(asked := replace(messages.read_request(inner), received=request.received))
        details = reply.details
        return messages.write_answer(reply, asked, inner)

    message = messages.as_message(replace(request, received={}, program={}), context.node_id)
    reply = messages.read_reply(around(mods, answer, node)(message, context), request)
    reply.details, reply.secagg = details, None
    if request.envelope.is_legacy:
        reply.take_legacy_metrics(reply.metrics)
    others = [key for key, record in reply.records.items() if isinstance(record, ArrayRecord)]
    if others and node.gate.changes_updates(request.config):
        raise StateError(
            f"The reply has the arrays {others} beside the update, which would leave with no "
            "mask, clipping or noise. Send them from a fedet.Algorithm.",
            code="private",
        )
    return reply


def read_mods(
    mods: Iterable[Mod] | None,
    *,
    require_secagg: bool = False,
    local_dp: LocalDP | None = None,
    record_dp: RecordDP | None = None,
) -> tuple[Protections, tuple[Mod, ...]]:
    """The privacy arguments of `client_app` with Flower's mods folded in, and the other mods."""
    given: Any = () if mods is None else mods
    if not isinstance(given, Iterable) or not all(map(callable, given := tuple(given))):
        raise ConfigError(f"mods is {mods!r:.80}, but must be a list of Flower mods.")
    if local_dp is not None and not isinstance(local_dp, LocalDP):
        raise ConfigError(f"local_dp is {local_dp!r:.80}, but must be a fedet.LocalDP.")
    if record_dp is not None and not isinstance(record_dp, RecordDP):
        raise ConfigError(f"record_dp is {record_dp!r:.80}, but must be a fedet.RecordDP.")
    others: list[Mod] = []
    masks: Masks | None = "strong" if flag("require_secagg", require_secagg) else None
    for mod in given:
        if mod in _MASKING:
            masks = masks or "flower"
        elif not isinstance(mod, _NOISING):
            others.append(_require_clipping if mod in _CLIPPING else mod)
        elif local_dp is None:
            local_dp = _settings_of(mod)
        else:
            raise ConfigError("Local DP is set twice, by local_dp= or a LocalDpMod. Keep one.")
    return Protections(masks=masks, local_dp=local_dp, record_dp=record_dp), tuple(others)


@dataclass(frozen=True, kw_only=True)
class ClassicalLocalDP(LocalDP):
    """Local DP with the noise that Flower's `LocalDpMod` chooses, or more if its ε needs more."""

    sensitivity: float

    @property
    def stddev(self) -> float:
        theirs = self.sensitivity * math.sqrt(2 * math.log(1.25 / self.delta)) / self.epsilon
        return max(theirs, super().stddev)


def _settings_of(mod: Any) -> LocalDP:
    if all(type(mod).__call__ is not stock.__call__ for stock in _NOISING):
        raise ConfigError(
            f"{type(mod).__name__} replaces the __call__ of LocalDpMod, so fedet cannot see to it "
            "that every tensor is noised. Use local_dp=fedet.LocalDP(...), and a mod for the rest."
        )
    return ClassicalLocalDP(
        clipping_norm=mod.clipping_norm,
        sensitivity=mod.sensitivity,
        epsilon=mod.epsilon,
        delta=mod.delta,
    )


def _require_clipping(message: Message, context: Context, call_next: CallNext) -> Message:
    """Refuse to train with no clipping norm, as Flower's mods do. The client itself clips."""
    asked = CLIPPING_NORM in messages.read_config(message.content)
    if message.metadata.message_type == MessageType.TRAIN and not asked:
        raise ConfigError(
            "This client has one of Flower's clipping mods, and the request names no "
            "clipping_norm. Use a client-side DP wrapper on the server, or leave out the mod."
        )
    return call_next(message, context)
