"""A run's history as JSON Lines: what was run, who took part, and each round."""

import importlib.metadata
import json
import math
import os
import platform
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from fedet._version import __version__
from fedet.aliases import Config
from fedet.errors import FedetError
from fedet.server.history import RoundRecord
from fedet.server.plan import Plan
from fedet.server.run_dir.settings import check_resumed, settings_of
from fedet.storage import fits_in_memory, write_atomic

FILE_NAME = "history.jsonl"
REBUILD = "Remove it and resume the run, which writes it anew from the checkpoint."
_KIND = "fedet-history"
_VERSION = 2
_PACKAGES = ("executorch", "flwr", "numpy", "torch")
_FIRST_BYTES = 4096
_LONGEST_LINE = 2**28
_MEMORY_PER_BYTE = 5

Line = dict[str, Any]


class HistoryWriter:
    """Keeps the file in step with a run, whose checkpoint is the authority."""

    def __init__(self, folder: Path, plan: Plan) -> None:
        self._path, self._plan = folder / FILE_NAME, plan
        self._settings = settings_of(plan)  # As given, before a checkpoint changes the strategy.
        self._known: set[int] = set()

    def begin(self, done: Sequence[RoundRecord]) -> None:
        """Start the file, or carry it on after the rounds that are `done`."""
        kept, written = [], 0
        lines = list(read_lines(self._path)) if done and self._path.exists() else []
        check_resumed(self._plan, json.loads(_encode(self._settings)), lines, len(done))
        for line in lines:
            if line["type"] == "round":
                # After a gap the rounds are written again, so that they stay in order.
                if written == len(done) or line.get("round") != written + 1:
                    continue
                line["epsilon"] = done[written].epsilon  # An upgrade may have counted afresh.
                written += 1
            elif line["type"] == "client":
                self._known.add(line.get("client", -1))
            elif line["type"] == "names" and self._plan.simulated.names:
                continue
            kept.append(_encode(line))
        run = {"settings": self._settings, "versions": _versions()}
        kept.append(_encode({"type": "run", "kind": _KIND, "version": _VERSION, **run}))
        if names := self._plan.simulated.names:
            kept.append(_encode({"type": "names", "names": names}))
        write_atomic(self._path, *kept, *map(self._lines, done[written:]))

    def add(self, record: RoundRecord, config: Config) -> None:
        """Append a round, with the config that its clients were sent."""
        data = self._lines(record, config)
        try:
            with self._path.open("ab") as file:
                file.write(data)
        except OSError as error:
            raise FedetError(
                f"Cannot write {self._path}: {error.strerror}. The checkpoint has the round, so "
                "make room and resume."
            ) from error

    def _lines(self, record: RoundRecord, config: Config | None = None) -> bytes:
        plan, simulated = self._plan, self._plan.simulated
        has_dp = plan.is_private or simulated.has_local_dp or simulated.has_record_dp
        count = (
            simulated.count_labels if plan.options.exact_history or not has_dp else lambda _: None
        )
        new = [client for client in dict.fromkeys(record.participants) if client not in self._known]
        self._known.update(new)
        config = config or plan.round_config(record.round)
        lines: list[Line] = [{"type": "client", "client": c, "labels": count(c)} for c in new]
        lines.append({"type": "round", **record.to_dict(), "config": config})
        return b"".join(map(_encode, lines))


def read_lines(path: Path) -> Iterator[Line]:
    """The file's lines. One that is no history, or too large, is refused from its first bytes."""
    try:
        if path.exists() and not path.is_file():
            raise OSError(0, "it is not an ordinary file")
        with path.open(encoding="utf-8-sig", errors="replace", newline="\n") as file:
            _check_start(file, path)
            yield from _parse(file, path)
    except OSError as error:
        raise FedetError(
            f"Cannot read a history from {path}: {error.strerror}. Name a folder that a run was "
            "given as run_dir."
        ) from error


def _check_start(file: TextIO, path: Path) -> None:
    start = file.read(_FIRST_BYTES)
    file.seek(0)
    if f'"{_KIND}"' not in start.lstrip().partition("\n")[0]:
        raise FedetError(
            f"Line 1 of {path} does not describe a run, so it is not a fedet history in UTF-8. "
            f"Name a run_dir, or the {FILE_NAME} in it. If it is one, it is damaged. {REBUILD}"
        )
    size = os.fstat(file.fileno()).st_size
    if not fits_in_memory(size * _MEMORY_PER_BYTE):
        raise FedetError(
            f"{path} has {size:,} bytes, and reading it takes {_MEMORY_PER_BYTE} times that, which "
            "is more memory than is free. Free some, or read it a line at a time as JSON Lines."
        )


def _parse(file: TextIO, path: Path) -> Iterator[Line]:
    for number, text in enumerate(iter(lambda: file.readline(_LONGEST_LINE + 1), ""), start=1):
        if len(text) > _LONGEST_LINE:
            raise FedetError(f"Line {number} of {path} has more than {_LONGEST_LINE:,} characters.")
        if text.isspace():
            continue
        try:
            line = json.loads(text)
            kind = line["type"]
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            if isinstance(error, json.JSONDecodeError) and not text.endswith("\n"):
                return  # A line with no end is one that is still being written.
            raise FedetError(
                f"Line {number} of {path} is not a line of a fedet history. {REBUILD}"
            ) from error
        if kind == "run" and line.get("version") not in range(1, _VERSION + 1):
            raise FedetError(
                f"{path} is a history of version {line.get('version')!s:.20}, and this fedet reads "
                f"up to version {_VERSION}. Upgrade fedet."
            )
        yield line


def _versions() -> dict[str, str]:
    found = {"python": platform.python_version(), "fedet": __version__}
    for name in _PACKAGES:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found


def _encode(line: Line) -> bytes:
    try:
        text = json.dumps(line, allow_nan=False)
    except (TypeError, ValueError):  # Most lines need no conversion, which is slow.
        text = json.dumps(_plain(line))
    return text.encode() + b"\n"


def _plain(value: Any) -> Any:
    """`value` as strict JSON, which has no NaN. What JSON cannot hold becomes text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if value is None or isinstance(value, int | str) else repr(value)
