"""Messages as immutable values: Flower's protobuf, with the arrays' bytes beside it.

Flower copies the arrays once for each level of the protobuf, and builds and checks each `Array`
twice. With small clients that takes longer than their training. Bytes cannot change, so here
they are shared.
"""

import functools
import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from flwr.app import Array, ArrayRecord, Error, Message, Metadata, RecordDict

from fedet.wire.arrays import make_array
from fedet.wire.flower import MessageProto, filled, serde
from fedet.wire.messages import without_arrays
from fedet.wire.tensors import Shape

_SMALL = 4096
_after_the_id = operator.attrgetter(
    "src_node_id", "dst_node_id", "reply_to_message_id", "group_id", "created_at", "ttl",
    "message_type", "src_task_id", "dst_task_id",
)  # fmt: skip


class Body(NamedTuple):
    """A message's content or error. Each array is its record's key, its name and its fields."""

    proto: bytes
    arrays: tuple[tuple[str, str, str, Shape, str, bytes], ...] = ()


class Packet(NamedTuple):
    """A message. Its head is the arguments of its `Metadata`."""

    head: tuple[Any, ...]
    body: Body


def encode_message(message: Message) -> Packet:
    return Packet(_head(message, message.metadata.message_id), _body(message))


def encode_requests(requests: Iterable[tuple[str, Message]]) -> Iterator[tuple[int, Packet]]:
    """The node and the packet of each request, under the id that a SuperLink would give it.

    A strategy usually sends one content to all its nodes, and their packets then share a body.
    """
    content, body = None, Body(b"")
    for message_id, message in requests:
        if message.content is not content:
            content, body = message.content, _body(message)
        yield message.metadata.dst_node_id, Packet(_head(message, message_id), body)


def decode_message(packet: Packet) -> Message:
    head, (proto, arrays) = packet
    parsed = (_parse_small if len(proto) <= _SMALL else _parse)(proto)
    if isinstance(parsed, Error):
        return Message(metadata=Metadata(*head), error=Error(parsed.code, parsed.reason))  # type: ignore[call-overload]
    values = {
        key: {name: v.copy() if type(v) is list else v for name, v in record.items()}
        for key, record in parsed.items()
    }
    for key, name, dtype, shape, stype, data in arrays:
        values[key][name] = make_array(dtype, shape, stype, data)
    records = {key: filled(type(record)(), values[key]) for key, record in parsed.items()}
    return Message(metadata=Metadata(*head), content=filled(RecordDict(), records))  # type: ignore[call-overload]


def _parse(data: bytes) -> Any:
    """A body's error, or its records without their arrays."""
    proto = MessageProto.FromString(data)
    if proto.HasField("error"):
        return serde.error_from_proto(proto.error)
    return serde.recorddict_from_proto(proto.content)


# The requests of a round are alike, and copying one takes a tenth of the time of reading it.
_parse_small = functools.lru_cache(maxsize=4)(_parse)


def _fields(array: Array) -> tuple[str, Shape, str, bytes]:
    """An array's fields, if the protobuf could hold them."""
    dtype, stype, data = array.dtype, array.stype, array.data
    if not (isinstance(dtype, str) and isinstance(stype, str) and isinstance(data, bytes)):
        raise TypeError("An Array's dtype and stype must be strings, and its data bytes.")
    return dtype, tuple(map(operator.index, array.shape)), stype, data


def _head(message: Message, message_id: str) -> tuple[Any, ...]:
    metadata = message.metadata
    return metadata.run_id, message_id, *_after_the_id(metadata)


def _body(message: Message) -> Body:
    if message.has_error():
        return Body(MessageProto(error=serde.error_to_proto(message.error)).SerializeToString())
    arrays = tuple(
        (key, name, *_fields(array))
        for key, record in message.content.items()
        if isinstance(record, ArrayRecord)
        for name, array in record.items()
    )
    return Body(MessageProto(content=without_arrays(message.content)).SerializeToString(), arrays)
