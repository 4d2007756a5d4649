"""A program's base: its frozen weights, as one block of bytes that is mapped and never copied."""

import contextlib
import hashlib
import math
import os
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedet.checks import is_digest
from fedet.errors import ProgramError
from fedet.storage import stamp_of

ALIGNMENT = 64
_PIECE = 2**20
_WORTH_A_NOTE = 2**25
"""A file of more bytes than this is hashed only once, until it changes."""


@dataclass(frozen=True)
class BaseTensor:
    """A part of the base that the methods take as an input."""

    offset: int
    shape: tuple[int, ...]
    dtype: str


@dataclass(frozen=True)
class BaseSpec:
    """What a manifest says about its base. Programs on the same base have the same ``digest``."""

    digest: str
    size: int
    tensors: tuple[BaseTensor, ...]

    def __post_init__(self) -> None:
        if not is_digest(self.digest) or self.size < 1:
            raise ValueError("the base has no digest or no size")


class Base:
    """Bytes that are known to have ``digest``. Get them with `of_array` or as a `MappedBase`."""

    def __init__(self, data: np.ndarray, digest: str) -> None:
        self._data, self.digest, self.size = data, digest, len(data)

    @classmethod
    def of_array(cls, data: np.ndarray, digest: str) -> "Base":
        """The base in a uint8 array, if it has ``digest``."""
        if hashlib.sha256(data.data).hexdigest() != digest:
            raise damaged_base("The program")
        return cls(data, digest)

    def tensors(self, spec: BaseSpec) -> list[np.ndarray]:
        """Read-only views, which take no memory of their own."""
        views = []
        for tensor in spec.tensors:
            count = math.prod(tensor.shape)
            views.append(np.frombuffer(self._data, tensor.dtype, count, tensor.offset))
        return [view.reshape(t.shape) for view, t in zip(views, spec.tensors, strict=True)]

    def read(self, start: int, count: int) -> bytes:
        """Up to ``count`` bytes from ``start``."""
        return self._data[start : start + count].tobytes()

    def pieces(self) -> Iterator[bytes]:
        """All of it, a little at a time."""
        return (self.read(start, _PIECE) for start in range(0, self.size, _PIECE))

    def has_changed(self) -> bool:
        """Whether the bytes may differ from those that were verified."""
        return False

    def require_unchanged(self) -> None:
        """Raise if it `has_changed`."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Base.of_array, (self._data, self.digest)


class MappedBase(Base):
    """A base at ``offset`` of a file. All processes that map it share its memory.

    With a ``trailer``, the file ends in its own SHA-256 and those bytes. Otherwise it holds only
    the base.
    """

    def __init__(
        self, path: Path, digest: str, offset: int, size: int, *, trailer: bytes | None
    ) -> None:
        self._path, self._offset, end = path, offset, offset + size
        try:
            file = path.open("rb")
            weakref.finalize(self, file.close)
            self._descriptor = file.fileno()
            self._written = self._last_write()
            tail = os.pread(self._descriptor, 1024, end)
            if self._written[0] < end or tail != (tail[:32] + trailer if trailer else b""):
                raise damaged_base(path)
            self._verify(end, tail[:32].hex() if trailer else digest)
            data = np.memmap(file, mode="r", offset=offset, shape=(size,))
        except OSError as error:
            raise ProgramError(f"Cannot read frozen weights from {path}: {error}") from error
        super().__init__(data, digest)

    def read(self, start: int, count: int) -> bytes:
        """Read from the file, not the mapping, so that sending a base takes no lasting memory."""
        self.require_unchanged()
        count = max(min(count, self.size - start), 0)
        return os.pread(self._descriptor, count, self._offset + start)

    def has_changed(self) -> bool:
        return self._last_write() != self._written

    def require_unchanged(self) -> None:
        if self.has_changed():
            raise ProgramError(
                f"{self._path} was written to while its frozen weights were in use. Load it again. "
                "To replace such a file, use Program.save or mv."
            )

    def _last_write(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def _verify(self, length: int, expected: str) -> None:
        note, text = note_of(self._path), f"{expected} {stamp_of(self._descriptor)}".encode()
        with contextlib.suppress(OSError):
            if length > _WORTH_A_NOTE and note.read_bytes() == text:
                return
        digest = hashlib.sha256()
        for start in range(0, length, _PIECE):
            digest.update(os.pread(self._descriptor, min(_PIECE, length - start), start))
        if digest.hexdigest() != expected:
            raise damaged_base(self._path)
        if length > _WORTH_A_NOTE:
            with contextlib.suppress(OSError):  # In a read-only folder, each load hashes.
                note.write_bytes(text)


class AbsentBase(Base):
    """Stands in for a base that is elsewhere, so that its program can be measured but not run."""

    def __init__(self, spec: BaseSpec) -> None:
        self.digest, self.size = spec.digest, spec.size

    def tensors(self, spec: BaseSpec) -> list[np.ndarray]:
        raise self._absence()

    def read(self, start: int, count: int) -> bytes:
        raise self._absence()

    def _absence(self) -> ProgramError:
        return ProgramError(f"The program's base {self.digest[:12]} is not here.")


def base_path(folder: Path, digest: str) -> Path:
    """Where a base that is kept apart from its programs belongs."""
    return folder / f"{digest}.base"


def note_of(path: Path) -> Path:
    """The hidden file that says which version of ``path`` has been verified."""
    return path.with_name(f".{path.name}.verified")


def damaged_base(name: object) -> ProgramError:
    return ProgramError(
        f"{name} is truncated or altered: its frozen weights do not match their digest. Copy or "
        "export it again."
    )
