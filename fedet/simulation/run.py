"""`simulate`: a `client_app` and a `server_app`, joined by a grid of simulated nodes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fedet.aliases import Tensors
from fedet.checks import flag, patterns_in, whole
from fedet.client.budget import Budget
from fedet.client.context import ContextStore
from fedet.client.handler import AppOptions, ClientFn
from fedet.client.mods import Mod, read_mods
from fedet.client.state import ClientState
from fedet.data.partitions import require_same_users, user_names
from fedet.errors import ConfigError, DataError
from fedet.privacy.dp import LocalDP
from fedet.runtime import RecordDP
from fedet.runtime.cache import LoadedProgram, ProgramLike, as_program
from fedet.runtime.metrics import check_metrics
from fedet.runtime.options import takes
from fedet.server import RunResult
from fedet.server.flower.drivers import quiet_flower
from fedet.server.options import Options
from fedet.server.plan import Plan, Simulated
from fedet.server.refusals import check_plan
from fedet.server.run import Run
from fedet.simulation.clients import App, Clients, per_client
from fedet.simulation.engines import Engine
from fedet.simulation.grid import LocalGrid
from fedet.simulation.jobs import context_of
from fedet.simulation.partitions import Partitioned, central_test, datasets_of
from fedet.simulation.progress import show_progress
from fedet.simulation.states import IN_MEMORY, ReadOnDemand


@dataclass(kw_only=True)
class SimulationOptions(Options):
    """The server's options, and those that only `simulate` has and documents."""

    client_tests: Any = None
    client_fn: ClientFn | None = None
    client_app: App | None = None
    local_dp: LocalDP | None = None
    record_dp: RecordDP | None = None
    mods: Iterable[Mod] = ()
    dropout_rates: float | Sequence[float] | None = None
    speeds: float | Sequence[float] | None = None
    progress: bool = True
    engine: str = "local"
    workers: int | None = None


@takes(SimulationOptions)
def simulate(program: ProgramLike, partitions: Any, **options: Any) -> RunResult:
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
    return _Simulation(program, partitions, SimulationOptions(**options)).run()


