"""What `Trainer.fit` and `Trainer.evaluate` return."""

from dataclasses import dataclass


@dataclass(frozen=True)
class FitResult:
    loss: float
    """The mean over all steps, weighted by examples."""
    num_examples: int
    """The distinct examples that were used."""
    steps: int
    skipped: int = 0
    """Last batches that were too short for the program, over all epochs."""
    stopped_early: bool = False
    """Whether ``should_stop`` ended training with steps left to take."""


@dataclass(frozen=True)
class EvalResult:
    loss: float
    """The mean over all batches, weighted by examples."""
    num_examples: int
    metrics: dict[str, float]
