"""A run from its first round, or from its checkpoint, to its result."""

import logging
import math
import time
import warnings
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fedet.aliases import Stage
from fedet.errors import ConfigError, FedetError, FedetWarning
from fedet.privacy.central import BudgetSpentError
from fedet.server import evaluation, refusals
from fedet.server.best import BestKeeper
from fedet.server.buffered import BufferedRounds
from fedet.server.delivery import give_model
from fedet.server.history import Failure, RoundRecord, showing_model, summarize
from fedet.server.nodes import Fleet, online_nodes, wait_for_nodes
from fedet.server.plan import Plan
from fedet.server.results import BestModel, RunResult
from fedet.server.rounds import OnUpdate, Rounds
from fedet.server.run_dir import RunDir
from fedet.storage import state_folder

_log = logging.getLogger("flwr")  # Flower streams this logger to whoever started the run.
# A run ends if it begins with these many rounds in which every client fails for a lasting reason.
_HOPELESS = 3
_STAGES: tuple[Stage, ...] = ("train", "evaluate")
# After a round that devices declined or missed, the pause doubles between these many seconds.
_FIRST_PAUSE, _LONGEST_PAUSE = 10, 300


class Run:
    """Takes a plan through its rounds on a fleet, and saves each.

    Attributes:
        history: The rounds so far.
    """

    def __init__(self, plan: Plan, fleet: Fleet, on_update: OnUpdate | None = None) -> None:
        self._plan, self._fleet, options = plan, fleet, plan.options
        self._is_real = fleet.population is None
        # Simulated nodes are all there from the start, so waiting for more would be in vain.
        node_timeout = (math.inf if options.quorum else options.timeout) if self._is_real else 0
        if fleet.population is not None:
            refusals.check_population(plan, fleet.population)
        self.rounds = (BufferedRounds if plan.fedbuff else Rounds)(
            plan, fleet, node_timeout, on_update
        )
        self.history: list[RoundRecord] = []
        self._best = BestKeeper(plan.goal)
        self._is_of_use = False  # Whether some round has trained, or has only had to score.
        self._failed = deque[RoundRecord](maxlen=10)  # The last rounds until then, unconcealed.
        self._uncounted: dict[int, float] = {}  # The clients' ε in rounds that did not count.
        self._pauses, self._warned = 0, set[str]()
        self._path = None if options.run_dir is None else Path(options.run_dir)
        if self._path is None and self._is_real:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{self.rounds.requests.run}"
            self._path = state_folder() / "runs" / name
            _log.info("This run is saved in %s", self._path)
        self._folder = self._path and RunDir(self._path, plan, fleet.states)
        try:
            self._begin(node_timeout)
        except BaseException:
            self.release()
            raise

    def finish(self, show: Callable[[RoundRecord], object] = lambda _: None) -> RunResult:
        """Run the remaining rounds. It is an error if the run then has nothing to show."""
        try:
            refusals.check_turns(self._plan, self._fleet.population)
            while len(self.history) < self._plan.rounds and (record := self.step()):
                _log.info("%s", record)
                show(record)
                if self.report(record) or self._is_hopeless():
                    self._score_if_skipped(record)
                    break
                self._pause_after(record)
            self._note_unanswered()
        finally:
            self.release()
        result = self._result()
        delivers = self._plan.options.deliver and self._plan.trains
        if delivers and any(record.updated for record in self.history):
            self._deliver(result)
        return result

    def step(self) -> RoundRecord | None:
        """Run the next round. Returns None, and runs nothing, once the privacy budget is spent."""
        started = time.perf_counter()
        try:
            record = self.rounds.train(len(self.history) + 1)
        except BudgetSpentError as error:
            if not self.history:
                raise ConfigError(f"Not even one round fits the budget. {error}") from error
            _log.warning("The privacy budget is spent after round %d.", len(self.history))
            return None
        self.rounds.requests.tables.check(record)
        if not self._counts(record):
            self._uncounted |= record.client_epsilons
            return record
        if self._uncounted:
            spent, self._uncounted = self._uncounted | record.client_epsilons, {}
            record = replace(record, client_epsilons=spent)
        self.history.append(self._concealed(record))
        if record.epsilon is not None:
            self._save(evaluated=False)  # Clients may see the model next, so its ε must be saved.
        return self._evaluate(record, started)

    def report(self, record: RoundRecord) -> bool:
        """Show `record` to `on_round`. Returns whether that ends the run."""
        if (on_round := self._plan.options.on_round) is None:
            return False
        with showing_model(record, self.rounds.model.state_dict):
            answer = on_round(record)
        return answer is True or answer is np.True_  # A tracker's `log` may return anything.

    def release(self) -> None:
        """Let another run use the `run_dir`. If one does, this one can save no further round."""
        if self._folder:
            self._folder.release()

    def _begin(self, node_timeout: float) -> None:
        plan, rounds, secagg = self._plan, self.rounds, self._plan.options.secagg
        evaluation.check_test_data(plan, rounds.model.arrays)
        least = max(plan.options.min_clients, secagg.min_clients if secagg else 1)
        wait_for_nodes(self._fleet.grid, least, node_timeout)
        saved = self._folder and self._folder.restore(self._identity())
        if not saved:
            rounds.start()
            if self._folder:
                self._folder.history.begin([])
            return
        assert self._folder
        checkpoint, self.history, best = saved
        evaluated, self._is_of_use = checkpoint.state["evaluated"], True
        rounds.load_state_dict(checkpoint.arrays, checkpoint.state)
        self._folder.restore_noise()
        if self._is_real and rounds.half:
            rounds.half.resume(len(self.history) + 1, online_nodes(self._fleet.grid))
        scored = self.history if evaluated else self.history[:-1]
        moving = checkpoint.moving if evaluated else None
        self._best.resume(checkpoint.state["keep_best"], best, scored, moving)
        self._folder.history.begin(scored)
        if checkpoint.is_outdated or self._best.best is not best:
            self._save(evaluated=evaluated)
        self._folder.save_best(self._best.best)
        if not evaluated:
            self._evaluate(self.history[-1], time.perf_counter())

    def _counts(self, record: RoundRecord) -> bool:
        """With a quorum, a real fleet is asked again for a round that gave no model."""
        self._is_of_use |= bool(record.participants) and record.updated
        if not self._is_of_use:
            self._failed.append(record)
        was_asked = bool(record.strategy_metrics)
        if record.updated or not (was_asked and self._is_real and self._plan.options.quorum):
            return True
        if record.all_failed("train"):
            raise FedetError(_explained(f"No client can train in round {record.round}:", [record]))
        return False

    def _evaluate(
        self, trained: RoundRecord, started: float, *, is_last: bool = False
    ) -> RoundRecord:
        """Score the round that has just been trained, and save it."""
        plan, record = self._plan, self.history[-1]
        if is_last or self._is_scored(record.round):
            record = self.rounds.evaluate(record, trained.participants)
        seconds = 0 if self._hides_sample else time.perf_counter() - started
        self.history[-1] = record = replace(record, seconds=seconds)
        asked_to_train = "train" in trained.strategy_metrics
        self._is_of_use |= not asked_to_train and record.loss is not None
        if self._best.goal:
            self._best.consider(record, plan.schema.to_state(self.rounds.model.arrays))
        self._save(evaluated=True)
        if self._folder:
            self._folder.history.add(record, self.rounds.requests.last_config)
        if self._best.goal and not self._best.best:
            self._best.goal.require_in(record)
        if failures := (*trained.failures, *record.failures):
            self._warn_of(replace(record, failures=failures, participants=trained.participants))
        return record

    def _is_scored(self, number: int) -> bool:
        plan = self._plan
        is_last = number == plan.rounds or bool(plan.dp and plan.dp.is_spent)
        return is_last or number % plan.options.evaluate_every == 0

    def _score_if_skipped(self, record: RoundRecord) -> None:
        """A run that ends early scores its last model, whatever `evaluate_every` says."""
        if record.round == len(self.history) and not self._is_scored(record.round):
            self._save(evaluated=False)
            if self._folder:
                self._folder.history.begin(self.history[:-1])
            self._evaluate(record, time.perf_counter() - record.seconds, is_last=True)

    @property
    def _hides_sample(self) -> bool:
        plan = self._plan
        return bool(plan.dp and plan.dp.has_secret_sample and not plan.options.exact_history)

    def _concealed(self, record: RoundRecord) -> RoundRecord:
        """The record of a round's training, without what would void the run's ε."""
        if self._hides_sample:
            return record.without_sample()
        hides = self._plan.is_private and not self._plan.options.exact_history
        return record.without_figures() if hides else record

    def _identity(self) -> dict[str, Any]:
        """What must be the same for another process to carry this run on."""
        plan, half = self._plan, self.rounds.half
        return {
            "program digest": plan.program.digest,
            "strategy": "FedBuff" if plan.fedbuff else plan.strategy.describe(),
            "privacy accounting": plan.dp and plan.dp.accounting,
            "algorithm": half and half.spec.name,
            "seed": plan.options.seed,
            "set of personal tensors": sorted(plan.schema.personal),
            "secagg": "on" if plan.options.secagg else None,
            "number of simulated clients": self._fleet.population,
            **self._fleet.identity,
        }

    def _save(self, *, evaluated: bool) -> None:
        # Until then there is nothing to lose, and a corrected run starts afresh.
        if self._folder and (self._is_of_use or self.history[-1].updated):
            goal = self._best.goal and str(self._best.goal)
            state = self.rounds.state_dict() | {"evaluated": evaluated, "keep_best": goal}
            arrays, best = self.rounds.model.arrays, self._best.best
            self._folder.save(arrays, self._identity(), state, self.history, best)

    def _is_hopeless(self) -> bool:
        failed = [record.all_failed("train") for record in self._failed]
        return not self._is_of_use and failed == [True] * _HOPELESS

    def _pause_after(self, record: RoundRecord) -> None:
        """Give real devices that were busy or away the time to come back."""
        is_passing = record.failures and not record.updated and not record.all_failed("train")
        self._pauses = self._pauses + 1 if is_passing and self._is_real else 0
        if self._pauses and len(self.history) < self._plan.rounds:
            longest = min(_LONGEST_PAUSE, self._plan.options.timeout)
            time.sleep(min(_FIRST_PAUSE * 2 ** min(self._pauses - 1, 10), longest))

    def _warn_of(self, record: RoundRecord) -> None:
        """The record says it too, but a run with no progress shown would say it only at the end."""
        for stage in (stage for stage in _STAGES if stage not in self._warned):
            is_early = stage == "evaluate" or record.round < self._plan.rounds
            if is_early and record.all_failed(stage):
                reasons = summarize(f for f in record.failures if f.stage == stage)
                text = "\n  ".join([f"No client could {stage} in round {record.round}:", *reasons])
                self._warned.add(stage)
                warnings.warn(text, FedetWarning, stacklevel=2)

    def _note_unanswered(self) -> None:
        """Those that are still training may yet spend privacy, which the result must allow for."""
        if self.history and (spent := self.history[-1].client_epsilons):
            unknown = dict.fromkeys(self.rounds.unanswered(), math.inf)
            self.history[-1] = replace(self.history[-1], client_epsilons=spent | unknown)

    def _result(self) -> RunResult:
        records, plan = list(self._failed), self._plan
        is_all_noise = any(record.all_failed("train") for record in records)
        if not self._is_of_use and (is_all_noise or not any(r.updated for r in self.history)):
            title = f"Nothing was trained in {len(self.history)} round(s):"
            raise FedetError(_explained(title, records))
        best: BestModel | None = self._best.best
        if best is not None:
            whole = plan.program.initial | best.state_dict
            best = replace(best, state_dict={name: array.copy() for name, array in whole.items()})
        return RunResult(
            state_dict=self.rounds.model.state_dict(),
            history=tuple(self.history),
            best=best,
            names=dict(plan.simulated.names),
            table_names=self.rounds.requests.tables.agreed,
            server_state=self.rounds.half.server_state() if self.rounds.half else {},
            run_dir=self._path,
        )

    def _deliver(self, result: RunResult) -> None:
        plan, known, half = self._plan, self.rounds.screen.has_device, self.rounds.half
        online = online_nodes(self._fleet.grid) if self._is_real else sorted(known)
        if not (nodes := [node for node in online if known.get(node, True)]):
            return
        answers = give_model(
            self._fleet,
            nodes,
            plan.program.source,
            # A device has only its latest personal tensors, which go with the latest model.
            (result if self.rounds.screen.has_personal else result.best or result).state_dict,
            timeout=plan.options.timeout,
            table_names=result.table_names,
            algorithm=half.spec.name if half else None,
        )
        failures = [answer for answer in answers.values() if isinstance(answer, Failure)]
        _log.info("%d of %d nodes now serve the model.", len(nodes) - len(failures), len(nodes))
        for failure in failures[:3]:
            _log.warning("Node %d does not have it: %s", failure.client, failure.reason)


def _explained(title: str, records: list[RoundRecord]) -> str:
    failures = [failure for record in records for failure in record.failures]
    notes = list(dict.fromkeys(note for record in records for note in record.notes))
    return "\n  ".join(
        [title, *([*summarize(failures), *notes[:3]] or ["The strategy asked no client."])]
    )
