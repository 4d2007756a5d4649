"""Folders of bases, each file named after its digest. A base may arrive a piece at a time."""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

from fedet.errors import DeclinedError, FedetError, ProgramError
from fedet.program.base import Base, MappedBase, base_path, note_of
from fedet.storage import size_on_disk, write_pieces

_NAME = "[0-9a-f]" * 64


class BaseFolder:
    """The bases in one folder. One that is still downloading ends in .part, not .base."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def digests(self) -> set[str]:
        """The bases here, whole or not."""
        patterns = f"{_NAME}.base", f"{_NAME}.part"
        return {path.stem for pattern in patterns for path in self.path.glob(pattern)}

    def whole(self, digest: str) -> Path:
        return base_path(self.path, digest)

    def partial(self, digest: str) -> Path:
        return self.whole(digest).with_suffix(".part")

    def size(self, digest: str) -> int:
        """The bytes that are here of a base."""
        return size_on_disk(self.whole(digest), self.partial(digest))

    def get(self, base: Base) -> Base | None:
        """The copy here, or None if it is absent or damaged. An unreadable one is an error."""
        try:
            return MappedBase(self.whole(base.digest), base.digest, 0, base.size, trailer=None)
        except ProgramError as error:
            if isinstance(error.__cause__, FileNotFoundError | NotADirectoryError | None):
                return None
            raise

    def is_sound(self, digest: str) -> bool:
        """Whether the file has its digest. This reads all of it, even if it was verified before."""
        with contextlib.suppress(OSError), self.whole(digest).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() == digest
        return False

    def put(self, base: Base) -> None:
        if not self.is_sound(base.digest):
            write_pieces(self.whole(base.digest), base.pieces())
        with contextlib.suppress(OSError):
            self.partial(base.digest).unlink()
        self.get(base)  # This notes that it is verified, for readers who cannot write here.

    def begin(self, base: Base) -> None:
        """Start a download, unless one is under way. Any damaged copy is removed."""
        if not (partial := self.partial(base.digest)).exists():
            try:
                self.remove(base.digest)
                partial.touch()
            except OSError as error:
                raise _cannot_write(partial, error) from error

    def append(self, base: Base, start: int, data: bytes | memoryview) -> int:
        """Add the piece at `start`, if it is the next. Returns the bytes that are then here.

        With the last piece the base is verified. If it proves damaged, none of it stays.
        """
        partial = self.partial(base.digest)
        try:
            with partial.open("ab") as file:
                self._require_space(base.size - file.tell())
                if start == file.tell():
                    file.write(data[: max(base.size - start, 0)])
                    file.flush()
                    os.fsync(file.fileno())
                if file.tell() < base.size:
                    return file.tell()
            partial.replace(self.whole(base.digest))
            if self.get(base) is not None:
                return base.size
            self.remove(base.digest)
        except OSError as error:
            raise _cannot_write(partial, error) from error
        return 0

    def remove(self, digest: str) -> None:
        for path in (self.whole(digest), note_of(self.whole(digest)), self.partial(digest)):
            path.unlink(missing_ok=True)

    def _require_space(self, size: int) -> None:
        if size > (free := shutil.disk_usage(self.path).free):
            raise DeclinedError(
                f"The program's base needs {size:,} more bytes, and {self.path} has {free:,} "
                "free. Free some space."
            )


def _cannot_write(path: Path, error: OSError) -> FedetError:
    return FedetError(
        f"Cannot write {path}: {error.strerror or error}. Free some space, or give the folder to "
        "the node's user. The download then goes on from where it is."
    )
