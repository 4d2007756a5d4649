"""NumPy arrays as Flower `Array`s."""

import contextlib
import functools
import io
import math
from collections.abc import Mapping

import numpy as np
from flwr.app import Array, ArrayRecord

from fedet.aliases import Tensors
from fedet.errors import StateError
from fedet.wire.flower import record_of
from fedet.wire.tensors import Shape

Buffer = bytes | memoryview

_NUMPY = "numpy.ndarray"


class _LocalArray(Array):
    """An `Array` that holds a NumPy array, and has no bytes until someone asks for them."""

    _array: np.ndarray

    def __init__(self, array: np.ndarray) -> None:
        dtype, _ = _header(array.dtype, array.shape)
        vars(self).update(dtype=dtype, shape=array.shape, stype=_NUMPY, _array=array)

    @functools.cached_property
    def data(self) -> bytes:  # type: ignore[override]
        return to_npy(self._array)

    def numpy(self) -> np.ndarray:
        return self.view().copy()

    def view(self) -> np.ndarray:
        if "data" in vars(self):  # Whoever has the bytes may also have replaced them.
            return from_npy(self.data)
        view = self._array.view()
        view.setflags(write=False)
        return view


def make_array(dtype: str, shape: Shape, stype: str, data: bytes) -> Array:
    """`Array(dtype, shape, stype, data)`, without the time that it takes to sort its arguments."""
    array = object.__new__(Array)
    vars(array).update(dtype=dtype, shape=shape, stype=stype, data=data)
    return array


def viewing(dtype: str, shape: Shape, stype: str, data: memoryview) -> Array:
    """An array on part of a larger buffer, which is not copied if it holds numbers."""
    if stype == _NUMPY:
        with contextlib.suppress(StateError):  # Whoever reads the array is told what is wrong.
            return _LocalArray(from_npy(data))
    return make_array(dtype, shape, stype, bytes(data))


def buffers(array: Array) -> list[Buffer]:
    """The pieces of `array.data`. Those of a local array are not copied."""
    if type(array) is not _LocalArray or "data" in vars(array):
        return [array.data]
    values = array.view()
    return [_header(values.dtype, values.shape)[1], values.ravel().view(np.uint8).data]


def from_npy(data: Buffer) -> np.ndarray:
    """View .npy bytes as a read-only array.

    `np.load` would allocate whatever size the header claims. This allocates nothing.
    """
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, fortran, dtype = _checked_header(bytes(data[:start]), len(data) - start)
    values = np.frombuffer(data, dtype, -1, start)
    return values.reshape(shape, order="F") if fortran else values.reshape(shape)


def from_record(record: ArrayRecord) -> Tensors:
    """Read-only views of a record's arrays. Flower's marker for "no arrays" is left out."""
    return {name: _view(array) for name, array in record.items() if name != "_empty"}


def to_record(tensors: Mapping[str, np.ndarray]) -> ArrayRecord:
    """The record that `Array(ndarray)` would build, with the headers cached for speed."""
    record = ArrayRecord()
    for name, array in tensors.items():
        dtype, _ = _header(array.dtype, array.shape)
        record[name] = make_array(dtype, array.shape, _NUMPY, to_npy(array))
    return record


def to_local_record(tensors: Mapping[str, np.ndarray]) -> ArrayRecord:
    """A record that copies nothing, for use in this process. Send it `serialised`."""
    return record_of(ArrayRecord, {name: _LocalArray(array) for name, array in tensors.items()})


def serialised(record: ArrayRecord) -> ArrayRecord:
    """`record`, with Flower's own arrays for those of `to_local_record`."""
    arrays = {name: make_array(a.dtype, a.shape, a.stype, a.data) for name, a in record.items()}
    return record_of(ArrayRecord, arrays)


def _view(array: Array) -> np.ndarray:
    return array.view() if type(array) is _LocalArray else from_npy(array.data)


def to_npy(array: np.ndarray) -> bytes:
    _, header = _header(array.dtype, array.shape)
    return header + (array.data if array.flags.c_contiguous else array.tobytes())


@functools.lru_cache(maxsize=1024)
def _checked_header(header: bytes, size: int) -> tuple[Shape, bool, np.dtype]:
    try:
        shape, fortran, dtype = _parse_header(header)
    except Exception as error:  # NumPy's header parser lets tokenizer errors through.
        raise StateError(f"An array is not in NumPy's .npy format ({error}).") from error
    if dtype.kind not in "fiub":
        raise StateError(f"An array has dtype {dtype}; only real numbers can travel.")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != size:
        raise StateError(f"An array claims shape {shape} but holds {size} bytes.")
    return shape, fortran, dtype


def _parse_header(header: bytes) -> tuple[Shape, bool, np.dtype]:
    stream = io.BytesIO(header)
    if (version := np.lib.format.read_magic(stream)) != (1, 0):
        raise ValueError(f"version {version}")
    return np.lib.format.read_array_header_1_0(stream)


@functools.lru_cache(maxsize=1024)
def _header(dtype: np.dtype, shape: Shape) -> tuple[str, bytes]:
    stream = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, fields)
    return str(dtype), stream.getvalue()
