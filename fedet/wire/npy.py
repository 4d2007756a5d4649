"""Arrays as the .npy bytes in which Flower carries them, and back, with no needless copy."""

import functools
import io
import math
from collections.abc import Mapping

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import StateError
from fedet.wire.tensors import Shape


def from_npy(data: bytes | memoryview) -> np.ndarray:
    """View .npy bytes as a read-only array.

    `np.load` would allocate whatever size the header claims. This allocates nothing.
    """
    start = 10 + int.from_bytes(data[8:10], "little")
    shape, fortran, dtype = _checked_header(bytes(data[:start]), len(data) - start)
    return np.ndarray(shape, dtype, data, start, order="F" if fortran else "C")


def to_npy(array: np.ndarray) -> bytes:
    """An array that is a view of such bytes gives those very bytes."""
    header = _header(array.dtype, array.shape)
    if not array.flags.c_contiguous:
        return header + array.tobytes()
    data = getattr(array.base, "base", array.base)
    if type(data) is bytes and len(data) == len(header) + array.nbytes and data.startswith(header):
        return data
    return header + array.data


def frozen(tensors: Mapping[str, np.ndarray]) -> Tensors:
    """Read-only copies, which any number of messages can then carry without another."""
    return {
        name: np.ndarray(a.shape, a.dtype, data := to_npy(a), len(data) - a.nbytes)
        for name, a in tensors.items()
    }


@functools.lru_cache(maxsize=1024)
def _checked_header(header: bytes, size: int) -> tuple[Shape, bool, np.dtype]:
    stream = io.BytesIO(header)
    try:
        if (version := np.lib.format.read_magic(stream)) != (1, 0):
            raise ValueError(f"version {version}")
        shape, fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    except Exception as error:  # NumPy's header parser lets tokenizer errors through.
        raise StateError(f"An array is not in NumPy's .npy format ({error}).") from error
    if dtype.kind not in "fiub":
        raise StateError(f"An array has dtype {dtype}; only real numbers can travel.")
    if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != size:
        raise StateError(f"An array claims shape {shape} but holds {size} bytes.")
    return shape, fortran, dtype


@functools.lru_cache(maxsize=1024)
def _header(dtype: np.dtype, shape: Shape) -> bytes:
    stream = io.BytesIO()
    fields = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, fields)
    return stream.getvalue()
