"""Both families of strategies behind one interface: messages out, messages in."""

from collections.abc import Sequence
from typing import Any, Protocol

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import SimpleClientManager
from flwr.serverapp import Grid

from fedet.aliases import Config, Stage, Tensors
from fedet.errors import ConfigError, StateError
from fedet.server.fleet import wait_for_nodes
from fedet.server.flower import strategies
from fedet.wire.arrays import from_record, to_record
from fedet.wire.flower import GridClientProxy, recorddict_compat

Aggregate = tuple[Tensors | None, dict[str, Any]]


class Driver(Protocol):
    def initial(self) -> Sequence[Any] | None:
        """The weights that the strategy was given to start from, by position."""

    def start(self, arrays: Tensors) -> None:
        """Tell the strategy the weights that the run starts from."""

    def follow(self, arrays: Tensors) -> None:
        """Tell the strategy that the model is `arrays`, and not what it last returned."""

    def configure(
        self, stage: Stage, number: int, arrays: Tensors, config: Config
    ) -> list[Message]:
        """The requests of one stage of round `number`."""

    def aggregate(self, stage: Stage, number: int, replies: list[Message]) -> Aggregate:
        """The new arrays, if any, and the strategy's metrics."""

    def evaluate(self, number: int, arrays: Tensors) -> tuple[float, dict[str, Any]] | None:
        """The strategy's own central evaluation, if it has one."""


def driver_for(strategy: strategies.Strategy, grid: Grid, timeout: float) -> Driver:
    """`timeout` is how long a legacy strategy waits for enough nodes, in seconds."""
    if isinstance(strategy, strategies.MessageStrategy):
        return _MessageDriver(strategy, grid)
    return _LegacyDriver(strategy, grid, timeout)


class _MessageDriver:
    def __init__(self, strategy: strategies.MessageStrategy, grid: Grid) -> None:
        self._strategy, self._grid = strategy, grid

    def initial(self) -> None:
        return None

    def start(self, arrays: Tensors) -> None:
        """A Message strategy takes its weights from each round's request."""

    def follow(self, arrays: Tensors) -> None:
        if strategies.is_a(optimizer := strategies.optimizer(self._strategy), "FedAvgM"):
            optimizer.current_arrays = to_record(arrays)

    def configure(
        self, stage: Stage, number: int, arrays: Tensors, config: Config
    ) -> list[Message]:
        strategy = self._strategy
        configure = strategy.configure_train if stage == "train" else strategy.configure_evaluate
        try:
            return list(
                configure(number, to_record(arrays), ConfigRecord(dict(config)), self._grid)
            )
        except ValueError as error:
            raise ConfigError(f"{type(strategy).__name__} cannot run as set: {error}") from error

    def aggregate(self, stage: Stage, number: int, replies: list[Message]) -> Aggregate:
        if stage == "evaluate":
            return None, dict(self._strategy.aggregate_evaluate(number, replies) or {})
        arrays, metrics = self._strategy.aggregate_train(number, replies)
        return from_record(arrays) if arrays else None, dict(metrics or {})

    def evaluate(self, number: int, arrays: Tensors) -> None:
        return None


class _LegacyDriver:
    def __init__(self, strategy: strategies.LegacyStrategy, grid: Grid, timeout: float) -> None:
        self._strategy = strategy
        self._clients = _Clients(grid, timeout)
        self._names: list[str] = []
        self._asked: dict[int, Any] = {}

    def initial(self) -> Sequence[Any] | None:
        # FedAvg forgets its initial_parameters when asked, and a second run would lose them.
        *_, inner = strategies.layers(self._strategy)
        given = getattr(inner, "initial_parameters", None)
        parameters = self._strategy.initialize_parameters(self._clients)
        if given is not None:
            inner.initial_parameters = given
        return None if parameters is None else parameters_to_ndarrays(parameters)

    def start(self, arrays: Tensors) -> None:
        self._names = list(arrays)
        self.follow(arrays)
        if strategies.is_a(optimizer := strategies.optimizer(self._strategy), "FedAvgM"):
            # FedAvgM asserts that round 1 left a vector, which a round with no replies does not.
            optimizer.momentum_vector = [0 * array for array in arrays.values()]

    def follow(self, arrays: Tensors) -> None:
        optimizer = strategies.optimizer(self._strategy)
        if strategies.is_a(optimizer, "FedOpt"):
            optimizer.current_weights = list(arrays.values())
        elif optimizer is not None:
            optimizer.initial_parameters = _parameters(arrays)

    def configure(
        self, stage: Stage, number: int, arrays: Tensors, config: Config
    ) -> list[Message]:
        configure: Any = self._strategy.configure_evaluate
        pack: Any = recorddict_compat.evaluateins_to_recorddict
        if stage == "train":
            configure, pack = self._strategy.configure_fit, recorddict_compat.fitins_to_recorddict
        instructions = configure(number, _parameters(arrays), self._clients)
        self._asked = {proxy.node_id: proxy for proxy, _ in instructions}
        distinct = {id(ins): ins for _, ins in instructions}
        contents: dict[int, RecordDict] = {key: pack(ins, True) for key, ins in distinct.items()}
        return [
            Message(contents[id(ins)], proxy.node_id, stage, group_id=str(number))
            for proxy, ins in instructions
        ]

    def aggregate(self, stage: Stage, number: int, replies: list[Message]) -> Aggregate:
        failures: list[Any] = [Exception(r.error.reason) for r in replies if r.has_error()]
        answers = [
            (self._asked[r.metadata.src_node_id], r.content) for r in replies if r.has_content()
        ]
        if stage == "evaluate":
            scores = [
                (proxy, recorddict_compat.recorddict_to_evaluateres(c)) for proxy, c in answers
            ]
            loss, metrics = self._strategy.aggregate_evaluate(number, scores, failures)
            return None, dict(metrics) if loss is None else {"loss": loss, **metrics}
        fits = [(proxy, recorddict_compat.recorddict_to_fitres(c, True)) for proxy, c in answers]
        parameters, metrics = self._strategy.aggregate_fit(number, fits, failures)
        if parameters is None:
            return None, dict(metrics)
        arrays = parameters_to_ndarrays(parameters)
        if len(arrays) != len(self._names):
            raise StateError(f"The strategy returned {len(arrays)} arrays, not {len(self._names)}.")
        return dict(zip(self._names, arrays, strict=True)), dict(metrics)

    def evaluate(self, number: int, arrays: Tensors) -> tuple[float, dict[str, Any]] | None:
        return self._strategy.evaluate(number, _parameters(arrays))


class _Clients(SimpleClientManager):
    """The grid's nodes in a fixed order, so that a seed decides who is sampled."""

    def __init__(self, grid: Grid, timeout: float) -> None:
        super().__init__()
        self._grid, self._timeout = grid, timeout

    def __len__(self) -> int:
        return len(self.all())

    def all(self) -> dict[str, Any]:
        self.wait_for(0)
        return self.clients

    def wait_for(self, num_clients: int, timeout: float | None = None) -> bool:
        run_id = self._grid.run.run_id
        self.clients = {
            str(node): self.clients.get(str(node)) or GridClientProxy(node, self._grid, run_id)
            for node in wait_for_nodes(self._grid, num_clients, self._timeout)
        }
        return True


def _parameters(arrays: Tensors) -> Parameters:
    return ndarrays_to_parameters(list(arrays.values()))
