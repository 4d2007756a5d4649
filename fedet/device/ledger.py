"""The privacy that a device's data has spent. docs/formats.md gives the format."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import filelock
import numpy as np

from fedet.accounting import Ledger, Release
from fedet.aliases import Tensors
from fedet.errors import FedetError, StateError
from fedet.storage import read_tensors, write_tensors

_KIND = "privacy ledger"
_VERSION = 1


class LedgerFile:
    """One ledger for all of a device's runs and programs."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> Ledger:
        """Only an absent file means that nothing is spent. A damaged one raises."""
        try:
            return from_tensors(read_tensors(self.path, kind=_KIND, version=_VERSION)[0])
        except FedetError as error:
            if isinstance(error.__cause__, FileNotFoundError) and not self.path.is_symlink():
                return Ledger()
            raise StateError(
                f"The privacy spent is unknown, so this device sends nothing under DP. {error}"
            ) from error

    def write(self, ledger: Ledger) -> None:
        """Returns when the ledger is on the disk."""
        write_tensors(self.path.resolve(), to_tensors(ledger), kind=_KIND, version=_VERSION)

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other processes out between a `read` and a `write`, so that none loses an entry."""
        try:
            held = filelock.FileLock(self.path.resolve().with_suffix(".lock")).acquire()
        except OSError as error:
            raise StateError(
                f"Cannot write beside {self.path}: {error.strerror or error}. Give the folder and "
                "its files to the node's user."
            ) from error
        with held:
            yield


def to_tensors(ledger: Ledger) -> Tensors:
    rows = [[*release, count] for release, count in ledger.counts]
    return {"releases": np.array(rows, np.float64).reshape(-1, 3)}


def from_tensors(tensors: Tensors) -> Ledger:
    rows = tensors.get("releases", np.empty(0))
    if rows.shape[1:] != (3,) or not (np.isfinite(rows).all() and (rows >= 0).all()):
        raise StateError("The privacy ledger has no table of releases.")
    counts = Counter[Release]()
    for noise, rate, count in rows.tolist():
        counts[Release(noise, rate)] += int(count)
    return Ledger(counts)
