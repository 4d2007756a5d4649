"""Both families of strategy behind one interface."""

import contextlib
import copy
import logging
import pickle
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Parameters, Status, parameters_to_ndarrays
from flwr.serverapp import Grid
from flwr.serverapp.exception import PrivacyBudgetExhausted

from fedet.aliases import Config, Stage, Tensors
from fedet.errors import ConfigError, StateError
from fedet.privacy.central import BudgetSpentError
from fedet.server.flower.clients import Clients
from fedet.server.flower.grid import StrategyGrid
from fedet.server.flower.strategies import StrategyInfo, is_stock
from fedet.server.history import Failure
from fedet.server.spool import Spool
from fedet.wire import messages
from fedet.wire.arrays import NUMPY, content_of, from_record, to_record
from fedet.wire.npy import from_npy, to_npy
from fedet.wire.protocol import COUNT, Envelope, Reply, Request

Aggregated = tuple[Tensors | None, dict[str, Any]]


class Driver:
    """A Message strategy.

    It may wait `node_timeout` seconds for nodes, and `timeout` for its own messages.

    Attributes:
        shows_arrays: Whether a function of the user's gets whole replies for its metrics.
    """

    def __init__(self, info: StrategyInfo, grid: Grid, node_timeout: float, timeout: float) -> None:
        self._info, self._strategy = info, info.layers[0]
        # A loop cannot be told from a few looks at once, even where no node can come.
        self._grid = StrategyGrid(grid, node_timeout or min(timeout, 5), timeout)
        function = getattr(info.inner, "train_metrics_aggr_fn", None)
        self.shows_arrays = function is not None and not is_stock(function)

    def initial(self) -> Sequence[Any] | None:
        """The weights that the strategy was given to start from, by position."""
        return None

    def start(self, arrays: Tensors) -> None:
        """Tell the strategy the weights that the run starts from."""

    def follow(self, arrays: Tensors) -> None:
        """Tell the strategy that the model is `arrays`, and not what it last returned."""
        if hasattr(self._info.optimizer, "momentum_vector"):
            self._info.optimizer.current_arrays = to_record(arrays)

    def configure(
        self, stage: Stage, number: int, arrays: Tensors, config: Config
    ) -> dict[int, Request]:
        """Have the strategy choose the clients of one stage, and their requests. Many share one."""
        self._grid.restart()
        configure = getattr(self._strategy, f"configure_{stage}")
        try:
            sent = list(configure(number, to_record(arrays), ConfigRecord({**config}), self._grid))
        except ValueError as error:
            raise ConfigError(f"{self._info.name} cannot run as set: {error}") from error
        except PrivacyBudgetExhausted as error:
            raise BudgetSpentError(str(error)) from error
        made: dict[tuple[str, int], Request] = {}
        asked = {}
        for message in sent:
            if (key := (message.metadata.message_type, id(message.content))) not in made:
                kind = key[0].removesuffix(".default")  # Flower routes both alike.
                made[key] = replace(messages.read_request(message), stage=stage, kind=kind)
            asked[message.metadata.dst_node_id] = made[key]
        return asked

    def aggregate(
        self,
        stage: Stage,
        number: int,
        requests: Mapping[int, Request],
        replies: Sequence[Reply],
        failures: Sequence[Failure],
    ) -> Aggregated:
        """What the strategy's own method makes of the replies: any new arrays, and its metrics."""
        self._grid.restart()
        contents = {
            reply.client: messages.write_reply(reply, requests[reply.client])
            for reply in self._reported(replies)
        }
        reasons, answers = {failure.client: failure.reason for failure in failures}, []
        for node, request in requests.items():
            asked = Message(RecordDict(), node, request.kind)
            if node in contents:
                answers.append(Message(contents[node], reply_to=asked))
            else:
                answers.append(messages.error_reply(asked, reasons.get(node, "No update.")))
        if stage == "evaluate":
            return None, dict(self._strategy.aggregate_evaluate(number, answers) or {})
        arrays, metrics = self._info.inner.aggregate_train(number, answers)
        return from_record(arrays) if arrays else None, dict(metrics or {})

    def train_metrics(
        self, requests: Mapping[int, Request], replies: Sequence[Reply], arrays: Spool
    ) -> dict[str, Any]:
        """What a stock strategy's metric function makes of the training replies.

        Args:
            arrays: Those of the replies, if the function `shows_arrays`.
        """
        inner, told = self._info.inner, self._reported(replies)
        contents: Any = _Contents(requests, told, arrays)
        if not self.shows_arrays:  # This is all that Flower's own reads, and far quicker to make.
            records = ({"metrics": {COUNT: reply.count} | reply.metrics} for reply in told)
            contents = [SimpleNamespace(metric_records=each) for each in records]
        return dict(inner.train_metrics_aggr_fn(contents, inner.weighted_by_key) or {})

    def step(self, number: int, mean: Tensors) -> Tensors:
        """Have the server optimiser step towards `mean`, as if one client had answered with it.

        A copy takes the step, so that the user's metric function does not see that client.
        """
        optimizer = self._info.optimizer
        function = "fit_metrics_aggregation_fn" if self._info.is_legacy else "train_metrics_aggr_fn"
        twin = copy.copy(optimizer)
        setattr(twin, function, lambda *_: {})
        arrays = self._step(twin, number, mean)
        vars(optimizer).update({name: v for name, v in vars(twin).items() if name != function})
        return arrays

    def evaluate(self, number: int, arrays: Tensors) -> tuple[float, dict[str, Any]] | None:
        """The strategy's own central evaluation, if it has one."""
        return None

    def _step(self, optimizer: Any, number: int, mean: Tensors) -> Tensors:
        weight = MetricRecord({optimizer.weighted_by_key: 1})
        content = content_of({"arrays": to_record(mean), "metrics": weight})
        reply = Message(content, reply_to=Message(RecordDict(), 0, "train"))
        with quiet_flower():  # It would log that the round had one result.
            return from_record(optimizer.aggregate_train(number, [reply])[0])

    def _reported(self, replies: Sequence[Reply]) -> list[Reply]:
        """What a strategy is told: each reply's weight under its key, and no metric that is odd."""
        key, withheld, told = self._info.weight_key, unlike_metrics(replies, self._info), []
        for reply in replies:
            metrics = {name: v for name, v in reply.metrics.items() if name not in withheld}
            weight = int(reply.weight) if reply.weight == int(reply.weight) else reply.weight
            weighed = {"count": weight} if key == COUNT else {"metrics": metrics | {key: weight}}
            told.append(replace(reply, **{"metrics": metrics, **weighed}))  # type: ignore[arg-type]
        return told


