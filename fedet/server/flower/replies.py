"""Screened replies as the messages that a strategy aggregates."""

from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import Message

from fedet.aliases import Tensors
from fedet.server.flower import strategies
from fedet.server.history import Failure
from fedet.server.plan import Plan
from fedet.server.reply import Reply
from fedet.wire import messages
from fedet.wire.arrays import to_record
from fedet.wire.messages import COUNT

Report = tuple[int, dict[str, Any]]


def for_strategy(
    plan: Plan,
    requests: Sequence[Message],
    replies: Sequence[Reply],
    failures: Sequence[Failure],
    arrays: Mapping[int, Tensors] | None = None,
    pack: messages.Pack = to_record,
) -> list[Message]:
    """A message for each request: an error, or all the records of its reply, with `arrays`."""
    reports = reported(plan, replies, trained=arrays is not None)
    usable = {
        reply.client: (reply, *report) for reply, report in zip(replies, reports, strict=True)
    }
    reasons = {failure.client: failure.reason for failure in failures}
    answers = []
    for request in requests:
        if (node := request.metadata.dst_node_id) not in usable:
            answers.append(messages.error_reply(request, reasons.get(node, "No update.")))
            continue
        reply, count, metrics = usable[node]
        update = None if arrays is None else arrays[node]
        content = messages.make_reply(request.content, update, count, metrics, pack)
        content.update({key: record for key, record in reply.records.items() if key not in content})
        answers.append(Message(content, reply_to=request))
    return answers


def reported(plan: Plan, replies: Sequence[Reply], *, trained: bool) -> list[Report]:
    """What a strategy is told of each reply's count and metrics."""
    weight_key, withheld = strategies.weight_key(plan.strategy), unlike_metrics(replies)
    equal, reports = trained and plan.weighs_equally, []
    for reply in replies:
        metrics = {key: value for key, value in reply.metrics.items() if key not in withheld}
        count = 1 if equal else metrics[COUNT]
        metrics[weight_key] = 1 if equal else reply.weight or count
        del metrics[COUNT]
        reports.append((count, metrics))
    return reports


def unlike_metrics(replies: Sequence[Reply]) -> set[str]:
    """The metrics that would crash an aggregation: those whose form differs between clients.

    Message strategies also need each metric from every client.
    """
    legacy = bool(replies) and messages.is_legacy(replies[0].request.content)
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
        if len(set(seen)) > 1 or (len(seen) < len(replies) and (not legacy or key in undefined))
    }
