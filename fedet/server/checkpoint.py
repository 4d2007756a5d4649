"""A run's whole state as one safetensors file. docs/formats.md gives the layout."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import ArrayRecord
from flwr.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays

from fedet.aliases import Tensors
from fedet.errors import ConfigError
from fedet.storage import read_tensors, write_tensors
from fedet.wire.arrays import from_record, to_record

_KIND = "checkpoint"
_VERSION = 1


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
