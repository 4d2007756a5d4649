"""One array from an .npy or .npz file: checked, mapped into memory, and never unpickled."""

import io
import math
import mmap
import os
import struct
import zipfile
from collections import Counter
from pathlib import Path
from typing import IO, cast

import numpy as np

from fedet.errors import DataError
from fedet.storage import fits_in_memory, stamp_of

_MEMBER_HEADER = struct.Struct("<26xHH")
_ARCHIVE_END = struct.Struct("<12xI4xH")
_LONGEST_COMMENT = 2**16
_LARGEST_DIRECTORY = 2**24
_LONGEST_HEADER = 2**14  # NumPy's own limit is a little lower.
_BLOCK = 2**20

# The stamp of each archive when a member's checksum last held, so that no round pays for it twice.
_verified: dict[tuple[Path, str], tuple[int, ...]] = {}


def read_npy(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        return _mapped(str(path), file, os.fstat(file.fileno()).st_size)


class Archive:
    """An open .npz file, which may be replaced on disk meanwhile.

    Attributes:
        members: The files in it.
    """

    def __init__(self, path: Path, file: IO[bytes]) -> None:
        self._path, self._file = path, file
        self._check_ends()
        self._zip = zipfile.ZipFile(file)
        self.members = self._zip.infolist()
        if min((member.header_offset for member in self.members), default=0):
            raise self._holds_more("several archives, one after another")
        for name, count in Counter(self._zip.namelist()).items():
            if count > 1:
                raise self._holds_more(f"{name!r:.80} {count} times")

    def read(self, member: zipfile.ZipInfo) -> np.ndarray:
        name = f"{member.filename} in {self._path}"
        with self._zip.open(member) as stream:
            _header(name, stream, member.file_size)
            if member.compress_type != zipfile.ZIP_STORED:
                if not fits_in_memory(member.file_size):
                    raise MemoryError(f"{member.filename} unpacks to {member.file_size:,} bytes")
                stream.seek(0)
                return np.lib.format.read_array(stream, allow_pickle=False)
            key, stamp = (self._path, member.filename), stamp_of(self._file.fileno())
            if _verified.get(key) != stamp:
                while stream.read(_BLOCK):  # zipfile compares the checksum at the end.
                    pass
                _verified[key] = stamp
        self._file.seek(member.header_offset)
        lengths = _MEMBER_HEADER.unpack(self._file.read(_MEMBER_HEADER.size))
        start = self._file.seek(sum(lengths), os.SEEK_CUR)
        return _mapped(name, self._file, start + member.file_size)

    def _check_ends(self) -> None:
        """Refuse what zipfile would pass over, or would read whole."""
        if self._file.read(2) != b"PK":
            raise DataError(
                f"{self._path} is not an .npz file. Name one, or a folder of .npy files. For a CSV "
                "or Parquet file, pass the frame that pandas reads from it."
            )
        size = self._file.seek(0, os.SEEK_END)
        self._file.seek(max(0, size - _ARCHIVE_END.size - _LONGEST_COMMENT))
        tail = self._file.read()
        if not 0 <= (at := tail.rfind(b"PK\5\6")) <= len(tail) - _ARCHIVE_END.size:
            raise zipfile.BadZipFile("its end is missing or damaged")
        directory, comment = _ARCHIVE_END.unpack_from(tail, at)
        if (extra := len(tail) - at - _ARCHIVE_END.size - comment) > 0:
            raise self._holds_more(f"{extra:,} bytes after its end")
        if directory > _LARGEST_DIRECTORY:
            raise DataError(
                f"{self._path} has a list of files of {directory:,} bytes, and fedet reads up to "
                f"{_LARGEST_DIRECTORY:,}. Stack the examples into one array for each input."
            )

    def _holds_more(self, what: str) -> DataError:
        return DataError(
            f"{self._path} holds {what}, so some of it would go unread. Join the examples with "
            "np.concatenate, and save them with one call of np.savez."
        )


def _mapped(name: str, file: IO[bytes], end: int) -> np.ndarray:
    shape, fortran, dtype = _header(name, file, end)
    start = file.tell()
    memory = np.memmap(file, mode="r")  # It knows its file, so a worker can map the same one.
    if hasattr(mmap, "MADV_RANDOM") and not fits_in_memory(len(memory)):
        # Reading ahead of shuffled rows would fill memory with pages that are never used.
        cast(mmap.mmap, memory.base).madvise(mmap.MADV_RANDOM)
    return np.ndarray(shape, dtype, memory, start, order="F" if fortran else "C")


def _header(name: str, file: IO[bytes], end: int) -> tuple[tuple[int, ...], bool, np.dtype]:
    """Read an .npy header, and check it against the bytes from there to `end`."""
    formats, start = np.lib.format, file.tell()
    head = io.BytesIO(file.read(_LONGEST_HEADER))
    try:
        is_first = formats.read_magic(head) == (1, 0)
        read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, fortran, dtype = read(head)
    except Exception as error:  # NumPy's header parser lets tokenizer errors through.
        raise DataError(
            f"{name} is not an .npy array ({error!s:.200}). Save it with np.save."
        ) from error
    if dtype.kind not in "biuf":
        raise DataError(
            f"{name} has dtype {dtype}, and fedet reads only numbers: it never unpickles. "
            "Save a rectangular array of numbers."
        )
    needed, present = math.prod(shape) * dtype.itemsize, end - file.seek(start + head.tell())
    sizes = f"shape {shape} needs {needed:,} bytes, and it has {present:,}"
    if min(shape, default=0) < 0 or needed > present:
        raise DataError(f"{name} is cut short: {sizes}. Copy it again.")
    if needed < present:
        raise DataError(
            f"{name} holds more than its one array: {sizes}. If it was appended to, join the parts "
            "with np.concatenate, and save them with one call of np.save."
        )
    return shape, fortran, dtype
