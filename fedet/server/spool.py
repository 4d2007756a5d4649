"""What would not fit in memory for many nodes, in a temporary file that no kill leaves behind."""

import contextlib
import pickle
import tempfile
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, MutableMapping, Sequence
from typing import IO, NamedTuple

from fedet.errors import FedetError
from fedet.server.history import Failure
from fedet.wire.codes import LOST, Refusal
from fedet.wire.protocol import Reply

# How many replies may wait in memory, or how many bytes of small ones.
_WAITING, _WAITING_BYTES = 3, 1 << 24


class _Place(NamedTuple):
    offset: int
    room: int
    size: int


class Spool(MutableMapping[int, bytes]):
    """Bytes by node. They go to the disk once there are more than `in_memory`.

    Attributes:
        size: The bytes of the file.
    """

    def __init__(self, in_memory: int = 1) -> None:
        self._file = tempfile.SpooledTemporaryFile(in_memory, prefix="fedet-")  # noqa: SIM115
        weakref.finalize(self, _discard, self._file)
        self._places: dict[int, _Place] = {}
        self.size = 0

    def __getitem__(self, node: int) -> bytes:
        place = self._places[node]
        self._file.seek(place.offset)
        return self._file.read(place.size)

    def __setitem__(self, node: int, data: bytes) -> None:
        place = self._places.get(node, _Place(0, 0, 0))
        if len(data) > place.room:
            # With room to spare, a value that keeps growing wastes no more than its own size.
            place = _Place(self.size, max(len(data), 2 * place.room), 0)
            self.size += place.room
        try:
            self._file.seek(place.offset)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise FedetError(
                f"Cannot keep the clients' tensors in {tempfile.gettempdir()}: {error.strerror}. "
                "Set TMPDIR to a folder on a disk with more room."
            ) from error
        self._places[node] = place._replace(size=len(data))

    def __delitem__(self, node: int) -> None:
        del self._places[node]
        self.size *= bool(self._places)

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._places))

    def __len__(self) -> int:
        return len(self._places)


class Waiting:
    """Replies that the server has yet to read. All but a few wait on the disk."""

    def __init__(self) -> None:
        self._replies: dict[int, Reply | Refusal | None] = {}  # In the order in which they came.
        self._spool, self._bytes = Spool(), 0

    def __len__(self) -> int:
        return len(self._replies)

    def __contains__(self, node: int) -> bool:
        return node in self._replies

    def first(self) -> int:
        return next(iter(self._replies))

    def put(self, node: int, reply: Reply | Refusal) -> None:
        size, in_memory = _size(reply), len(self._replies) - len(self._spool)
        if size and in_memory >= _WAITING and self._bytes + size > _WAITING_BYTES:
            self._spool[node], self._replies[node] = pickle.dumps(reply, protocol=5), None
        else:
            self._replies[node], self._bytes = reply, self._bytes + size

    def take(self, node: int) -> Reply | Refusal:
        if (reply := self._replies.pop(node)) is None:
            return pickle.loads(self._spool.pop(node))  # type: ignore[no-any-return]
        self._bytes -= _size(reply)
        return reply


def in_order(arrivals: Iterable[Reply | Failure], clients: Sequence[int]) -> Iterator[Reply]:
    """The replies among `arrivals` in the order of `clients`, each as soon as it is its turn.

    A sum's rounding depends on its order, and that must not depend on who replied first. Behind a
    slow client, the others are `Waiting`.
    """
    early, turns = Waiting(), deque(clients)
    for arrival in arrivals:
        reply = arrival if isinstance(arrival, Reply) else LOST
        if arrival.client != turns[0]:
            early.put(arrival.client, reply)
            continue
        while True:
            if isinstance(reply, Reply):
                yield reply
            turns.popleft()
            if not turns or turns[0] not in early:
                break
            reply = early.take(turns[0])


def _size(reply: Reply | Refusal) -> int:
    """Its arrays may be larger than its message, once they have been screened."""
    if isinstance(reply, Refusal):
        return 0
    return max(reply.size, sum(getattr(array, "nbytes", 0) for array in reply.arrays.values()))


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # On a full disk, closing tries the failed write again.
        file.close()
