"""A score of a round, by name, and which way is better."""

import math
import re
from typing import NamedTuple

from fedet.errors import ConfigError
from fedet.server.history import RoundRecord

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

    def __str__(self) -> str:
        return f"{'max' if self.higher else 'min'}:{self.name}"


def scores_of(record: RoundRecord) -> dict[str, float]:
    """All the scores that a round has, by the names that a `Goal` uses."""
    theirs = {f"client_{name}": value for name, value in record.client_metrics.items()}
    losses = {name: getattr(record, name) for name in ("loss", "train_loss", "client_loss")}
    return theirs | record.metrics | {name: v for name, v in losses.items() if v is not None}
