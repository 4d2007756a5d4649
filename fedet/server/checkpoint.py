"""A run's whole state as one safetensors file. docs/formats.md gives the layout."""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from flwr.app import ArrayRecord
from flwr.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays

from fedet.aliases import Tensors
from fedet.errors import ConfigError
from fedet.server.history import RoundRecord
from fedet.server.run import Run
from fedet.server.training import Training
from fedet.storage import read_tensors, write_tensors
from fedet.wire.arrays import from_record, to_record

_KIND = "checkpoint"
_VERSION = 1


class Saved(NamedTuple):
    """The rounds that a resumed run has behind it, and whether the last of them was scored."""

    history: list[RoundRecord]
    evaluated: bool


class Checkpoints:
    """Saves and restores a run, if its plan has a `run_dir`."""

    def __init__(self, run: Run, training: Training) -> None:
        self._run, self._training = run, training
        self._file = None
        if run.plan.run_dir is not None:
            self._file = Checkpoint(run.plan.run_dir, run.identity())
            self._file.check_writable()
            if self._file.path.exists() and not run.plan.resume:
                raise ConfigError(
                    f"{self._file.path} holds an earlier run. Pass resume=True to carry it on, or "
                    "name another run_dir."
                )

    def save(self, history: Sequence[RoundRecord], *, evaluated: bool) -> None:
        if self._file is not None:
            state = self._run.state_dict() | {
                "history": [asdict(record) for record in history],
                "evaluated": evaluated,
                "training": self._training.state_dict(),
                "nodes": self._run.fleet.state_dict(),
            }
            self._file.save(self._run.model.arrays, state)

    def restore(self) -> Saved | None:
        """Put the run back as it was saved, if it was."""
        if self._file is None or not self._file.path.exists():
            return None
        arrays, state = self._file.load()
        if state["unsaved"]:
            raise ConfigError(
                f"Cannot resume from {self._file.path}: {state['unsaved']} had no state_dict() "
                "when it was written. Start a new run in another run_dir."
            )
        self._run.load_state_dict(arrays, state)
        self._run.fleet.load_state_dict(state["nodes"])
        self._training.load_state_dict(state.get("training"))
        return Saved([RoundRecord.from_dict(f) for f in state["history"]], state["evaluated"])


class Checkpoint:
    """The checkpoint in a run's folder.

    `identity` is what must be the same for another process to carry the run on.
    """

    def __init__(self, folder: str | os.PathLike[str], identity: Mapping[str, Any]) -> None:
        self.path = Path(folder) / "checkpoint.safetensors"
        self._identity = dict(identity)

    def check_writable(self) -> None:
        """Find out now, and not after the first round, that the folder cannot be written."""
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=self.path.parent).close()
        except OSError as error:
            raise ConfigError(
                f"Cannot write in the run_dir {self.path.parent}: {error.strerror}. Name a "
                "writable folder."
            ) from error

    def save(self, model: Tensors, state: Mapping[str, Any]) -> None:
        tensors = {f"model/{name}": array for name, array in model.items()}
        info = {"identity": self._identity, "state": _pack(state, tensors)}
        write_tensors(self.path, tensors, kind=_KIND, version=_VERSION, info=info)

    def load(self) -> tuple[Tensors, dict[str, Any]]:
        tensors, info = read_tensors(self.path, kind=_KIND, version=_VERSION)
        for key, value in self._identity.items():
            if info["identity"].get(key) != value:
                raise ConfigError(
                    f"Cannot resume from {self.path}: its {key} is {info['identity'].get(key)!r}, "
                    f"and this run's is {value!r}. Use the same, or name another run_dir."
                )
        model = {n.removeprefix("model/"): a for n, a in tensors.items() if n.startswith("model/")}
        return model, _unpack(info["state"], tensors)


def _pack(value: Any, tensors: Tensors) -> Any:
    """`value` as JSON, with its arrays moved into `tensors`. Containers become `{type: items}`."""
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, np.ndarray):
        tensors[key := f"state/{len(tensors)}"] = value
        return {"array": key}
    if isinstance(value, bytes):
        return {"bytes": _pack(np.frombuffer(value, np.uint8), tensors)}
    if isinstance(value, ArrayRecord):
        return {"record": _pack(from_record(value), tensors)}
    if isinstance(value, Parameters):
        return {"parameters": _pack(parameters_to_ndarrays(value), tensors)}
    if isinstance(value, Mapping):
        return {"dict": [[_pack(k, tensors), _pack(v, tensors)] for k, v in value.items()]}
    if isinstance(value, list):
        return [_pack(item, tensors) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _pack(list(value), tensors)}
    raise ConfigError(
        f"A checkpoint cannot hold a {type(value).__name__}. Keep the strategy's state and "
        "metrics to NumPy arrays, numbers and strings, in lists and dicts."
    )


def _unpack(packed: Any, tensors: Tensors) -> Any:
    if isinstance(packed, list):
        return [_unpack(item, tensors) for item in packed]
    if not isinstance(packed, dict):
        return packed
    ((kind, inner),) = packed.items()
    build: Any = {
        "array": tensors.__getitem__,
        "bytes": np.ndarray.tobytes,
        "record": to_record,
        "parameters": ndarrays_to_parameters,
        "dict": dict,
        "tuple": tuple,
    }[kind]
    return build(_unpack(inner, tensors))
