"""A weighted mean that takes one update at a time, and the order that makes it repeatable."""

import contextlib
import functools
import math
import mmap
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import IO

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import FedetError
from fedet.server.history import Failure
from fedet.server.reply import Update
from fedet.wire.arrays import Shape

# How many updates may wait for their turn in memory.
_WAITING = 3
_BLOCK = 1 << 16


class Mean:
    """Sums in float64, in which no finite update can overflow and none drowns another."""

    def __init__(self) -> None:
        self.sums: Tensors = {}
        self.weight = 0.0

    def add(self, tensors: Tensors, weight: float) -> None:
        for name, array in tensors.items():
            if name not in self.sums:
                self.sums[name] = np.zeros(array.shape)
            total = self.sums[name]
            if array.size <= _BLOCK:
                total += np.multiply(array, weight, dtype=np.float64)
                continue
            total, values = total.reshape(-1), array.reshape(-1)
            for start in range(0, values.size, _BLOCK):  # A block's product stays in the cache.
                block = slice(start, start + _BLOCK)
                total[block] += np.multiply(values[block], weight, dtype=np.float64)
        self.weight += weight

    def add_sums(self, sums: Tensors, weight: float) -> None:
        """Add tensors that are weighted already. This mean may keep them and write to them."""
        for name, array in sums.items():
            if name in self.sums:
                self.sums[name] += array
            else:
                self.sums[name] = array if array.flags.writeable else array.copy()
        self.weight += weight

    def result(self, dtype: type = np.float32) -> Tensors:
        sums = self.sums.items()
        return {name: (sum_ / self.weight).astype(dtype, copy=False) for name, sum_ in sums}


class GroupedMean:
    """The mean of updates that come in order: each group is summed, and then the groups are.

    Args:
        groups: The group of each client. Those that it leaves out form one.
    """

    def __init__(self, groups: Mapping[int, int]) -> None:
        self._groups, self._current = groups, 0
        self._total, self._group = Mean(), Mean()

    def add(self, update: Update, weight: float) -> None:
        if (group := self._groups.get(update.client, 0)) != self._current:
            self._current = group
            self._close_group()
        (self._group.add_sums if update.is_summed else self._group.add)(update.after, weight)

    def result(self) -> Tensors:
        self._close_group()
        return self._total.result(np.float64)

    def _close_group(self) -> None:
        self._total.add_sums(self._group.sums, self._group.weight)
        self._group = Mean()


def in_order(arrivals: Iterable[Update | Failure], clients: Sequence[int]) -> Iterator[Update]:
    """The updates among `arrivals` in the order of `clients`, each as soon as it is its turn.

    A sum's rounding depends on its order, and that must not depend on who replied first. Behind a
    slow client, all but a few updates wait in a temporary file.
    """
    early: dict[int, Update | Failure] = {}
    in_memory: set[int] = set()
    spool, turn = Spool(), 0
    for arrival in arrivals:
        if isinstance(arrival, Update) and arrival.after and arrival.client != clients[turn]:
            if len(in_memory) < _WAITING:
                in_memory.add(arrival.client)
            else:
                spool.put(arrival.client, arrival.after)
                arrival = replace(arrival, after={})
        early[arrival.client] = arrival
        while turn < len(clients) and clients[turn] in early:
            if isinstance(due := early.pop(clients[turn]), Update):
                in_memory.discard(due.client)
                yield replace(due, after=spool.take(due.client)) if due.client in spool else due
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
