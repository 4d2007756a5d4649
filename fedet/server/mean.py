"""A weighted mean that takes one update at a time, and the order that makes it repeatable."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import FedetError
from fedet.server.history import Failure
from fedet.server.screening import Update

# How many updates may wait for their turn in memory.
_WAITING = 3
_BLOCK = 1 << 16


class Mean:
    """Sums in float64, in which no finite update can overflow and none drowns another."""

    def __init__(self) -> None:
        self._sums: Tensors = {}
        self.weight = 0.0

    def add(self, tensors: Tensors, weight: float) -> None:
        for name, array in tensors.items():
            if name not in self._sums:
                self._sums[name] = np.zeros(array.shape)
            total, values = self._sums[name].reshape(-1), array.reshape(-1)
            for start in range(0, values.size, _BLOCK):  # A block's product stays in the cache.
                block = slice(start, start + _BLOCK)
                total[block] += np.multiply(values[block], weight, dtype=np.float64)
        self.weight += weight

    def result(self) -> Tensors:
        return {name: (sum_ / self.weight).astype(np.float32) for name, sum_ in self._sums.items()}


def in_order(arrivals: Iterable[Update | Failure], clients: Sequence[int]) -> Iterator[Update]:
    """The updates among `arrivals` in the order of `clients`, each as soon as it is its turn.

    A sum's rounding depends on its order, and that must not depend on who replied first. Behind a
    slow client, all but a few updates wait in a temporary file.
    """
    early: dict[int, Update | Failure] = {}
    turn = 0
    with _Spool() as spool:
        for arrival in arrivals:
            early[arrival.client] = arrival
            if arrival.client != clients[turn] and isinstance(arrival, Update):
                early[arrival.client] = spool.put(arrival)
            while turn < len(clients) and clients[turn] in early:
                if isinstance(due := early.pop(clients[turn]), Update):
                    yield spool.take(due)
                turn += 1


class _Spool:
    """Holds the arrays of updates: a few where they are, and the others in a file."""

    def __init__(self) -> None:
        self._in_memory: set[int] = set()
        self._offsets: dict[int, int] = {}
        self._end = 0

    def __enter__(self) -> "_Spool":
        self._file = tempfile.TemporaryFile(prefix="fedet-")
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def put(self, update: Update) -> Update:
        if len(self._in_memory) < _WAITING:
            self._in_memory.add(update.client)
            return update
        self._offsets[update.client] = self._file.seek(self._end if self._offsets else 0)
        try:
            self._file.writelines(np.ascontiguousarray(a).data for a in update.after.values())
            self._file.flush()
        except OSError as error:
            raise FedetError(
                f"Cannot keep an early update in {tempfile.gettempdir()}: {error.strerror}. Free "
                "some space, or set TMPDIR."
            ) from error
        self._end = self._file.tell()
        outline = {n: np.broadcast_to(np.float32(0), a.shape) for n, a in update.after.items()}
        return replace(update, after=outline)

    def take(self, update: Update) -> Update:
        self._in_memory.discard(update.client)
        if update.client not in self._offsets:
            return update
        self._file.seek(self._offsets.pop(update.client))
        after = {name: np.empty(array.shape, np.float32) for name, array in update.after.items()}
        for array in after.values():
            self._file.readinto(array.data)
        return replace(update, after=after)
