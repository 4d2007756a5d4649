"""A run's options with its program: all that is settled before round 1."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fedet.algorithms import FedBuff, is_custom
from fedet.aliases import Tensors
from fedet.checks import patterns_in
from fedet.data.batch import source_for
from fedet.data.names import Names
from fedet.errors import ConfigError
from fedet.runtime.cache import LoadedProgram, ProgramLike
from fedet.runtime.metrics import check_metrics
from fedet.server.best import Goal
from fedet.server.flower.strategies import default_strategy, read_strategy
from fedet.server.options import Options
from fedet.wire.compression import Compression
from fedet.wire.config import RoundConfig, canonical, sendable
from fedet.wire.schema import schema_of


@dataclass(frozen=True, kw_only=True)
class Simulated:
    """What a simulation knows of its clients, and a real fleet's server cannot.

    Attributes:
        settings: The arguments that only `simulate` has.
        names: The user that each client stands for.
        table_names: Those of the clients' tables.
        has_local_dp, has_record_dp: Whether the clients are known to noise their updates.
        has_plain_clients: Whether they are known to run no code of the user's.
        has_metrics: Whether they are given the run's `metrics`.
        count_labels: A client's number of examples in each class, or None if it has no classes.
        personal: A client's personal tensors.
        epsilon: All that a client's ledger holds, if it is under DP.
    """

    settings: Mapping[str, Any] = field(default_factory=dict)
    names: Mapping[int, str] = field(default_factory=dict)
    table_names: Names = field(default=Names())
    has_local_dp: bool = False
    has_record_dp: bool = False
    has_plain_clients: bool = False
    has_metrics: bool = False
    count_labels: Callable[[int], Mapping[int, int] | None] = lambda _: None
    personal: Callable[[int], Tensors] | None = None
    epsilon: Callable[[int], float | None] = lambda _: None


class Plan:
    """What the options come to.

    Attributes:
        strategy: Under FedBuff, it only chooses the clients that evaluate.
        is_private: Whether the server adds noise.
        has_own_code: Whether a strategy or an algorithm of the user's sees the round config.
        table_names: What is known of the names of tables before any client is asked.
        run_config: Flower's, whose keys the app may pass on without their being fedet's.
    """

    def __init__(
        self,
        program: ProgramLike,
        options: Options,
        simulated: Simulated | None = None,
        run_config: Mapping[str, Any] | None = None,
    ) -> None:
        self.options, self.run_config = options, run_config or {}
        self.simulated = simulated or Simulated()
        self.program = LoadedProgram.of(program, method=options.method)
        self.personal = patterns_in("personal", options.personal)
        self.schema = schema_of(self.program, self.personal)
        self.trains = options.algorithm is None or options.algorithm.trains
        self.rounds = options.rounds or (10 if self.trains else 1)
        given, manifest = options.strategy, self.program.manifest
        self.fedbuff = given if isinstance(given, FedBuff) else None
        self.strategy = read_strategy(
            default_strategy() if self.fedbuff or given is None else given
        )
        self.dp = self.strategy.dp
        self.is_private = self.dp is not None and self.dp.is_private
        self.clips_on_clients = bool(self.dp and (options.secagg or self.dp.clips_on_clients))
        # The noise is enough only if no client has more of the mean than another.
        self.weighs_equally = self.is_private or options.weighting == "uniform"
        self.has_own_code = is_custom(options.algorithm) or not self.strategy.is_stock
        self.metrics = check_metrics(options.metrics, has_accuracy=manifest.accuracy)
        self.goal = (
            None if options.keep_best is None else Goal.parse("keep_best", options.keep_best)
        )
        self.compression = None
        if options.compression is not None:
            self.compression = Compression.parse(options.compression)
        trained_on = getattr(options.initial, "table_names", Names())
        self.table_names = manifest.names | trained_on | self.simulated.table_names
        if options.test is not None:
            own = source_for(options.test, manifest.inputs).names.arranged(self.table_names)
            self.table_names = self.table_names | own
        self._configs: dict[int, dict[str, Any]] = {}

    def round_config(self, number: int) -> dict[str, Any]:
        """A function is asked once a round, so that the history holds what the clients got."""
        config = self.options.config
        if (key := number if callable(config) else 1) not in self._configs:
            config = config(number) if callable(config) else config
            settings = RoundConfig.parse(plain := sendable({} if config is None else config))
            settings.check(self.program.manifest)
            settings.require_effect()
            if ours := [name for name in plain if canonical(name).startswith("fedet-")]:
                raise ConfigError(
                    f"The config has {ours[0]!r:.80}, but only fedet sets keys that start with "
                    "'fedet-'. Give the run an option, such as compression=, or rename the key."
                )
            self._configs[key] = plain
        return self._configs[key]

    def quorum_of(self, asked: int) -> int:
        """The replies that a round needs, of so many requests."""
        quorum = self.options.quorum or 0
        return math.ceil(quorum * asked - 1e-9) if isinstance(quorum, float) else quorum

    def why_no_uploads(self) -> str | None:
        """Why the strategy cannot go with an algorithm whose clients send tensors, if so."""
        if self.fedbuff:
            return "FedBuff's updates come from different rounds. Use a synchronous strategy."
        if self.strategy.family and self.strategy.family.is_robust:
            return (
                f"their plain mean would let through what {self.strategy.name} is there to keep "
                "out. Use a strategy that averages."
            )
        return None
