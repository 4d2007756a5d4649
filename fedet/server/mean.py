"""A weighted mean that takes one update at a time, and the order that makes it repeatable."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fedet.aliases import Tensors
from fedet.server.history import Failure
from fedet.server.spool import Waiting
from fedet.wire.codes import LOST
from fedet.wire.protocol import Reply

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
            total = self._sums[name]
            if array.size <= _BLOCK:
                total += np.multiply(array, weight, dtype=np.float64)
            else:  # A block's product stays in the cache.
                total, values = total.reshape(-1), array.reshape(-1)
                for block in (slice(at, at + _BLOCK) for at in range(0, array.size, _BLOCK)):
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
