"""A run, one round at a time: sample, train, aggregate, evaluate, save."""

import contextlib
import random
import time
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from flwr.serverapp import Grid
from flwr.serverapp.exception import AggregationError, PrivacyBudgetExhausted

from fedet.aliases import Tensors
from fedet.errors import ConfigError, FedetError, FedetWarning, NonFiniteError
from fedet.privacy.dp import secret_noise
from fedet.runtime.results import EvalResult
from fedet.server import buffers, cautions, strategies, strategy_state
from fedet.server.checkpoint import Checkpoint
from fedet.server.clipping import bound_updates
from fedet.server.drivers import driver_for, wait_for_nodes
from fedet.server.exchange import Exchange
from fedet.server.history import RoundRecord, RunResult, Stage, numbers, summarize, weighted_means
from fedet.server.model import GlobalModel
from fedet.server.plan import Plan
from fedet.wire import messages
from fedet.wire.config import COMPRESSION_KEY, WEIGHT_KEY, derive_seed, merged
from fedet.wire.delivery import Courier
from fedet.wire.messages import COUNT, EVAL_LOSS, TRAIN_LOSS

# Any equal weight would do. A large one keeps SecAgg+'s rounding small.
_EQUAL_WEIGHT = 1024


class Coordinator:
    """Drives a plan's strategy over a grid.

    A grid that simulates its nodes says so with a `population`, and has their state saved with
    each checkpoint through its `state_dict` and `load_state_dict`. It may also keep a `clock` of
    simulated seconds, and name an `identity` that a resumed run must share.

    Attributes:
        history: The rounds so far.
        received: The arrays that each client sent in the last round, unless they were masked.
    """

    def __init__(self, plan: Plan, grid: Grid) -> None:
        self._plan, self._grid = plan, grid
        self._courier = Courier(plan.program.source)
        self._population: int | None = getattr(grid, "population", None)
        self._accountant = strategies.setting(plan.strategy, "accountant")
        self.history: list[RoundRecord] = []
        self.received: dict[int, Tensors] = {}
        self._warned: set[str] = set()
        patience = plan.timeout if self._population is None else 0
        if self._population is not None:
            strategies.check_population(
                plan.strategy, self._population, evaluates=plan.evaluate_clients
            )
            if plan.secagg:
                plan.secagg.check(self._population)
        self._checkpoint = self._find_checkpoint()
        resuming = self._checkpoint is not None and self._checkpoint.path.exists()
        if not resuming:
            strategy_state.check_fresh(plan.strategy)
        self._driver = driver_for(plan.strategy, grid, patience)
        theirs = self._driver.initial()
        if theirs is not None and plan.initial is not None:
            raise ConfigError("Both initial= and the strategy give initial weights. Keep one.")
        initial = plan.initial if theirs is None else theirs
        self.model = GlobalModel(plan.program, plan.layout, initial)
        strategies.check_arrays(plan.strategy, self.model.arrays)
        if plan.test is not None:
            with contextlib.suppress(NonFiniteError):
                self._score()  # A fault in the test data or a metric must not cost a round.
        least = plan.secagg.min_clients if plan.secagg else 1
        wait_for_nodes(grid, max(plan.min_clients, least), patience)
        self._driver.start(self.model.arrays)
        if resuming:
            self._resume()

    def step(self) -> RoundRecord | None:
        """Run the next round. Returns None, and runs nothing, once the privacy budget is spent."""
        started = time.perf_counter()
        try:
            self.history.append(self._train(len(self.history) + 1))
        except PrivacyBudgetExhausted as error:
            if not self.history:
                raise ConfigError(
                    "One round would spend more than max_epsilon. Raise it, or the noise."
                ) from error
            return None
        if self._accountant is not None:
            # Evaluation shows the clients the new model, so its ε must be on disk first.
            self._save(evaluated=False)
        return self._finish_round(started)

    def result(self) -> RunResult:
        """The run so far. It is an error if no round has given a model."""
        if not any(record.updated for record in self.history):
            failures = [f for record in self.history for f in record.failures if f.stage == "train"]
            notes = dict.fromkeys(note for record in self.history for note in record.notes)
            reasons = "\n  ".join([*summarize(failures), *list(notes)[:3]])
            raise FedetError(f"Nothing was trained in {len(self.history)} round(s):\n  {reasons}")
        return RunResult(state_dict=self.model.state_dict(), history=tuple(self.history))

    def _train(self, number: int) -> RoundRecord:
        plan = self._plan
        self.received = {}
        exchange = self._prepare("train", number)
        clock = getattr(self._grid, "clock", None)
        if plan.secagg:
            if number == 1:  # Later, too few clients may be a passing state of the fleet.
                plan.secagg.check(exchange.size)
            exchange.run_securely(plan.secagg, number)
        else:
            exchange.run()
            self.received = {node: r.arrays or {} for node, r in exchange.reports.items()}
        bound_updates(plan, exchange)
        metrics, problem = self._aggregate(exchange, number)
        unchanged = [f"The model is unchanged: {problem}"] if problem else []
        reports = [report.metrics for report in exchange.reports.values()]
        return RoundRecord(
            round=number,
            updated=problem is None,
            participants=tuple(exchange.reports),
            failures=tuple(exchange.failures),
            num_examples=sum(report[COUNT] for report in reports),
            train_loss=weighted_means(reports).get(TRAIN_LOSS),
            strategy_metrics={"train": metrics},
            simulated_seconds=None if clock is None else clock.lap(),
            bytes_down=exchange.bytes_down,
            bytes_up=exchange.bytes_up,
            epsilon=self._accountant and self._accountant.get_privacy_spent().epsilon,
            notes=(*exchange.stop_notes(), *exchange.notes, *unchanged),
        )

    def _aggregate(self, exchange: Exchange, number: int) -> tuple[dict[str, Any], str | None]:
        """Update the model. Returns the strategy's metrics, and why there is no update if so."""
        plan, strategy = self._plan, self._plan.strategy
        if not exchange.reports:
            return {}, "no client gave a usable update."
        before = strategy_state.snapshot(strategy)
        strategy_state.mark_used(strategy)
        equal_weights = self._accountant is not None
        self._warn(cautions.about_updates(plan, exchange, equal_weights=equal_weights))
        stock = strategies.all_stock(strategy)
        replies = exchange.replies(equal_weights=equal_weights, stock=stock)
        try:
            with (
                secret_noise(),  # Any strategy may draw noise, however it is wrapped.
                buffers.averaged(strategy, list(self.model.arrays), plan.layout.buffers),
                np.errstate(all="ignore"),
            ):
                arrays, metrics = self._driver.aggregate("train", number, replies)
        except (AggregationError, ValueError) as error:
            # A stock strategy raises when too few replies are left, or one lacks its metric.
            if not stock:
                raise
            strategy_state.restore(strategy, before)
            return {}, f"{type(strategy).__name__} could not aggregate: {error}"
        if arrays is None:
            counts = f"{len(exchange.reports)} of {len(replies)}"
            return metrics, f"{type(strategy).__name__} gave no result from {counts} clients."
        try:
            self.model.update(arrays)
        except NonFiniteError as error:
            strategy_state.restore(strategy, before)
            return metrics, f"the strategy's result was refused. {error}"
        return metrics, None

    def _finish_round(self, started: float) -> RoundRecord:
        record = self.history[-1]
        if self._plan.evaluate_clients:
            record = self._evaluate_on_clients(record)
        record = self._evaluate_centrally(record)
        self.history[-1] = replace(record, seconds=time.perf_counter() - started)
        self._save(evaluated=True)
        return self.history[-1]

    def _evaluate_on_clients(self, record: RoundRecord) -> RoundRecord:
        exchange = self._prepare("evaluate", record.round)
        exchange.run()
        metrics: dict[str, Any] = {}
        if exchange.reports:
            _, metrics = self._driver.aggregate("evaluate", record.round, exchange.replies())
        scores = {
            node: {"loss" if key == EVAL_LOSS else key: v for key, v in numbers(r.metrics).items()}
            for node, r in exchange.reports.items()
        }
        means = weighted_means(scores.values())
        loss = means.pop("loss", None)
        return replace(
            record,
            failures=(*record.failures, *exchange.failures),
            loss=loss,
            metrics=dict(means),
            client_loss=loss,
            client_metrics=means,
            client_scores=scores,
            strategy_metrics={**record.strategy_metrics, "evaluate": metrics},
            bytes_down=record.bytes_down + exchange.bytes_down,
            bytes_up=record.bytes_up + exchange.bytes_up,
            notes=(*record.notes, *exchange.notes),
        )

    def _evaluate_centrally(self, record: RoundRecord) -> RoundRecord:
        if theirs := self._driver.evaluate(record.round, self.model.arrays):
            record = replace(record, loss=float(theirs[0]), metrics=numbers(theirs[1]))
        if self._plan.test is None:
            return record
        try:
            score = self._score()
        except NonFiniteError as error:
            return replace(record, notes=(*record.notes, f"The model has no score: {error}"))
        return replace(record, loss=score.loss, metrics=numbers(score.metrics))

    def _score(self) -> EvalResult:
        plan = self._plan
        with plan.program.use(plan.layout.to_state(self.model.arrays)) as trainer:
            return trainer.evaluate(plan.test, metrics=plan.metrics)

    def _warn(self, found: Iterable[cautions.Caution]) -> None:
        for topic, text in found:
            if topic not in self._warned:
                self._warned.add(topic)
                warnings.warn(text, FedetWarning, stacklevel=2)

    def _prepare(self, stage: Stage, number: int) -> Exchange:
        """Ask the strategy for a stage's requests, and add the run's config to each."""
        plan = self._plan
        config = plan.round_config(number)
        with _seeded_sampling(derive_seed(plan.seed, number, stage)):
            requests = self._driver.configure(stage, number, self.model.arrays, config)
        defaults = merged({"seed": plan.seed, "server-round": number}, config)
        ours = dict(self._courier.offer)
        if stage == "train" and plan.compression:
            ours[COMPRESSION_KEY] = plan.compression
        if stage == "train" and plan.secagg and self._accountant is not None:
            ours[WEIGHT_KEY] = min(_EQUAL_WEIGHT, plan.secagg.max_examples)
        for content in {id(request.content): request.content for request in requests}.values():
            sent = merged(defaults, messages.read_config(content))
            if stage == "train":
                self._warn(cautions.about_config(plan, config, sent))
            messages.write_config(content, sent | ours)
        return Exchange(
            self._grid,
            stage,
            requests,
            names=list(self.model.arrays),
            courier=self._courier,
            layout=plan.layout,
            weight_key=strategies.weight_key(plan.strategy),
            timeout=plan.timeout,
        )

    def _find_checkpoint(self) -> Checkpoint | None:
        plan = self._plan
        if plan.run_dir is None:
            return None
        identity = {
            "program digest": plan.program.digest,
            "strategy": strategy_state.describe(plan.strategy),
            "seed": plan.seed,
            "set of personal tensors": sorted(plan.layout.personal),
            "secagg": "on" if plan.secagg else None,
            "number of simulated clients": self._population,
            **getattr(self._grid, "identity", {}),
        }
        checkpoint = Checkpoint(plan.run_dir, identity)
        checkpoint.check_writable()
        if checkpoint.path.exists() and not plan.resume:
            raise ConfigError(
                f"{checkpoint.path} holds an earlier run. Pass resume=True to carry it on, or "
                "name another run_dir."
            )
        return checkpoint

    def _save(self, *, evaluated: bool) -> None:
        # Until something has trained there is nothing to lose, and a corrected run starts afresh.
        if self._checkpoint is None or not any(record.updated for record in self.history):
            return
        grid: Any = self._grid
        state = {
            "history": [asdict(record) for record in self.history],
            "evaluated": evaluated,
            "strategy": strategy_state.snapshot(self._plan.strategy),
            "unsaved": strategy_state.unsavable(self._plan.strategy),
            "nodes": None if self._population is None else grid.state_dict(),
        }
        self._checkpoint.save(self.model.arrays, state)

    def _resume(self) -> None:
        checkpoint: Any = self._checkpoint
        arrays, state = checkpoint.load()
        if state["unsaved"]:
            raise ConfigError(
                f"Cannot resume from {checkpoint.path}: {state['unsaved']} had no state_dict() "
                "when it was written. Start a new run in another run_dir."
            )
        self.model = GlobalModel(self._plan.program, self._plan.layout, arrays)
        self._driver.start(self.model.arrays)
        strategy_state.restore(self._plan.strategy, state["strategy"])
        self.history = [RoundRecord.from_dict(fields) for fields in state["history"]]
        if self._population is not None:
            grid: Any = self._grid
            grid.load_state_dict(state["nodes"])
        if not state["evaluated"]:
            self._finish_round(time.perf_counter())


@contextlib.contextmanager
def _seeded_sampling(seed: int) -> Iterator[None]:
    """Seed the global `random`, from which Flower samples clients, and then put it back."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)
