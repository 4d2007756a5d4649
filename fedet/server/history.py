"""The record of a round."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import numpy as np

from fedet.aliases import Stage, Tensors
from fedet.errors import FedetError
from fedet.wire.codes import PASSING

_shown: ContextVar[tuple["RoundRecord", Callable[[], Tensors]]] = ContextVar("shown")


@dataclass(frozen=True)
class Failure:
    """A client that was asked and gave nothing usable.

    Attributes:
        client: Its node id, which in a simulation is the index of its partition.
        reason: From a real device, only fedet's fixed words for `code`. Its log has the rest.
        code: The kind of failure, such as `"battery"` or `"data"`.
    """

    client: int
    stage: Stage
    reason: str
    code: str = "failed"

    @property
    def lasting(self) -> bool:
        """Whether waiting cannot cure it."""
        return self.code not in PASSING


class _ReadOnly(dict[Any, Any]):
    """A change to a record would be in some of a run's outputs, and not in the saved ones."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("A round's record is read-only. For a score of your own, use metrics=.")

    __setitem__ = __delitem__ = __ior__ = _refuse  # type: ignore[assignment]
    clear = pop = popitem = setdefault = update = _refuse  # type: ignore[assignment]

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _read_only(value: Any) -> Any:
    if type(value) is not dict:
        return value
    return _ReadOnly({key: _read_only(item) for key, item in value.items()})


@dataclass(frozen=True, kw_only=True)
class RoundRecord:
    """One round. Means over clients are weighted by their examples.

    Attributes:
        round: The round's number, from 1.
        updated: Whether the round gave a new model.
        participants: The clients whose updates were passed to the strategy.
        failures: The others that were asked, with their reasons.
        num_examples: The examples that the participants trained on.
        train_loss: The participants' mean training loss.
        loss: The new model's loss on the server's test data, or else `client_loss`.
        metrics: Its other scores there, or else `client_metrics`.
        client_loss: The mean loss on the clients' own test data.
        client_metrics: The means of their other scores. A pooled metric is that of all their rows.
        client_scores: What each client reported when it evaluated.
        strategy_metrics: What the strategy aggregated, under "train" and "evaluate".
        bytes_down: The size of all that the server sent.
        bytes_up: The size of all that it received.
        epsilon: The privacy spent so far, if the strategy has an accountant.
        client_epsilons: All that each participant with record-level or local DP has spent so far.
        notes: Whatever else went otherwise than planned.
        seconds: The wall-clock time. It is left out when records are compared.
        simulated_seconds: In a simulation with `speeds`, how long the clients took to train.
    """

    round: int
    updated: bool
    participants: tuple[int, ...] = ()
    failures: tuple[Failure, ...] = ()
    num_examples: int = 0
    train_loss: float | None = None
    loss: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    client_loss: float | None = None
    client_metrics: dict[str, float] = field(default_factory=dict)
    client_scores: dict[int, dict[str, float]] = field(default_factory=dict, repr=False)
    strategy_metrics: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    bytes_down: int = 0
    bytes_up: int = 0
    epsilon: float | None = None
    client_epsilons: dict[int, float] = field(default_factory=dict, repr=False)
    notes: tuple[str, ...] = ()
    seconds: float = field(default=0.0, compare=False)
    simulated_seconds: float | None = None

    def __post_init__(self) -> None:
        vars(self).update({k: _read_only(v) for k, v in vars(self).items() if type(v) is dict})

    @property
    def state_dict(self) -> Tensors:
        """Inside `on_round`, a copy of the round's model, by the model's own names."""
        record, read = _shown.get((None, dict))
        if record is not self:
            raise FedetError(
                "A record has its state_dict only inside on_round, since a history does not hold "
                "the models. Read it there, or use keep_best."
            )
        return read()

    def all_failed(self, stage: Stage) -> bool:
        """Whether no client got through `stage`, and each for a reason that will not pass."""
        failures = [failure for failure in self.failures if failure.stage == stage]
        succeeded = self.participants if stage == "train" else self.client_loss is not None
        return bool(failures) and not succeeded and all(failure.lasting for failure in failures)

    def without_figures(self) -> "RoundRecord":
        """The record of a round's training, without what its clients worked out with no noise."""
        metrics: dict[str, Any] = {stage: {} for stage in self.strategy_metrics}
        return replace(self, num_examples=0, train_loss=None, strategy_metrics=metrics)

    def without_sample(self) -> "RoundRecord":
        """That record, also without all that tells who was asked, or how many."""
        kept = ("round", "updated", "epsilon", "strategy_metrics")
        return RoundRecord(**{name: getattr(self.without_figures(), name) for name in kept})

    def to_dict(self) -> dict[str, Any]:
        """The fields by name, with each failure as a dict. The values are not copied."""
        return vars(self) | {"failures": [vars(failure) for failure in self.failures]}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "RoundRecord":
        """The record that `to_dict` and JSON turned into `fields`."""
        restored = {
            "participants": tuple(fields["participants"]),
            "failures": tuple(Failure(**failure) for failure in fields["failures"]),
            "client_scores": {int(node): s for node, s in fields["client_scores"].items()},
            "client_epsilons": {
                int(node): math.inf if spent is None else spent  # JSON has no infinity.
                for node, spent in fields.get("client_epsilons", {}).items()
            },
            "notes": tuple(fields["notes"]),
        }
        return cls(**{**fields, **restored})

    def __str__(self) -> str:
        scores = {"train loss": self.train_loss, "loss": self.loss, **self.metrics}
        scores["ε"] = self.epsilon
        scores["largest client ε"] = max(self.client_epsilons.values(), default=None)
        parts = [f"round {self.round}"]
        if self.participants or self.failures or not self.updated:
            parts.append(f"{len(self.participants)} client{'s' * (len(self.participants) != 1)}")
        parts += [f"{name} {value:.4f}" for name, value in scores.items() if value is not None]
        parts += [f"{self.seconds:.1f} s"] if self.seconds else []
        if self.simulated_seconds is not None:
            parts.append(f"({self.simulated_seconds:.1f} s simulated)")
        lines = ["  ".join(parts), *self.notes, *summarize(self.failures)]
        return "\n  ".join(lines)


