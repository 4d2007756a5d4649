"""Messages to and from the bytes of Flower's protobuf, several times as fast as Flower does it.

Flower copies the arrays once for each level of the protobuf, and builds and checks each `Array`
twice. With small clients that takes longer than their training, so the arrays are handled here.
"""

from flwr.app import Array, ArrayRecord, Message, RecordDict

from fedet.wire.flower import MessageProto, serde


def encode_message(message: Message, message_id: str | None = None) -> bytes:
    """The bytes of `message`. A SuperLink gives each request an id, and so must a grid."""
    proto = MessageProto(metadata=serde.metadata_to_proto(message.metadata))
    if message_id is not None:
        proto.metadata.message_id = message_id
    if message.has_error():
        proto.error.CopyFrom(serde.error_to_proto(message.error))
        return bytes(proto.SerializeToString())
    proto.content.SetInParent()
    for key, record in message.content.items():
        if not isinstance(record, ArrayRecord):
            proto.content.MergeFrom(serde.recorddict_to_proto(RecordDict({key: record})))
            continue
        target = proto.content.items.add(key=key).array_record
        target.SetInParent()
        for name, array in record.items():
            value = target.items.add(key=name).value
            value.dtype, value.stype, value.data = array.dtype, array.stype, array.data
            value.shape.extend(array.shape)
    return bytes(proto.SerializeToString())


def decode_message(data: bytes) -> Message:
    proto, arrays = MessageProto.FromString(data), []
    for item in proto.content.items:
        if item.HasField("array_record"):
            for entry in item.array_record.items:
                value, array = entry.value, object.__new__(Array)
                vars(array).update(
                    dtype=value.dtype, shape=tuple(value.shape), stype=value.stype, data=value.data
                )
                arrays.append((item.key, entry.key, array))
            item.array_record.ClearField("items")
    message = serde.message_from_proto(proto)
    for key, name, array in arrays:
        message.content[key][name] = array
    return message
