"""Many records as one."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

import fedet
from fedet.wire import messages, packing
from fedet.wire.arrays import content_of, copied, from_record, to_record
from fedet.wire.flower import serde
from tests import fleet

TENSORS = {
    "z.weight": np.arange(12, dtype=np.float32).reshape(3, 4).T,
    "a é": np.array(7),
    "empty": np.zeros((0, 3), np.float16),
    "mask": np.array([True, False]),
}


def content(**more):
    opaque = ArrayRecord({"0": Array("", (), "other", b"\x00abc")})
    metrics = MetricRecord({"loss": 0.5, "counts": [1, 2]})
    config = ConfigRecord({"lr": 0.1, "key": b"\xff"})
    return RecordDict(
        {"arrays": to_record(TENSORS | more), "m": metrics, "opaque": opaque, "c": config}
    )


def unpacked(packed):
    return content_of({key: copied(record) for key, record in packing.unpack(packed).items()})


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_reply_comes_back_whole(size):
    big = np.ones(size, np.float32)
    packed = packing.pack(content(big=big))
    (record,) = packed.values()
    assert isinstance(record, ArrayRecord) == (size > 1)  # Only an array travels in pieces.
    assert serde.recorddict_to_proto(unpacked(packed)) == serde.recorddict_to_proto(
        content(big=big)
    )
    assert all(
        array.flags.aligned for array in from_record(packing.unpack(packed)["arrays"]).values()
    )


def test_requests_share_one_array_and_keep_their_own_configs():
    packer, first = packing.RequestPacker(), content()
    first[messages.PROGRAM] = to_record({"pte": np.zeros(9, np.uint8)})
    second = RecordDict({**first, "c": ConfigRecord({"lr": 1.0})})
    one, two = packer.pack(first), packer.pack(second)
    assert list(one) == ["fedet-packed.v1", "m", "c", messages.PROGRAM]
    assert one["fedet-packed.v1"] is two["fedet-packed.v1"]
    assert dict(unpacked(two)) == dict(second)
    other = packing.unpack(packer.pack(content(mask=np.array([False]))))
    assert from_record(other["arrays"])["mask"].tolist() == [False]


def test_damage_is_an_error_that_fedet_names():
    def read(data):
        return packing.unpack(RecordDict({"fedet-packed.v1": ConfigRecord({"data": data})}))

    data, rng = packing.pack(content())["fedet-packed.v1"]["data"], np.random.default_rng(0)
    for length in range(0, len(data), 16):
        with pytest.raises(fedet.StateError, match="malformed"):
            read(data[:length])
    for place in range(len(data)):
        damaged = bytearray(data)
        damaged[place] = rng.integers(256)
        try:
            assert isinstance(read(bytes(damaged)), RecordDict)
        except fedet.StateError as error:
            assert "malformed" in str(error)


def test_a_newer_packing_is_refused():
    reply = fleet.ask(fleet.app(), RecordDict({"fedet-packed.v2": ConfigRecord()}))
    assert "Upgrade fedet" in reply.error.reason


def test_a_client_packs_only_the_reply_to_a_packed_request():
    def request():
        arrays = fedet.initial_arrays(fleet.program())
        return RecordDict({"arrays": arrays, "config": ConfigRecord(fleet.IN_ORDER)})

    plain = fleet.ask(fleet.app(), request())
    packed = fleet.ask(fleet.app(), packing.RequestPacker().pack(request()))
    assert messages.DETAILS in plain.content
    assert packing.is_packed(packed.content) and not packing.is_packed(plain.content)
    assert dict(unpacked(packed.content)) == dict(plain.content)
