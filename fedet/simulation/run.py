"""`simulate`: a `client_app` and a `server_app`, joined by an in-process grid."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.app import Context, RecordDict

from fedet.client import ExecuTorchClient, client_app
from fedet.client.app import Mod
from fedet.client.client import Metrics
from fedet.client.loaded import LoadedProgram, ProgramLike
from fedet.client.store import ContextStore, personal_key
from fedet.data.source import Source
from fedet.errors import ConfigError, DataError
from fedet.privacy import LocalDP, SecAgg
from fedet.program import load
from fedet.server import RoundRecord, RunResult, server_app
from fedet.server.app import OnRound
from fedet.server.plan import ConfigLike
from fedet.server.strategies import Strategy
from fedet.simulation.engines import open_grid
from fedet.simulation.grid import LocalGrid, quiet_flower
from fedet.simulation.progress import show_progress


def simulate(
    program: ProgramLike,
    partitions: Sequence[Any],
    *,
    rounds: int = 10,
    strategy: Strategy | None = None,
    config: ConfigLike = None,
    test: Any = None,
    client_tests: Sequence[Any] | None = None,
    metrics: Metrics | None = None,
    initial: Mapping[str, Any] | None = None,
    personal: str | Iterable[str] = (),
    compression: str | None = None,
    secagg: SecAgg | None = None,
    local_dp: LocalDP | None = None,
    mods: Iterable[Mod] = (),
    seed: int = 0,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_round: OnRound | None = None,
    progress: bool = True,
    engine: str = "local",
    workers: int | None = None,
    method: str | None = None,
) -> RunResult:
    """Train `program` across one simulated client for each partition.

    The same seed gives the same result, DP noise and SecAgg+ rounding aside. A client whose
    partition is empty or invalid fails, and the run goes on without it.

    Args:
        partitions: Each client's training data. It is indexed when that client is sampled, so
            it may be lazy.
        client_tests: Each client's test data, on which it scores the model after each round.
        progress: Show a progress bar and a line for each round.
        engine: Where the clients run. `"local"` is this process.

    `local_dp` and `mods` are those of `client_app`, and the rest those of `server_app`.
    """
    if engine != "local":
        raise ConfigError(f"engine is {engine!r}, but the only engine is 'local'.")
    population = _count("partitions", partitions)
    if client_tests is not None and _count("client_tests", client_tests) != population:
        raise DataError(
            f"There are {population} partitions but {len(client_tests)} client_tests. "
            "Give one for each client."
        )
    program = load(program) if isinstance(program, str | os.PathLike) else program
    patterns = (personal,) if isinstance(personal, str) else tuple(personal)
    clients = _Clients(program, partitions, client_tests, patterns, metrics, method)
    build = functools.partial(
        client_app, clients, require_secagg=secagg is not None, local_dp=local_dp, mods=tuple(mods)
    )

    def report(record: RoundRecord) -> object:
        show(record)
        return on_round and on_round(record)

    server = server_app(
        program,
        rounds=rounds,
        strategy=strategy,
        config=config,
        initial=initial,
        personal=patterns,
        test=test,
        metrics=metrics,
        evaluate_clients=client_tests is not None,
        compression=compression,
        secagg=secagg,
        seed=seed,
        run_dir=run_dir,
        resume=resume,
        on_round=report,
        method=method,
    )
    with (
        open_grid(build, population, workers=workers, patience=3600) as grid,
        quiet_flower(),
        show_progress(rounds, visible=progress) as show,
    ):
        server(grid, Context(grid.run.run_id, 0, {}, RecordDict(), {}))
    key = personal_key(LoadedProgram.of(program, method=method).digest)
    return replace(server.result, personal=_stored(grid, key) if patterns else {})


@dataclass(frozen=True)
class _Clients:
    """The `client_fn` of a simulation. Unlike a closure, it can be pickled."""

    program: ProgramLike
    partitions: Sequence[Any]
    tests: Sequence[Any] | None
    personal: tuple[str, ...]
    metrics: Metrics | None
    method: str | None

    def __call__(self, context: Context) -> ExecuTorchClient:
        index = int(context.node_config["partition-id"])
        return ExecuTorchClient(
            self.program,
            self.partitions[index],
            None if self.tests is None else self.tests[index],
            personal=self.personal,
            metrics=self.metrics,
            method=self.method,
        )


def _count(name: str, datasets: Any) -> int:
    indexable = hasattr(datasets, "__len__") and hasattr(datasets, "__getitem__")
    is_pair = isinstance(datasets, tuple) and any(hasattr(item, "dtype") for item in datasets)
    if not indexable or is_pair or isinstance(datasets, str | Source | np.ndarray):
        raise DataError(
            f"{name} must be a sequence with one data set for each client, such as "
            f"[(X0, Y0), (X1, Y1)], not this {type(datasets).__name__}. To split one data set, "
            "use fedet.data.iid or fedet.data.dirichlet."
        )
    if not len(datasets):
        raise DataError(f"{name} is empty. Give a data set for at least one client.")
    return len(datasets)


def _stored(grid: LocalGrid, key: str) -> dict[int, dict[str, np.ndarray]]:
    stores = {node: ContextStore(grid.context(node)).get(key) for node in grid.state_dict()}
    return {
        node: {name: array.copy() for name, array in tensors.items()}
        for node, tensors in stores.items()
        if tensors
    }
