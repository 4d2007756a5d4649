"""The tensor files of a run's folder: the checkpoint, the best model, and what never moves."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedet.aliases import Tensors
from fedet.server.results import BestModel
from fedet.server.run_dir import migrations
from fedet.server.run_dir.packing import pack, unpack
from fedet.storage import read_tensors, write_tensors

CHECKPOINT, BEST, FIXED = "checkpoint.safetensors", "best.safetensors", "fixed.safetensors"
_VERSION = 3


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """What the next round depends on, but for what the journal holds.

    Attributes:
        arrays: The global model as it travels.
        moving: The same, as the entries of the model's own state.
        names: All the entries of that state, in order. `FIXED` has those that do not move.
        identity: What must be the same for another process to carry the run on.
        state: The rest.
        is_outdated: Whether it was read from a file of an earlier version.
    """

    arrays: Tensors
    moving: Tensors
    names: list[str]
    identity: Mapping[str, Any]
    state: Mapping[str, Any]
    is_outdated: bool = False

    def write(self, folder: Path) -> None:
        tensors = {f"model/{name}": array for name, array in self.arrays.items()}
        shapes = {}
        for name, array in self.moving.items():
            sent = self.arrays[name]
            if array.dtype == sent.dtype and (array.ravel() == sent.ravel()).all():
                shapes[name] = array.shape
            else:
                tensors[f"exact/{name}"] = array
        info = {"identity": self.identity, "names": self.names, "shapes": shapes}
        info["state"] = pack(self.state, tensors)
        write_tensors(folder / CHECKPOINT, tensors, kind="checkpoint", version=_VERSION, info=info)

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        tensors, info = read_tensors(folder / CHECKPOINT, kind="checkpoint", version=_VERSION)
        arrays = _under("model/", tensors)
        info["state"] = unpack(info["state"], tensors)
        is_outdated = migrations.upgrade_checkpoint(info, arrays)
        return cls(
            arrays=arrays,
            moving={name: arrays[name].reshape(shape) for name, shape in info["shapes"].items()}
            | _under("exact/", tensors),
            names=info["names"],
            identity=info["identity"],
            state=info["state"],
            is_outdated=is_outdated,
        )


def write_fixed(folder: Path, tensors: Tensors) -> None:
    write_tensors(folder / FIXED, tensors, kind="fixed state", version=1, only_if_changed=True)


def read_fixed(folder: Path) -> Tensors:
    return read_tensors(folder / FIXED, kind="fixed state", version=1)[0]


def write_best(folder: Path, best: BestModel) -> None:
    info = {"round": best.round, "name": best.name, "score": best.score}
    write_tensors(folder / BEST, best.state_dict, kind="best model", version=1, info=info)


def read_best(folder: Path, checkpoint: Checkpoint) -> BestModel | None:
    """The best model's moving entries, if the run keeps them and they are there."""
    if (best := checkpoint.state["best"]) is None:
        return None
    # Its own file is written after the checkpoint, so a kill may have come between.
    if best["round"] == checkpoint.state["round"]:
        return BestModel(**best, state_dict=checkpoint.moving)
    if not (folder / BEST).exists():
        return None
    tensors, info = read_tensors(folder / BEST, kind="best model", version=1)
    return BestModel(**info, state_dict=tensors)


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): a for name, a in tensors.items() if name.startswith(prefix)}
