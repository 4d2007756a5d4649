"""Reading .pte and .ptd files. Their headers are checked before the rest is read into memory."""

import functools
import os
import struct
from collections.abc import Callable
from pathlib import Path

from fedet.errors import ProgramError
from fedet.storage import fits_in_memory

LARGEST_FILE = 16 * 2**30
SEAL = b"fedet-sha256"
TRAILER = 32 + len(SEAL)
"""The bytes of a SHA-256 and of `SEAL`, with which fedet ends what it writes."""

_HEAD = 48
_LARGEST_FLATBUFFER = 2**31
_LONGEST_TAIL = 2**20  # Room for padding and a digest, after all that the header accounts for.


def read_pte(path: str | os.PathLike[str]) -> bytes:
    """A .pte file, without a base that follows it. A wrong or oversized one is refused unread."""
    return _read(path, ".pte", b"ET", _pte_sizes)


def end_of_methods(read: Callable[[int, int], bytes], size: int) -> int:
    """Where a base could begin in a file of ``size`` bytes, given ``read(count, start)``."""
    end = _pte_sizes(read(_HEAD, 0).ljust(_HEAD, b"\0"))[0] + TRAILER
    return end if end < size and read(len(SEAL), end - len(SEAL)) == SEAL else size


def read_ptd(path: str | os.PathLike[str]) -> bytes:
    """The contents of a .ptd file. A wrong, short or oversized one is refused unread."""
    return _read(path, ".ptd", b"FT", _ptd_sizes)


def _pte_sizes(head: bytes) -> tuple[int, int]:
    """The least and the most bytes that a file with this beginning has."""
    magic, length, flatbuffer, base, segments = struct.unpack_from("<4sIQQQ", head, 8)
    if magic != b"eh00":  # No segments follow the flatbuffer.
        return 0, _LARGEST_FLATBUFFER
    if length < 32:  # An older header does not say how long the segments are.
        return flatbuffer, LARGEST_FILE
    return (max(flatbuffer, base + segments),) * 2


def _ptd_sizes(head: bytes) -> tuple[int, int]:
    magic, _, start, flatbuffer, base, segments = struct.unpack_from("<4sIQQQQ", head, 8)
    if magic != b"FH01":
        return 0, LARGEST_FILE
    return (base + segments if segments else 0), max(start + flatbuffer, base + segments)


def _read(
    path: str | os.PathLike[str],
    suffix: str,
    identifier: bytes,
    sizes: Callable[[bytes], tuple[int, int]],
) -> bytes:
    try:
        with Path(path).open("rb") as file:
            head = file.peek(_HEAD)[:_HEAD].ljust(_HEAD, b"\0")
            size = os.fstat(file.fileno()).st_size
            if head[4:6] != identifier:
                raise ProgramError(f"{path} is not an ExecuTorch {suffix} file ({size:,} bytes).")
            least, most = sizes(head)
            if size and identifier == b"ET":
                size = end_of_methods(functools.partial(os.pread, file.fileno()), size)
            size = size or min(most + _LONGEST_TAIL, LARGEST_FILE)  # A pipe has no size.
            if not least <= size <= most + _LONGEST_TAIL:
                expected = f"{least:,}" if size < least else f"at most {most:,}"
                raise ProgramError(
                    f"{path} is truncated or altered: it has {size:,} bytes, and its header "
                    f"accounts for {expected}. Copy or export it again."
                )
            if size > LARGEST_FILE:
                raise ProgramError(
                    f"{path} has {size:,} bytes, and fedet reads a {suffix} file of up to "
                    f"{LARGEST_FILE // 2**30} GiB. Export a smaller model."
                )
            if not fits_in_memory(size):
                raise MemoryError
            return file.read(size)
    except MemoryError:
        raise ProgramError(
            f"{path} has {size:,} bytes, which is more memory than this process can get. Free "
            "some, or export a smaller model."
        ) from None
    except (OSError, TypeError, ValueError) as error:
        raise ProgramError(f"Cannot read a program from {path!r}: {error}") from error
