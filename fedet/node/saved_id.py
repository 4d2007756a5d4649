"""A node's id, saved while it is online, so that it can rejoin quickly after a crash.

After a crash the SuperLink still counts the node as online, and refuses its key with the same error
as an unknown key. The restarted node uses the saved id to take its old self offline.
"""

import fcntl
import hashlib
import logging
import os
from pathlib import Path

from fedet.errors import ConfigError

_log = logging.getLogger("flwr")


class SavedId:
    """The id of one key on one SuperLink. Only one process at a time can hold its file."""

    def __init__(self, folder: Path, address: str, public_key: bytes) -> None:
        name = hashlib.sha256(address.encode() + public_key).hexdigest()[:16]
        self._path = folder / "online" / name
        self._descriptor: int | None = None
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(
                "Another fedet node on this machine is using that key. Give each node its own."
            ) from None
        except OSError as error:
            self._warn(error)

    def read(self) -> int:
        """The id of a node that crashed while online, or 0."""
        if self._descriptor is None:
            return 0
        return int.from_bytes(os.pread(self._descriptor, 8, 0), "little")

    def write(self, node: int) -> None:
        if self._descriptor is None:
            return
        try:
            os.pwrite(self._descriptor, node.to_bytes(8, "little"), 0)
            os.fsync(self._descriptor)
        except OSError as error:
            self._warn(error)

    def _warn(self, error: OSError) -> None:
        _log.warning(
            "Cannot write %s (%s). After a crash, the node's key will be refused for a minute.",
            self._path,
            error.strerror,
        )
