"""The options of a run, as a user gives them."""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from fedet.algorithms import Algorithm, FedBuff
from fedet.algorithms.base import check_algorithm
from fedet.aliases import Config
from fedet.checks import flag, real, require_positive, whole
from fedet.errors import ConfigError
from fedet.privacy.secagg import SecAgg
from fedet.runtime.metrics import Metric
from fedet.server.flower.strategies import Strategy
from fedet.server.history import RoundRecord

ConfigLike = Config | Callable[[int], Config] | None


@dataclass(kw_only=True)
class Options:
    """What `server_app`, `simulate` and `Federation` all take. `server_app` documents them."""

    rounds: int | None = None
    strategy: Strategy | FedBuff | None = None
    algorithm: Algorithm | None = None
    config: ConfigLike = None
    initial: Mapping[str, Any] | None = None
    personal: str | Iterable[str] = ()
    weighting: Literal["examples", "uniform"] = "examples"
    test: Any = None
    metrics: Mapping[str, Metric] | None = None
    evaluate_clients: bool | None = None
    evaluate_every: int = 1
    compression: str | None = None
    secagg: SecAgg | None = None
    seed: int = 0
    run_dir: str | os.PathLike[str] | None = None
    resume: bool = False
    keep_best: str | None = None
    exact_history: bool = False
    min_clients: int = 1
    quorum: float | None = None
    timeout: float = 3600
    deliver: bool = True
    on_round: Callable[[RoundRecord], object] | None = None
    method: str | None = None

    def __post_init__(self) -> None:
        self.rounds = None if self.rounds is None else whole("rounds", self.rounds, 1)
        for name, low in (("min_clients", 1), ("evaluate_every", 1), ("seed", 0)):
            setattr(self, name, whole(name, getattr(self, name), low))
        for name in ("resume", "exact_history", "deliver"):
            flag(name, getattr(self, name))
        if self.evaluate_clients is not None:
            flag("evaluate_clients", self.evaluate_clients)
        require_positive("timeout", self.timeout)
        if self.quorum is not None:
            require_positive("quorum", self.quorum)
            real("quorum", self.quorum, 1 if isinstance(self.quorum, float) else 1e9)
        check_algorithm(self.algorithm)
        is_path = isinstance(self.run_dir, str | os.PathLike) and self.run_dir != ""
        for name, is_right, wanted in (
            (
                "weighting",
                str(self.weighting) in ("examples", "uniform"),
                "'examples' or 'uniform'",
            ),
            ("secagg", isinstance(self.secagg, SecAgg | None), "a fedet.SecAgg()"),
            (
                "on_round",
                self.on_round is None or callable(self.on_round),
                "a function of a record",
            ),
            ("run_dir", self.run_dir is None or is_path, "a folder's path"),
        ):
            if not is_right:
                raise ConfigError(f"{name} is {getattr(self, name)!r:.80}, but must be {wanted}.")
        if self.resume and self.run_dir is None:
            raise ConfigError("resume=True needs the folder of the run. Name it with run_dir=.")
