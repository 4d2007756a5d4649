"""The time of a simulated client, which passes as it trains on examples."""

from typing import Any

import numpy as np

from fedet.data.source import Source, Wrapper


class SimulatedClock:
    """Tells the time by the examples that were read, at `speed` of them a second."""

    def __init__(self, speed: float) -> None:
        self._speed = speed
        self.examples = 0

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
