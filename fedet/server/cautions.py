"""Runs that work, but probably not as their author meant. Each is worth one warning."""

from collections.abc import Iterator

from fedet.aliases import Config
from fedet.server import buffers, strategies
from fedet.server.exchange import Exchange
from fedet.server.plan import Plan
from fedet.wire.arrays import listing
from fedet.wire.config import canonical
from fedet.wire.messages import COUNT

# What the warning is about, so that a run gives it once, and its text.
Caution = tuple[str, str]


def about_plan(plan: Plan) -> Iterator[str]:
    strategy, layout = plan.strategy, plan.layout
    if plan.test is not None and layout.personal:
        yield (
            "test= is scored with the personal tensors untrained, since the server never sees "
            "them. Evaluate on the clients to score the personalised models."
        )
    if plan.metrics and plan.test is None and not plan.evaluate_clients:
        yield "metrics= is ignored, because there is no test data to score."
    optimizer = strategies.optimizer(strategy)
    shared = [name for name in layout.buffers if name in layout.shared]
    if optimizer and shared and not buffers.is_averaged(optimizer):
        yield (
            f"{type(optimizer).__name__} has its own aggregation, so fedet cannot keep its "
            f"optimiser off the running statistics ({listing(shared)}), which it may ruin. "
            "Average them there, or make them personal."
        )
    wrapper = strategies.dp_wrapper(strategy)
    if wrapper and wrapper.noise_multiplier and (inner := strategies.beyond_the_mean(wrapper)):
        yield (
            f"The DP wrapper's noise is sized for a plain mean, and one client can move the result "
            f"of {type(inner).__name__} further than that. The run is less private than "
            "noise_multiplier suggests. Wrap FedAvg, as fedet.central_dp does."
        )


def about_config(plan: Plan, asked: Config, sent: Config) -> Iterator[Caution]:
    """The keys of the run's config that a stock strategy replaced, perhaps by a mere default."""
    if not strategies.all_stock(plan.strategy):
        return
    theirs = {canonical(key): value for key, value in sent.items()}
    for key, value in asked.items():
        if (own := theirs.get(canonical(key), value)) != value and str(own) != str(value):
            text = f"The config's {key}={value!r} is ignored, because the strategy sends {own!r}."
            yield key, f"{text} Set it on the strategy."


def about_updates(plan: Plan, exchange: Exchange, *, equal_weights: bool) -> Iterator[Caution]:
    for node, report in exchange.reports.items():
        if extra := sorted(set(report.personal or ()) - plan.layout.personal):
            text = (
                f"Client {node} keeps {listing(extra)} personal, so the server averages its own "
                "values back, untrained. Give the server the same personal= patterns."
            )
            yield "personal tensors", text
    key = strategies.weight_key(plan.strategy)
    lacking = [node for node, report in exchange.reports.items() if report.weight is None]
    if canonical(key) != COUNT and (lacking or plan.secagg):
        cause = "SecAgg+ cannot use it" if plan.secagg else f"client {lacking[0]} reports none"
        text = f"The strategy has weighted_by_key={key!r}, but {cause}."
        yield "the weight key", f"{text} The number of examples stands in for it."
    wrapper = strategies.dp_wrapper(plan.strategy)
    if wrapper and wrapper.noise_multiplier and not exchange.failures:
        reports = exchange.reports.values()
        weights = [1 if equal_weights else r.weight or r.metrics[COUNT] for r in reports]
        sized_for, share = wrapper.num_sampled_clients, max(weights) / sum(weights)
        if share * sized_for > 1 + 1e-9:
            text = (
                f"The DP wrapper's noise is sized for {sized_for} clients of equal weight, but one "
                f"of this round's {len(weights)} has {share:.0%} of the weight. For that client "
                f"the noise is {share * sized_for:.3g} times too small. Use fedet.central_dp, "
                "which weighs all alike and samples as many as it should."
            )
            yield "the noise", text
