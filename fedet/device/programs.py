"""Folders of programs, each file named after its digest."""

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from fedet.errors import ProgramError
from fedet.program import Program
from fedet.program.headers import read_ptd, read_pte
from fedet.runtime import cache

_SUFFIXES = (".pte", ".ptd")
_LONGEST_WRITE = 3600
_last_read: dict[Path, tuple[list[object], str]] = {}


def is_digest(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{64}", value) is not None


def checked_digest(value: object) -> str:
    """`value`, if it is a digest. Nothing else from the network becomes part of a path."""
    if not is_digest(value):
        raise ProgramError(
            f"{value!r:.80} is not a program's digest, which has 64 hexadecimal digits. "
            "Use Program.digest."
        )
    return str(value)


def parts(program: Program) -> list[bytes]:
    """The .pte, and the .ptd if the program has one."""
    return [program.to_bytes(), *([] if program.ptd is None else [program.ptd])]


def size(program: Program) -> int:
    return sum(map(len, parts(program)))


def verified(digest: str, pte: bytes, ptd: bytes | None = None) -> Program:
    """The program in these bytes, which nothing parses unless they have `digest`."""
    actual = hashlib.sha256(pte)
    actual.update(ptd or b"")
    if actual.hexdigest() != digest:
        raise ProgramError(
            f"The program should have the digest {digest[:12]}, but has "
            f"{actual.hexdigest()[:12]}. It was damaged or replaced; get it again."
        )
    return Program(pte, ptd)


def read_once(files: Sequence[Path], read: Callable[[], Program]) -> Program:
    """What `read` makes of `files`. While they are unchanged and it is loaded, it is not read."""
    stamp = _stamp(files)
    seen, digest = _last_read.get(files[0], (None, ""))
    program = (cache.find(digest) if seen == stamp else None) or read()
    _last_read[files[0]] = stamp, program.digest
    return program


def _stamp(files: Sequence[Path]) -> list[object]:
    """What changes when a file is written, replaced, added or removed."""
    stamps: list[object] = []
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            stat = file.stat()
            stamps.append((file, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    return stamps


class ProgramFolder:
    """The programs in one folder."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def digests(self) -> list[str]:
        """The programs here, from the least recently used."""
        used = {}
        for path in self.path.glob("*.pte"):
            with contextlib.suppress(OSError):  # Another process may remove it meanwhile.
                used[path.stem] = path.stat().st_mtime_ns
        return sorted(filter(is_digest, used), key=used.__getitem__)

    def __contains__(self, digest: str) -> bool:
        return self.paths(digest)[0].is_file()

    def get(self, digest: str) -> Program | None:
        """The program, or None if it is absent or damaged."""
        pte, ptd = self.paths(digest)
        try:
            return read_once(
                [pte, ptd],
                lambda: verified(digest, read_pte(pte), read_ptd(ptd) if ptd.exists() else None),
            )
        except (OSError, ProgramError):
            return None

    def put(self, program: Program) -> None:
        pte, ptd = self.paths(program.digest)
        program.save(pte)
        if program.ptd is None:
            with contextlib.suppress(OSError):  # A stray one would spoil the digest for good.
                ptd.unlink()
        _last_read[pte] = _stamp([pte, ptd]), program.digest

    def remove(self, digest: str) -> None:
        for path in self.paths(digest):
            path.unlink(missing_ok=True)

    def touch(self, digest: str) -> None:
        files = self.paths(digest)
        is_as_read = _last_read.get(files[0]) == (_stamp(files), digest)
        with contextlib.suppress(OSError):
            os.utime(files[0])
        if is_as_read:
            _last_read[files[0]] = _stamp(files), digest

    def trim(self, room: int, keep: Collection[str | None]) -> list[str]:
        """Remove the least recently used programs until the rest fit, and say which."""
        for path in self.path.glob(".*.tmp"):  # What a killed download left.
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _LONGEST_WRITE:
                    path.unlink()
        sizes = {digest: self._size(digest) for digest in self.digests()}
        total, removed = sum(sizes.values()), []
        for digest, count in sizes.items():
            if total > room and digest not in keep:
                with contextlib.suppress(OSError):
                    self.remove(digest)
                    total -= count
                    removed.append(digest)
        return removed

    def _size(self, digest: str) -> int:
        total = 0
        for path in self.paths(digest):
            with contextlib.suppress(OSError):
                total += path.stat().st_size
        return total

    def paths(self, digest: str) -> list[Path]:
        """Where a program's .pte and .ptd belong."""
        return [self.path / (checked_digest(digest) + suffix) for suffix in _SUFFIXES]
