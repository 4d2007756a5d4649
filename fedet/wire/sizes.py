"""The bytes that a message takes, as Flower serialises it.

Protobuf is slow and copies the arrays, so whatever has the same outline is measured only once.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from flwr.app import Array, RecordDict

from fedet.errors import StateError
from fedet.wire import messages
from fedet.wire.arrays import content_of, copied
from fedet.wire.flower import serde
from fedet.wire.protocol import Encoded, Reply, Request

_MOST_OUTLINES = 1024
_known: dict[object, int] = {}


def of_content(content: RecordDict) -> int:
    return sum(
        _once((key, type(record), *record, *map(_outline, record.values())), _measured, key, record)
        for key, record in content.items()
    )


def of_reply(reply: Reply, request: Request) -> int:
    """The size of the content that a reply of fedet's would be, with no records of other kinds."""

    def measured() -> int:
        return of_content(messages.write_reply(reply, request))

    arrays, metrics = reply.arrays, reply.metrics
    values = reply.count, *arrays.values(), *metrics.values(), *vars(reply.details).values()
    names = request.stage, request.envelope.array_key, *arrays, *metrics
    return _once((*names, *map(_outline, values)), measured)


def _once(outline: object, measure: Callable[..., int], *arguments: Any) -> int:
    if (size := _known.get(outline)) is None:
        if len(_known) > _MOST_OUTLINES:
            _known.clear()
        size = _known[outline] = measure(*arguments)
    return size


def _outline(value: Any) -> object:
    """All of a value that its size depends on."""
    kind = type(value)
    if value is None or kind is str or kind is int:
        return value
    if kind is np.ndarray:
        return value.dtype, value.shape
    if isinstance(value, float | bytes):
        return float if isinstance(value, float) else (bytes, len(value))
    if kind is list:
        return list, *map(_outline, value)
    if kind is not bool and isinstance(value, Encoded | Array):
        return value.dtype, tuple(value.shape), value.stype, len(value.data)
    return kind, repr(value)


def _measured(key: str, record: Any) -> int:
    try:
        return int(serde.recorddict_to_proto(content_of({key: copied(record)})).ByteSize())
    except (TypeError, ValueError) as error:
        raise StateError(f"Flower cannot send the record {key!r:.80}: {error}") from error
