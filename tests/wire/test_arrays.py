import io

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, MetricRecord, RecordDict

from fedet import StateError
from fedet.wire import sizes
from fedet.wire.arrays import from_record, to_record
from fedet.wire.flower import serde
from fedet.wire.npy import from_npy, frozen, to_npy

ARRAYS = {
    "scalar": np.array(3),
    "empty": np.zeros((0, 2), np.float32),
    "fortran": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "big-endian": np.arange(3, dtype=">f4"),
}


def test_flower_reads_ours_and_we_read_flowers():
    theirs = from_record(ArrayRecord({name: Array(array) for name, array in ARRAYS.items()}))
    ours = to_record(ARRAYS)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(theirs[name], array, strict=True)
        np.testing.assert_array_equal(ours[name].numpy(), array, strict=True)


def test_the_quick_ways_give_what_flowers_do():
    arrays = {name: array.copy(order="C") for name, array in ARRAYS.items()}
    theirs = ArrayRecord({name: Array(array) for name, array in arrays.items()})
    assert to_record(arrays).object_id == theirs.object_id
    for name, array in frozen(ARRAYS).items():
        np.testing.assert_array_equal(array, arrays[name], strict=True)
        assert not array.flags.writeable and not np.shares_memory(array, ARRAYS[name])
        assert to_npy(array) is to_npy(array) and to_npy(array) == theirs[name].data


def test_a_view_of_frozen_bytes_is_encoded_as_itself():
    square = frozen({"": np.arange(9.0).reshape(3, 3)})[""]
    for view in (square.T, square[::-1], square[1:], square.reshape(9), square.view(np.int64)):
        np.testing.assert_array_equal(np.load(io.BytesIO(to_npy(view))), view, strict=True)


@pytest.mark.parametrize("name", ["", "é" * 70])
def test_a_size_is_flowers_on_both_sides_of_each_step_in_a_length_prefix(name):
    for length in (*range(200), *range(16200, 16400), 2**21 - 1, 2**21):
        arrays = ArrayRecord(
            {name: Array("uint8", (length, 0, -1)[: length % 4], "raw", bytes(length))}
        )
        content = RecordDict({name: arrays, "none": ArrayRecord(), "m": MetricRecord({"n": 1})})
        assert sizes.of_content(content) == serde.recorddict_to_proto(content).ByteSize()


def test_a_size_is_flowers_for_each_kind_of_value():
    numbers = [0, 1, 1.0, 0.0, -1, 2**63, np.float64(3), [], [1, -300], [0.0]]
    for kind, values in (
        (MetricRecord, numbers),
        (ConfigRecord, [*numbers, True, False, "", "é" * 70, "a" * 200, b"", [b"a"], ["", "a"]]),
    ):
        for value in values:
            content = RecordDict({"record": kind({"": value, "name": value})})
            assert sizes.of_content(content) == serde.recorddict_to_proto(content).ByteSize(), value


def header(shape, descr="<f4"):
    stream = io.BytesIO()
    fields = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, fields)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (header((10**12,)) + bytes(4), "claims shape"),
        (header((-1, -1)) + bytes(4), "claims shape"),
        (header((1,), "|O") + bytes(8), "only real numbers"),
        (b"not an array", "not in NumPy"),
        (b"", "not in NumPy"),
    ],
)
def test_bad_bytes_are_refused(data, message):
    with pytest.raises(StateError, match=message):
        from_npy(data)
