"""Keeps the model of the round with the best score, for `keep_best`."""

from collections.abc import Sequence

from fedet.aliases import Tensors
from fedet.errors import ConfigError
from fedet.server.goal import Goal, scores_of
from fedet.server.history import RoundRecord
from fedet.server.results import BestModel


class BestKeeper:
    """Of rounds with equal scores, the first is kept.

    Attributes:
        best: Its `state_dict` has only the entries that move.
    """

    def __init__(self, goal: Goal | None) -> None:
        self.goal = goal
        self.best: BestModel | None = None

    def consider(self, record: RoundRecord, moving: Tensors) -> None:
        """Keep the model of `record`, which has its scores, if it is the best so far."""
        if (goal := self.goal) is None or (score := goal.of(record)) is None:
            return
        if self.best is None or goal.beats(score, self.best.score):
            state = {name: array.copy() for name, array in moving.items()}
            self.best = BestModel(round=record.round, name=goal.name, score=score, state_dict=state)

    def require_score(self, record: RoundRecord) -> None:
        """Refuse a goal that a round with all its scores does not have."""
        names = scores_of(record)
        is_whole = record.loss is not None and not record.failures and not record.notes
        if self.goal and self.best is None and is_whole and self.goal.name not in names:
            raise ConfigError(
                f"keep_best names {self.goal.name!r:.80}, but round {record.round} has only the "
                f"scores {sorted(names)!s:.200}. Name one of those."
            )

    def resume(
        self,
        goal: str | None,
        best: BestModel | None,
        scored: Sequence[RoundRecord],
        moving: Tensors | None,
    ) -> None:
        """Carry on from a checkpoint's goal and best model. Either may be missing.

        Args:
            scored: The rounds so far that have their scores.
            moving: The model of the last of them, if that is the checkpoint's.
        """
        if best is not None and self.goal is not None and goal != str(self.goal):
            raise ConfigError(
                f"Cannot resume: the run's keep_best is {goal!r}, and this one's is "
                f"{str(self.goal)!r}. Use the same, or name another run_dir."
            )
        is_new, self.best = goal is None, best
        if self.goal is None and goal is not None:
            self.goal = Goal.parse("keep_best", goal)
        if best is not None or self.goal is None:
            return
        if moving is not None:
            self.consider(scored[-1], moving)
        for record in scored if is_new else ():
            score = self.goal.of(record)
            if score is not None and (not self.best or self.goal.beats(score, self.best.score)):
                raise ConfigError(
                    f"Cannot add keep_best to this run: round {record.round} has a better "
                    f"{self.goal.name} than the last, and its model was not kept. Resume without "
                    "keep_best, or start afresh in another run_dir."
                )
