"""What `Trainer.fit` and `Trainer.evaluate` return."""

from dataclasses import dataclass, field
from typing import Any

from fedet.runtime.record_dp import Spending


@dataclass(frozen=True)
class FitResult:
    loss: float
    """The mean over all steps, weighted by examples or, if the program says so, by tokens. Under
    ``record_dp`` it is NaN, since no noise protects it."""
    num_examples: int
    """The distinct examples that were used. Under ``record_dp``, all that could be drawn."""
    steps: int
    skipped: int = 0
    """Last batches that were too short for the program, over all epochs."""
    stopped_early: bool = False
    """Whether ``should_stop`` or ``max_epochs`` ended training with steps left to take."""
    summed_lr: float = field(default=0.0, compare=False)
    """The sum of the learning rates of the steps taken."""
    effective_lr: float | None = field(default=None, compare=False)
    """How far these steps of SGD, momentum included, move a weight whose gradient is always 1.
    FedNova divides an update by it. It is None under Adam."""
    spent: Spending | None = None
    """The noised steps that were taken, under ``record_dp``."""

    @property
    def epsilon(self) -> float | None:
        """Under ``record_dp``, the ε of all the trainer's private steps up to this call's last."""
        return None if self.spent is None else self.spent.epsilon


@dataclass(frozen=True)
class EvalResult:
    loss: float
    """What the loss gives for all the examples as one batch."""
    num_examples: int
    metrics: dict[str, float]
    num_tokens: int | None = None
    """The targets that the loss is the mean of, if the program was exported to weight by them."""
    weight: float = field(default=0.0, compare=False)
    """What the loss is a mean over: the rows, the targets that count, or the sum of their weights.
    Weighted by it, the mean of several results' losses is the loss of all their examples."""
    sums: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """In a round, what the client sends for each pooled metric."""
