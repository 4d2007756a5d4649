"""Many records as one."""

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

import fedet
from fedet.wire import delivery, messages, packing
from fedet.wire.arrays import from_record, to_local_record, to_record
from fedet.wire.flower import serde
from tests import fleet

TENSORS = {
    "z.weight": np.arange(12, dtype=np.float32).reshape(3, 4).T,
    "a é": np.array(7),
    "empty": np.zeros((0, 3), np.float16),
    "mask": np.array([True, False]),
}


def content(pack=to_record, **more):
    opaque = ArrayRecord({"0": Array("", (), "other", b"\x00abc")})
    metrics = MetricRecord({"loss": 0.5, "counts": [1, 2]})
    config = ConfigRecord({"lr": 0.1, "key": b"\xff"})
    return RecordDict({"arrays": pack(TENSORS | more), "m": metrics, "opaque": opaque, "c": config})


@pytest.mark.parametrize("pack", [to_record, to_local_record])
@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("size", [1, 100_000])
def test_a_reply_comes_back_whole(pack, copy, size):
    big = np.ones(size, np.float32)
    packed = packing.pack_reply(content(pack, big=big))
    (record,) = packed.values()
    assert isinstance(record, ArrayRecord) == (size > 1)  # Only an array travels in pieces.
    unpacked = packing.unpack(packed, copy=copy)
    assert serde.recorddict_to_proto(unpacked) == serde.recorddict_to_proto(content(big=big))
    assert all(array.flags.aligned for array in from_record(unpacked["arrays"]).values())


def test_requests_share_one_array_and_keep_their_own_configs():
    packer, first = packing.RequestPacker(), content()
    first[delivery.RECORD] = to_record({"pte": np.zeros(9, np.uint8)})
    second = RecordDict({**first, "c": ConfigRecord({"lr": 1.0})})
    one, two = packer.pack(first), packer.pack(second)
    assert list(one) == ["fedet-packed.v1", "m", "c", delivery.RECORD]
    assert one["fedet-packed.v1"] is two["fedet-packed.v1"]
    assert dict(packing.unpack(two, copy=True)) == dict(second)
    other = packing.unpack(packer.pack(content(mask=np.array([False]))), copy=True)
    assert from_record(other["arrays"])["mask"].tolist() == [False]


def test_damage_is_an_error_that_fedet_names():
    data, rng = packing.to_bytes(content()), np.random.default_rng(0)
    for length in range(0, len(data), 16):
        with pytest.raises(fedet.StateError, match="malformed"):
            packing.from_bytes(data[:length], copy=False)
    for place in range(len(data)):
        damaged = bytearray(data)
        damaged[place] = rng.integers(256)
        try:
            assert isinstance(packing.from_bytes(bytes(damaged), copy=False), RecordDict)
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
    assert messages.is_from_fedet(plain)
    assert packing.is_packed(packed.content) and not packing.is_packed(plain.content)
    assert dict(packing.unpack(packed.content, copy=True)) == dict(plain.content)
