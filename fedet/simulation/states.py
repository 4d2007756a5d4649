"""What the simulated nodes keep between messages: in memory while it is small, then on disk."""

import contextlib
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from fedet.aliases import Tensors
from fedet.errors import FedetError

IN_MEMORY = 2**26


class _Place(NamedTuple):
    offset: int
    room: int
    size: int


class StateFile(Mapping[int, bytes]):
    """Each node's serialised state, in a temporary file with no name, which no kill leaves behind.

    Attributes:
        size: The bytes of that file.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._places: dict[int, _Place] = {}
        self._changed: set[int] = set()
        self.size = 0

    def __getitem__(self, node: int) -> bytes:
        place = self._places[node]
        self._file.seek(place.offset)
        return self._file.read(place.size)

    def __setitem__(self, node: int, state: bytes) -> None:
        if not state and node not in self._places:
            return
        place = self._places.get(node, _Place(0, 0, 0))
        if place.size == len(state) and state == self.get(node, b""):
            return
        if len(state) > place.room:
            # With room to spare, a state that keeps growing wastes no more than its own size.
            place = _Place(self.size, max(len(state), 2 * place.room), 0)
            self.size += place.room
        with _explained():
            self._file.seek(place.offset)
            self._file.write(state)
            self._file.flush()
        self._places[node] = place._replace(size=len(state))
        self._changed.add(node)

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._places))

    def __len__(self) -> int:
        return len(self._places)

    def unsaved(self) -> Iterator[tuple[int, bytes]]:
        return ((node, self[node]) for node in sorted(self._changed))

    def mark_saved(self) -> None:
        self._changed.clear()


class ReadOnDemand(Mapping[int, Tensors]):
    """Some clients' tensors, each read when it is asked for."""

    def __init__(self, clients: Iterable[int], read: Callable[[int], Tensors]) -> None:
        self._clients, self._read = dict.fromkeys(clients), read

    def __getitem__(self, client: int) -> Tensors:
        if client not in self._clients:
            raise KeyError(client)
        return self._read(client)

    def __iter__(self) -> Iterator[int]:
        return iter(self._clients)

    def __len__(self) -> int:
        return len(self._clients)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FedetError(
            f"Cannot keep the clients' state in {tempfile.gettempdir()}: {error.strerror}. Set "
            "TMPDIR to a folder on a disk with more room."
        ) from error
