"""A device's log of its last rounds. docs/formats.md gives the format."""

import json
import logging
import math
import os
import time
from pathlib import Path
from typing import Annotated, Any

import pydantic

from fedet.errors import FedetError, StateError
from fedet.storage import write_atomic

_VERSION = 1
_LARGEST_FILE = 2**17
_LONGEST_TEXT = 300

_log = logging.getLogger("flwr")


def _rounded(value: float) -> float | None:
    return float(f"{value:.6g}") if math.isfinite(value) else None


_Figure = Annotated[float, pydantic.AfterValidator(_rounded)]
_Text = Annotated[str, pydantic.BeforeValidator(lambda value: str(value)[:_LONGEST_TEXT])]


@pydantic.dataclasses.dataclass(frozen=True)
class LoggedRound:
    """One message that a device worked on.

    Attributes:
        time: When it ended, in seconds since 1970.
        stage: `"train"` or `"evaluate"`.
        outcome: `"done"`, `"stopped"` early with its work kept, `"declined"` or `"failed"`.
        program: The program's digest, if the message got that far.
        server_round: The server's number for the round, if it gives one.
        examples: How many examples were trained on, or scored.
        loss: Their mean loss.
        steps: The optimiser's steps.
        seconds: How long the work took.
        reason: Why the outcome is not `"done"`.
    """

    time: float
    stage: str
    outcome: str = "done"
    program: _Text | None = None
    server_round: int | None = None
    examples: int | None = None
    loss: _Figure | None = None
    steps: int | None = None
    seconds: _Figure | None = None
    reason: _Text | None = None


class RoundLog:
    """One line for each message, in a file that drops its older half when it reaches 128 KiB."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(self, stage: str, **fields: Any) -> None:
        """Record a message that ends now. A log that cannot be written never fails the round."""
        entry = LoggedRound(round(time.time(), 3), stage, **fields)
        given = {key: value for key, value in vars(entry).items() if value is not None}
        line = json.dumps({"version": _VERSION, **given}, separators=(",", ":"))
        try:
            self._append(line.encode() + b"\n")
        except (OSError, FedetError) as error:
            _log.warning("The round is missing from %s: %s", self.path, error)

    def read(self) -> list[LoggedRound]:
        """The rounds, from the oldest. A line that a power cut has damaged is skipped."""
        try:
            lines = self._tail(_LARGEST_FILE).splitlines()
        except FileNotFoundError:
            return []
        except OSError as error:
            raise StateError(f"Cannot read {self.path}: {error.strerror or error}.") from error
        return [entry for line in lines if (entry := self._parse(line)) is not None]

    def _append(self, line: bytes) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a+b") as file:
            if (size := file.tell()) + len(line) < _LARGEST_FILE:
                file.seek(max(size - 1, 0))
                file.write(line if file.read(1) in (b"", b"\n") else b"\n" + line)
                return
        kept = self._tail(_LARGEST_FILE // 2).splitlines()[1:]
        write_atomic(self.path, *(each + b"\n" for each in kept), line)

    def _tail(self, size: int) -> bytes:
        with self.path.open("rb") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
            return file.read(size)

    def _parse(self, line: bytes) -> LoggedRound | None:
        try:
            fields = json.loads(line)
            if fields["version"] > _VERSION:
                raise StateError(
                    f"{self.path} has a round of version {fields['version']}, and this fedet "
                    f"reads up to version {_VERSION}. Upgrade fedet."
                )
            return LoggedRound(**fields)
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
