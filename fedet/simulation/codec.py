"""Messages as immutable values: Flower's protobuf, with the arrays' bytes beside it.

Flower copies the arrays once for each level of the protobuf, and builds and checks each `Array`
twice. With small clients that takes longer than their training. Bytes cannot change, so here
they are shared.
"""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from flwr.app import Array, ArrayRecord, Message

from fedet.wire.arrays import Shape, make_array
from fedet.wire.flower import MessageProto, serde
from fedet.wire.messages import without_arrays


class Body(NamedTuple):
    """A message's content or error. Each array is its record's key, its name and its fields."""

    proto: bytes
    arrays: tuple[tuple[str, str, str, Shape, str, bytes], ...] = ()


class Packet(NamedTuple):
    """A protobuf is its fields one after another, so the head and the body's join into one."""

    head: bytes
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
    message = serde.message_from_proto(MessageProto.FromString(packet.head + packet.body.proto))
    records: Any = dict(message.content.items()) if packet.body.arrays else {}
    for key, name, dtype, shape, stype, data in packet.body.arrays:
        records[key][name] = make_array(dtype, shape, stype, data)
    return message


def _fields(array: Array) -> tuple[str, Shape, str, bytes]:
    """An array's fields, if the protobuf could hold them."""
    dtype, stype, data = array.dtype, array.stype, array.data
    if not (isinstance(dtype, str) and isinstance(stype, str) and isinstance(data, bytes)):
        raise TypeError("An Array's dtype and stype must be strings, and its data bytes.")
    return dtype, tuple(map(operator.index, array.shape)), stype, data


def _head(message: Message, message_id: str) -> bytes:
    proto = MessageProto(metadata=serde.metadata_to_proto(message.metadata))
    proto.metadata.message_id = message_id
    return bytes(proto.SerializeToString())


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
