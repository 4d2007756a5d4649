"""An object on its way to other processes, with its arrays kept apart so they can be shared."""

import functools
import io
import mmap
import pickle
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np

_ALIGNMENT = 64

Span = tuple[int, int]


@dataclass(frozen=True)
class SharedData:
    """A pickle, and the memory of each array in it. Packing copies no contiguous array."""

    pickled: bytes
    buffers: list[np.ndarray]

    @classmethod
    def pack(cls, content: object, *, same_machine: bool) -> "SharedData":
        """On the same machine, a memory-mapped array travels as the name of its file."""
        stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        pickler = _Pickler(stream, protocol=5, buffer_callback=buffers.append)
        pickler.same_machine = same_machine
        pickler.dump(content)
        return cls(stream.getvalue(), [np.frombuffer(buffer.raw(), np.uint8) for buffer in buffers])

    def unpack(self) -> Any:
        return pickle.loads(self.pickled, buffers=self.buffers)

    def write(self, file: IO[bytes]) -> list[Span]:
        """Write the shared data for `read`, and each stretch of memory only once."""
        parts = [np.frombuffer(self.pickled, np.uint8), *self.buffers]
        spans: dict[tuple[int, int], Span] = {}
        for part in parts:
            if (key := (part.ctypes.data, part.nbytes)) not in spans:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                spans[key] = (file.tell(), file.tell() + part.nbytes)
                file.write(part.data)
        file.flush()
        return [spans[part.ctypes.data, part.nbytes] for part in parts]

    @classmethod
    def read(cls, descriptor: int, spans: Iterable[Span]) -> "SharedData":
        """Map a file of `write`. All readers share its pages until one of them writes."""
        memory = np.frombuffer(mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY), np.uint8)
        pickled, *buffers = (memory[start:end] for start, end in spans)
        return cls(pickled.tobytes(), buffers)


class _Pickler(cloudpickle.Pickler):
    same_machine = False

    def reducer_override(self, value: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and type(value) is torch.Tensor:
            # torch's own pickle of a slice copies the whole tensor that it was cut from.
            try:
                return torch.from_numpy, (value.numpy(),)
            except (RuntimeError, TypeError):
                return NotImplemented
        if self.same_machine and type(value) in (np.ndarray, np.memmap) and value.size:
            mapped = _mapping_of(value)
            if mapped is not None:
                offset = mapped.offset + value.ctypes.data - mapped.ctypes.data
                place = (str(mapped.filename), offset)
                return _view, (*place, value.shape, value.dtype, value.strides)
        return super().reducer_override(value)


def _mapping_of(array: np.ndarray) -> np.memmap | None:
    """The mapping that `array` is a view of, if another process would see the same in its file."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    if isinstance(array, np.memmap) and array.filename and array.mode != "c":
        return array if Path(array.filename).is_file() else None
    return None


@functools.cache
def _mapped(path: str) -> np.memmap:
    return np.memmap(path, mode="r")


def _view(path: str, offset: int, shape: Any, dtype: np.dtype, strides: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, _mapped(path), offset, strides)
