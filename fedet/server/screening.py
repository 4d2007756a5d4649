"""What a reply must be before a strategy may see it."""

import copy
import math
from dataclasses import dataclass
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fedet.aliases import Tensors
from fedet.errors import ConfigError, DataError, FedetError, ProgramError, StateError
from fedet.server.flower import strategies
from fedet.server.plan import Plan
from fedet.server.plausible import Plausible, is_ordinary
from fedet.server.reply import Reply, Update
from fedet.server.requests import Requests
from fedet.wire import compression, messages, rows
from fedet.wire.algorithm import ALGORITHM_KEY, AlgorithmSpec
from fedet.wire.arrays import checked_update, listing
from fedet.wire.details import Details
from fedet.wire.messages import COUNT, EVAL_LOSS, TRAIN_LOSS

# Far more than any client holds, and far less than overflows a weighted float32 sum.
_MAX_EXAMPLES = 10**9


@dataclass
class _Asked:
    """What a screen reads of `Requests`, as it stood at one moment."""

    names: list[str]
    algorithm: AlgorithmSpec | None
    columns: tuple[str, ...] | None


class Screen:
    """Reads the replies of one run. Each method raises a `FedetError` for an unusable one."""

    def __init__(self, plan: Plan, requests: Requests) -> None:
        self._requests: Requests | _Asked = requests
        self._digest, self._personal = plan.program.digest, plan.schema.personal
        self._compressed = bool(plan.compression)
        self._weight_key = strategies.weight_key(plan.strategy)
        self._has_dp = strategies.dp_wrapper(plan.strategy) is not None
        self._is_stock = strategies.all_stock(plan.strategy)
        # These two bound an update themselves, and may lose the round without it.
        is_bulyan = plan.parts.rule == "Bulyan" and strategies.malicious(plan.parts.inner)
        self._plausible = None if self._has_dp or is_bulyan else Plausible(plan)
        self._last: tuple[list[Array], Tensors] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_last": None}

    def for_workers(self) -> "Screen":
        """A copy that can be pickled. It passes no table before the run has an order of columns."""
        twin, requests = copy.copy(self), self._requests
        twin._requests = _Asked(requests.names, requests.algorithm, requests.columns or ())
        return twin

    def starting_point(self, request: Message) -> Tensors:
        """The model that `request` holds, and zeros for what its algorithm has the client send."""
        # A strategy may fill the same records anew each round, so only the arrays tell.
        arrays = [*messages.array_record(request.content).values()]
        if self._last is None or [*map(id, self._last[0])] != [*map(id, arrays)]:
            sent = messages.read_arrays(request.content, self._requests.names)
            spec = self._requests.algorithm
            self._last = arrays, sent if spec is None else sent | spec.zeros()
        return self._last[1]

    def reply(self, request: Message, content: RecordDict) -> Reply:
        details = Details.read(content)
        if details is not None:
            self._check_setup(details)
        if messages.is_legacy(content) != messages.is_legacy(request.content):
            raise FedetError("The reply is in the other of Flower's two APIs than the request.")
        metrics = messages.read_metrics(content)
        self._check_algorithm(metrics.pop(ALGORITHM_KEY, details and details.algorithm))
        weight = metrics.get(self._weight_key)
        count = _checked_count(metrics, self._weight_key)
        undefined = [key for key, value in metrics.items() if not _is_finite(value)]
        if losses := [f"{k} is {metrics[k]}" for k in undefined if k in (TRAIN_LOSS, EVAL_LOSS)]:
            raise FedetError(f"The reply's {listing(losses)}.")
        if not isinstance(metrics.get(EVAL_LOSS, 0), int | float):
            raise FedetError("The reply's loss is not a number.")
        finite = {key: value for key, value in metrics.items() if key not in undefined}
        reply = Reply(
            request=request,
            metrics=finite | {COUNT: count},
            weight=weight,
            details=details,
            records=messages.other_records(content),
            undefined=undefined,
        )
        self._check_records(reply.records)
        if details is not None and details.columns:
            self._check_columns(tuple(details.columns))
        return reply

    def update(self, request: Message, content: RecordDict) -> Update:
        reply, before = self.reply(request, content), self.starting_point(request)
        record = messages.array_record(content)
        if not compression.is_compressed(record):
            after = messages.read_arrays(rows.expanded(content, before), list(before))
        elif self._compressed:
            after = compression.decode(before, record)
        else:
            raise StateError("The update is compressed, which this run did not ask for.")
        if is_ordinary(before, after):
            return Update(reply, before, after)
        after = checked_update(before, after)
        if self._plausible and (change := self._plausible.excess(before, after)):
            raise StateError(f"The update {change}. Its training has diverged, or it is damaged.")
        return Update(reply, before, after)

    def _check_setup(self, details: Details) -> None:
        if details.program != self._digest:
            raise ProgramError(
                f"The reply is from the program with digest {details.program[:12]}, not "
                f"{self._digest[:12]}."
            )
        if lost := self._personal - set(details.personal):
            raise ConfigError(
                f"The server takes {listing(sorted(lost))} to be personal, but the client does not "
                "keep them. Give both the same personal= patterns."
            )

    def _check_records(self, records: dict[str, Any]) -> None:
        for key, record in records.items():
            if isinstance(record, ArrayRecord) and self._has_dp:
                raise StateError(f"The reply has more arrays in {key!r}, which would get no noise.")
            if not isinstance(record, ConfigRecord) and self._is_stock:
                raise StateError(
                    f"The reply has a second {type(record).__name__}, {key!r}, which Flower's own "
                    "strategies cannot take. Read it in a strategy of your own."
                )

    def _check_algorithm(self, ran: object) -> None:
        """A client that knows no algorithms ignores the request's, and trains as if it had none."""
        spec = self._requests.algorithm
        if spec is not None and ran != spec.name:
            raise ConfigError(
                f"The client did not run {spec.name}. It needs fedet.client_app, in a release "
                "that has algorithms."
            )

    def _check_columns(self, columns: tuple[str, ...]) -> None:
        """If nothing else has set the order of the columns, the first table does."""
        if self._requests.columns is None:
            self._requests.columns = columns
        elif columns != self._requests.columns:
            raise DataError(
                f"The client read the columns {list(columns)!s:.300}, but the run has "
                f"{list(self._requests.columns)!s:.300}. The next request gives it that order."
            )


def _checked_count(metrics: dict[str, Any], weight_key: str) -> int:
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
    return int(count)


def _in_range(value: Any) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and 0 < value <= _MAX_EXAMPLES


def _is_finite(value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    return all(math.isfinite(item) for item in values if isinstance(item, float))
