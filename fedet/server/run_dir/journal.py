"""The part of a checkpoint that grows: the rounds' records, and the simulated clients' states.

A save adds what is new and overwrites nothing. It counts only once the checkpoint's own file names
it with a `Mark`, so a kill at any moment leaves the save before it whole.
"""

import contextlib
import hashlib
import itertools
import json
import sqlite3
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import ConfigError, FedetError
from fedet.server.history import RoundRecord
from fedet.server.nodes import NodeStates
from fedet.server.run_dir.packing import pack, unpack

_TABLES = (
    "saves (save INTEGER PRIMARY KEY, digest TEXT, records BLOB)",
    "states (node INTEGER, save INTEGER, part INTEGER, data BLOB, PRIMARY KEY (node, save, part))",
)
_PART = 2**26  # SQLite holds at most 10⁹ bytes in a value.


class Mark(NamedTuple):
    """Names a save.

    Attributes:
        digest: Of all the records up to it.
        states: The XOR of the digests of the clients' states.
    """

    save: int = 0
    digest: str = ""
    states: int = 0


class Journal:
    """The SQLite file beside a checkpoint. It is open only during a call."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "checkpoint.sqlite"
        self._mark = Mark()
        self._digests: dict[int, int] = {}  # Of each client's saved state.
        self._outdated: set[int] = set()  # The clients that have more than one.

    def clear(self) -> None:
        """Remove what a run left that never got as far as a checkpoint."""
        for path in (self._path.with_name(f"{self._path.name}-journal"), self._path):
            path.unlink(missing_ok=True)

    def add(self, records: Sequence[RoundRecord], states: NodeStates | None) -> Mark:
        """Save new or completed `records`, and the states that have changed."""
        before, data, digests = self._mark, _encode(records), {}
        save, digest = before.save + 1, _chained(before.digest, data)
        with self._transaction() as db:
            for table in _TABLES:
                db.execute(f"CREATE TABLE IF NOT EXISTS {table}")
            last = db.execute("SELECT digest FROM saves ORDER BY save DESC LIMIT 1").fetchone()
            if (last[0] if last else "") != before.digest:
                raise ConfigError(
                    f"Something else has changed {self._path} during the run, perhaps another "
                    "run. Give each its own run_dir."
                )
            db.execute("INSERT INTO saves VALUES (?, ?, ?)", (save, digest, data))
            for node, state in () if states is None else states.unsaved():
                digests[node], view = _digest_of(node, state), memoryview(state)
                parts = enumerate(view[at : at + _PART] for at in range(0, len(view) or 1, _PART))
                rows = ((node, save, *part) for part in parts)
                db.executemany("INSERT INTO states VALUES (?, ?, ?, ?)", rows)
        self._mark = Mark(save, digest, self._with_digests(digests))
        if states is not None:
            states.mark_saved()
        return self._mark

    def prune(self) -> None:
        """Free the states that newer ones replace. The checkpoint must name the last save."""
        if self._outdated:
            with self._transaction() as db:
                db.executemany(
                    "DELETE FROM states WHERE node = ?1 "
                    "AND save < (SELECT max(save) FROM states WHERE node = ?1)",
                    ((node,) for node in self._outdated),
                )
            self._outdated.clear()

    def restore(self, mark: Mark, states: NodeStates | None) -> list[RoundRecord]:
        """Go back to `mark`. Fills `states`, and returns the history."""
        if not self._path.is_file():
            raise self._damaged("it is missing")
        with self._transaction() as db:
            history = self._records(db, mark)
            if states is not None:
                self._load_states(db, mark, states)
            for table in ("saves", "states"):
                db.execute(f"DELETE FROM {table} WHERE save > ?", (mark.save,))
        self._mark = mark
        self.prune()
        return history

    def _records(self, db: sqlite3.Connection, mark: Mark) -> list[RoundRecord]:
        digest = ""
        records: dict[int, RoundRecord] = {}
        query = "SELECT digest, records FROM saves WHERE save <= ? ORDER BY save"
        for stated, data in db.execute(query, (mark.save,)):
            if not isinstance(data, bytes) or (digest := _chained(digest, data)) != stated:
                raise self._damaged("a checksum does not match")
            records.update((record.round, record) for record in _decode(data))
        if digest != mark.digest:
            raise self._damaged("it holds other rounds")
        return list(records.values())

    def _load_states(self, db: sqlite3.Connection, mark: Mark, states: NodeStates) -> None:
        query = "SELECT node, save, CAST(data AS BLOB) FROM states WHERE save <= ?"
        rows = db.execute(f"{query} ORDER BY node, save, part", (mark.save,))
        for (node, _), parts in itertools.groupby(rows, key=lambda row: row[:2]):
            states[node] = state = b"".join(data or b"" for *_, data in parts)
            self._mark = self._mark._replace(
                states=self._with_digests({node: _digest_of(node, state)})
            )
        if self._mark.states != mark.states:
            raise self._damaged("it holds other states of the clients")
        states.mark_saved()

    def _with_digests(self, digests: dict[int, int]) -> int:
        """Note some clients' new states. Returns the XOR for all clients."""
        total = self._mark.states
        for node, digest in digests.items():
            if node in self._digests:
                self._outdated.add(node)
            total ^= self._digests.get(node, 0) ^ digest
            self._digests[node] = digest
        return total

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with contextlib.closing(sqlite3.connect(self._path, timeout=60)) as db, db:
                db.execute("PRAGMA secure_delete = OFF")  # Freeing a state then writes nothing.
                # The commit must be on the disk before the checkpoint that names it.
                db.execute("PRAGMA synchronous = EXTRA")
                db.execute("BEGIN IMMEDIATE")
                yield db
        except sqlite3.DatabaseError as error:
            is_content = error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_ERROR
            if is_content or not isinstance(error, sqlite3.OperationalError):
                raise self._damaged(str(error)) from error
            raise FedetError(
                f"Cannot write {self._path}: {error}. The last checkpoint is untouched; free some "
                "space, and resume."
            ) from error

    def _damaged(self, cause: str) -> FedetError:
        return FedetError(
            f"{self._path} is damaged or is not the one that belongs to the checkpoint beside it: "
            f"{cause}. Restore the whole folder from a copy, or start afresh in another."
        )


def _chained(digest: str, data: bytes) -> str:
    return hashlib.sha256(digest.encode() + data).hexdigest()


def _digest_of(node: int, state: bytes) -> int:
    digest = hashlib.sha256(f"{node}:".encode())
    digest.update(state)
    return int.from_bytes(digest.digest()[:16])


def _encode(records: Sequence[RoundRecord]) -> bytes:
    """Unlike the lines of the history, this keeps every value exactly."""
    tensors: Tensors = {}
    fields = [
        record.to_dict() | {"strategy_metrics": pack(record.strategy_metrics, tensors)}
        for record in records
    ]
    arrays = {name: [a.dtype.str, a.shape, a.tobytes().hex()] for name, a in tensors.items()}
    text = json.dumps({"records": fields, "arrays": arrays}, default=np.generic.item)
    return zlib.compress(text.encode(), 1)


def _decode(data: bytes) -> Iterator[RoundRecord]:
    saved = json.loads(zlib.decompress(data))
    tensors = {
        name: np.frombuffer(bytearray.fromhex(digits), dtype).reshape(shape)
        for name, (dtype, shape, digits) in saved["arrays"].items()
    }
    for fields in saved["records"]:
        metrics = unpack(fields["strategy_metrics"], tensors)
        yield RoundRecord.from_dict(fields | {"strategy_metrics": metrics})
