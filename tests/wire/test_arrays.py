import io

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord

from fedet import StateError
from fedet.wire.arrays import from_npy, from_record, to_record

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
