"""The programs that a device holds: those installed for good, and a cache of delivered ones."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from fedet.aliases import Tensors
from fedet.checks import checked_digest, is_digest
from fedet.device.bases import BaseFolder
from fedet.device.limits import Limits, admit
from fedet.device.state import DiskStore
from fedet.errors import DeclinedError, FedetError, ProgramError
from fedet.program import Program
from fedet.program.base import AbsentBase, Base
from fedet.program.file import with_base
from fedet.program.headers import read_ptd, read_pte
from fedet.runtime import cache
from fedet.storage import size_on_disk, stamp_of, write_atomic

# Each message builds its own `Device`, so the process remembers what it has verified.
_last_read: dict[Path, tuple[list[object], str]] = {}


def verified(digest: str, pte: bytes, ptd: bytes | None = None) -> Program:
    """The program in these bytes. They are parsed only if they have `digest`.

    If the program has a base, an `AbsentBase` stands in for it.
    """
    actual = hashlib.sha256(pte)
    actual.update(ptd or b"")
    if actual.hexdigest() != digest:
        raise ProgramError(
            f"The program should have the digest {digest[:12]}, but has "
            f"{actual.hexdigest()[:12]}. It was damaged or replaced; get it again."
        )
    return Program(pte, ptd, lambda spec, _: AbsentBase(spec))


def read_once(files: Sequence[Path], read: Callable[[], Program]) -> Program:
    """`read()`, unless `files` are unchanged and their program is still loaded."""
    stamps = _stamps(files)
    seen, digest = _last_read.get(files[0], (None, ""))
    program = (cache.find(digest) if seen == stamps else None) or read()
    _last_read[files[0]] = stamps, program.digest
    return program


def _stamps(files: Sequence[Path]) -> list[object]:
    """What changes when a file is written, replaced, added or removed."""
    stamps: list[object] = []
    for file in files:
        with contextlib.suppress(OSError, ValueError):
            stamps.append((file, stamp_of(file)))
    return stamps


class ProgramFolder:
    """The files of the programs in one folder, each named after its digest."""

    def __init__(self, path: Path) -> None:
        self.path, self.bases = path, BaseFolder(path)

    def __contains__(self, digest: str) -> bool:
        return self.paths(digest)[0].is_file()

    def digests(self) -> list[str]:
        """The programs here, from the least recently used."""
        used = {}
        for path in self.path.glob("*.pte"):
            with contextlib.suppress(OSError):  # Another process may remove it meanwhile.
                used[path.stem] = path.stat().st_mtime_ns
        return sorted(filter(is_digest, used), key=used.__getitem__)

    def paths(self, digest: str) -> list[Path]:
        """Where a program's .pte and .ptd belong."""
        return [self.path / (checked_digest(digest) + suffix) for suffix in (".pte", ".ptd")]

    def own_part(self, digest: str) -> Program | None:
        """The program without its base, or None if it is absent or damaged."""
        with contextlib.suppress(OSError, ProgramError):
            pte, ptd = self.paths(digest)
            return verified(digest, read_pte(pte), read_ptd(ptd) if ptd.exists() else None)
        return None

    def put(self, program: Program) -> None:
        """Write a program without its base."""
        pte, ptd = self.paths(program.digest)
        if program.ptd is None:
            with contextlib.suppress(OSError):  # An old .ptd would count towards the digest.
                ptd.unlink()
        else:
            write_atomic(ptd, program.ptd)
        write_atomic(pte, program.pte)

    def remove(self, digest: str) -> None:
        for path in self.paths(digest):
            path.unlink(missing_ok=True)