class _Simulation:
    def __init__(self, program: ProgramLike, partitions: Any, options: SimulationOptions) -> None:
        self._options, self._program = options, as_program(program)
        loaded = LoadedProgram.of(self._program, method=options.method)
        flag("progress", options.progress)
        options.personal = patterns_in("personal", options.personal)
        options.metrics = check_metrics(options.metrics, has_accuracy=loaded.manifest.accuracy)
        options.test = central_test(options.test, options.seed)
        if options.evaluate_clients is None:
            options.evaluate_clients = options.client_tests is not None
        self._protections, self._mods = read_mods(
            options.mods, local_dp=options.local_dp, record_dp=options.record_dp
        )
        if options.record_dp and not loaded.manifest.per_example:
            raise ConfigError("record_dp needs a program that was exported with per_example=True.")
        self._data: Partitioned | None = None
        if options.client_fn is None and options.client_app is None:
            self._data = self._partitioned(partitions)
            self._population = len(self._data.partitions)
        else:
            self._check_own_clients()
            self._population = whole("With client_fn or client_app, partitions", partitions, 1)
        self._grid: LocalGrid

    def run(self) -> RunResult:
        options, local_dp, clients = self._options, self._protections.local_dp, self._clients()
        check_plan(plan := Plan(self._program, options, self._simulated()))
        # Simulated seconds say nothing of how long a healthy worker may take.
        patience = max(options.timeout, 0 if options.speeds is None else Options.timeout)
        engine = Engine(options.engine, options.workers, patience)
        with quiet_flower(), engine.grid(clients, self._population) as grid:
            self._grid, grid.elapsed = grid, None if options.speeds is None else 0.0
            grid.identity = {
                "local_dp": local_dp and repr(local_dp),
                "record_dp": options.record_dp and "on",
            }
            run = Run(plan, grid)
            with show_progress(
                plan.rounds, done=len(run.history), visible=options.progress
            ) as show:
                result = run.finish(show)
        may_have_any = bool(plan.personal or options.algorithm or self._data is None)
        return replace(result, personal=self._all_personal(may_have_any))

    def _partitioned(self, partitions: Any) -> Partitioned:
        options, inputs = self._options, self._program.manifest_of(self._options.method).inputs
        require_same_users(partitions, options.client_tests)
        partitions, tests = datasets_of("partitions", partitions, inputs), options.client_tests
        tests = None if tests is None else datasets_of("client_tests", tests, inputs)
        if tests is not None and len(tests) != len(partitions):
            raise DataError(
                f"There are {len(partitions)} partitions but {len(tests)} client_tests. "
                "Give one for each client."
            )
        return Partitioned(
            program=self._program,
            partitions=partitions,
            tests=tests,
            personal=tuple(options.personal),
            metrics=options.metrics or {},
            algorithm=options.algorithm,
            method=options.method,
            seed=options.seed,
        )

    def _check_own_clients(self) -> None:
        """Refuse the options that would otherwise have no effect on the user's own clients."""
        options, app = self._options, self._options.client_app
        if options.client_fn is not None and app is not None:
            raise ConfigError("Give client_fn or client_app, not both.")
        if not callable(own := app if options.client_fn is None else options.client_fn):
            raise ConfigError(f"{own!r:.80} is neither a client_fn nor a ClientApp.")
        if options.client_tests is not None:
            raise ConfigError(
                "Your own clients bring their own test data. Leave out client_tests, and pass "
                "evaluate_clients=True."
            )
        if app is not None and (self._mods or self._protections.local_dp or options.record_dp):
            raise ConfigError(
                "record_dp, mods and local_dp cannot be added to a client_app. Build it with them."
            )

    def _clients(self) -> Clients:
        options, count = self._options, self._population
        client_fn: Any = self._data or options.client_fn
        return Clients(
            app=options.client_app or AppOptions(client_fn, self._protections, self._mods),
            program=None if self._data else self._program,
            method=options.method,
            seed=options.seed,
            dropout_rates=per_client("dropout_rates", options.dropout_rates, count, rates=True),
            speeds=per_client("speeds", options.speeds, count, rates=False),
        )

    def _simulated(self) -> Simulated:
        options, data, local_dp = self._options, self._data, self._protections.local_dp
        names = ("personal", "method", "record_dp", "dropout_rates", "speeds", "engine", "workers")
        settings = {name: getattr(options, name) for name in names}
        known = Simulated(
            settings={"clients": self._population, "local_dp": local_dp, **settings},
            has_local_dp=local_dp is not None,
            has_record_dp=options.record_dp is not None,
            personal=self._personal,
        )
        if data is None:  # A client of the user's may keep its ledger in a device's folder.
            return known
        return replace(
            known,
            names=user_names(data.partitions),
            table_names=data.table_names(),
            has_metrics=True,
            has_plain_clients=not self._mods,
            count_labels=data.count_labels,
            epsilon=self._epsilon,
        )

    def _store(self, node: int) -> ContextStore:
        return ContextStore(self._grid.context(node).state)

    def _personal(self, node: int) -> Tensors:
        return ClientState(self._store(node), self._program.digest).personal()

    def _epsilon(self, node: int) -> float | None:
        record_dp, local_dp = self._protections.record_dp, self._protections.local_dp
        if not (record_dp or local_dp):
            return None
        return Budget(record_dp, local_dp, None, self._store(node)).epsilon()

    def _all_personal(self, may_have_any: bool) -> Mapping[int, Tensors]:
        """What each client has in place of the global tensors."""
        states, digest = self._grid.states, self._program.digest

        def read(node: int) -> Tensors:
            store = ContextStore(context_of(node, states[node], 0).state)
            own = ClientState(store, digest).own_model()
            return {name: array.copy() for name, array in own.items()}

        found = ReadOnDemand(filter(read, states if may_have_any else ()), read)
        return dict(found) if states.size <= IN_MEMORY else found
