"""Messages to and from the bytes of Flower's protobuf, several times as fast as Flower does it.

Flower copies the arrays once for each level of the protobuf, and builds and checks each `Array`
twice. With small clients that takes longer than their training, so the arrays are handled here.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from flwr.app import Message

from fedet.wire.arrays import make_array
from fedet.wire.flower import MessageProto, serde
from fedet.wire.messages import fill_proto


def encode_message(message: Message) -> bytes:
    return _head(message, message.metadata.message_id) + _body(message)


def encode_requests(requests: Iterable[tuple[str, Message]]) -> Iterator[tuple[int, bytes]]:
    """The node and the bytes of each request, under the id that a SuperLink would give it.

    A strategy usually sends one content to all its nodes, and that is serialised once.
    """
    content, body = None, b""
    for message_id, message in requests:
        if message.content is not content:
            content, body = message.content, _body(message)
        yield message.metadata.dst_node_id, _head(message, message_id) + body


def decode_message(data: bytes) -> Message:
    proto, arrays = MessageProto.FromString(data), []
    for item in proto.content.items:
        if item.HasField("array_record"):
            for entry in item.array_record.items:
                value = entry.value
                array = make_array(value.dtype, tuple(value.shape), value.stype, value.data)
                arrays.append((item.key, entry.key, array))
            item.array_record.ClearField("items")
    message = serde.message_from_proto(proto)
    records: Any = message.content.array_records if arrays else {}
    for key, name, array in arrays:
        records[key][name] = array
    return message


# A protobuf is its fields one after another, so these two join into the whole message.
def _head(message: Message, message_id: str) -> bytes:
    proto = MessageProto(metadata=serde.metadata_to_proto(message.metadata))
    proto.metadata.message_id = message_id
    return bytes(proto.SerializeToString())


def _body(message: Message) -> bytes:
    if message.has_error():
        return bytes(MessageProto(error=serde.error_to_proto(message.error)).SerializeToString())
    proto = MessageProto()
    proto.content.SetInParent()
    fill_proto(proto.content, message.content)
    return bytes(proto.SerializeToString())
