"""The server's privacy policy: how clients weigh, and what is clipped and noised."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.privacy.dp import clip, clip_exactly, distance, nonzero
from fedet.server.flower import strategies, strategy_state
from fedet.server.plan import Plan
from fedet.server.reply import Reply, Update
from fedet.wire.algorithm import UPLOAD_PREFIX
from fedet.wire.config import ROUNDS_KEY, WEIGHT_KEY
from fedet.wire.flower import differential_privacy
from fedet.wire.messages import COUNT

# Any equal weight would do. A large one keeps SecAgg+'s rounding small.
_EQUAL_WEIGHT = 1024
_SMALLEST_NORM = 1e-30


class PrivateRound:
    """One round of DP-FedAvg (McMahan et al., 2018), with the settings of a DP wrapper.

    The shared tensors and an algorithm's uploads are one vector, which is clipped and noised
    whole. Nothing else of an update is used: counters stand still, and tied entries follow.
    """

    def __init__(self, plan: Plan) -> None:
        self._schema, self._wrapper = plan.schema, plan.parts.wrapper
        self._denominator = denominator(plan)
        self._adapts = strategies.is_a(self._wrapper, *strategies.ADAPTIVE)
        self._on_clients = (
            plan.secagg
            or strategies.is_a(self._wrapper, *strategies.CLIPS_ON_CLIENTS)
            or getattr(self._wrapper, "clip_on_clients", False)
        )
        self._shared = frozenset(plan.schema.shared)
        self._clipped: dict[int, bool] = {}

    def clip(self, update: Update) -> Tensors:
        """An update's arrays, within the norm of what the client was sent.

        This is done even if the client should have done it, so that ε does not rest on the clients.
        They are float64, as the rounding of a large value could take an update beyond the norm.
        """
        protected, self._clipped[update.client] = clip_exactly(
            self._protected(update.before), update.after, self._wrapper.clipping_norm
        )
        clipped = update.before | protected
        model = {n: a for n, a in update.before.items() if not n.startswith(UPLOAD_PREFIX)}
        return clipped | self._schema.mirror(model, clipped)

    def why_no_release(self, replies: Sequence[Reply], asked: int) -> str | None:
        """Why the round must leave the model as it is, if it must."""
        name = type(self._wrapper).__name__
        if self._denominator:
            return None
        if len(replies) < asked:
            return f"{name} gave no result from {len(replies)} of {asked} clients. It needs all."
        if self._adapts and any(self._was_clipped(reply) is None for reply in replies):
            return f"{name} needs to hear which updates were clipped. Add adaptiveclipping_mod."
        return None

    def release(self, before: Tensors, mean: Tensors, replies: Sequence[Reply]) -> Tensors:
        """`mean` with its noise. This also sets the next round's norm."""
        wrapper, secret = self._wrapper, np.random.default_rng()
        count = self._denominator or len(replies)
        stddev = wrapper.noise_multiplier * wrapper.clipping_norm / wrapper.num_sampled_clients
        noised = {}
        for name, start in self._protected(before).items():
            change = np.subtract(mean[name], start, dtype=np.float64) * (len(replies) / count)
            noised[name] = start + secret.normal(change, stddev)
        if self._adapts:
            # About a half, each client moves the count by a half, and a missing one by nothing.
            bits = [bit - 0.5 for bit in map(self._was_clipped, replies) if bit is not None]
            self._adapt(0.5 + secret.normal(sum(bits), wrapper.clipped_count_stddev) / count)
        return mean | noised

    def _adapt(self, clipped: float) -> None:
        """Raise the norm if too large a share was `clipped` (Andrew et al., 2021)."""
        wrapper = self._wrapper
        excess = min(max(clipped, -1), 2) - wrapper.target_clipped_quantile
        norm = wrapper.clipping_norm * math.exp(wrapper.clip_norm_lr * excess)
        wrapper.clipping_norm = max(norm, _SMALLEST_NORM)
        strategy_state.note_adapted(wrapper)

    def _was_clipped(self, reply: Reply) -> bool | None:
        told = reply.metrics.get(differential_privacy.KEY_NORM_BIT) if self._on_clients else None
        return self._clipped.get(reply.client) if told is None else bool(told)

    def _protected(self, tensors: Tensors) -> Tensors:
        return {
            name: array
            for name, array in tensors.items()
            if name in self._shared or name.startswith(UPLOAD_PREFIX)
        }


def denominator(plan: Plan) -> float | None:
    """What the sum of updates is divided by, if that does not depend on who replies.

    It must not where ε is reported. Every round then gives a model, even if that is all noise.
    """
    wrapper = plan.parts.wrapper
    return None if getattr(wrapper, "accountant", None) is None else wrapper.num_sampled_clients


def sample_rate(plan: Plan) -> float | None:
    """Each client's chance to be in a round, if they are drawn independently."""
    return getattr(plan.parts.wrapper, "sample_rate", None)


def weight_of(plan: Plan, reply: Reply) -> float:
    if plan.weighs_equally:
        return 1
    return float(reply.metrics[COUNT]) if plan.secagg else reply.own_weight


def request_keys(plan: Plan) -> dict[str, Any]:
    """The rounds that share a client's target ε and, under SecAgg+, how it must weigh and clip."""
    keys: dict[str, Any] = {ROUNDS_KEY: int(plan.rounds)}
    if plan.secagg and plan.weighs_equally:
        keys[WEIGHT_KEY] = min(_EQUAL_WEIGHT, plan.secagg.max_examples)
    if plan.secagg and plan.parts.wrapper:
        keys[differential_privacy.KEY_CLIPPING_NORM] = float(plan.parts.wrapper.clipping_norm)
    return keys


def for_hidden_wrapper(plan: Plan, update: Update) -> Tensors:
    """An update's arrays, made fit for a DP wrapper that runs as Flower wrote it, if there is one.

    A client-side wrapper takes it on trust that clients clip. A server-side one clips in float32,
    where a large update overflows, and divides by the norm.
    """
    if (wrapper := plan.parts.hidden_wrapper) is None:
        return update.after
    after = plan.schema.without_counts(update.before, update.after)
    after, _ = clip(update.before, after, wrapper.clipping_norm)
    on_server = strategies.is_a(wrapper, *strategies.CLIPS_ON_SERVER)
    return nonzero(update.before, after) if on_server else after


def beyond_bound(
    plan: Plan, replies: Sequence[Reply], before: Tensors, mean: Tensors
) -> str | None:
    """Why a SecAgg+ mean, which the server cannot clip, is unfit for the DP wrapper, if it is."""
    wrapper = strategies.dp_wrapper(plan.strategy)
    if wrapper is None or plan.secagg is None:
        return None
    examples = float(np.mean([reply.metrics[COUNT] for reply in replies]))
    slack = _rounding(before, plan.secagg.error_bound(examples, len(replies)))
    if distance(before, mean) <= wrapper.clipping_norm * (1 + 1e-5) + slack:
        return None
    return (
        f"the mean update is beyond the clipping norm of {wrapper.clipping_norm:g}, so a client "
        "did not clip. Give the clients that are not fedet's Flower's clipping mod."
    )


def _rounding(sent: Tensors, error: float) -> float:
    """The norm of an error of `error`, and of one float32 step, in each finite value."""
    steps = (np.abs(np.spacing(array[np.isfinite(array)])) + error for array in sent.values())
    return math.hypot(*(np.linalg.norm(step.astype(float)) for step in steps))
