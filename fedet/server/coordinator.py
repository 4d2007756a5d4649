"""A run, one round at a time: train, evaluate, save."""

import time
from collections.abc import Sequence
from dataclasses import replace

from flwr.serverapp.exception import PrivacyBudgetExhausted

from fedet.errors import ConfigError, FedetError
from fedet.server import evaluation
from fedet.server.asynchronous import BufferedTraining
from fedet.server.checkpoint import Checkpoints
from fedet.server.history import RoundRecord, RunResult, summarize
from fedet.server.run import Run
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
        self._checkpoints = Checkpoints(run, self._training)
        evaluation.check_test_data(run)
        run.wait_for_nodes()
        if (saved := self._checkpoints.restore()) is None:
            run.start()
        else:
            self.history = saved.history
            if not saved.evaluated:
                self._evaluate(time.perf_counter())

    def step(self) -> RoundRecord | None:
        """Run the next round. Returns None, and runs nothing, once the privacy budget is spent."""
        started = time.perf_counter()
        try:
            self.history.append(self._training.train(len(self.history) + 1))
        except PrivacyBudgetExhausted as error:
            if not self.history:
                raise ConfigError(
                    "One round would spend more than max_epsilon. Raise it, or the noise."
                ) from error
            return None
        if self.history[-1].epsilon is not None:
            # Evaluation shows the clients the new model, so its ε must be on disk first.
            self._save(evaluated=False)
        return self._evaluate(started)

    def result(self) -> RunResult:
        """The run so far. It is an error if the run has nothing to show."""
        if not _is_worth_keeping(self.history):
            failures = [failure for record in self.history for failure in record.failures]
            failures = [f for f in failures if f.stage == "train"] or failures
            notes = dict.fromkeys(note for record in self.history for note in record.notes)
            reasons = [*summarize(failures), *list(notes)[:3]] or ["The strategy asked no client."]
            raise FedetError(
                "\n  ".join([f"Nothing was trained in {len(self.history)} round(s):", *reasons])
            )
        return RunResult(state_dict=self.run.model.state_dict(), history=tuple(self.history))

    def _evaluate(self, started: float) -> RoundRecord:
        record = evaluation.evaluate(self.run, self.history[-1])
        self.history[-1] = replace(record, seconds=time.perf_counter() - started)
        self._save(evaluated=True)
        return self.history[-1]

    def _save(self, *, evaluated: bool) -> None:
        # Until then there is nothing to lose, and a corrected run starts afresh.
        if _is_worth_keeping(self.history):
            self._checkpoints.save(self.history, evaluated=evaluated)


def _is_worth_keeping(history: Sequence[RoundRecord]) -> bool:
    """Whether a round has given a model or, in a run that only evaluates, a score."""
    if any(record.updated for record in history):
        return True
    trains = any("train" in record.strategy_metrics for record in history)
    return not trains and any(record.loss is not None or record.client_scores for record in history)
