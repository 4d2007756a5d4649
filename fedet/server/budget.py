"""What each round costs in ε, for the accountant of the strategy's DP wrapper."""

import math
from collections.abc import Callable

from flwr.serverapp import GaussianPrivacyEvent
from flwr.serverapp.exception import PrivacyBudgetExhausted

from fedet.errors import ConfigError
from fedet.privacy.central import REPLACED
from fedet.server.flower import strategies
from fedet.server.plan import Plan
from fedet.server.run import Run


def spent(plan: Plan) -> float | None:
    """The ε so far, if the strategy has an accountant."""
    accountant = strategies.setting(plan.strategy, "accountant")
    return None if accountant is None else float(accountant.get_privacy_spent().epsilon)


def reserve(run: Run) -> Callable[[], None]:
    """A function that pays for the round that has just been sampled.

    Raises:
        PrivacyBudgetExhausted: If that would spend more than the accountant allows.
    """
    plan, wrapper = run.plan, strategies.dp_wrapper(run.plan.strategy)
    if (accountant := getattr(wrapper, "accountant", None)) is None:
        return lambda: None
    noise, size = wrapper.noise_multiplier, math.ceil(wrapper.num_sampled_clients)
    if strategies.is_a(wrapper, *strategies.ADAPTIVE):  # Theorem 1 of Andrew et al. (2021).
        noise = 1 / math.hypot(1 / noise, 0.5 / wrapper.clipped_count_stddev)
    declared, online = accountant.config.population_size, len(list(run.fleet.grid.get_node_ids()))
    run.warnings.about_population(online)
    population, is_ours = max(declared, online), strategies.is_central_dp(wrapper)
    if wrapper is not plan.parts.wrapper:  # It pays for itself, knowing only what was declared.
        if size < population and not (is_ours and size < declared):
            raise ConfigError(
                f"{type(wrapper).__name__} samples {size} of {population} clients, and inside your "
                "own aggregation it would report too small an ε. Put the wrapper outermost."
            )
        return lambda: None
    if is_ours:
        event = GaussianPrivacyEvent(noise, size, population)
    else:  # Flower's accountant does not know that a sampled client has a replacement.
        event = GaussianPrivacyEvent(noise / (REPLACED if size < population else 1), size, declared)
    if accountant.config.max_epsilon is not None and accountant.would_exceed(event):
        raise PrivacyBudgetExhausted("The next round would spend more than max_epsilon.")
    return lambda: accountant.compose(event)
