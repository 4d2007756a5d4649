"""`simulate`: a `client_app` and a `server_app`, joined by a grid of simulated nodes."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fedet.algorithms import Algorithm, FedBuff
from fedet.aliases import Tensors
from fedet.checks import flag, patterns_in, whole
from fedet.client.handler import ClientFn
from fedet.client.store import ClientState, ContextStore
from fedet.data.partitions import require_same_users, user_names
from fedet.errors import ConfigError, DataError
from fedet.privacy import LocalDP, SecAgg
from fedet.privacy.mods import Mod, Protections, read_mods
from fedet.runtime import RecordDP
from fedet.runtime.cache import LoadedProgram, ProgramLike, as_program
from fedet.runtime.metrics import Metric, check_metrics
from fedet.server import RoundRecord, RunResult, server_app
from fedet.server.flower import strategies
from fedet.server.plan import ConfigLike, OnRound, Plan, Simulated
from fedet.simulation.clients import Clients, per_client
from fedet.simulation.clock import Clock
from fedet.simulation.engines import Engine
from fedet.simulation.grid import App, LocalGrid, context_of, quiet_flower
from fedet.simulation.partitions import Partitioned, central_test, datasets_of
from fedet.simulation.progress import show_progress
from fedet.simulation.states import IN_MEMORY, ReadOnDemand

_TIMEOUT = 3600


def simulate(
    program: ProgramLike,
    partitions: Any,
    *,
    rounds: int = 10,
    strategy: strategies.Strategy | FedBuff | None = None,
    algorithm: Algorithm | None = None,
    config: ConfigLike = None,
    test: Any = None,
    client_tests: Any = None,
    client_fn: ClientFn | None = None,
    client_app: App | None = None,
    evaluate_clients: bool | None = None,
    metrics: Mapping[str, Metric] | None = None,
    initial: Mapping[str, Any] | None = None,
    personal: str | Iterable[str] = (),
    compression: str | None = None,
    secagg: SecAgg | None = None,
    local_dp: LocalDP | None = None,
    record_dp: RecordDP | None = None,
    mods: Iterable[Mod] = (),
    dropout_rates: float | Sequence[float] | None = None,
    speeds: float | Sequence[float] | None = None,
    timeout: float = _TIMEOUT,
    seed: int = 0,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    keep_best: str | None = None,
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
            It is indexed when that client is sampled, so it may be lazy. With `client_fn` or
            `client_app`, it is the number of clients.
        client_tests: Each client's test data, on which it scores the model after each round.
        client_fn: Your own function from a node's `Context` to its `ExecuTorchClient`. The node
            config has `partition-id` and `num-partitions`.
        client_app: Your own Flower `ClientApp`, of any kind.
        evaluate_clients: Whether the clients score each round's model. By default they do if
            there are `client_tests`.
        dropout_rates: The chance that a client drops out of a round: one for all, or one each.
        speeds: The examples that a client trains on in a second: one for all, or one each.
            `deadline-seconds` and `timeout` then go by this simulated time.
        timeout: A client that takes more seconds than this has failed.
        progress: Show a progress bar and a line for each round.
        engine: `"local"` for worker processes on this machine, or `"ray"` for Flower's Ray
            actors, on the cluster that `RAY_ADDRESS` names or else on this machine.
        workers: How many clients run at once. The default is one for each core. With 0 they
            take turns in this process, which suits a debugger.

    `local_dp`, `record_dp` and `mods` are as for `client_app`, and the rest as for `server_app`.

    Example:
        >>> parts = fedet.data.iid((x, y), 3)
        >>> result = fedet.simulate(program, parts, rounds=2, workers=0, progress=False)
        >>> result.history[-1].participants
        (0, 1, 2)
    """
    program, personal = as_program(program), patterns_in("personal", personal)
    metrics = check_metrics(
        metrics, has_accuracy=LoadedProgram.of(program, method=method).manifest.accuracy
    )
    if on_round is not None and not callable(on_round):
        raise ConfigError(f"on_round is {on_round!r:.80}, but must be a function of a record.")
    flag("progress", progress)
    protections = read_mods(
        mods, require_secagg=secagg is not None, local_dp=local_dp, record_dp=record_dp
    )
    if evaluate_clients is None:
        evaluate_clients = client_tests is not None
    if record_dp is not None:
        _check_record_dp(LoadedProgram.of(program, method=method), evaluate_clients)
    data = None
    if client_fn is None and client_app is None:
        partitions, tests = _data_sets(partitions, client_tests)
        population = len(partitions)
        client_fn = data = Partitioned(
            program=program,
            partitions=partitions,
            tests=tests,
            personal=personal,
            metrics=metrics,
            algorithm=algorithm,
            method=method,
            seed=seed,
        )
    else:
        _check_own_clients(client_fn, client_app, client_tests, protections)
        population = whole("With client_fn or client_app, partitions", partitions, 1)
    clients = Clients(
        client_fn=client_fn,
        app=client_app,
        base=program.base,
        protections=protections,
        seed=seed,
        dropout_rates=per_client("dropout_rates", dropout_rates, population, rates=True),
        speeds=per_client("speeds", speeds, population, rates=False),
    )

    def report(record: RoundRecord) -> object:
        show(record)
        return None if on_round is None else on_round(record)

    server = server_app(
        program,
        strategy=strategy,
        rounds=rounds,
        algorithm=algorithm,
        config=config,
        initial=initial,
        test=central_test(test, seed),
        metrics=metrics,
        evaluate_clients=evaluate_clients,
        run_dir=run_dir,
        resume=resume,
        keep_best=keep_best,
        on_round=report,
        personal=personal,
        compression=compression,
        secagg=secagg,
        timeout=timeout,
        seed=seed,
        method=method,
    )
    settings = {
        "clients": population,
        "personal": personal,
        "method": method,
        "local_dp": protections.local_dp,
        "record_dp": record_dp,
        "dropout_rates": dropout_rates,
        "speeds": speeds,
        "engine": engine,
        "workers": workers,
    }
    simulated = Simulated(settings=settings)
    if data is not None:
        simulated = replace(simulated, names=user_names(partitions), count_labels=data.count_labels)
    server.plan = replace(
        server.plan,
        simulated=simulated,
        columns=(data and data.columns()) or server.plan.columns,
        uses_local_dp=protections.local_dp is not None,
    )
    # Simulated seconds say nothing of how long a healthy worker may take.
    runner = Engine(engine, workers, timeout if speeds is None else max(timeout, _TIMEOUT))
    with quiet_flower(), runner.grid(clients.build_app, population) as grid:
        grid.clock = None if speeds is None else Clock()
        # A mod or a client of the user's may keep state where no checkpoint of the node has it.
        grid.may_repeat = data is not None and not protections.mods
        grid.identity = {
            "local_dp": protections.local_dp and repr(protections.local_dp),
            "record_dp": record_dp and "on",
        }
        run = server.start(grid)
        with show_progress(rounds, done=len(run.history), visible=progress) as show:
            server.finish(run)
    return replace(server.result, personal=_personal(grid, server.plan))


