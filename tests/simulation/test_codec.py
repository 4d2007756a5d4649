import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.proto.message_pb2 import Message as MessageProto

from fedet.simulation.codec import decode_message, encode_message, encode_requests
from fedet.simulation.grid import claim_identity
from fedet.wire.flower import serde


def full():
    arrays = {"b": np.ones((2, 3), np.float32), "a": np.array(7), "": np.zeros((0, 2))}
    records = {
        "config": ConfigRecord({"lr": 0.1, "names": ["x"], "raw": b"\0", "on": True}),
        "arrays": ArrayRecord({name: Array(array) for name, array in arrays.items()}),
        "none": ArrayRecord(),
        "other": ArrayRecord({"blank": Array("", (), "", b"")}),
        "metrics": MetricRecord({"count": 3}),
    }
    return Message(RecordDict(records), 4, "train", group_id="2")


def empty():
    return Message(RecordDict(), 0, "query")


def refusal():
    return Message(Error(2, "No."), reply_to=empty())


def wire(message):
    return serde.message_to_proto(message).SerializeToString()


@pytest.mark.parametrize("build", [full, empty, refusal])
def test_the_message_is_the_one_that_flower_would_deliver(build):
    claim_identity()
    message = build()
    ours = decode_message(encode_message(message))
    theirs = serde.message_from_proto(MessageProto.FromString(wire(message)))
    assert wire(ours) == wire(message)
    assert ours.object_id == theirs.object_id


def test_no_change_to_a_message_reaches_another():
    claim_identity()
    message = full()
    packet, before = encode_message(message), wire(message)
    for each in (message, decode_message(packet)):
        each.content["arrays"]["b"].data = b""
        each.content["config"]["names"].append("y")
        del each.content["arrays"]["a"]
    assert wire(decode_message(packet)) == before


def test_requests_that_share_content_keep_their_own_addresses():
    claim_identity()
    shared, other = full().content, empty().content
    requests = [Message(each, node, "train") for node, each in enumerate([shared, shared, other])]
    encoded = list(encode_requests(zip("abc", requests, strict=True)))
    for message_id, request, (node, packet) in zip("abc", requests, encoded, strict=True):
        expected = serde.message_to_proto(request)
        expected.metadata.message_id = message_id
        assert node == request.metadata.dst_node_id
        assert wire(decode_message(packet)) == expected.SerializeToString()
