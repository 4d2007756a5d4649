"""What a run gives: its models, and its history as tables by round and by client."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedet.aliases import Tensors
from fedet.data.names import Names
from fedet.errors import FedetError
from fedet.server.history import RoundRecord
from fedet.wire.codes import may_have_worked

if TYPE_CHECKING:
    import pandas


class NamedState(dict[str, np.ndarray]):
    """A model that was trained on a table. As a run's `initial`, it brings that table's names."""

    def __init__(self, tensors: Tensors, table_names: Names) -> None:
        super().__init__(tensors)
        self.table_names = table_names


class Frames:
    """The tables of a run that has ended, or of one that was saved."""

    history: tuple[RoundRecord, ...]
    names: dict[int, str]
    table_names: Names
    best: "BestModel | None"

    def __post_init__(self) -> None:
        for fields in map(vars, filter(None, (self, self.best)) if self.table_names else ()):
            fields["state_dict"] = NamedState(fields["state_dict"], self.table_names)

    @property
    def epsilon(self) -> float | None:
        """The privacy that the run spent, or None if it had no accountant."""
        return self.history[-1].epsilon if self.history else None

    @property
    def client_epsilons(self) -> dict[int, float]:
        """An upper bound on the ε of each client that has record-level or local DP."""
        return client_epsilons(self.history)

    def to_frame(self) -> "pandas.DataFrame":
        """The history as a pandas frame, with a row for each round and a column for each metric."""
        rows = []
        for record in self.history:
            row = {k: v for k, v in vars(record).items() if isinstance(v, int | float)}
            row |= {"participants": len(record.participants), "failures": len(record.failures)}
            scores = record.metrics | {f"client_{k}": v for k, v in record.client_metrics.items()}
            rows.append(_with_scores(row, scores))
        return _frame(rows, "round")

    def client_frame(self) -> "pandas.DataFrame":
        """A pandas frame with a row for each client: its name, counts, ε and last scores."""
        return _frame(client_rows(self.history, self.names), "client")


@dataclass(frozen=True, kw_only=True)
class BestModel:
    """The model that `keep_best` chose.

    Attributes:
        round: The round that gave it.
        name: The score by which it was chosen.
        score: Its value.
        state_dict: The model, by its own names, as in `RunResult`.
    """

    round: int
    name: str
    score: float
    state_dict: Tensors = field(repr=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class RunResult(Frames):
    """The end of a run.

    Attributes:
        state_dict: The global model, ready for `Trainer.load_state_dict`. Personal tensors
            have their initial values.
        history: One record for each round, those before a resume included.
        personal: In a simulation, the personal tensors of each client that has trained.
        best: The model of the best round, if the run has `keep_best` and a round had that score.
        names: The user that each client stands for, if the partitions came from `by_user`.
        table_names: The columns, targets and classes that the model goes with, for `Trainer`.
        server_state: What the algorithm has left in `server.state`.
        run_dir: Where the run is saved.
    """

    state_dict: dict[str, np.ndarray] = field(repr=False)
    history: tuple[RoundRecord, ...]
    personal: Mapping[int, dict[str, np.ndarray]] = field(default_factory=dict, repr=False)
    best: BestModel | None = None
    names: dict[int, str] = field(default_factory=dict, repr=False)
    table_names: Names = field(default=Names(), repr=False)
    server_state: dict[str, Any] = field(default_factory=dict, repr=False)
    run_dir: Path | None = None


def client_epsilons(history: Iterable[RoundRecord]) -> dict[int, float]:
    """It is infinite where the server cannot know it.

    That is so for a client that gave no ε for some update, that has lost its ledger, or that may
    have trained since it last gave one.
    """
    first: dict[int, float] = {}
    spent: dict[int, float] = {}
    uncounted: set[int] = set()
    unheard: set[int] = set()
    for record in history:
        uncounted |= set(record.participants) - record.client_epsilons.keys()
        unheard |= {
            f.client for f in record.failures if f.stage == "train" and may_have_worked(f.code)
        }
        unheard -= record.client_epsilons.keys()
        for client, epsilon in record.client_epsilons.items():
            # A ledger grows with each update, unless it began again.
            if 0 < epsilon <= first.get(client, 0) and client in record.participants:
                uncounted.add(client)
            first.setdefault(client, epsilon)
            spent[client] = max(epsilon, spent.get(client, 0))
    unknown = dict.fromkeys((uncounted & spent.keys()) | (unheard if spent else set()), math.inf)
    return dict(sorted((spent | unknown).items()))


def client_rows(history: Sequence[RoundRecord], names: Mapping[int, str]) -> list[dict[str, Any]]:
    """A row for each client that has a name or was asked, in order."""
    counts = {client: [0, 0] for client in names}
    scores: dict[int, dict[str, float]] = {}
    for record in history:
        for client in record.participants:
            counts.setdefault(client, [0, 0])[0] += 1
        for failure in record.failures:
            counts.setdefault(failure.client, [0, 0])[1] += 1
        scores |= record.client_scores
    rows, spent = [], client_epsilons(history)
    for client in sorted(counts.keys() | scores.keys()):
        row: dict[str, Any] = {"client": client} | ({"name": names.get(client)} if names else {})
        row["updates"], row["failures"] = counts.get(client, (0, 0))
        if client in spent:
            row["epsilon"] = spent[client]
        rows.append(_with_scores(row, scores.get(client, {})))
    return rows


def _with_scores(row: dict[str, Any], scores: Mapping[str, float]) -> dict[str, Any]:
    return row | {f"metric_{name}" if name in row else name: v for name, v in scores.items()}


def _frame(rows: list[dict[str, Any]], index: str) -> "pandas.DataFrame":
    try:
        import pandas
    except ImportError as error:
        raise FedetError("A data frame needs pandas: pip install 'fedet[report]'.") from error
    return pandas.DataFrame(rows, columns=None if rows else [index]).set_index(index)
