"""The settings of a run, checked before it starts."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from fedet.aliases import Config
from fedet.checks import flag, require_positive, whole
from fedet.client.client import Metrics
from fedet.client.loaded import LoadedProgram
from fedet.errors import ConfigError
from fedet.privacy import SecAgg
from fedet.runtime.metrics import check_metrics
from fedet.server import strategies, strategy_state
from fedet.server.history import RoundRecord
from fedet.wire import Layout, RoundConfig
from fedet.wire.compression import Compression
from fedet.wire.config import sendable

ConfigLike = Config | Callable[[int], Config] | None
OnRound = Callable[[RoundRecord], object]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """The arguments of `server_app`, which documents them."""

    program: LoadedProgram
    layout: Layout
    rounds: int
    strategy: strategies.Strategy
    config: ConfigLike
    initial: Mapping[str, Any] | None
    test: Any
    metrics: Metrics | None
    evaluate_clients: bool
    compression: str | None
    secagg: SecAgg | None
    seed: int
    run_dir: str | os.PathLike[str] | None
    resume: bool
    min_clients: int
    timeout: float
    on_round: OnRound | None

    def __post_init__(self) -> None:
        for name, low in (("rounds", 1), ("min_clients", 1), ("seed", 0)):
            object.__setattr__(self, name, whole(name, getattr(self, name), low))
        require_positive("timeout", self.timeout)
        if self.secagg is not None and not isinstance(self.secagg, SecAgg):
            raise ConfigError(f"secagg is {self.secagg!r}, but must be a fedet.SecAgg().")
        for name in ("evaluate_clients", "resume"):
            flag(name, getattr(self, name))
        check_metrics(self.metrics)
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
        if not callable(self.config):
            self.round_config(1)
        if self.resume and self.run_dir is None:
            raise ConfigError("resume=True needs the folder of the run. Name it with run_dir=.")
        if self.resume and (cls := strategy_state.unsavable(self.strategy)):
            raise ConfigError(
                f"Cannot resume with {cls}, because its state cannot be saved. Give it the "
                "methods state_dict() and load_state_dict(state)."
            )

    def round_config(self, number: int) -> dict[str, Any]:
        config = self.config(number) if callable(self.config) else self.config
        plain = sendable({} if config is None else config)
        settings = RoundConfig.parse(plain)
        settings.warn_of_unread(read_elsewhere=True)
        settings.check(self.program.manifest)
        return plain
