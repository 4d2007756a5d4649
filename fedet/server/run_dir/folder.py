"""Saves a run in its folder after each round, and puts it back."""

import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock

from fedet.aliases import Tensors
from fedet.errors import ConfigError
from fedet.server.history import RoundRecord
from fedet.server.nodes import NodeStates
from fedet.server.plan import Plan
from fedet.server.results import BestModel
from fedet.server.run_dir import checkpoint as files
from fedet.server.run_dir import migrations
from fedet.server.run_dir.checkpoint import Checkpoint
from fedet.server.run_dir.history import HistoryWriter
from fedet.server.run_dir.journal import Journal, Mark
from fedet.storage import read_tensors, write_tensors


class RunDir:
    """The folder of a run, which no other run can enter until `release`.

    Attributes:
        history: Writes the history, which follows the checkpoint and can be rebuilt from it.
    """

    def __init__(self, folder: Path, plan: Plan, states: NodeStates | None) -> None:
        self._folder, self._plan, self._states = folder, plan, states
        self._journal, self._path = Journal(folder), folder / files.CHECKPOINT
        self._saved = 0  # The rounds whose complete records are in the journal.
        self._best_saved: int | None = None
        self._has_fixed = False
        self._noise_saved: Path | None = None
        self.history = HistoryWriter(folder, plan)
        self._lock = filelock.FileLock(folder / ".lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise ConfigError(
                f"Another run is using the run_dir {folder}. Wait for it to end, or name another."
            ) from None
        except OSError as error:
            raise ConfigError(
                f"Cannot write in the run_dir {folder}: {error.strerror}. Name a writable folder."
            ) from error
        if self._path.exists() and not plan.options.resume:
            self.release()
            raise ConfigError(
                f"{self._path} holds an earlier run. Pass resume=True to carry it on, or name "
                "another run_dir."
            )

    def release(self) -> None:
        self._lock.release()

    def save(
        self,
        arrays: Tensors,
        identity: Mapping[str, Any],
        state: Mapping[str, Any],
        history: Sequence[RoundRecord],
        best: BestModel | None,
    ) -> None:
        """Replacing the checkpoint's own file is the one step at which a save takes effect."""
        moving, initial = self._plan.schema.to_state(arrays), self._plan.program.initial
        if not self._has_fixed and (fixed := {n: a for n, a in initial.items() if n not in moving}):
            files.write_fixed(self._folder, fixed)
        self._has_fixed = True
        if best is not None and best.round < len(history):
            self.save_best(best)  # Only the last round's is safe in the checkpoint itself.
        mark = self._journal.add(history[self._saved :], self._states)
        self._saved = len(history) if state["evaluated"] else len(history) - 1
        state = {
            **state,
            "round": len(history),
            "journal": list(mark),
            "best": best and {"round": best.round, "name": best.name, "score": best.score},
        }
        dp, noise = self._plan.dp, self._noise_path()
        if dp and noise and noise != self._noise_saved:
            write_tensors(noise, dp.noise.buffers, kind="noise", version=1, secret=True)
        Checkpoint(
            arrays=arrays, moving=moving, names=list(initial), identity=identity, state=state
        ).write(self._folder)
        if dp and dp.noise.is_correlated:
            self._keep_noise(noise)
        self.save_best(best)
        self._journal.prune()

    def restore_noise(self) -> None:
        """Give the DP policy its buffers, once it has the rest of its state."""
        if (dp := self._plan.dp) and (noise := self._noise_path()):
            if not noise.exists():
                raise ConfigError(
                    f"Cannot resume: the correlated noise needs {noise}, which is removed when a "
                    "budget is spent. Use the run's own budget, or start a new run from its model."
                )
            dp.noise.buffers = read_tensors(noise, kind="noise", version=1)[0]
            self._noise_saved = noise

    def save_best(self, best: BestModel | None) -> None:
        if best is not None and best.round != self._best_saved:
            files.write_best(self._folder, best)
            self._best_saved = best.round

    def restore(
        self, identity: Mapping[str, Any]
    ) -> tuple[Checkpoint, list[RoundRecord], BestModel | None] | None:
        """The checkpoint, its rounds and its best model. The nodes get their states back."""
        if not self._path.exists():
            self._journal.clear()
            for name in (files.BEST, files.FIXED):
                (self._folder / name).unlink(missing_ok=True)
            return None
        saved = Checkpoint.read(self._folder)
        self._check(saved, identity)
        if "journal" in (state := saved.state):
            history = self._journal.restore(Mark(*state["journal"]), self._states)
            self._saved = len(history) if state["evaluated"] else len(history) - 1
        else:
            self._journal.clear()
            history = migrations.first_history(state, getattr(self._plan.dp, "delta", None))
            for node, data in state["nodes"].items() if self._states is not None else ():
                self._states[node] = data  # type: ignore[index]
        best = files.read_best(self._folder, saved)
        # The file may be of another moment than the checkpoint.
        return saved, history, best if best and best.round == state["best"]["round"] else None

    def _noise_path(self) -> Path | None:
        """Each round's buffers have their own name, so those of the checkpoint are always there."""
        if (dp := self._plan.dp) and dp.noise.is_correlated and not dp.is_spent:
            return self._folder / f"noise-{len(dp.ledger)}.safetensors"
        return None

    def _keep_noise(self, kept: Path | None) -> None:
        """Remove all other buffers, and those that a killed run was writing."""
        for path in set(self._folder.glob("noise-[0-9]*.safetensors")) - {kept}:
            path.unlink()
        for path in self._folder.glob(".noise-*.tmp"):
            shutil.rmtree(path)
        self._noise_saved = kept

    def _check(self, saved: Checkpoint, identity: Mapping[str, Any]) -> None:
        for key, value in identity.items():
            if saved.identity.get(key) != value:
                raise ConfigError(
                    f"Cannot resume from {self._path}: its {key} is {saved.identity.get(key)!r}, "
                    f"and this run's is {value!r}. Use the same, or name another run_dir."
                )
        if unsaved := saved.state["unsaved"]:
            raise ConfigError(
                f"Cannot resume from {self._path}: {unsaved} had no state_dict() when it was "
                "written. Start a new run in another run_dir."
            )
