"""Simulated time. All clients work at once, and each says in its reply how long it took."""

from typing import Any

from flwr.app import Message, MetricRecord

_RECORD = "fedet-elapsed"


def stamp(reply: Message, seconds: float) -> None:
    if reply.has_content():
        reply.content[_RECORD] = MetricRecord({"seconds": seconds})


class Clock:
    def __init__(self) -> None:
        self._seconds = 0.0

    def advance(self, seconds: float) -> None:
        self._seconds += seconds

    def lap(self) -> float:
        """The seconds since the last lap."""
        seconds, self._seconds = self._seconds, 0.0
        return seconds


def unstamp(reply: Message) -> float:
    record: Any = reply.content.pop(_RECORD, None) if reply.has_content() else None
    return 0 if record is None else record["seconds"]
