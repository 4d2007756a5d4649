"""Keeps a second run out of a folder."""

import os
import tempfile
import weakref
from pathlib import Path

from fedet.errors import ConfigError


class FolderLock:
    """The kernel's lock on a writable folder. It is no file, so it ends with the process."""

    def __init__(self, folder: Path) -> None:
        import fcntl  # Windows has none, and only a run with a folder needs it.

        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            descriptor = os.open(folder, os.O_RDONLY)
        except OSError as error:
            raise ConfigError(
                f"Cannot write in the run_dir {folder}: {error.strerror}. Name a writable folder."
            ) from error
        self.release = weakref.finalize(self, os.close, descriptor)
        _held.add(self)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.release()
            raise ConfigError(
                f"Another run is using the run_dir {folder}. Wait for it to end, or name another."
            ) from None
        except OSError:
            pass  # Some network file systems have no locks. The journal still refuses to mix runs.


_held: weakref.WeakSet[FolderLock] = weakref.WeakSet()


def _close_copies() -> None:
    """A forked child, such as a data loader's, would hold the lock after its parent was killed."""
    for lock in _held:
        lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_copies)