@dataclass
class _Contents(Sequence[RecordDict]):
    """The contents of replies. Each has its arrays in memory only while it is looked at."""

    requests: Mapping[int, Request]
    replies: Sequence[Reply]
    arrays: Spool

    def __len__(self) -> int:
        return len(self.replies)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(reply := self.replies[index], Reply):
            whole = replace(reply, arrays=pickle.loads(self.arrays[reply.client]))
            return messages.write_reply(whole, self.requests[reply.client])
        return replace(self, replies=reply)


class LegacyDriver(Driver):
    def __init__(self, info: StrategyInfo, grid: Grid, node_timeout: float, timeout: float) -> None:
        super().__init__(info, grid, node_timeout, timeout)
        self._clients = Clients(grid, self._grid, node_timeout)
        self._names: list[str] = []
        self._proxies: dict[int, Any] = {}

    def initial(self) -> Sequence[Any] | None:
        # FedAvg forgets its initial_parameters when asked, and a second run would lose them.
        given = getattr(inner := self._info.layers[-1], "initial_parameters", None)
        parameters = self._strategy.initialize_parameters(self._clients)
        if given is not None:
            inner.initial_parameters = given
        return None if parameters is None else parameters_to_ndarrays(parameters)

    def start(self, arrays: Tensors) -> None:
        self._names = list(arrays)
        self.follow(arrays)
        if hasattr(optimizer := self._info.optimizer, "momentum_vector"):
            # FedAvgM asserts that round 1 left a vector, which a round with no replies does not.
            optimizer.momentum_vector = [0 * array for array in arrays.values()]

    def follow(self, arrays: Tensors) -> None:
        if hasattr(optimizer := self._info.optimizer, "current_weights"):
            optimizer.current_weights = list(arrays.values())
        elif optimizer is not None:
            optimizer.initial_parameters = _parameters(arrays)

    def configure(
        self, stage: Stage, number: int, arrays: Tensors, config: Config
    ) -> dict[int, Request]:
        self._grid.restart()
        configure = getattr(
            self._strategy, "configure_fit" if stage == "train" else "configure_evaluate"
        )
        instructions = configure(number, _parameters(arrays), self._clients)
        self._proxies = {proxy.node_id: proxy for proxy, _ in instructions}
        # Equal instructions share one request, even where FedProx has built them one by one.
        made: dict[tuple[int, str], Request] = {}
        asked = {}
        for proxy, ins in instructions:
            if (key := (id(ins.parameters), repr(ins.config))) not in made:
                made[key] = Request(
                    stage=stage,
                    kind=stage,
                    arrays=self._named(ins.parameters),
                    config=dict(ConfigRecord(ins.config)),
                    envelope=Envelope.legacy(stage),
                )
            asked[proxy.node_id] = made[key]
        return asked

    def aggregate(
        self,
        stage: Stage,
        number: int,
        requests: Mapping[int, Request],
        replies: Sequence[Reply],
        failures: Sequence[Failure],
    ) -> Aggregated:
        self._grid.restart()
        errors = [Exception(failure.reason) for failure in failures]
        results = [
            (self._proxies[r.client], self._result(r, stage)) for r in self._reported(replies)
        ]
        if stage == "evaluate":
            loss, metrics = self._strategy.aggregate_evaluate(number, results, errors)
            return None, dict(metrics) if loss is None else {"loss": loss, **metrics}
        parameters, metrics = self._info.inner.aggregate_fit(number, results, errors)
        return parameters and self._named(parameters), dict(metrics)

    def train_metrics(
        self, requests: Mapping[int, Request], replies: Sequence[Reply], arrays: Spool
    ) -> dict[str, Any]:
        if not (function := self._info.inner.fit_metrics_aggregation_fn):
            return {}
        return dict(function([(r.count, r.metrics) for r in self._reported(replies)]))

    def evaluate(self, number: int, arrays: Tensors) -> tuple[float, dict[str, Any]] | None:
        return self._strategy.evaluate(number, _parameters(arrays))  # type: ignore[no-any-return]

    def _step(self, optimizer: Any, number: int, mean: Tensors) -> Tensors:
        result = FitRes(Status(Code.OK, ""), _parameters(mean), 1, {})
        parameters, _ = optimizer.aggregate_fit(number, [(None, result)], [])
        return self._named(parameters)

    def _named(self, parameters: Parameters) -> Tensors:
        if (count := len(parameters.tensors)) != len(self._names):
            raise StateError(f"The strategy gave {count} arrays, not {len(self._names)}.")
        return dict(zip(self._names, map(from_npy, parameters.tensors), strict=True))

    def _result(self, reply: Reply, stage: Stage) -> Any:
        result = messages.legacy_result(replace(reply, details=None), stage)
        if isinstance(result, FitRes):
            result.parameters = _parameters(reply.arrays)
        return result


def unlike_metrics(replies: Sequence[Reply], info: StrategyInfo) -> set[str]:
    """The metrics that would crash an aggregation: those whose form differs between clients.

    Message strategies also need each metric from every client.
    """
    forms: dict[str, list[object]] = {}
    for reply in replies:
        for key, value in reply.metrics.items():
            form = len(value) if isinstance(value, list) else str(isinstance(value, int | float))
            forms.setdefault(key, []).append(form)
    # A legacy strategy's function of the metrics may count on one that is only undefined here.
    undefined = {key for reply in replies for key in reply.undefined}
    return {
        key
        for key, seen in forms.items()
        if len(set(seen)) > 1
        or (len(seen) < len(replies) and (not info.is_legacy or key in undefined))
    }


def _parameters(arrays: Tensors) -> Parameters:
    return Parameters(list(map(to_npy, arrays.values())), NUMPY)


@contextlib.contextmanager
def quiet_flower() -> Iterator[None]:
    """Keep only the Flower log lines that the history does not make redundant."""

    def matters(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.WARNING and "_aggregation_fn" not in str(record.msg)

    logger = logging.getLogger("flwr")
    logger.addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)
