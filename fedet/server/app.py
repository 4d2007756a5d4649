"""One call from a stock strategy to a ServerApp."""

import functools
import logging
import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedet.algorithms import Algorithm, FedBuff
from fedet.data.batch import source_for
from fedet.errors import FedetError, FedetWarning
from fedet.privacy import SecAgg
from fedet.runtime.cache import LoadedProgram, ProgramLike
from fedet.runtime.metrics import Metric, check_metrics
from fedet.server import failing
from fedet.server.coordinator import Coordinator
from fedet.server.fleet import Fleet
from fedet.server.flower.strategies import Strategy, default_strategy
from fedet.server.history import RoundRecord, showing_model
from fedet.server.plan import ConfigLike, OnRound, Plan
from fedet.server.results import RunResult
from fedet.server.run import OnUpdate, Run
from fedet.server.run_config import with_run_config
from fedet.server.superlink import SuperLinkFleet
from fedet.server.warnings import about_plan
from fedet.wire.schema import schema_of

_log = logging.getLogger("flwr")  # Flower streams this logger to whoever started the run.


def server_app(
    program: ProgramLike,
    *,
    rounds: int = 10,
    strategy: Strategy | FedBuff | None = None,
    algorithm: Algorithm | None = None,
    config: ConfigLike = None,
    initial: Mapping[str, Any] | None = None,
    personal: str | Iterable[str] = (),
    test: Any = None,
    metrics: Mapping[str, Metric] | None = None,
    evaluate_clients: bool = False,
    compression: str | None = None,
    secagg: SecAgg | None = None,
    seed: int = 0,
    run_dir: str | os.PathLike[str] | None = None,
    resume: bool = False,
    keep_best: str | None = None,
    min_clients: int = 1,
    timeout: float = 3600,
    on_round: OnRound | None = None,
    method: str | None = None,
) -> "FedetServerApp":
    """Build a Flower `ServerApp` that runs any stock strategy, legacy or Message.

    It sends the program to clients that lack it, screens each reply before the strategy sees it,
    and keeps a record of each round.

    Args:
        program: The program that the clients train, or the path of its .pte.
        rounds: The number of the last round.
        strategy: A Flower strategy, or `fedet.algorithms.FedBuff`. None is FedAvg over all clients.
        algorithm: What the clients do in a round and the server does with their means, such as
            `fedet.algorithms.Scaffold()`. None is plain local training.
        config: The round config, or a function from the round's number to it. The strategy's
            own keys win. The training keys of Flower's run config fill in the rest.
        initial: The weights to start from, in place of the program's. A whole
            `model.state_dict()` travels whole, as ordinary PyTorch clients need. Clients start
            their personal tensors from it too.
        personal: The clients' patterns for personal tensors, which are then not sent.
        test: Examples on which the server scores the model after each round.
        metrics: Extra scores for `test`, as `{name: fn(outputs, targets)}`.
        evaluate_clients: Also have the strategy ask clients to score the model.
        compression: `"int8"`, `"topk"` or `"topk:FRACTION"`, for smaller uploads.
        secagg: Aggregate through SecAgg+.
        seed: Decides the sampling and each client's shuffling, but never DP noise.
        run_dir: A folder for the checkpoint and the history, both written after each round.
        resume: Carry on from the checkpoint in `run_dir`, if there is one.
        keep_best: The score by which to keep the best round's model, as `result.best`: `"loss"`,
            `"accuracy"`, or any other as `"max:NAME"` or `"min:NAME"`.
        min_clients: How many nodes to wait for before the first round.
        timeout: The seconds to wait for those nodes, and for the replies to each request. All
            the pieces of a program's base count as one request.
        on_round: Called with each round's `RoundRecord`, whose `state_dict` is that round's model.
            If it returns True, the run ends there.
        method: The program's joint method, if it has several.

    Example:
        >>> app = fedet.server_app(program, rounds=20, config={"lr": 0.05, "local-epochs": 2})
    """
    loaded = LoadedProgram.of(program, method=method)
    plan = Plan(
        program=loaded,
        schema=schema_of(loaded, personal),
        rounds=rounds,
        strategy=default_strategy() if isinstance(strategy, FedBuff | None) else strategy,
        fedbuff=strategy if isinstance(strategy, FedBuff) else None,
        algorithm=algorithm,
        # Asked once a round, so that the history holds what the clients were sent.
        config=functools.cache(config) if callable(config) else config,
        initial=initial,
        test=test,
        metrics=check_metrics(metrics, has_accuracy=loaded.manifest.accuracy),
        evaluate_clients=evaluate_clients,
        compression=compression,
        secagg=secagg,
        seed=seed,
        run_dir=run_dir,
        resume=resume,
        keep_best=keep_best,
        min_clients=min_clients,
        timeout=timeout,
        on_round=on_round,
        columns=None if test is None else source_for(test, loaded.manifest.inputs).columns,
    )
    for text in about_plan(plan):
        warnings.warn(text, FedetWarning, stacklevel=2)
    return FedetServerApp(plan)


class FedetServerApp(ServerApp):
    """The app that `server_app` builds."""

    def __init__(self, plan: Plan) -> None:
        super().__init__()
        self.plan = plan
        self._result: RunResult | None = None
        self.main()(self._run)

    @property
    def result(self) -> RunResult:
        """The model and history, once the app has run in this process."""
        if self._result is None:
            raise FedetError("This ServerApp has no result, as it has not finished a run.")
        return self._result

    def start(self, grid: Grid, on_update: OnUpdate | None = None) -> Coordinator:
        """The run on `grid`, for a caller that takes it a round at a time."""
        return _start(self.plan, grid, on_update)

    def _run(self, grid: Grid, context: Context) -> None:
        self.finish(_start(with_run_config(self.plan, context.run_config), grid))

    def finish(self, coordinator: Coordinator) -> None:
        """Take a run from `start` through its remaining rounds."""
        try:
            self._run_rounds(coordinator)
        finally:
            coordinator.release()
        self._result = coordinator.result()

    def _run_rounds(self, coordinator: Coordinator) -> None:
        history = coordinator.history
        while len(history) < self.plan.rounds:
            if (record := coordinator.step()) is None:
                _log.warning("The privacy budget is spent after round %d.", len(history))
                break
            _log.info("%s", record)
            if self.report(record, coordinator) or failing.is_hopeless(history):
                break
            if len(history) < self.plan.rounds or any(each.updated for each in history):
                coordinator.run.warnings.about_round(record)  # Otherwise `result` raises.

    def report(self, record: RoundRecord, coordinator: Coordinator) -> bool:
        """Show `record` to `on_round`. Returns whether that ends the run."""
        with showing_model(record, coordinator.run.model.state_dict):
            answer = None if self.plan.on_round is None else self.plan.on_round(record)
        # Only True does, since a tracker's `log` may return anything.
        return answer is True or answer is np.True_


def _start(plan: Plan, grid: Grid, on_update: OnUpdate | None = None) -> Coordinator:
    fleet = grid if isinstance(grid, Fleet) else SuperLinkFleet(grid)
    return Coordinator(Run(plan, fleet, on_update))
