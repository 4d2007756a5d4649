"""A round's scores: on the clients' test data, and on the server's."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fedet.aliases import Tensors
from fedet.data.batch import source_for
from fedet.data.names import Names
from fedet.data.source import arrange
from fedet.errors import NonFiniteError
from fedet.runtime.metrics import tolerant
from fedet.runtime.results import EvalResult
from fedet.server.exchange import Tally
from fedet.server.flower.drivers import Driver
from fedet.server.history import RoundRecord, numbers, weighted_means
from fedet.server.notes import notes_on
from fedet.server.plan import Plan
from fedet.server.pooling import Pooling
from fedet.wire.protocol import COUNT, EVAL_LOSS, Reply, Request

# With personal tensors, the server's test is scored on the models of at most these many clients.
_MOST_MODELS = 32
# Each recount splits a bin up to 4,096 ways, so these reach the single values of a float32.
_MOST_RECOUNTS = 3

Ask = Callable[[dict[int, Request], bool], tuple[list[Reply], Tally]]


def check_test_data(plan: Plan, arrays: Tensors) -> None:
    """Score the model once, so that a fault in the test data or a metric costs no round."""
    if plan.options.test is not None:
        with contextlib.suppress(NonFiniteError):
            _score(plan, plan.schema.to_state(arrays), plan.table_names, plan.metrics)


def with_scores_of_clients(
    record: RoundRecord,
    plan: Plan,
    driver: Driver,
    requests: dict[int, Request],
    ask: Ask,
    is_masked: bool,
) -> RoundRecord:
    """Masked replies all hold the mean, so there is then no client's own score."""
    pooling, metrics = Pooling(plan.metrics), dict[str, Any]()
    replies, tally = ask(pooling.counting(requests), False)
    pooling.take(replies)
    _recount(pooling, {reply.client: requests[reply.client] for reply in replies}, ask, tally)
    if replies:
        _, metrics = driver.aggregate("evaluate", record.round, requests, replies, tally.failures)
    scores = {
        r.client: {"loss" if key == EVAL_LOSS else key: v for key, v in numbers(r.metrics).items()}
        for r in replies
    }
    means = weighted_means((scores[reply.client], reply.count) for reply in replies)
    means |= pooling.scores
    loss = means.pop("loss", None)
    if loss is not None:  # It may be a mean over class weights, and not over examples.
        loss = weighted_means((scores[reply.client], reply.weight) for reply in replies)["loss"]
    own = {r.client: scores[r.client] | {COUNT: float(r.count)} for r in replies if not is_masked}
    return replace(
        record,
        failures=(*record.failures, *sorted(tally.failures, key=lambda failure: failure.client)),
        loss=loss,
        metrics=means,
        client_loss=loss,
        client_metrics=means,
        client_scores=own,
        strategy_metrics={**record.strategy_metrics, "evaluate": metrics},
        bytes_down=record.bytes_down + tally.bytes_down,
        bytes_up=record.bytes_up + tally.bytes_up,
        notes=(*record.notes, *notes_on(replies, plan.strategy), *tally.notes, *pooling.notes),
    )


def with_scores_of_server(
    record: RoundRecord,
    plan: Plan,
    driver: Driver,
    arrays: Tensors,
    names: Names,
    clients: Sequence[int],
) -> RoundRecord:
    """With personal tensors, the scores are the mean over the models of the round's clients."""
    if theirs := driver.evaluate(record.round, arrays):
        record = replace(record, loss=float(theirs[0]), metrics=numbers(theirs[1]))
    if plan.options.test is None:
        return record
    shared, own, problems = plan.schema.to_state(arrays), [dict[str, Any]()], dict[str, str]()
    if plan.schema.personal and plan.simulated.personal:
        own = list(map(plan.simulated.personal, clients[:: len(clients) // _MOST_MODELS + 1]))
    try:
        scores = [
            _score(plan, shared | each, names, tolerant(plan.metrics, problems)) for each in own
        ]
    except NonFiniteError as error:
        return replace(record, notes=(*record.notes, f"The model has no score: {error}"))
    if not scores:
        return record
    means = weighted_means(({**score.metrics, EVAL_LOSS: score.loss}, 1) for score in scores)
    notes = [f"The metric {name!r} is undefined on test: {why}" for name, why in problems.items()]
    return replace(record, loss=means.pop(EVAL_LOSS), metrics=means, notes=(*record.notes, *notes))


def _recount(pooling: Pooling, requests: dict[int, Request], ask: Ask, tally: Tally) -> None:
    """While a metric's bins are too coarse, all those that have counted must count again."""
    for _ in range(_MOST_RECOUNTS):
        if not pooling.in_doubt:
            return
        replies, more = ask(pooling.counting(requests), True)
        tally.bytes_down += more.bytes_down
        tally.bytes_up += more.bytes_up
        if len(replies) < len(requests):
            pooling.give_up()
            return
        pooling.take(replies)


def _score(plan: Plan, state: Tensors, names: Names, metrics: Any) -> EvalResult:
    test = arrange(source_for(plan.options.test, plan.program.manifest.inputs), names)
    with plan.program.use(state) as trainer:
        return trainer.evaluate(test, metrics=metrics)
