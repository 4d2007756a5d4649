"""Keeps the model of the round with the best score, for `keep_best`."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from fedet.errors import ConfigError, FedetWarning
from fedet.server.goal import Goal, scores_of
from fedet.server.history import RoundRecord
from fedet.server.results import BestModel
from fedet.server.run import Run


class BestKeeper:
    """Of rounds with equal scores, the first is kept.

    Attributes:
        best: Its `state_dict` has only the entries that move.
    """

    def __init__(self, run: Run) -> None:
        self._run, self._has_warned = run, False
        self.goal = run.plan.goal
        self.best: BestModel | None = None

    def consider(self, record: RoundRecord) -> None:
        """Keep the run's model if `record`, which has its scores, is the best so far."""
        if (goal := self.goal) is None:
            return
        if (score := goal.of(record)) is None:
            self._warn_of_name(goal, record)
        elif self.best is None or goal.beats(score, self.best.score):
            moving = self._run.plan.schema.to_state(self._run.model.arrays)
            state = {name: array.copy() for name, array in moving.items()}
            self.best = BestModel(round=record.round, name=goal.name, score=score, state_dict=state)

    def whole(self) -> BestModel | None:
        """The best model, with all its entries."""
        if self.best is None:
            return None
        state = self._run.plan.program.initial | self.best.state_dict
        return replace(self.best, state_dict={name: a.copy() for name, a in state.items()})

    def resume(
        self,
        goal: str | None,
        best: BestModel | None,
        history: Sequence[RoundRecord],
        *,
        evaluated: bool,
    ) -> None:
        """Carry on from a checkpoint's goal and best model. Either may be missing."""
        if best is not None and self.goal is not None and goal != str(self.goal):
            raise ConfigError(
                f"Cannot resume from {self._run.plan.run_dir}: its keep_best is {goal!r}, and this "
                f"run's is {str(self.goal)!r}. Use the same, or name another run_dir."
            )
        self.best = best
        if self.goal is None and goal is not None:
            self.goal = Goal.parse("keep_best", goal)
        if best is not None or self.goal is None:
            return
        if evaluated:
            self.consider(history[-1])
        scores = (score for record in history[:-1] if (score := self.goal.of(record)) is not None)
        if any(self.best is None or self.goal.beats(score, self.best.score) for score in scores):
            warnings.warn(
                f"keep_best chooses only among the rounds from {len(history)} on. An earlier one "
                f"may have a better {self.goal.name}, but the run_dir does not hold its model.",
                FedetWarning,
                stacklevel=2,
            )

    def _warn_of_name(self, goal: Goal, record: RoundRecord) -> None:
        names = scores_of(record)
        if self.best is None and record.updated and goal.name not in names and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"keep_best names {goal.name!r:.80}, but round {record.round} has only the scores "
                f"{sorted(names)!s:.200}. No model is kept until a round has it.",
                FedetWarning,
                stacklevel=2,
            )
