"""A round's scores: on the clients' test data, and on the server's."""

import contextlib
from dataclasses import replace
from typing import Any

from fedet.data.batch import source_for
from fedet.data.source import with_columns
from fedet.errors import NonFiniteError
from fedet.runtime.metrics import tolerant
from fedet.runtime.results import EvalResult
from fedet.server.flower.replies import for_strategy
from fedet.server.history import RoundRecord, numbers, weighted_means
from fedet.server.notes import notes_on
from fedet.server.reply import Reply
from fedet.server.run import Run
from fedet.wire.messages import EVAL_LOSS


def check_test_data(run: Run) -> None:
    """Score the model once, so that a fault in the test data or a metric costs no round."""
    if run.plan.test is not None:
        with contextlib.suppress(NonFiniteError):
            _score(run, run.plan.metrics)


def evaluate(run: Run, record: RoundRecord) -> RoundRecord:
    """`record` with the scores of the run's model. The server's win over the clients'."""
    if run.plan.evaluate_clients:
        record = _on_clients(run, record)
    if theirs := run.driver.evaluate(record.round, run.model.arrays):
        record = replace(record, loss=float(theirs[0]), metrics=numbers(theirs[1]))
    return record if run.plan.test is None else _on_server(run, record)


def _on_clients(run: Run, record: RoundRecord) -> RoundRecord:
    requests, exchange = run.requests.sample("evaluate", record.round), run.exchange("evaluate")
    exchange.send(requests)
    arrivals = exchange.receive(run.screen.reply)
    replies = sorted((r for r in arrivals if isinstance(r, Reply)), key=lambda r: r.client)
    metrics: dict[str, Any] = {}
    if replies:
        run.warnings.about_scores(replies)
        answers = for_strategy(run.plan, requests, replies, exchange.failures)
        _, metrics = run.driver.aggregate("evaluate", record.round, answers)
    scores = {
        r.client: {"loss" if key == EVAL_LOSS else key: v for key, v in numbers(r.metrics).items()}
        for r in replies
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
        notes=(*record.notes, *notes_on(replies)),
    )


def _on_server(run: Run, record: RoundRecord) -> RoundRecord:
    problems: dict[str, str] = {}
    try:
        score = _score(run, tolerant(run.plan.metrics or {}, problems))
    except NonFiniteError as error:
        return replace(record, notes=(*record.notes, f"The model has no score: {error}"))
    notes = [f"The metric {name!r} is undefined on test: {why}" for name, why in problems.items()]
    return replace(
        record, loss=score.loss, metrics=numbers(score.metrics), notes=(*record.notes, *notes)
    )


def _score(run: Run, metrics: Any) -> EvalResult:
    plan = run.plan
    test = source_for(plan.test, plan.program.manifest.inputs)
    if test.columns is not None and run.requests.columns is not None:
        test = with_columns(test, run.requests.columns)
    with plan.program.use(plan.schema.to_state(run.model.arrays)) as trainer:
        return trainer.evaluate(test, metrics=metrics)
