"""A run, one round at a time: train, evaluate, save."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from flwr.serverapp.exception import PrivacyBudgetExhausted

from fedet.errors import ConfigError, FedetError
from fedet.server import evaluation, failing
from fedet.server.asynchronous import BufferedTraining
from fedet.server.best import BestKeeper
from fedet.server.history import RoundRecord, summarize
from fedet.server.results import RunResult
from fedet.server.run import Run
from fedet.server.run_dir import RunDir
from fedet.server.training import SynchronousTraining, Training


class Coordinator:
    """Takes a run through its rounds, from its checkpoint if it resumes.

    Attributes:
        history: The rounds so far.
    """

    def __init__(self, run: Run) -> None:
        self.run = run
        self.history: list[RoundRecord] = []
        self._training: Training = SynchronousTraining(run)
        if run.plan.fedbuff is not None:
            self._training = BufferedTraining(run, run.plan.fedbuff)
        self._best, self._worth = BestKeeper(run), _Worth()
        self._folder = None
        if run.plan.run_dir is not None:
            self._folder = RunDir(Path(run.plan.run_dir), run, self._training, self._best)
        try:
            self._begin()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        """Let another run use the `run_dir`. If one does, this one can save no further round."""
        if self._folder is not None:
            self._folder.release()

    def step(self) -> RoundRecord | None:
        """Run the next round. Returns None, and runs nothing, once the privacy budget is spent."""
        started = time.perf_counter()
        try:
            self.history.append(self._training.train(len(self.history) + 1))
        except PrivacyBudgetExhausted as error:
            if not self.history:
                raise ConfigError(f"Not even one round fits the budget. {error}") from error
            return None
        if self.history[-1].epsilon is not None:
            # Evaluation shows the clients the new model, so its ε must be on disk first.
            self._save(evaluated=False)
        return self._evaluate(started)

    def result(self) -> RunResult:
        """The run so far. It is an error if the run has nothing to show."""
        if not self._worth.keeping or _is_only_noise(self.history):
            failures = [failure for record in self.history for failure in record.failures]
            failures = [f for f in failures if f.stage == "train"] or failures
            notes = dict.fromkeys(note for record in self.history for note in record.notes)
            reasons = [*summarize(failures), *list(notes)[:3]] or ["The strategy asked no client."]
            raise FedetError(
                "\n  ".join([f"Nothing was trained in {len(self.history)} round(s):", *reasons])
            )
        return RunResult(
            state_dict=self.run.model.state_dict(),
            history=tuple(self.history),
            best=self._best.whole(),
            names=dict(self.run.plan.simulated.names),
        )

    def _begin(self) -> None:
        evaluation.check_test_data(self.run)
        self.run.wait_for_nodes()
        saved = self._folder and self._folder.restore()
        if saved is None:
            self.run.start()
        self.history, evaluated = saved or ([], True)
        for record in self.history:
            self._worth.add(record)
        if self._folder is not None:
            self._folder.history.begin(self.history if evaluated else self.history[:-1])
        if not evaluated:
            self._evaluate(time.perf_counter())

    def _evaluate(self, started: float) -> RoundRecord:
        record = evaluation.evaluate(self.run, self.history[-1])
        self.history[-1] = record = replace(record, seconds=time.perf_counter() - started)
        self._best.consider(record)
        self._save(evaluated=True)
        if self._folder is not None:
            self._folder.history.add(record)
        return record

    def _save(self, *, evaluated: bool) -> None:
        self._worth.add(self.history[-1])
        # Until then there is nothing to lose, and a corrected run starts afresh.
        if self._folder is not None and self._worth.keeping:
            self._folder.save(self.history, evaluated=evaluated)


class _Worth:
    """Notes whether a round has given a model or, in a run that only evaluates, a score."""

    def __init__(self) -> None:
        self._updated = self._trains = self._scored = False

    @property
    def keeping(self) -> bool:
        return self._updated or (self._scored and not self._trains)

    def add(self, record: RoundRecord) -> None:
        self._updated |= record.updated
        self._trains |= "train" in record.strategy_metrics
        self._scored |= record.loss is not None or bool(record.client_scores)


def _is_only_noise(history: Sequence[RoundRecord]) -> bool:
    """Under central DP, rounds give a model even if every client fails."""
    failed = any(failing.all_failed(record, "train") for record in history)
    return failed and not any(record.participants for record in history)