class ProgramStore:
    """A device's programs, kept within its owner's limits as they are at each call.

    A base is a file of its own, which the programs of both folders share.

    Attributes:
        installed: What `fedet install` put there. Nothing removes those.
        cached: What servers and apps brought. The least recently used go when room is short.
    """

    def __init__(self, folder: Path, limits: Callable[[], Limits], state: DiskStore) -> None:
        self.installed = ProgramFolder(folder / "installed")
        self.cached = ProgramFolder(folder / "cache")
        self.folders = self.installed, self.cached
        self._limits, self._state = limits, state

    def admit(self, program: Program) -> None:
        """Raise a `DeclinedError` unless the limits allow this program."""
        admit(self._limits(), program.digest, program.size, program.working_memory)

    def find(self, digest: str) -> Program | None:
        """Read and verify a program. It is None if it or its base is absent or damaged."""
        try:
            return read_once(self._files(digest), lambda: self._read(digest))
        except (OSError, ProgramError):
            return None

    def only_installed(self) -> Program:
        """The program to run when no server names one."""
        digests, folder = self.installed.digests(), self.installed.path
        if len(digests) != 1:
            raise ProgramError(
                f"The server names no program, and {folder} has {len(digests)}. "
                "Leave exactly one there with `fedet install`, or run fedet.server_app."
            )
        if (program := self.find(digests[0])) is None:
            raise ProgramError(
                f"The program {digests[0][:12]} in {folder} is damaged. Install it again."
            )
        return program

    def install(self, program: Program) -> None:
        """Keep a program for good. Cached programs on the same base then share this copy of it."""
        if program.base:
            self.installed.bases.put(program.base)
            with contextlib.suppress(OSError):
                self.cached.bases.remove(program.base.digest)
        self.installed.put(program)

    def require_room(self, size: int, base: str | None = None) -> None:
        """Raise a `DeclinedError` unless the cache may hold a program of `size` bytes.

        Args:
            base: The digest of its base, which takes no room if it is installed.
        """
        size -= self.installed.bases.size(base) if base else 0
        if size > (room := int(self._limits().max_cache_size)):
            raise DeclinedError(
                f"The program has {size:,} bytes, and the device's max-cache-size is {room:,}. "
                "Allow more, or put the program there with `fedet install`.",
                code="limits",
            )

    def cache(self, program: Program) -> None:
        """Keep a program, and its base if it has that with it, until the room is needed."""
        base = program.base
        self.require_room(program.size, base.digest if base else None)
        if base and not isinstance(base, AbsentBase) and not self.installed.bases.get(base):
            self.cached.bases.put(base)
        self.cached.put(program)
        with contextlib.suppress(OSError):
            self._remove_unused_bases()
        if base is None:
            self._count_as_read(program.digest)
        self._trim(program.digest)

    def receive_base(self, program: Program, start: int, data: bytes | memoryview) -> int:
        """Take a piece of a cached program's base, and return how many bytes of it are here.

        That is all of them only once the base has been verified. An empty piece starts the
        download, or tells where it stands.
        """
        base, bases = program.base, self.cached.bases
        if base is None:
            raise ProgramError(f"A piece of a base came, but {program.digest[:12]} has no base.")
        if not bases.partial(base.digest).exists() and self._mapped(base):
            return base.size
        self.require_room(program.size)
        bases.begin(base)
        self.touch(program.digest)
        self._trim(program.digest, coming=base.size - bases.size(base.digest))
        return bases.append(base, start, data)

    def save_global(self, digest: str, tensors: Tensors, info: Mapping[str, Any]) -> None:
        """Keep a global model, and make its program the one that applications load."""
        self._state.save_global(digest, tensors, info)
        self.touch(digest)
        self._trim(digest)

    def touch(self, digest: str) -> None:
        """Mark a cached program as just used, without making `find` read it again."""
        files = self._files(digest)
        is_as_read = _last_read.get(files[0]) == (_stamps(files), digest)
        with contextlib.suppress(OSError):
            os.utime(files[0])
        if is_as_read:
            self._count_as_read(digest)

    def base_users(self) -> dict[str, list[str]]:
        """For each base that is needed, the programs here that need it. This reads them all."""
        users: dict[str, list[str]] = {}
        for digest in dict.fromkeys(self.installed.digests() + self.cached.digests()):
            if (program := self._own_part(digest)) and program.base:
                users.setdefault(program.base.digest, []).append(digest)
        return users

    def evict(self, digest: str) -> None:
        """Remove a program from the cache. A cached base goes with its last program."""
        self.cached.remove(digest)
        self._remove_unused_bases()

    def _remove_unused_bases(self) -> None:
        if bases := self.cached.bases.digests():
            for base in bases - self.base_users().keys():
                self.cached.bases.remove(base)

    def _trim(self, keep: str, coming: int = 0) -> None:
        """Evict the least recently used programs until the rest fit, with `coming` bytes more."""
        serving = None  # Applications load that program until the next has a model, so it stays.
        with contextlib.suppress(FedetError):
            serving = self._state.latest()
        room = int(self._limits().max_cache_size) - coming
        for digest in self.cached.digests():
            if digest in (keep, serving):
                continue
            if size_on_disk(*self.cached.path.glob("[!.]*")) <= room:
                return
            with contextlib.suppress(OSError):
                self.evict(digest)
                if digest not in self.installed:
                    self._state.remove(digest, ["global"])

    def _own_part(self, digest: str) -> Program | None:
        return self.installed.own_part(digest) or self.cached.own_part(digest)

    def _mapped(self, base: Base) -> Base | None:
        return self.cached.bases.get(base) or self.installed.bases.get(base)

    def _read(self, digest: str) -> Program:
        if (program := self._own_part(digest)) is not None:
            if program.base is None:
                return program
            if (base := self._mapped(program.base)) is not None:
                return with_base(program.pte, program.ptd, base)
        raise ProgramError(f"The program {digest[:12]} or its base is missing or damaged.")

    def _files(self, digest: str) -> list[Path]:
        """All that `find` may read for a program."""
        bases = (sorted(folder.path.glob("*.base")) for folder in self.folders)
        return [*self.cached.paths(digest), *self.installed.paths(digest), *chain(*bases)]

    def _count_as_read(self, digest: str) -> None:
        files = self._files(digest)
        _last_read[files[0]] = _stamps(files), digest
