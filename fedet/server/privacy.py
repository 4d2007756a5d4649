"""What the DP wrapper in a plan's strategy counts on, and the privacy that it has spent."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from fedet.aliases import Tensors
from fedet.privacy.dp import clip, distance, nonzero
from fedet.server.flower import strategies
from fedet.server.plan import Plan
from fedet.wire.config import WEIGHT_KEY
from fedet.wire.messages import COUNT

if TYPE_CHECKING:
    from fedet.server.screening import Reply, Update

# Any equal weight would do. A large one keeps SecAgg+'s rounding small.
_EQUAL_WEIGHT = 1024


def spent(plan: Plan) -> float | None:
    """The ε so far, if the strategy has an accountant."""
    accountant = strategies.setting(plan.strategy, "accountant")
    return None if accountant is None else float(accountant.get_privacy_spent().epsilon)


def weighs_equally(plan: Plan) -> bool:
    """An accountant's ε holds only if no client has more of the mean than another."""
    return strategies.setting(plan.strategy, "accountant") is not None


def weight_of(plan: Plan, reply: "Reply") -> float:
    if weighs_equally(plan):
        return 1
    return float(reply.metrics[COUNT] if plan.secagg else reply.weight or reply.metrics[COUNT])


def request_keys(plan: Plan) -> dict[str, Any]:
    """Under SecAgg+ the clients weigh their own updates, so they must be told to do it alike."""
    if plan.secagg and weighs_equally(plan):
        return {WEIGHT_KEY: min(_EQUAL_WEIGHT, plan.secagg.max_examples)}
    return {}


def bounded(plan: Plan, update: "Update") -> Tensors:
    """An update's arrays, made fit for the DP wrapper if there is one.

    A client-side wrapper takes it on trust that clients clip, and a stock client without
    Flower's mod does not. So the server clips what it can see.
    """
    wrapper = strategies.dp_wrapper(plan.strategy)
    if wrapper is None:
        return update.after
    after = plan.schema.without_counts(update.before, update.after)
    if strategies.is_a(wrapper, *strategies.CLIPS_ON_SERVER):
        return nonzero(update.before, after)
    return clip(update.before, after, wrapper.clipping_norm)[0]


def beyond_bound(
    plan: Plan, replies: Sequence["Reply"], before: Tensors, mean: Tensors
) -> str | None:
    """Why a SecAgg+ mean, which the server cannot clip, is unfit for the DP wrapper, if it is."""
    wrapper = strategies.dp_wrapper(plan.strategy)
    if wrapper is None or plan.secagg is None:
        return None
    examples = float(np.mean([reply.metrics[COUNT] for reply in replies]))
    slack = _rounding(before, plan.secagg.error_bound(examples))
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
