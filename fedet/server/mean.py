"""A weighted mean that takes one update at a time, and the order that makes it repeatable."""

import contextlib
import functools
import math
import mmap
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import FedetError
from fedet.server.history import Failure
from fedet.wire.protocol import Reply
from fedet.wire.tensors import Shape

# How many updates may wait for their turn in memory, or how many bytes of small ones.
_WAITING, _WAITING_BYTES = 3, 1 << 20
_BLOCK = 1 << 16


class Mean:
    """Sums in float64, in which no finite update can overflow and none drowns another.

    Each tensor's mean is over the updates that have it.
    """

    def __init__(self) -> None:
        self._sums: Tensors = {}
        self._weights: dict[str, float] = {}
        self.weight = 0.0

    def add(self, tensors: Tensors, weight: float) -> None:
        for name, array in tensors.items():
            if name not in self._sums:
                self._sums[name], self._weights[name] = np.zeros(array.shape), 0
            total, values = self._sums[name].reshape(-1), array.reshape(-1)
            for start in range(0, values.size, _BLOCK):  # A block's product stays in the cache.
                block = slice(start, start + _BLOCK)
                total[block] += np.multiply(values[block], weight, dtype=np.float64)
            self._weights[name] += weight
        self.weight += weight

    def result(self) -> Tensors:
        return {name: total / self._weights[name] for name, total in self._sums.items()}


def in_order(arrivals: Iterable[Reply | Failure], clients: Sequence[int]) -> Iterator[Reply]:
    """The replies among `arrivals` in the order of `clients`, each as soon as it is its turn.

    A sum's rounding depends on its order, and that must not depend on who replied first. Behind a
    slow client, all but a few updates wait in a temporary file.
    """
    early: dict[int, Reply | Failure] = {}
    in_memory: set[int] = set()
    spool, turn = Spool(), 0
    for arrival in arrivals:
        if isinstance(arrival, Reply) and arrival.arrays and arrival.client != clients[turn]:
            size = sum(array.nbytes for array in arrival.arrays.values())
            if len(in_memory) < _WAITING or len(in_memory) * size < _WAITING_BYTES:
                in_memory.add(arrival.client)
            else:
                spool.put(arrival.client, arrival.arrays)
                arrival.arrays = {}
        early[arrival.client] = arrival
        while turn < len(clients) and clients[turn] in early:
            if isinstance(due := early.pop(clients[turn]), Reply):
                in_memory.discard(due.client)
                if due.client in spool:
                    due.arrays = spool.take(due.client)
                yield due
            turn += 1


class Spool:
    """Clients' arrays, in a temporary file that goes when this does."""

    def __init__(self) -> None:
        self._places: dict[int, tuple[int, dict[str, tuple[Shape, np.dtype]]]] = {}
        self._end = 0

    def __contains__(self, client: int) -> bool:
        return client in self._places

    @functools.cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile(prefix="fedet-")  # noqa: SIM115
        weakref.finalize(self, _discard, file)
        return file

    def put(self, client: int, tensors: Tensors) -> None:
        try:
            start = self._file.seek(self._end if self._places else 0)
            self._file.writelines(np.ascontiguousarray(array).data for array in tensors.values())
            self._file.flush()
        except OSError as error:
            raise FedetError(
                f"Cannot keep an update in {tempfile.gettempdir()}: {error.strerror}. Free some "
                "space, or set TMPDIR."
            ) from error
        outline = {name: (array.shape, array.dtype) for name, array in tensors.items()}
        self._places[client], self._end = (start, outline), self._file.tell()

    def take(self, client: int) -> Tensors:
        start, outline = self._places.pop(client)
        self._file.seek(start)
        tensors = {name: np.empty(*form) for name, form in outline.items()}
        for array in tensors.values():
            self._file.readinto(array.data)  # type: ignore[attr-defined]
        return tensors

    def views(self) -> dict[int, Tensors]:
        """Each client's arrays, which take no memory until they are read."""
        if not self._places:
            return {}
        memory = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        views: dict[int, Tensors] = {}
        for client, (offset, outline) in self._places.items():
            for name, (shape, dtype) in outline.items():
                array = np.frombuffer(memory, dtype, math.prod(shape), offset)
                views.setdefault(client, {})[name] = array.reshape(shape)
                offset += array.nbytes
        return views


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # On a full disk, closing tries the failed write again.
        file.close()
