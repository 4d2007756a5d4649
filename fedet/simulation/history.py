"""A run's history as JSON Lines: what was run, who took part, and each round.

docs/formats.md gives the layout.
"""

import importlib.metadata
import json
import math
import os
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedet._version import __version__
from fedet.errors import ConfigError, FedetError
from fedet.server.history import RoundRecord, as_frame
from fedet.storage import write_atomic

if TYPE_CHECKING:
    import pandas

FILE_NAME = "history.jsonl"
_KIND = "fedet-history"
_VERSION = 1
_PACKAGES = ("executorch", "flwr", "numpy", "torch")
_RECORD_FIELDS = {each.name for each in fields(RoundRecord)}

Line = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class SavedRun:
    """What a run's `history.jsonl` holds.

    Attributes:
        history: One record for each round.
        settings: The arguments of `simulate`, as of the last time that the run was resumed.
        versions: The versions of Python, fedet and the packages that it ran on.
        labels: How many examples of each class a client has, for each that has trained.
    """

    history: tuple[RoundRecord, ...] = field(repr=False)
    settings: dict[str, Any]
    versions: dict[str, str]
    labels: dict[int, dict[int, int]] = field(repr=False)

    def to_frame(self) -> "pandas.DataFrame":
        """The history as a pandas frame, with a row for each round."""
        return as_frame(self.history)


def load_run(path: str | os.PathLike[str]) -> SavedRun:
    """Read the history in a `run_dir`, even while the run goes on. `path` may also be the file."""
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"load_run takes the path of a run_dir, not a {type(path).__name__}.")
    file = Path(path) / FILE_NAME if Path(path).is_dir() else Path(path)
    lines = _read_lines(file)
    try:
        run = [line for line in lines if line["type"] == "run"][-1]
        return SavedRun(
            history=tuple(_record(line) for line in lines if line["type"] == "round"),
            settings=dict(run["settings"]),
            versions=dict(run["versions"]),
            labels={
                int(line["client"]): {int(label): int(n) for label, n in line["labels"].items()}
                for line in lines
                if line["type"] == "client" and line["labels"]
            },
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FedetError(f"{file} is damaged ({error!r}). {_REBUILD}") from error


_REBUILD = "Remove it and resume the run, which writes it anew from the checkpoint."


class HistoryWriter:
    """Keeps the file in step with a run, whose checkpoint is the authority.

    Args:
        folder: The run's folder.
        settings: What was run.
        config: The round config, from the round's number.
        count_labels: A client's number of examples in each class, or None if it has no classes.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        settings: Mapping[str, Any],
        config: Callable[[int], Any],
        count_labels: Callable[[int], Mapping[int, int] | None],
    ) -> None:
        self._path = Path(folder) / FILE_NAME
        self._settings, self._config, self._count_labels = settings, config, count_labels
        self._known: set[int] = set()

    def begin(self, done: Sequence[RoundRecord]) -> None:
        """Start the file, or carry it on after the rounds that are `done`."""
        lines = _read_lines(self._path) if done and self._path.exists() else []
        lines = [line for line in lines if line.get("round", 0) <= len(done)]
        self._known = {line["client"] for line in lines if line["type"] == "client"}
        written = sum(line["type"] == "round" for line in lines)
        versions = {"python": platform.python_version(), "fedet": __version__, **_versions()}
        run = {"kind": _KIND, "version": _VERSION, "settings": self._settings, "versions": versions}
        lines.append({"type": "run", **run})
        for record in done[written:]:
            lines += self._lines(record)
        write_atomic(self._path, _encode(lines))

    def add(self, record: RoundRecord) -> None:
        data = _encode(self._lines(record))
        try:
            with self._path.open("ab") as file:
                file.write(data)
        except OSError as error:
            raise FedetError(
                f"Cannot write {self._path}: {error.strerror}. The checkpoint has the round, so "
                "make room and resume."
            ) from error

    def _lines(self, record: RoundRecord) -> list[Line]:
        new = [client for client in record.participants if client not in self._known]
        self._known.update(new)
        return [
            *({"type": "client", "client": c, "labels": self._count_labels(c)} for c in new),
            {"type": "round", **asdict(record), "config": self._config(record.round)},
        ]


def _read_lines(file: Path) -> list[Line]:
    try:
        text = file.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise FedetError(
            f"Cannot read a history from {file}: {getattr(error, 'strerror', 'it is not UTF-8')}. "
            "Name a folder that fedet.simulate was given as run_dir."
        ) from error
    texts, lines = text.split("\n"), []
    for number, line in enumerate(texts, start=1):
        try:
            if line.strip():
                lines.append(json.loads(line))
                _ = lines[-1]["type"]
        except (KeyError, TypeError, ValueError) as error:
            if number == len(texts) and isinstance(error, json.JSONDecodeError):
                break  # A line with no end is one that is still being written.
            raise FedetError(
                f"Line {number} of {file} is not a line of a fedet history. {_REBUILD}"
            ) from error
    runs = [line for line in lines if line["type"] == "run" and line.get("kind") == _KIND]
    if not runs:
        raise FedetError(f"{file} is not a fedet history: no line describes the run. {_REBUILD}")
    for version in (run.get("version") for run in runs):
        if version not in range(1, _VERSION + 1):
            raise FedetError(
                f"{file} is a history of version {version}, and this fedet reads up to version "
                f"{_VERSION}. Upgrade fedet."
            )
    return lines


def _record(line: Line) -> RoundRecord:
    record = RoundRecord.from_dict({k: v for k, v in line.items() if k in _RECORD_FIELDS})
    for scores in (record.metrics, record.client_metrics, *record.client_scores.values()):
        scores.update({name: math.nan if v is None else float(v) for name, v in scores.items()})
    return record


def _encode(lines: Iterable[Line]) -> bytes:
    return "".join(json.dumps(_plain(line)) + "\n" for line in lines).encode()


def _plain(value: Any) -> Any:
    """`value` as strict JSON, which has no NaN. What JSON cannot hold becomes text."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if value is None or isinstance(value, int | str) else repr(value)


def _versions() -> dict[str, str]:
    found = {}
    for name in _PACKAGES:
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found
