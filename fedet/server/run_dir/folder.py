"""Saves a run in its folder after each round, and puts it back."""

from collections.abc import Sequence
from pathlib import Path

from fedet.errors import ConfigError
from fedet.server import budget
from fedet.server.best import BestKeeper
from fedet.server.history import RoundRecord
from fedet.server.run import Run
from fedet.server.run_dir import checkpoint as files
from fedet.server.run_dir.checkpoint import Checkpoint
from fedet.server.run_dir.history import HistoryWriter
from fedet.server.run_dir.journal import Journal, Mark
from fedet.server.run_dir.lock import FolderLock
from fedet.server.training import Training


class RunDir:
    """The folder of a run, which no other run can enter until `release`.

    Attributes:
        history: Writes the history, which follows the checkpoint and can be rebuilt from it.
    """

    def __init__(self, folder: Path, run: Run, training: Training, best: BestKeeper) -> None:
        self._folder, self._run, self._training, self._best = folder, run, training, best
        self._journal = Journal(folder)
        self._saved = 0  # The rounds whose complete records are in the journal.
        self._best_saved: int | None = None
        self._has_fixed = False
        self.history = HistoryWriter(folder, run.plan)
        self._lock = FolderLock(folder)
        self._path = folder / files.CHECKPOINT
        if self._path.exists() and not run.plan.resume:
            self.release()
            raise ConfigError(
                f"{self._path} holds an earlier run. Pass resume=True to carry it on, or name "
                "another run_dir."
            )

    def release(self) -> None:
        self._lock.release()

    def save(self, history: Sequence[RoundRecord], *, evaluated: bool) -> None:
        """Replacing the checkpoint's own file is the one step at which a save takes effect."""
        run, best = self._run, self._best.best
        moving = run.plan.schema.to_state(run.model.arrays)
        initial = run.plan.program.initial
        if not self._has_fixed and (fixed := {n: a for n, a in initial.items() if n not in moving}):
            files.write_fixed(self._folder, fixed)
        self._has_fixed = True
        if best is not None and best.round < len(history):
            self._save_best()  # Only the last round's is safe in the checkpoint itself.
        mark = self._journal.add(history[self._saved :], run.fleet.states)
        self._saved = len(history) if evaluated else len(history) - 1
        state = run.state_dict() | {
            "round": len(history),
            "evaluated": evaluated,
            "training": self._training.state_dict(),
            "journal": list(mark),
            "keep_best": self._best.goal and str(self._best.goal),
            "best": best and {"round": best.round, "name": best.name, "score": best.score},
        }
        Checkpoint(
            arrays=run.model.arrays,
            moving=moving,
            names=list(initial),
            identity=run.identity(),
            state=state,
        ).write(self._folder)
        self._save_best()
        self._journal.prune()

    def restore(self) -> tuple[list[RoundRecord], bool] | None:
        """Put the run back as it was saved. Returns its rounds, and whether the last was scored."""
        if not self._path.exists():
            self._journal.clear()
            for name in (files.BEST, files.FIXED):
                (self._folder / name).unlink(missing_ok=True)
            return None
        saved = Checkpoint.read(self._folder)
        self._check(saved)
        state, evaluated = saved.state, saved.state["evaluated"]
        self._run.load_state_dict(saved.arrays, state)
        history = self._restore_journal(saved) if "journal" in state else self._upgrade(saved)
        self._training.load_state_dict(state.get("training"))
        best = files.read_best(self._folder, saved)
        if best is not None and best.round != state["best"]["round"]:
            best = None  # The file is of another moment than the checkpoint.
        self._best.resume(state.get("keep_best"), best, history, evaluated=evaluated)
        if "journal" not in state or self._best.best is not best:
            self.save(history, evaluated=evaluated)
        self._save_best()
        return history, evaluated

    def _restore_journal(self, saved: Checkpoint) -> list[RoundRecord]:
        history = self._journal.restore(Mark(*saved.state["journal"]), self._run.fleet.states)
        self._saved = len(history) if saved.state["evaluated"] else len(history) - 1
        return history

    def _upgrade(self, saved: Checkpoint) -> list[RoundRecord]:
        """Version 1 had no journal, and held all of it in the checkpoint's own file."""
        self._journal.clear()
        if (states := self._run.fleet.states) is not None:
            for node, state in saved.state["nodes"].items():
                states[node] = state
        history = [RoundRecord.from_dict(fields) for fields in saved.state["history"]]
        return budget.recount(self._run.plan, saved.state["strategy"], history)

    def _save_best(self) -> None:
        if (best := self._best.best) is not None and best.round != self._best_saved:
            files.write_best(self._folder, best)
            self._best_saved = best.round

    def _check(self, saved: Checkpoint) -> None:
        for key, value in self._run.identity().items():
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
