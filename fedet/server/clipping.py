"""The bound on each update that the noise of a DP wrapper counts on."""

import math

import numpy as np

from fedet.aliases import Tensors
from fedet.privacy.dp import clip, distance, nonzero
from fedet.server import strategies
from fedet.server.exchange import Exchange
from fedet.server.plan import Plan
from fedet.wire.messages import COUNT


def bound_updates(plan: Plan, exchange: Exchange) -> None:
    """Make an exchange's updates fit for the DP wrapper in the plan's strategy, if there is one.

    A client-side wrapper takes it on trust that clients clip, and a stock client without
    Flower's mod does not. So the server clips what it can see, and checks what it cannot.
    """
    wrapper = strategies.dp_wrapper(plan.strategy)
    if wrapper is None or not exchange.reports:
        return
    if plan.secagg:
        node, report = next(iter(exchange.reports.items()))
        sent, norm = exchange.sent(node), wrapper.clipping_norm
        examples = float(np.mean([each.metrics[COUNT] for each in exchange.reports.values()]))
        slack = _rounding(sent, plan.secagg.error_bound(examples))
        if distance(sent, report.arrays or {}) > norm * (1 + 1e-5) + slack:
            exchange.discard(
                f"The mean update is beyond the clipping norm of {norm:g}, so a client did not "
                "clip. Give the clients that are not fedet's Flower's clipping mod."
            )
        return
    for node, report in exchange.reports.items():
        sent = exchange.sent(node)
        update = plan.layout.without_counts(sent, report.arrays or {})
        if strategies.is_a(wrapper, *strategies.CLIPS_ON_SERVER):
            report.arrays = nonzero(sent, update)
        else:
            report.arrays, _ = clip(sent, update, wrapper.clipping_norm)


def _rounding(sent: Tensors, error: float) -> float:
    """The norm of an error of `error`, and of one float32 step, in each finite value."""
    steps = (np.abs(np.spacing(array[np.isfinite(array)])) + error for array in sent.values())
    return math.hypot(*(np.linalg.norm(step.astype(float)) for step in steps))
