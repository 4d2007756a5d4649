"""Messages as immutable values, which share the arrays' bytes.

Flower's protobuf copies the arrays once for each of its levels, and checks each value twice. With
small clients that takes longer than their training.
"""

import operator
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from flwr.app import Array, ArrayRecord, Error, Message, Metadata

from fedet.wire.arrays import make_array
from fedet.wire.flower import content_of, record_of
from fedet.wire.tensors import Shape

_after_the_id = operator.attrgetter(
    "src_node_id", "dst_node_id", "reply_to_message_id", "group_id", "created_at", "ttl",
    "message_type", "src_task_id", "dst_task_id",
)  # fmt: skip


class Body(NamedTuple):
    """A message's content or error.

    Attributes:
        records: Each one's key, class and values. Those of an `ArrayRecord` are in `arrays`.
        arrays: Each one's record, name and fields.
    """

    records: tuple[tuple[str, type, dict[str, Any]], ...] = ()
    arrays: tuple[tuple[str, str, str, Shape, str, bytes], ...] = ()
    error: tuple[int, str | None] | None = None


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
    content, body = None, Body()
    for message_id, message in requests:
        if message.content is not content:
            content, body = message.content, _body(message)
        yield message.metadata.dst_node_id, Packet(_head(message, message_id), body)


def decode_message(packet: Packet) -> Message:
    head, (records, arrays, error) = packet
    if error is not None:
        return Message(metadata=Metadata(*head), error=Error(*error))  # type: ignore[call-overload]
    values = {key: _copied(each) for key, _, each in records}
    for key, name, dtype, shape, stype, data in arrays:
        values[key][name] = make_array(dtype, shape, stype, data)
    content: dict[str, Any] = {key: record_of(kind, values[key]) for key, kind, _ in records}
    return Message(metadata=Metadata(*head), content=content_of(content))  # type: ignore[call-overload]


def _head(message: Message, message_id: str) -> tuple[Any, ...]:
    metadata = message.metadata
    return metadata.run_id, message_id, *_after_the_id(metadata)


def _body(message: Message) -> Body:
    if message.has_error():
        return Body(error=(message.error.code, message.error.reason))
    records, arrays = [], []
    for key, record in message.content.items():
        kind = next(each for each in type(record).__mro__ if each.__module__.startswith("flwr."))
        records.append((key, kind, {} if kind is ArrayRecord else _copied(record)))
        if kind is ArrayRecord:
            arrays += [(key, name, *_fields(array)) for name, array in record.items()]  # type: ignore[arg-type]
    return Body(tuple(records), tuple(arrays))


def _copied(values: Any) -> dict[str, Any]:
    return {name: value.copy() if type(value) is list else value for name, value in values.items()}


def _fields(array: Array) -> tuple[str, Shape, str, bytes]:
    """An array's fields, if the protobuf could hold them."""
    dtype, stype, data = array.dtype, array.stype, array.data
    if not (isinstance(dtype, str) and isinstance(stype, str) and isinstance(data, bytes)):
        raise TypeError("An Array's dtype and stype must be strings, and its data bytes.")
    return dtype, tuple(map(operator.index, array.shape)), stype, data
