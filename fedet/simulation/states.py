"""What the simulated nodes keep between messages: in memory while it is small, then on disk."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from fedet.aliases import Tensors
from fedet.server.spool import Spool

IN_MEMORY = 2**26


class States(Spool):
    """Each node's serialised state."""

    def __init__(self) -> None:
        super().__init__(IN_MEMORY)
        self._changed: set[int] = set()

    def __setitem__(self, node: int, state: bytes) -> None:
        if state != self.get(node, b""):
            super().__setitem__(node, state)
            self._changed.add(node)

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
