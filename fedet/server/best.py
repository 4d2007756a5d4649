"""Which round is best: a score by name, which way it is better, and the model that has it."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from fedet.aliases import Tensors
from fedet.errors import ConfigError
from fedet.server.history import RoundRecord
from fedet.server.results import BestModel

_LOWER = {"loss", "error", "mae", "mse", "rmse", "mape", "nll", "perplexity", "wer", "cer"}
_HIGHER = {"accuracy", "acc", "auc", "auroc", "f1", "precision", "recall", "r2", "iou", "dice"}
_HIGHER |= {"ap", "auprc"}


class Goal(NamedTuple):
    """`name` is `loss`, `train_loss` or a metric's. With `client_` before it, the clients' mean."""

    name: str
    higher: bool

    @classmethod
    def parse(cls, option: str, text: object) -> "Goal":
        """Read `NAME`, `min:NAME` or `max:NAME`, which was given as `option`."""
        if not isinstance(text, str) or not (found := re.fullmatch("(?s)(min:|max:)?(.+)", text)):
            raise ConfigError(f"{option} is {text!r:.80}, but must name a score, such as 'loss'.")
        if goal := cls(found[2], found[1] == "max:") if found[1] else cls.usual(text):
            return goal
        raise ConfigError(
            f"{option} is {text!r:.80}, and fedet cannot tell which way that score is better. "
            f"Write {'max:' + text!r:.80} or {'min:' + text!r:.80}."
        )

    @classmethod
    def usual(cls, name: str) -> "Goal | None":
        """The goal for a score, if the last word of its name leaves no doubt."""
        last = re.split(r"[\W_]+", name.lower())[-1]
        return cls(name, last in _HIGHER) if last in _HIGHER | _LOWER else None

    def of(self, record: RoundRecord) -> float | None:
        """The round's score, if it has a finite one."""
        value = scores_of(record).get(self.name)
        return value if value is not None and math.isfinite(value) else None

    def beats(self, score: float, other: float) -> bool:
        return score > other if self.higher else score < other

    def require_in(self, record: RoundRecord) -> None:
        """Refuse a goal that a round with all its scores does not have."""
        is_whole = record.loss is not None and not record.failures and not record.notes
        if is_whole and self.name not in (names := scores_of(record)):
            raise ConfigError(
                f"keep_best names {self.name!r:.80}, but round {record.round} has only the scores "
                f"{sorted(names)!s:.200}. Name one of those."
            )

    def __str__(self) -> str:
        return f"{'max' if self.higher else 'min'}:{self.name}"


def scores_of(record: RoundRecord) -> dict[str, float]:
    """All the scores that a round has, by the names that a `Goal` uses."""
    theirs = {f"client_{name}": value for name, value in record.client_metrics.items()}
    losses = {name: getattr(record, name) for name in ("loss", "train_loss", "client_loss")}
    return theirs | record.metrics | {name: v for name, v in losses.items() if v is not None}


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
