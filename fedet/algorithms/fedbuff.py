"""FedBuff: asynchronous rounds, in which nobody waits for a slow client."""

from dataclasses import dataclass

from fedet.checks import real, require_positive, whole


@dataclass(frozen=True)
class FedBuff:
    """Keeps some clients always at work, and steps the model each time a buffer of updates is full.

    From Nguyen et al., "Federated Learning with Buffered Asynchronous Aggregation" (2022). Pass it
    as `strategy=`. A round is one step: the mean of the buffered changes, weighted by examples,
    with each change scaled down by its staleness. That is the number of steps that the model has
    taken since its client was asked.

    Args:
        buffer: The updates in a step, the paper's K.
        concurrency: How many clients train at any time, or all of them if there are fewer.
        server_lr: Multiplies each step.
        max_staleness: An update that is staler than this is dropped, and listed as a failure.
        staleness_exponent: A change counts `(1 + staleness) ** -staleness_exponent` times.

    Example:
        >>> FedBuff(buffer=10, concurrency=30).discount(staleness=3)
        0.5
    """

    buffer: int = 10
    concurrency: int = 30
    server_lr: float = 1.0
    max_staleness: int = 50
    staleness_exponent: float = 0.5

    def __post_init__(self) -> None:
        for name, low in (("buffer", 1), ("concurrency", 1), ("max_staleness", 0)):
            object.__setattr__(self, name, whole(name, getattr(self, name), low))
        require_positive("server_lr", self.server_lr)
        real("staleness_exponent", self.staleness_exponent)

    def discount(self, staleness: int) -> float:
        """How much of a change counts."""
        return float((1 + staleness) ** -self.staleness_exponent)