def _data_sets(partitions: Any, client_tests: Any) -> tuple[Sequence[Any], Sequence[Any] | None]:
    require_same_users(partitions, client_tests)
    partitions = datasets_of("partitions", partitions)
    tests = None if client_tests is None else datasets_of("client_tests", client_tests)
    if tests is not None and len(tests) != len(partitions):
        raise DataError(
            f"There are {len(partitions)} partitions but {len(tests)} client_tests. "
            "Give one for each client."
        )
    return partitions, tests


def _check_record_dp(program: LoadedProgram, evaluate_clients: bool) -> None:
    if not program.manifest.per_example:
        raise ConfigError("record_dp needs a program that was exported with per_example=True.")
    if evaluate_clients:
        raise ConfigError(
            "Under record_dp the clients report no scores, since no noise would protect them. "
            "Leave out client_tests and evaluate_clients, and score on the server with test=."
        )


def _check_own_clients(client_fn: Any, app: Any, client_tests: Any, given: Protections) -> None:
    """Refuse the options that would otherwise have no effect on the user's own clients."""
    if client_fn is not None and app is not None:
        raise ConfigError("Give client_fn or client_app, not both.")
    if not callable(own := app if client_fn is None else client_fn):
        raise ConfigError(f"{own!r:.80} is neither a client_fn nor a ClientApp.")
    if client_tests is not None:
        raise ConfigError(
            "Your own clients bring their own test data. Leave out client_tests, and pass "
            "evaluate_clients=True."
        )
    if app is not None and (given.mods or given.local_dp or given.record_dp):
        raise ConfigError(
            "record_dp, mods and local_dp cannot be added to a client_app. Build it with them."
        )


def _personal(grid: LocalGrid, plan: Plan) -> Mapping[int, Tensors]:
    """What each client has in place of the global tensors: by its patterns, or its algorithm."""
    states, digest, algorithm = grid.states, plan.program.digest, type(plan.algorithm).__name__

    def read(node: int) -> Tensors:
        state = ClientState(ContextStore(context_of(node, states[node])), digest)
        own = state.of_algorithm(algorithm, "").get("personal", {})
        return {name: array.copy() for name, array in (state.personal() | own).items()}

    found = ReadOnDemand(
        filter(read, states if plan.schema.personal or plan.algorithm else ()), read
    )
    return dict(found) if states.size <= IN_MEMORY else found
