"""What a reply must be before a strategy may see it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import ConfigRecord, RecordDict

from fedet.aliases import Tensors
from fedet.errors import FedetError, ProgramError, StateError
from fedet.wire import compression, messages
from fedet.wire.arrays import checked_update, listing
from fedet.wire.config import PROGRAM_KEY
from fedet.wire.messages import COUNT

# Far more than any client holds, and far less than overflows a weighted float32 sum.
_MAX_EXAMPLES = 10**9


@dataclass
class Report:
    """A usable reply.

    Attributes:
        arrays: None for a score, and for an update that is still masked.
        weight: The metric that the strategy weighs by, if the client reports it.
        personal: The names that the client keeps to itself, if it is one of fedet's.
    """

    metrics: dict[str, Any]
    arrays: Tensors | None = None
    weight: float | None = None
    personal: list[str] | None = None
    stop_reason: str = ""


def read_report(request: RecordDict, reply: RecordDict, *, digest: str, weight_key: str) -> Report:
    """A reply's metrics, if it is from the right program and they are sane. Raises otherwise."""
    details: Any = messages.records(reply, ConfigRecord).get(messages.DETAILS, {})
    if (theirs := details.get(PROGRAM_KEY, digest)) != digest:
        raise ProgramError(
            f"The reply is from the program with digest {str(theirs)[:12]}, not {digest[:12]}."
        )
    if messages.is_legacy(reply) != messages.is_legacy(request):
        raise FedetError("The reply is in the other of Flower's two APIs than the request.")
    metrics = messages.read_metrics(reply)
    weight = metrics.get(weight_key)
    count: Any = metrics.get(COUNT, weight)
    if not (_in_range(count) and count == int(count)):
        raise FedetError(
            f"The reply's {COUNT if COUNT in metrics else weight_key} is {count!r:.40}, not a "
            f"whole number from 1 to {_MAX_EXAMPLES:,}."
        )
    if weight is not None and not _in_range(weight):
        raise FedetError(
            f"The reply's {weight_key} is {weight!r:.40}, but a weight must be above 0 and at "
            f"most {_MAX_EXAMPLES:,}."
        )
    if odd := [f"{key!s:.40} is {value!r:.40}" for key, value in metrics.items() if _odd(value)]:
        raise FedetError(f"The reply has non-finite metrics: {listing(odd)}.")
    if not isinstance(metrics.get(messages.EVAL_LOSS, 0), int | float):
        raise FedetError("The reply's loss is not a number.")
    personal = details.get(messages.PERSONAL, []) if PROGRAM_KEY in details else None
    return Report(
        metrics | {COUNT: int(count)},
        weight=weight,
        personal=list(map(str, personal)) if isinstance(personal, list) else None,
        stop_reason=str(details.get(messages.STOP_REASON, ""))[:300],
    )


def read_update(sent: Tensors, reply: RecordDict, *, compressed: bool) -> Tensors:
    """A reply's arrays, decoded, if they are a finite update of `sent`. Raises otherwise."""
    record = messages.array_record(reply)
    if not compression.is_compressed(record):
        return checked_update(sent, messages.read_arrays(reply, list(sent)))
    if not compressed:
        raise StateError("The update is compressed, which this run did not ask for.")
    return checked_update(sent, compression.decode(sent, record))


def odd_metrics(reports: Sequence[Mapping[str, Any]], *, legacy: bool) -> set[str]:
    """The metrics that would crash an aggregation: those whose form differs between clients.

    Message strategies also need each metric from every client.
    """
    forms: dict[str, list[object]] = {}
    for report in reports:
        for key, value in report.items():
            form = len(value) if isinstance(value, list) else str(isinstance(value, int | float))
            forms.setdefault(key, []).append(form)
    return {
        key
        for key, seen in forms.items()
        if len(set(seen)) > 1 or (len(seen) < len(reports) and not legacy)
    }


def _in_range(value: Any) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and 0 < value <= _MAX_EXAMPLES


def _odd(value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    return any(isinstance(item, float) and not math.isfinite(item) for item in values)
