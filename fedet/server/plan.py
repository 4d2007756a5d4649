"""The settings of a run, checked before it starts."""

import functools
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedet.algorithms import FedBuff, is_custom
from fedet.algorithms.base import Algorithm, check_algorithm
from fedet.aliases import Config
from fedet.checks import flag, require_positive, whole
from fedet.errors import ConfigError
from fedet.privacy import SecAgg
from fedet.runtime.cache import LoadedProgram
from fedet.runtime.metrics import Metric
from fedet.server.flower import strategies, strategy_state
from fedet.server.flower.parts import Parts, parts_of
from fedet.server.goal import Goal
from fedet.server.history import RoundRecord
from fedet.wire import RoundConfig, Schema
from fedet.wire.compression import Compression
from fedet.wire.config import sendable

ConfigLike = Config | Callable[[int], Config] | None
OnRound = Callable[[RoundRecord], object]


@dataclass(frozen=True, kw_only=True)
class Simulated:
    """What a simulation knows of its clients for the history, and a real fleet's server cannot.

    Attributes:
        settings: The arguments that only `simulate` has.
        names: The user that each client stands for.
        count_labels: A client's number of examples in each class, or None if it has no classes.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    names: Mapping[int, str] = field(default_factory=dict)
    count_labels: Callable[[int], Mapping[int, int] | None] = lambda _: None


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The arguments of `server_app`, which documents them."""

    program: LoadedProgram
    schema: Schema
    rounds: int
    strategy: strategies.Strategy
    config: ConfigLike
    initial: Mapping[str, Any] | None
    test: Any
    metrics: Mapping[str, Metric]
    algorithm: Algorithm | None
    evaluate_clients: bool
    compression: str | None
    secagg: SecAgg | None
    seed: int
    run_dir: str | os.PathLike[str] | None
    resume: bool
    min_clients: int
    timeout: float
    on_round: OnRound | None
    keep_best: str | None
    simulated: Simulated = field(default_factory=Simulated)
    fedbuff: FedBuff | None = None
    """Trains in place of `strategy`, which then only chooses the clients that evaluate."""
    columns: tuple[str, ...] | None = None
    """The order of a table's columns, where that is known before any client is asked."""
    uses_local_dp: bool = False
    """Whether the clients are known to noise their updates."""

    def __post_init__(self) -> None:
        for name, low in (("rounds", 1), ("min_clients", 1), ("seed", 0)):
            object.__setattr__(self, name, whole(name, getattr(self, name), low))
        require_positive("timeout", self.timeout)
        if self.secagg is not None and not isinstance(self.secagg, SecAgg):
            raise ConfigError(f"secagg is {self.secagg!r}, but must be a fedet.SecAgg().")
        for name in ("evaluate_clients", "resume"):
            flag(name, getattr(self, name))
        if self.on_round is not None and not callable(self.on_round):
            raise ConfigError(
                f"on_round is {self.on_round!r:.80}, but must be a function of a round's record."
            )
        if not isinstance(self.run_dir, str | os.PathLike | None) or self.run_dir == "":
            raise ConfigError(f"run_dir is {self.run_dir!r:.80}, but must be a folder's path.")
        compression = None if self.compression is None else Compression.parse(self.compression)
        strategies.check_combination(
            self.strategy, secagg=bool(self.secagg), compression=compression
        )
        self.parts.check()
        self._check_algorithm()
        self._check_goal()
        if self.fedbuff and self.secagg:
            raise ConfigError(
                "SecAgg+ needs all the clients of a sum to work at once, and under FedBuff they do "
                "not. Leave out one of secagg and FedBuff."
            )
        if not callable(self.config):
            self.round_config(1)
        if self.resume and self.run_dir is None:
            raise ConfigError("resume=True needs the folder of the run. Name it with run_dir=.")
        if self.resume and (cls := strategy_state.unsavable(self.strategy)):
            raise ConfigError(
                f"Cannot resume with {cls}, because its state cannot be saved. Give it the "
                "methods state_dict() and load_state_dict(state)."
            )

    @functools.cached_property
    def parts(self) -> Parts:
        return parts_of(self.strategy)

    @functools.cached_property
    def weighs_equally(self) -> bool:
        """An accountant's ε holds only if no client has more of the mean than another."""
        return strategies.setting(self.strategy, "accountant") is not None

    @property
    def goal(self) -> Goal | None:
        return None if self.keep_best is None else Goal.parse("keep_best", self.keep_best)

    @property
    def has_own_code(self) -> bool:
        """Whether a strategy or an algorithm of the user's sees the round config."""
        return is_custom(self.algorithm) or not strategies.all_stock(self.strategy)

    def why_no_uploads(self) -> str | None:
        """Why the strategy cannot go with an algorithm whose clients send tensors, if so."""
        if self.fedbuff:
            return "FedBuff's updates come from different rounds. Use a synchronous strategy."
        if wrapper := self.parts.hidden_wrapper:
            return (
                f"{type(wrapper).__name__} would not noise them while your own aggregation calls "
                "it. Put the wrapper outermost, as Flower wrote it."
            )
        if layer := strategies.robust(self.strategy):
            return (
                f"their plain mean would let through what {type(layer).__name__} is there to keep "
                "out. Use a strategy that averages."
            )
        return None

    def _check_algorithm(self) -> None:
        algorithm = check_algorithm(self.algorithm)
        if algorithm is None or not algorithm.needs_exact_means:
            return
        layer = strategies.dp_wrapper(self.strategy) or strategies.beyond_the_mean(self.strategy)
        if layer or self.uses_local_dp:
            raise ConfigError(
                f"{type(algorithm).__name__} needs the exact mean of the clients' updates, which "
                f"{type(layer).__name__ if layer else 'local DP'} does not give. Leave one out."
            )

    def _check_goal(self) -> None:
        """Refuse a score that no round can have. What clients report is known only later."""
        if (goal := self.goal) is None or self.evaluate_clients:
            return
        if not strategies.all_stock(self.strategy) or strategies.setting(
            self.strategy, "evaluate_fn"
        ):
            return
        names = ["train_loss"]
        if self.test is not None:
            names += ["loss", *(["accuracy"] if self.program.manifest.accuracy else ())]
            names += self.metrics or ()
        if goal.name not in names:
            raise ConfigError(
                f"keep_best names {goal.name!r:.80}, but this run has only the scores {names}. "
                "Name one of those, or give it test data or a metric."
            )

    def round_config(self, number: int) -> dict[str, Any]:
        config = self.config(number) if callable(self.config) else self.config
        plain = sendable({} if config is None else config)
        settings = RoundConfig.parse(plain)
        settings.check(self.program.manifest)
        return plain