@contextlib.contextmanager
def showing_model(record: RoundRecord, read: Callable[[], Tensors]) -> Iterator[None]:
    """Give `record` its `state_dict` inside the block."""
    token = _shown.set((record, read))
    try:
        yield
    finally:
        _shown.reset(token)


def summarize(failures: Iterable[Failure], *, limit: int = 3) -> list[str]:
    """A line for each of the commonest reasons."""
    groups: dict[tuple[str, str], dict[int, None]] = {}
    for failure in failures:
        groups.setdefault((failure.stage, failure.reason), {})[failure.client] = None
    ranked = sorted(groups.items(), key=lambda group: -len(group[1]))
    lines = []
    for (stage, reason), clients in ranked[:limit]:
        who = f"client {next(iter(clients))}" if len(clients) == 1 else f"{len(clients)} clients"
        lines.append(f"{who} did not {stage}: {reason}")
    if len(ranked) > limit:
        lines.append(f"and {len(ranked) - limit} other reasons")
    return lines


def numbers(metrics: Mapping[str, Any]) -> dict[str, float]:
    return {key: float(v) for key, v in metrics.items() if isinstance(v, int | float | np.number)}


def weighted_means(reports: Iterable[tuple[Mapping[str, Any], float]]) -> dict[str, float]:
    """Each numeric metric's mean over the clients that report it, given each one's count."""
    sums: dict[str, tuple[float, float]] = {}
    for metrics, count in reports:
        for key, value in numbers(metrics).items():
            total, weight = sums.get(key, (0.0, 0.0))
            sums[key] = (total + value * count, weight + count)
    return {key: total / weight for key, (total, weight) in sums.items()}
