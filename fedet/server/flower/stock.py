"""What a stock strategy still does itself, once fedet has combined the updates."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from flwr.app import Message, MetricRecord, RecordDict
from flwr.common import Code, FitRes, Status, ndarrays_to_parameters

from fedet.aliases import Tensors
from fedet.server.flower import strategies
from fedet.server.flower.replies import Report, for_strategy, reported
from fedet.server.plan import Plan
from fedet.server.reply import Reply
from fedet.wire.arrays import from_npy, from_record, to_local_record
from fedet.wire.messages import COUNT


def accepts(layer: Any, replied: int, asked: int) -> bool:
    """Whether a strategy aggregates a round in which only some clients gave an update."""
    if strategies.is_a(layer, "FaultTolerantFedAvg"):
        return bool(replied / asked >= layer.completion_rate_fit)
    return replied == asked or bool(getattr(layer, "accept_failures", True))


def shows_arrays(layer: Any) -> bool:
    """Whether a strategy gives whole replies to a metric function of the user's."""
    is_message = isinstance(layer, strategies.MessageStrategy)
    return is_message and not strategies.is_stock(layer.train_metrics_aggr_fn)


def train_metrics(
    plan: Plan,
    replies: Sequence[Reply],
    arrays: Mapping[int, Tensors] | None,
    chosen: Sequence[int] | None,
) -> dict[str, Any]:
    """What a strategy's metric function makes of the training replies.

    Args:
        arrays: Each client's, if the function `shows_arrays`.
        chosen: The positions of the replies that the strategy's rule took, if it selects.
    """
    layer: Any = plan.parts.inner
    if not isinstance(plan.parts.inner, strategies.MessageStrategy):
        function = layer.fit_metrics_aggregation_fn
        return dict(function(reported(plan, replies, trained=True))) if function else {}
    if arrays is None:
        contents = list(map(_metrics_only, replies, reported(plan, replies, trained=True)))
    else:
        requests = [reply.request for reply in replies]
        answers = for_strategy(plan, requests, replies, (), arrays, to_local_record)
        contents = [answer.content for answer in answers]
    if chosen is not None:
        contents = [contents[index] for index in chosen]
    return dict(layer.train_metrics_aggr_fn(contents, layer.weighted_by_key) or {})


def step(optimizer: Any, number: int, mean: Tensors) -> Tensors:
    """Have a server optimiser step towards `mean`, as if one client had answered with it.

    A copy takes the step, so that the user's metric function does not see that client.
    """
    is_legacy = isinstance(optimizer, strategies.LegacyStrategy)
    function = "fit_metrics_aggregation_fn" if is_legacy else "train_metrics_aggr_fn"
    twin = copy.copy(optimizer)
    setattr(twin, function, lambda *_: {})
    if is_legacy:
        result = FitRes(Status(Code.OK, ""), ndarrays_to_parameters(list(mean.values())), 1, {})
        parameters, _ = twin.aggregate_fit(number, [(None, result)], [])
        arrays = dict(zip(mean, map(from_npy, parameters.tensors), strict=True))
    else:
        weight = MetricRecord({twin.weighted_by_key: 1})
        content = RecordDict({"arrays": to_local_record(mean), "metrics": weight})
        request = Message(RecordDict(), 0, "train")
        with _no_count_of_replies():
            record, _ = twin.aggregate_train(number, [Message(content, reply_to=request)])
        arrays = from_record(record)
    vars(optimizer).update({name: v for name, v in vars(twin).items() if name != function})
    return arrays


def _metrics_only(reply: Reply, report: Report) -> Any:
    """All that Flower's own metric function reads of a reply. Real records take far longer."""
    count, metrics = report
    records: dict[str, Any] = {"metrics": metrics | {COUNT: count}}
    for key, record in reply.records.items():
        if isinstance(record, MetricRecord):
            records.setdefault(key, record)
    return SimpleNamespace(metric_records=records)


@contextlib.contextmanager
def _no_count_of_replies() -> Iterator[None]:
    """Flower would log that the round had one result."""

    def matters(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO

    logger = logging.getLogger("flwr")
    logger.addFilter(matters)
    try:
        yield
    finally:
        logger.removeFilter(matters)
