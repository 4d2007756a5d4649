"""A device's log of its last rounds. docs/formats.md gives the format."""

import dataclasses
import json
import logging
import math
import os
import time
from pathlib import Path
from typing import Any

from fedet.errors import FedetError, StateError
from fedet.storage import write_atomic

_VERSION = 1
_LARGEST_FILE = 2**17
_LONGEST_TEXT = 300

_log = logging.getLogger("flwr")


@dataclasses.dataclass(frozen=True)
class LoggedRound:
    """One message that a device worked on. `RoundLog.add` describes the fields."""

    time: float
    stage: str
    outcome: str
    program: str | None = None
    server_round: int | None = None
    examples: int | None = None
    loss: float | None = None
    steps: int | None = None
    seconds: float | None = None
    reason: str | None = None


_TYPES: dict[str, Any] = {field.name: field.type for field in dataclasses.fields(LoggedRound)}


class RoundLog:
    """One line for each message, in a file that drops its older half when it reaches 128 KiB."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def add(
        self,
        stage: str,
        *,
        outcome: str = "done",
        program: str | None = None,
        server_round: int | None = None,
        examples: int | None = None,
        loss: float | None = None,
        steps: int | None = None,
        seconds: float | None = None,
        reason: str | None = None,
    ) -> None:
        """Record a message that ends now. A log that cannot be written never fails the round.

        Args:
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
        entry = LoggedRound(
            round(time.time(), 3), stage, outcome, _text(program), _whole(server_round),
            _whole(examples), _real(loss), _whole(steps), _real(seconds), _text(reason),
        )  # fmt: skip
        fields = {key: value for key, value in vars(entry).items() if value is not None}
        line = json.dumps({"version": _VERSION, **fields}, separators=(",", ":"))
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
            entry = LoggedRound(**{key: fields[key] for key in _TYPES if key in fields})
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        is_sound = all(isinstance(value, _TYPES[key]) for key, value in vars(entry).items())
        return entry if is_sound else None


def _text(value: str | None) -> str | None:
    return None if value is None else str(value)[:_LONGEST_TEXT]


def _whole(value: int | None) -> int | None:
    return None if value is None else int(value)


def _real(value: float | None) -> float | None:
    return float(f"{value:.6g}") if value is not None and math.isfinite(value) else None
