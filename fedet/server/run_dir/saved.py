"""`load_run`: what a run's folder holds, for a reader that takes no part in the run."""

import math
import os
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from fedet.algorithms.weights import nest
from fedet.aliases import Tensors
from fedet.data.names import Names
from fedet.errors import ConfigError, FedetError
from fedet.server.history import RoundRecord
from fedet.server.results import BestModel, Frames
from fedet.server.run_dir import checkpoint as files
from fedet.server.run_dir.history import FILE_NAME, REBUILD, Line, read_lines

_RECORD_FIELDS = {each.name for each in fields(RoundRecord)}


@dataclass(frozen=True, kw_only=True)
class SavedRun(Frames):
    """What a `run_dir` holds.

    Attributes:
        history: One record for each round.
        settings: The run's arguments, as of the last time that it was resumed.
        configs: The config of each round, by its number.
        versions: The versions of Python, fedet and the packages that it ran on.
        labels: How many examples of each class a simulated client has, for each that has trained.
        names: The user that each client stands for, if the partitions came from `by_user`.
        state_dict: The last model, by the model's own names. None until a round has given one.
        round: The round of `state_dict`. While the run goes on, `history` may end at another.
        best: The best model, if the run has `keep_best`.
        table_names, server_state: As in `RunResult`.
    """

    history: tuple[RoundRecord, ...] = field(repr=False)
    settings: dict[str, Any]
    versions: dict[str, str]
    labels: dict[int, dict[int, int]] = field(repr=False)
    names: dict[int, str] = field(default_factory=dict, repr=False)
    configs: dict[int, dict[str, Any]] = field(default_factory=dict, repr=False)
    state_dict: Tensors | None = field(default=None, repr=False, compare=False)
    round: int | None = None
    best: BestModel | None = None
    table_names: Names = field(default=Names(), repr=False)
    server_state: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)


def load_run(path: str | os.PathLike[str]) -> SavedRun:
    """Read the history and the models in a `run_dir`, even while the run goes on.

    If `path` is the `history.jsonl` in that folder, only the history is read.
    """
    if not isinstance(path, str | os.PathLike):
        raise ConfigError(f"load_run takes the path of a run_dir, not a {type(path).__name__}.")
    folder = Path(path)
    if not (folder / files.CHECKPOINT).exists():
        return load_history(folder)
    checkpoint = files.Checkpoint.read(folder)
    best, state = files.read_best(folder, checkpoint), checkpoint.state
    fixed = files.read_fixed(folder) if len(checkpoint.moving) < len(checkpoint.names) else {}

    def whole(moving: Tensors) -> Tensors:
        if (tensors := fixed | moving).keys() != set(checkpoint.names):
            raise FedetError(f"The files in {folder} are of different models. Restore the folder.")
        return {name: tensors[name].copy() for name in checkpoint.names}

    if "history" in state and not (folder / FILE_NAME).exists():  # A fleet's, of version 1.
        history = tuple(map(RoundRecord.from_dict, state["history"]))
        saved = SavedRun(history=history, settings={}, versions={}, labels={})
    else:
        saved = load_history(folder)
    return replace(
        saved,
        state_dict=whole(checkpoint.moving),
        round=state["round"],
        table_names=Names.from_json(state["table_names"]),
        server_state=nest((state["algorithm"] or {}).get("state", {})),
        best=best and replace(best, state_dict=whole(best.state_dict)),
    )


def load_history(path: Path) -> SavedRun:
    """A run without its models, from its folder or its history's file."""
    file = path / FILE_NAME if path.is_dir() else path
    history: list[RoundRecord] = []
    run: Line = {}
    labels, names, configs = {}, {}, {}
    try:
        for line in read_lines(file):
            if line["type"] == "round":
                history.append(_record(line))
                configs[history[-1].round] = dict(line.get("config") or {})
            elif line["type"] == "run":
                run = line
            elif line["type"] == "names":
                names = {int(client): str(name) for client, name in line["names"].items()}
            elif line["type"] == "client" and line["labels"]:
                labels[int(line["client"])] = {int(k): int(n) for k, n in line["labels"].items()}
        settings, versions = dict(run["settings"]), dict(run["versions"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise FedetError(f"{file} is damaged ({error!r:.200}). {REBUILD}") from error
    except MemoryError:
        raise FedetError(f"{file} needs more memory than this process can get.") from None
    return SavedRun(
        history=tuple(history),
        settings=settings,
        versions=versions,
        labels=labels,
        names=names,
        configs=configs,
    )


def _record(line: Line) -> RoundRecord:
    def numbers(scores: Line) -> dict[str, float]:
        return {name: math.nan if value is None else float(value) for name, value in scores.items()}

    known = {name: value for name, value in line.items() if name in _RECORD_FIELDS}
    known |= {name: numbers(known[name]) for name in ("metrics", "client_metrics")}
    known["client_scores"] = {node: numbers(each) for node, each in known["client_scores"].items()}
    return RoundRecord.from_dict(known)
