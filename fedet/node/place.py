"""The id under which a node is online, kept in a file for the process that follows a crash.

A SuperLink refuses a key that it does not know in the same words as one that is online. Only the
node can tell them apart, and it needs its id to give up the place that it left behind.
"""

import fcntl
import hashlib
import logging
import os
from pathlib import Path

from fedet.errors import ConfigError

_log = logging.getLogger("flwr")


class Place:
    """One key's place on one SuperLink. Only one process at a time can hold it."""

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
        """The id of a node that did not leave, or 0."""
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
