"""The time of a simulated client, which passes as it trains on examples."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from fedet.data.source import Source, Wrapper

_running: ContextVar["SimulatedClock | None"] = ContextVar("clock", default=None)


class SimulatedClock:
    """Tells the time by the examples that were read, at `speed` of them a second."""

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self.examples = 0

    @staticmethod
    def current() -> "SimulatedClock | None":
        return _running.get()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Make this the clock of each client that trains in the block."""
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)

    def seconds(self) -> float:
        return self.examples / self._speed

    def counting(self, source: Source) -> Source:
        return _Counted(source, self)


class _Counted(Wrapper):
    def __init__(self, source: Source, clock: SimulatedClock) -> None:
        super().__init__(source)
        self._clock = clock

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        self._clock.examples += len(indices)
        return self.source.take(indices)

    def may_read_ahead(self) -> bool:
        return False
