"""The one place that decides what leaves a device. Whatever is not listed here stays."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Literal

from fedet.aliases import Stage
from fedet.client.budget import Budget
from fedet.device import Device, Limits
from fedet.errors import DeclinedError, FedetError, StateError
from fedet.privacy.dp import Clipping, LocalDP
from fedet.runtime import RecordDP
from fedet.wire.codes import CODES, Refusal
from fedet.wire.protocol import CLIPPING_NORM, NORM_BIT, Details, Reply, Request
from fedet.wire.schema import Schema
from fedet.wire.tensors import as_float, checked_update

Masks = Literal["flower", "strong"]

# What may pass beside the update under each protection: details by name, and `count`, `metrics`
# and `records` as a whole. With several protections, only what all of them allow passes.
_SETUP = {"version", "program", "algorithm", "device", "epsilon"}
_WORK = {
    "personal",
    "weight",
    "count",
    "steps",
    "skipped",
    "stopped_early",
    "stop_reason",
    "unread",
}
_PASSES = {
    "local DP": _SETUP,
    "record-level DP": _SETUP | _WORK,
    "Flower's masks": _SETUP | _WORK,
    # The metrics and sums are not in the clear either: they go inside the masked sum.
    "strong masks": _SETUP | _WORK | {"metrics", "undefined", "sums"},
}


@dataclass(frozen=True, kw_only=True)
class Protections:
    """What the owner of an app insists on, whatever a server asks.

    Attributes:
        masks: The weakest masks under which an update or a score may leave.
    """

    masks: Masks | None = None
    local_dp: LocalDP | None = None
    record_dp: RecordDP | None = None


@dataclass(kw_only=True)
class Gate:
    """The gate for one message.

    Attributes:
        masks: Those that this message's reply will get.
        is_simulated: The data is then the user's own, so the texts of errors pass.
        budget: Where DP is counted, once the client has named its device.
        has_used_data: Whether a failure from now on may depend on the examples.
    """

    required: Protections = Protections()
    masks: Masks | None = None
    is_simulated: bool = False
    budget: Budget | None = None
    has_used_data: bool = False

    @property
    def has_dp(self) -> bool:
        return bool(self.required.local_dp or self.required.record_dp)

    def admit(self, stage: Stage, device: Device | None, delivered: str | None) -> None:
        """Raise, before any work, unless its result could leave.

        Args:
            delivered: The program's digest, if the server chose it.
        """
        limits = device.limits if device else None
        if stage == "evaluate" and (self.has_dp or (limits and limits.requires_dp)):
            raise DeclinedError(
                "This client keeps its data under DP, and no noise would protect a score. "
                "Evaluate on the server, with test=.",
                code="private",
            )
        self.require_masks(limits)
        if stage == "evaluate" and self.masks == "flower":
            raise DeclinedError("Flower's masks cannot hide a score.", code="private")
        if device and limits and limits.requires_dp and not self.required.local_dp:
            self._admit_record_dp(device, limits, delivered)

    def require_masks(self, limits: Limits | None) -> None:
        if (needed := self._needed_masks(limits)) and self.masks not in (needed, "strong"):
            raise DeclinedError(
                f"This client requires SecAgg+{' with strong masks' * (needed == 'strong')}. That "
                "needs secagg=fedet.SecAgg() on fedet.server_app, and fedet.client_app here.",
                code="needs-secagg",
            )

    def refuse_bare_arrays(self, kind: str, device: Device | None) -> None:
        """Raise if arrays may leave only as an update, which alone gets masks or noise."""
        limits = device.limits if device else None
        masks = self._needed_masks(limits)
        if masks or self.has_dp or (limits and limits.requires_dp):
            what = "SecAgg+" if masks else "local DP" if self.required.local_dp else "DP"
            raise DeclinedError(
                f"This client requires {what}, so it returns no arrays to a {kind!r} message. Give "
                "the server its initial weights with fedet.initial_arrays(program).",
                code="private",
            )

    def changes_updates(self, request_config: Collection[str]) -> bool:
        return bool(self.masks or self.has_dp or CLIPPING_NORM in request_config)

    def release(self, request: Request, reply: Reply, schema: Schema | None) -> Reply:
        """`reply` as it may leave: clipped and noised, and with no more than is listed."""
        assert reply.details is not None
        if request.stage == "train" and self.changes_updates(request.config):
            reply = self._protect(request, reply, schema)
        return self.select(reply)

    def select(self, reply: Reply) -> Reply:
        """`reply` with only the figures and the words that may pass."""
        assert reply.details is not None
        details = reply.details if self.is_simulated else _in_fixed_words(reply.details)
        active = {
            "local DP": self.required.local_dp,
            "record-level DP": self.required.record_dp,
            "Flower's masks": self.masks == "flower",
            "strong masks": self.masks == "strong",
        }
        if not (lists := [_PASSES[name] for name, is_on in active.items() if is_on]):
            return reply if self.is_simulated else replace(reply, details=details)
        passes = set.intersection(*lists) | {"problem"}
        # The server asked for this one, and it tells nothing that the noised update does not.
        metrics = {k: v for k, v in reply.metrics.items() if "metrics" in passes or k == NORM_BIT}
        return Reply(
            arrays=reply.arrays,
            count=reply.count if "count" in passes else 1,
            metrics=metrics,
            details=Details().model_copy(update={k: v for k, v in details if k in passes}),
        )

    def hides(self, error: Exception) -> bool:
        """Whether a round that failed so must look like any other, with an update of zero."""
        is_about_setup = isinstance(error, FedetError) and error.code not in ("data", "no-data")
        return self.required.local_dp is not None and (self.has_used_data or not is_about_setup)

    def refusal(self, error: Exception) -> Refusal:
        code = error.code if isinstance(error, FedetError) and error.code in CODES else "failed"
        return Refusal(str(error) if self.is_simulated else CODES[code].words, code)

    def _protect(self, request: Request, reply: Reply, schema: Schema | None) -> Reply:
        assert reply.details is not None
        before = request.before
        update, metrics = checked_update(before, reply.arrays), dict(reply.metrics)
        details, statistics = reply.details, schema.statistics if schema else {}
        if not isinstance(reply.count, int) or reply.count < 1:
            raise StateError(f"The update reports {reply.count} examples.", code="update")
        if schema and (self.has_dp or CLIPPING_NORM in request.config):
            # The steps of a counter would use up a clipping norm.
            update |= {name: as_float(before[name]) for name in schema.counters if name in before}
        if self.budget is not None:
            if local_dp := self.required.local_dp:
                self.budget.charge_local_dp()
                update = local_dp.apply(before, update, statistics)
            details = details.model_copy(update={"epsilon": self.budget.epsilon()})
            metrics.pop(NORM_BIT, None)  # That of a mod is from before the noise.

        if (norm := request.config.get(CLIPPING_NORM)) is not None:
            clipping = Clipping(norm, statistics, request.terms.statistics_gain)
            update, clipped = clipping.rounded(before, update)
            metrics.setdefault(NORM_BIT, int(clipped))
        update = {name: array.reshape(before[name].shape) for name, array in update.items()}
        return replace(reply, arrays=update, metrics=metrics, details=details)

    def _needed_masks(self, limits: Limits | None) -> Masks | None:
        by_owner = limits and (limits.require_secagg or limits.require_strong_masks)
        return "strong" if by_owner else self.required.masks

    def _admit_record_dp(self, device: Device, limits: Limits, delivered: str | None) -> None:
        if not self.required.record_dp:
            raise DeclinedError(
                "This device requires DP, and its app has none. Give fedet.client_app a record_dp= "
                "or a local_dp=, or `fedet node` its --record-dp.",
                code="needs-dp",
            )
        if delivered and delivered not in device.programs.installed and limits.programs is None:
            raise DeclinedError(
                "This device requires DP, and a program does its own clipping, so the owner must "
                f"vouch for it. Use `fedet install`, or add {delivered} to the limit 'programs'.",
                code="not-approved",
            )


def _in_fixed_words(details: Details) -> Details:
    """A reason may quote a sensor, the owner's command, or an error in the user's metric."""
    undefined = details.undefined and [line.partition(": ")[0] for line in details.undefined]
    stop_reason = details.stop_reason and "a deadline or one of the device's limits ended it"
    words = {"undefined": undefined, "stop_reason": stop_reason, "problem": ""}
    return details.model_copy(update=words)
