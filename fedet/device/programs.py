"""Folders of programs, each file named after its digest."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from fedet.checks import is_digest
from fedet.device.bases import BaseFolder
from fedet.errors import ProgramError
from fedet.program import Program
from fedet.program.base import AbsentBase, Base, BaseSpec
from fedet.program.file import with_base
from fedet.program.headers import read_ptd, read_pte
from fedet.runtime import cache
from fedet.storage import size_on_disk, write_atomic

_SUFFIXES = (".pte", ".ptd")
_LONGEST_WRITE = 3600  # Seconds, after which a temporary file counts as abandoned.
_last_read: dict[Path, tuple[list[object], str]] = {}
_base_specs: dict[str, BaseSpec | None] = {}  # By the digest of each program that was verified.


def checked_digest(value: object) -> str:
    """`value`, if it is a digest. Nothing else from the network becomes part of a path."""
    if not is_digest(value):
        raise ProgramError(
            f"{value!r:.80} is not a program's digest, which has 64 hexadecimal digits. "
            "Use Program.digest."
        )
    return str(value)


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
    program = Program(pte, ptd, lambda spec, _: AbsentBase(spec))
    _base_specs[digest] = base_spec(program)
    return program


def base_spec(program: Program) -> BaseSpec | None:
    return program.manifest.base if program.base else None


def read_once(files: Sequence[Path], read: Callable[[], Program]) -> Program:
    """`read()`, unless `files` are unchanged and their program is still loaded."""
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
    """The programs in one folder. Each base is a file of its own, which its programs share.

    Args:
        others: The bases of another folder, which need no copy here.
    """

    def __init__(self, path: Path, others: BaseFolder | None = None) -> None:
        self.path, self.bases, self._others = path, BaseFolder(path), others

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
        """The program, or None if it or its base is absent or damaged."""
        try:
            return read_once(self._files(digest), lambda: self._with_base(self._read(digest)))
        except (OSError, ProgramError):
            return None

    def own_part(self, digest: str) -> Program | None:
        """The program without its base, or None if it is absent or damaged."""
        try:
            return self._read(digest)
        except (OSError, ProgramError):
            return None

    def base_of(self, digest: str) -> BaseSpec | None:
        """The base that a program needs, if any."""
        if digest not in _base_specs:
            self.own_part(digest)
        return _base_specs.get(digest)

    def base_users(self) -> dict[str, list[str]]:
        """For each base in this folder, the programs here that need it."""
        users: dict[str, list[str]] = {base: [] for base in sorted(self.bases.digests())}
        for digest in self.digests() if users else ():
            if (spec := self.base_of(digest)) and spec.digest in users:
                users[spec.digest].append(digest)
        return users

    def find_base(self, spec: BaseSpec) -> Base | None:
        return self.bases.get(spec) or (self._others.get(spec) if self._others else None)

    def put(self, program: Program) -> None:
        """Write a program, and its base unless that is absent or is here already."""
        pte, ptd = self.paths(program.digest)
        spec = _base_specs[program.digest] = base_spec(program)
        base = None if isinstance(program.base, AbsentBase) else program.base
        if spec and base and not (self._others and self._others.get(spec)):
            self.bases.put(base, spec)
        if program.ptd is None:
            with contextlib.suppress(OSError):  # An old .ptd would count towards the digest.
                ptd.unlink()
        else:
            write_atomic(ptd, program.ptd)
        write_atomic(pte, program.pte)
        if spec is None:
            _last_read[pte] = _stamp([pte, ptd]), program.digest

    def remove(self, digest: str) -> None:
        for path in self.paths(digest):
            path.unlink(missing_ok=True)

    def touch(self, digest: str) -> None:
        """Mark a program as just used, without making `read_once` read it again."""
        files = self._files(digest)
        is_as_read = _last_read.get(files[0]) == (_stamp(files), digest)
        with contextlib.suppress(OSError):
            os.utime(files[0])
        if is_as_read:
            _last_read[files[0]] = _stamp(files), digest

    def trim(self, room: int, keep: Collection[str | None]) -> list[str]:
        """Remove the least recently used programs until the rest fit, and say which.

        A base counts once, at its full size even while it arrives, and goes with its last program.
        """
        for path in self.path.glob(".*.tmp"):  # What a killed download left.
            with contextlib.suppress(OSError):
                if time.time() - path.stat().st_mtime > _LONGEST_WRITE:
                    path.unlink()
        sizes = {digest: size_on_disk(*self.paths(digest)) for digest in self.digests()}
        specs = {d: self.base_of(d) for users in self.base_users().values() for d in users}

        def total() -> int:
            bases = {spec.digest: spec.size for d, spec in specs.items() if spec and d in sizes}
            return sum(sizes.values()) + sum(bases.values())

        removed = []
        for digest in list(sizes):
            if digest not in keep and total() > room:
                with contextlib.suppress(OSError):
                    self.remove(digest)
                    del sizes[digest]
                    removed.append(digest)
        with contextlib.suppress(OSError):
            self.remove_unused_bases()
        return removed

    def remove_unused_bases(self) -> None:
        for base, users in self.base_users().items():
            if not users:
                self.bases.remove(base)

    def _read(self, digest: str) -> Program:
        pte, ptd = self.paths(digest)
        return verified(digest, read_pte(pte), read_ptd(ptd) if ptd.exists() else None)

    def _with_base(self, program: Program) -> Program:
        if (spec := base_spec(program)) is None:
            return program
        if (base := self.find_base(spec)) is None:
            raise ProgramError(f"The base {spec.digest[:12]} is missing or damaged.")
        return with_base(program.pte, program.ptd, base)

    def _files(self, digest: str) -> list[Path]:
        """All that `get` may read for a program."""
        folders = [folder for folder in (self.bases, self._others) if folder and folder.digests()]
        spec = self.base_of(digest) if folders else None
        return [*self.paths(digest), *(folder.whole(spec.digest) for folder in folders if spec)]

    def paths(self, digest: str) -> list[Path]:
        """Where a program's .pte and .ptd belong."""
        return [self.path / (checked_digest(digest) + suffix) for suffix in _SUFFIXES]
