"""`simulate`: a `client_app` and a `server_app`, joined by a grid of simulated nodes."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedet.checks import flag
from fedet.client.client import Metrics
from fedet.client.loaded import ProgramLike, as_program
from fedet.client.store import ContextStore, personal_key
from fedet.errors import ConfigError, DataError
from fedet.privacy import LocalDP, SecAgg
from fedet.privacy.mods import Mod, read_mods
from fedet.server import RoundRecord, RunResult, server_app, strategies
from fedet.server.plan import ConfigLike, OnRound
from fedet.simulation.clients import Clients, central_test, datasets_of, per_client
from fedet.simulation.clock import Clock
from fedet.simulation.engines import Engine
from fedet.simulation.grid import LocalGrid, quiet_flower
from fedet.simulation.history import HistoryWriter
from fedet.simulation.progress import show_progress
from fedet.wire.layout import patterns_of

_TIMEOUT = 3600


def simulate(
    program: ProgramLike,
    partitions: Any,
    *,
    rounds: int = 10,
    strategy: strategies.Strategy | None = None,
    config: ConfigLike = None,
    test: Any = None,
    client_tests: Any = None,
    metrics: Metrics | None = None,
    initial: Mapping[str, Any] | None = None,
    personal: str | Iterable[str] = (),
    compression: str | None = None,
    secagg: SecAgg | None = None,
    local_dp: LocalDP | None = None,
    mods: Iterable[Mod] = (),
    dropout_rates: float | Sequence[float] | None = None,
    speeds: float | Sequence[float] | None = None,
    timeout: float = _TIMEOUT,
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

    The same seed gives the same result on any number of workers, DP noise and SecAgg+ rounding
    aside. A client whose partition is empty or invalid, or whose worker crashes, fails, and the
    run goes on without it.

    Args:
        partitions: Each client's training data, as a sequence or a `flwr-datasets` partitioner.
            It is indexed when that client is sampled, so it may be lazy.
        client_tests: Each client's test data, on which it scores the model after each round.
        dropout_rates: The chance that a client drops out of a round: one for all, or one each.
        speeds: The examples that a client trains on in a second: one for all, or one each.
            `deadline-seconds` and `timeout` then go by this simulated time.
        timeout: A client that takes more seconds than this has failed.
        run_dir: A folder for the checkpoint and the history, both written after each round.
        progress: Show a progress bar and a line for each round.
        engine: `"local"` for worker processes on this machine, or `"ray"` for Flower's Ray
            actors, on the cluster that `RAY_ADDRESS` names or else on this machine.
        workers: How many clients run at once. The default is one for each core. With 0 they
            take turns in this process, which suits a debugger.

    `local_dp` and `mods` are those of `client_app`, and the rest those of `server_app`.
    """
    partitions = datasets_of("partitions", partitions)
    population = len(partitions)
    tests = None if client_tests is None else datasets_of("client_tests", client_tests)
    if tests is not None and len(tests) != population:
        raise DataError(
            f"There are {population} partitions but {len(tests)} client_tests. "
            "Give one for each client."
        )
    if on_round is not None and not callable(on_round):
        raise ConfigError(f"on_round is {on_round!r:.80}, but must be a function of a record.")
    flag("progress", progress)
    protections = read_mods(mods, require_secagg=secagg is not None, local_dp=local_dp)
    clients = Clients(
        program=as_program(program),
        partitions=partitions,
        tests=tests,
        personal=patterns_of(personal),
        metrics=metrics,
        method=method,
        require_secagg=protections.require_secagg,
        local_dp=protections.local_dp,
        mods=protections.mods,
        seed=seed,
        dropout_rates=per_client("dropout_rates", dropout_rates, population, rates=True),
        speeds=per_client("speeds", speeds, population, rates=False),
    )
    strategy = strategies.default_strategy() if strategy is None else strategy
    # Asked once a round, so that the history holds what the clients were sent.
    config_of: Any = functools.cache(config) if callable(config) else lambda _: config

    def report(record: RoundRecord) -> object:
        if writer is not None:
            writer.add(record)
        show(record)
        return None if on_round is None else on_round(record)

    options: dict[str, Any] = {
        "rounds": rounds,
        "personal": clients.personal,
        "compression": compression,
        "secagg": secagg,
        "timeout": timeout,
        "seed": seed,
        "method": method,
    }
    server = server_app(
        clients.program,
        strategy=strategy,
        config=config_of if callable(config) else config,
        initial=initial,
        test=central_test(test, seed),
        metrics=metrics,
        evaluate_clients=tests is not None,
        run_dir=run_dir,
        resume=resume,
        on_round=report,
        **options,
    )
    # Simulated seconds say nothing of how long a healthy worker may take.
    runner = Engine(engine, workers, timeout if speeds is None else max(timeout, _TIMEOUT))
    writer = None
    if run_dir is not None:
        settings = {
            "program": clients.program.digest,
            "clients": population,
            "strategy": [_describe(layer) for layer in strategies.layers(strategy)],
            "config": "a function of the round" if callable(config) else config,
            **options,
            "local_dp": clients.local_dp,
            "dropout_rates": dropout_rates,
            "speeds": speeds,
            "engine": engine,
            "workers": workers,
        }
        writer = HistoryWriter(run_dir, settings, config_of, clients.count_labels)

    with quiet_flower(), runner.grid(clients.build_app, population) as grid:
        grid.clock = None if speeds is None else Clock()
        grid.identity = {"local_dp": clients.local_dp and repr(clients.local_dp)}
        run = server.start(grid)
        if writer is not None:
            writer.begin(run.history)
        with show_progress(rounds, done=len(run.history), visible=progress) as show:
            server.finish(run)
    own = _stored(grid, personal_key(clients.program.digest)) if clients.personal else {}
    return replace(server.result, personal=own)


def _describe(layer: object) -> dict[str, Any]:
    settings = {
        name: value
        for name, value in vars(layer).items()
        if isinstance(value, int | float | str) and not name.startswith("_")
    }
    return {"class": type(layer).__name__, **settings}


def _stored(grid: LocalGrid, key: str) -> dict[int, dict[str, np.ndarray]]:
    stores = {node: ContextStore(grid.context(node)).get(key) for node in grid.state_dict()}
    return {
        node: {name: array.copy() for name, array in tensors.items()}
        for node, tensors in stores.items()
        if tensors
    }
