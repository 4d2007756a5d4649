"""What a reply must be before a strategy may see it."""

import math
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord

from fedet._version import __version__
from fedet.aliases import Tensors
from fedet.errors import ConfigError, FedetError, ProgramError, StateError
from fedet.server.flower.strategies import counts_examples
from fedet.server.plan import Plan
from fedet.server.rules import RULES
from fedet.wire import compression, rows
from fedet.wire.protocol import (
    ALGORITHM_KEY,
    COUNT,
    DELTA,
    EVAL_LOSS,
    NORM_BIT,
    TRAIN_LOSS,
    UPLOAD_PREFIX,
    Details,
    Reply,
    Request,
)
from fedet.wire.tensors import checked_update, listing

# Far more than any client holds, and far less than overflows a weighted float32 sum.
_MAX_EXAMPLES = 10**9
# How far one round can move a value, since a finite model may still overflow on every client.
# Running statistics have the scale of the raw data, and a variance has its square.
_TRAINED, _MEASURED = 1e9, 1e12
_LONGEST_TEXT = 300


class Screen:
    """Reads the replies of one run. Each method raises a `FedetError` for an unusable one.

    Attributes:
        has_device: For each client that has replied, whether it can keep a model.
        has_personal: Whether any client is known to keep personal tensors.
        kept_by_all: The shared tensors that every update so far has left out, if there was one.
        has_strong_masks: Whether the clients can make them, as far as is known.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, info = plan, plan.strategy
        self._limits = dict.fromkeys(plan.program.manifest.variances, _MEASURED**2)
        self._limits |= dict.fromkeys(plan.schema.trainable, _TRAINED)
        # DP and Bulyan bound an update themselves, and may lose the round without it.
        self._is_bounded = bool(plan.dp or info.rule is RULES["Bulyan"])
        # Only a plain mean can be over other clients for each tensor.
        is_mean = info.rule and info.rule.is_mean
        self._takes_parts = bool(is_mean and not plan.dp and not plan.options.secagg)
        self._own_key = None if counts_examples(info.weight_key) else info.weight_key
        self.has_device: dict[int, bool] = {}
        self.kept_by_all: set[str] | None = None
        self.has_personal, self.has_strong_masks = bool(plan.schema.personal), True

    def reply(self, request: Request, reply: Reply) -> Reply:
        """Any reply, but for its arrays."""
        if details := reply.details:
            self._check_setup(details, request)
        self.has_device[reply.client] = bool(details and details.device)
        ran = reply.metrics.pop(ALGORITHM_KEY, details and details.algorithm)
        if (spec := request.terms.algorithm) and ran != spec.name:
            raise ConfigError(
                f"The client did not run {spec.name}. It needs fedet.client_app.", code="algorithm"
            )
        self._weigh(reply, request)
        self._leave_out_undefined(reply)
        for part in reply.sums.values() if reply.secagg is None else ():
            part.values.array()
        for key, record in reply.records.items():
            if isinstance(record, ArrayRecord) and self._plan.dp:
                raise StateError(f"The reply has more arrays in {key!r}, which would get no noise.")
            if not isinstance(record, ConfigRecord) and self._plan.strategy.is_stock:
                raise StateError(
                    f"The reply has a second {type(record).__name__}, {key!r}, which Flower's own "
                    "strategies cannot take. Read it in a strategy of your own."
                )
        return reply

    def update(self, request: Request, reply: Reply) -> Reply:
        """A training reply. Its arrays are finite, and in the order of `request.before`."""
        reply, before, dp = self.reply(request, reply), request.before, self._plan.dp
        if not _is_ordinary(before, after := reply.arrays):
            if DELTA in after and not request.terms.compression:
                raise StateError("The update is compressed, which this run did not ask for.")
            decode = compression.decode if DELTA in after else rows.expanded
            after = checked_update(before, decode(before, after))
            if not self._is_bounded and (change := self.excess(before, after)):
                raise StateError(
                    f"The update {change}. Its training has diverged, or it is damaged.",
                    code="non-finite",
                )
        if dp and dp.adaptation and dp.clips_on_clients and NORM_BIT not in reply.metrics:
            raise ConfigError(
                "The reply does not say whether it was clipped. Add adaptiveclipping_mod."
            )
        # What a client keeps to itself comes back as it was sent, and must not be in the mean.
        kept = set(getattr(reply.details, "personal", None) or ()) - self._plan.schema.personal
        reply.arrays = {n: a for n, a in after.items() if n not in kept} if kept else after
        known = self.kept_by_all
        self.kept_by_all = kept & (set(self._plan.schema.shared) if known is None else known)
        return reply

    def excess(self, before: Tensors, after: Tensors) -> str | None:
        """The first change in a model that no training makes, if there is one."""
        for name, array in after.items():
            limit = (
                math.inf if name.startswith(UPLOAD_PREFIX) else self._limits.get(name, _MEASURED)
            )
            if array.size and max(array.max(), -array.min()) > limit:
                moved = array != before[name]  # A frozen mask may hold any value.
                change = np.abs(array[moved] - before[name][moved].astype(float)).max(initial=0)
                if change > limit:
                    return f"changes {name} by {change:.3g}, where the limit is {limit:g}"
        return None

    def _check_setup(self, details: Details, request: Request) -> None:
        if details.program not in ("", request.terms.program):
            raise ProgramError(
                f"The reply is from the program with digest {details.program:.12}, not "
                f"{request.terms.program!s:.12}.",
                code="other-program",
            )
        require_version(details)
        if details.wants:
            raise FedetError(f"The client still wants the run's {details.wants}.")
        self.has_personal |= bool(details.personal)
        extra = sorted(set(details.personal or ()) - self._plan.schema.personal)
        if extra and request.stage == "train" and not self._takes_parts:
            raise ConfigError(
                f"The client keeps {listing(extra):.300} personal, and only a plain mean can leave "
                "it out for those. Give the server the same personal= patterns.",
                code="personal",
            )
        details.stop_reason = details.stop_reason[:_LONGEST_TEXT]

    def _weigh(self, reply: Reply, request: Request) -> None:
        key, is_training = self._own_key, request.stage == "train"
        named = reply.metrics.get(self._plan.strategy.weight_key)
        count: Any = named if reply.count is None else reply.count
        if not (_in_range(count) and count == int(count)):
            raise FedetError(
                f"The reply's {COUNT} is {count!r:.40}, not a whole number from 1 to "
                f"{_MAX_EXAMPLES:,}.",
                code="update",
            )
        weight = named if key else reply.details and reply.details.weight
        if (weight is not None or (key and is_training)) and not _in_range(weight):
            raise FedetError(
                f"The reply's {key or 'weight'} is {weight!r:.40}, but the weight of an update "
                f"must be above 0 and at most {_MAX_EXAMPLES:,}.",
                code="update",
            )
        if request.terms.weight not in (None, weight or count):
            raise FedetError(
                f"The update has weight {weight or count}, not {request.terms.weight}."
            )
        rule, is_own = self._plan.strategy.rule, is_training and weight is not None
        if is_own and self._plan.is_private and not request.terms.weight:
            raise ConfigError(
                "Under central DP all clients weigh the same. Leave out client.weight."
            )
        if is_own and rule and rule.goes_by_value and not key:
            name = self._plan.strategy.name
            raise ConfigError(f"{name} has no weights. Leave out client.weight.")
        is_equal = is_training and self._plan.weighs_equally and not request.terms.weight
        reply.count, reply.weight = int(count), float(weight or (1 if is_equal else count))

    def _leave_out_undefined(self, reply: Reply) -> None:
        lines = (reply.details and reply.details.undefined) or ()
        for name in [name for name, value in reply.metrics.items() if not _is_finite(value)]:
            if name in (TRAIN_LOSS, EVAL_LOSS):
                raise FedetError(f"The reply's {name} is {reply.metrics[name]}.", code="non-finite")
            del reply.metrics[name]
            reply.undefined[name] = ""
        for name, _, why in (line[:_LONGEST_TEXT].partition(": ") for line in lines):
            if name not in reply.metrics:
                reply.undefined[name] = why and f"On client {reply.client} {why}."
        if not isinstance(reply.metrics.get(EVAL_LOSS, 0), int | float):
            raise FedetError("The reply's loss is not a number.")


def require_version(details: Details) -> None:
    """fedet 0.1 gave none. It does not know this server's terms, and would ignore them."""
    if not details.version:
        raise FedetError(
            f"The device runs a fedet that is too old for this server's, {__version__}. Upgrade "
            "fedet on the device.",
            code="old-device",
        )


def _is_ordinary(before: Tensors, after: Tensors) -> bool:
    """Whether `after` has the form of `before`, and values that are finite and far within limits.

    Nearly every update is so, and this one pass over it then stands for all the checks.
    """
    return list(after) == list(before) and all(
        type(array) is np.ndarray
        and array.dtype == np.float32
        and array.ndim
        and array.shape == before[name].shape
        and np.vdot(array, array) < _TRAINED
        for name, array in after.items()
    )


def _in_range(value: Any) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return is_number and 0 < value <= _MAX_EXAMPLES


def _is_finite(value: Any) -> bool:
    values = value if isinstance(value, list) else [value]
    return all(math.isfinite(item) for item in values if isinstance(item, float))
