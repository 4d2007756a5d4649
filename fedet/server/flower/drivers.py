"""Both families of strategies behind one interface: messages out, messages in."""

import math
import random
from collections.abc import Sequence
from typing import Any, Protocol

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common import Parameters, ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import SimpleClientManager
from flwr.serverapp import Grid

from fedet.aliases import Config, Stage, Tensors
from fedet.errors import ConfigError, FedetError, StateError
from fedet.server.fleet import wait_for_nodes
from fedet.server.flower import strategies
from fedet.server.flower.grid import StrategyGrid
from fedet.server.flower.parts import parts_of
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
        """The new arrays, if any, and the strategy's metrics.

        Training leaves out a DP wrapper that fedet reads as settings.
        """

    def evaluate(self, number: int, arrays: Tensors) -> tuple[float, dict[str, Any]] | None:
        """The strategy's own central evaluation, if it has one."""


def driver_for(
    strategy: strategies.Strategy, grid: Grid, node_timeout: float, timeout: float
) -> Driver:
    """A strategy may wait `node_timeout` seconds for nodes, and `timeout` for its own messages."""
    # A loop cannot be told from a few looks at once, even where no node can come.
    bounded = StrategyGrid(grid, node_timeout or min(timeout, 5), timeout)
    if isinstance(strategy, strategies.MessageStrategy):
        return _MessageDriver(strategy, bounded)
    return _LegacyDriver(strategy, bounded, _Clients(grid, bounded, node_timeout))


class _MessageDriver:
    def __init__(self, strategy: strategies.MessageStrategy, grid: StrategyGrid) -> None:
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
        self._grid.restart()
        strategy = self._strategy
        configure = strategy.configure_train if stage == "train" else strategy.configure_evaluate
        try:
            return list(
                configure(number, to_record(arrays), ConfigRecord(dict(config)), self._grid)
            )
        except ValueError as error:
            raise ConfigError(f"{type(strategy).__name__} cannot run as set: {error}") from error

    def aggregate(self, stage: Stage, number: int, replies: list[Message]) -> Aggregate:
        self._grid.restart()
        if stage == "evaluate":
            return None, dict(self._strategy.aggregate_evaluate(number, replies) or {})
        arrays, metrics = parts_of(self._strategy).inner.aggregate_train(number, replies)
        return from_record(arrays) if arrays else None, dict(metrics or {})

    def evaluate(self, number: int, arrays: Tensors) -> None:
        return None


class _LegacyDriver:
    def __init__(
        self, strategy: strategies.LegacyStrategy, grid: StrategyGrid, clients: "_Clients"
    ) -> None:
        self._strategy, self._grid, self._clients = strategy, grid, clients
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
        self._grid.restart()
        configure: Any = self._strategy.configure_evaluate
        pack: Any = recorddict_compat.evaluateins_to_recorddict
        if stage == "train":
            configure, pack = self._strategy.configure_fit, recorddict_compat.fitins_to_recorddict
        instructions = configure(number, _parameters(arrays), self._clients)
        self._asked = {proxy.node_id: proxy for proxy, _ in instructions}
        # Equal instructions share one content, even where FedProx has built them one by one.
        contents: dict[tuple[int, str], RecordDict] = {}
        requests = []
        for proxy, ins in instructions:
            if (key := (id(ins.parameters), repr(ins.config))) not in contents:
                contents[key] = pack(ins, True)
            requests.append(Message(contents[key], proxy.node_id, stage, group_id=str(number)))
        return requests

    def aggregate(self, stage: Stage, number: int, replies: list[Message]) -> Aggregate:
        self._grid.restart()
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
        parameters, metrics = parts_of(self._strategy).inner.aggregate_fit(number, fits, failures)
        if parameters is None:
            return None, dict(metrics)
        arrays = parameters_to_ndarrays(parameters)
        if len(arrays) != len(self._names):
            raise StateError(f"The strategy returned {len(arrays)} arrays, not {len(self._names)}.")
        return dict(zip(self._names, arrays, strict=True)), dict(metrics)

    def evaluate(self, number: int, arrays: Tensors) -> tuple[float, dict[str, Any]] | None:
        return self._strategy.evaluate(number, _parameters(arrays))


class _Clients(SimpleClientManager):
    """The grid's nodes in a fixed order, so that a seed decides who is sampled.

    Only a strategy that looks at all the clients pays for a proxy of each.
    """

    def __init__(self, grid: Grid, bounded: StrategyGrid, timeout: float) -> None:
        self._grid, self._bounded, self._timeout = grid, bounded, timeout
        self._proxies: dict[int, Any] = {}
        self._online: Sequence[int] = []
        self._listed: Sequence[int] = []
        super().__init__()

    def __len__(self) -> int:
        self._online = self._bounded.online()
        return len(self._online)

    @property
    def clients(self) -> dict[str, Any]:
        if self._listed != self._online:
            self._listed = self._online
            self._clients = {str(node): self._proxy(node) for node in self._online}
        return self._clients

    @clients.setter
    def clients(self, clients: dict[str, Any]) -> None:
        self._clients = clients

    def all(self) -> dict[str, Any]:
        self._online = self._bounded.online()
        return self.clients

    def sample(
        self, num_clients: int, min_num_clients: int | None = None, criterion: Any = None
    ) -> list[Any]:
        """The clients that Flower's own manager would draw."""
        if criterion is not None:
            return super().sample(num_clients, min_num_clients, criterion)
        self.wait_for(num_clients if min_num_clients is None else min_num_clients)
        if num_clients > len(self._online):
            return []
        return list(map(self._proxy, random.sample(self._online, num_clients)))

    def wait_for(self, num_clients: int, timeout: float | None = None) -> bool:
        """False if the strategy's own `timeout` ends first. The end of the run's is an error."""
        is_own = timeout is not None and timeout < (self._timeout or math.inf)
        seconds = min(self._timeout, math.inf if timeout is None else timeout)
        try:
            self._online = wait_for_nodes(self._grid, num_clients, seconds)
        except FedetError:
            if not is_own:
                raise
            return len(self) >= num_clients
        self._bounded.restart()
        return True

    def _proxy(self, node: int) -> Any:
        if node not in self._proxies:
            self._proxies[node] = GridClientProxy(node, self._bounded, self._grid.run.run_id)
        return self._proxies[node]


def _parameters(arrays: Tensors) -> Parameters:
    return ndarrays_to_parameters(list(arrays.values()))
