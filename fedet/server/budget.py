"""What each round costs in ε, for the accountant of the strategy's DP wrapper."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, replace
from typing import Any

from flwr.serverapp import GaussianPrivacyEvent
from flwr.serverapp.exception import PrivacyBudgetExhausted

from fedet.errors import ConfigError
from fedet.privacy.central import REPLACED, ExposedDraw
from fedet.server import privacy
from fedet.server.fleet import online_nodes
from fedet.server.flower import strategies
from fedet.server.history import RoundRecord
from fedet.server.plan import Plan
from fedet.server.run import Run

_EXPOSED = (
    "SecAgg+ was within one client of its threshold, so the model can show who was drawn, and "
    "the round gets no credit for sampling."
)


def spent(plan: Plan) -> float | None:
    """The ε so far, if the strategy has an accountant."""
    accountant = strategies.setting(plan.strategy, "accountant")
    return None if accountant is None else float(accountant.get_privacy_spent().epsilon)


class Charge:
    """The cost of the round that has just been sampled.

    Attributes:
        notes: Why it costs more than usual, if it does.

    Raises:
        PrivacyBudgetExhausted: As soon as it costs more than the accountant allows.
    """

    def __init__(self, run: Run) -> None:
        self._plan, self._event = run.plan, _event(run)
        self._accountant = getattr(run.plan.parts.wrapper, "accountant", None)
        self.notes: list[str] = []
        self._check("The round would spend more than max_epsilon. Raise it, or the noise.")

    def expose_draw(self) -> None:
        """Note that one client more or fewer could decide whether SecAgg+ gives a sum."""
        if self._event is not None and (privacy.sample_rate(self._plan) or 1) < 1:
            self._event, self.notes = ExposedDraw(*astuple(self._event)), [_EXPOSED]
            self._check(f"{_EXPOSED} That would spend more than max_epsilon. Raise sample_rate.")

    def pay(self) -> None:
        if self._event is not None and self._accountant is not None:
            self._accountant.compose(self._event)

    def _check(self, text: str) -> None:
        accountant = self._accountant
        if accountant and accountant.config.max_epsilon and accountant.would_exceed(self._event):
            raise PrivacyBudgetExhausted(text)


def recount(
    plan: Plan, layers: Sequence[Mapping[str, Any]], history: Sequence[RoundRecord]
) -> list[RoundRecord]:
    """Count the rounds of a version 1 checkpoint afresh. It charged a fixed sample at one norm.

    Args:
        layers: The saved state of each layer of the strategy.
    """
    saved: Any = next((layer["accountant"] for layer in layers if "accountant" in layer), {})
    if "compositions" not in saved:
        return list(history)
    wrapper = strategies.dp_wrapper(plan.strategy)
    wrapper.accountant.load_state_dict(saved | {"compositions": []})
    events = [
        _for_accountant(wrapper, **entry["event"])
        for entry in saved["compositions"]
        for _ in range(entry["count"])
    ]
    records, reported = [], 0.0
    for record in history:
        is_last, has_paid = record is history[-1], (record.epsilon or 0) > reported
        for _ in range(len(events) if is_last else min(has_paid, len(events))):
            wrapper.accountant.compose(events.pop(0))
        reported = record.epsilon or reported
        records.append(replace(record, epsilon=spent(plan)))
    return records


def _event(run: Run) -> GaussianPrivacyEvent | None:
    """What the round releases. None if no accountant has to be told."""
    plan, wrapper = run.plan, strategies.dp_wrapper(run.plan.strategy)
    if (accountant := getattr(wrapper, "accountant", None)) is None:
        return None
    noise, size = wrapper.noise_multiplier, math.ceil(wrapper.num_sampled_clients)
    if strategies.is_a(wrapper, *strategies.ADAPTIVE):  # Theorem 1 of Andrew et al. (2021).
        noise = 1 / math.hypot(1 / noise, 0.5 / wrapper.clipped_count_stddev)
    declared, online = accountant.config.population_size, len(online_nodes(run.fleet.grid))
    run.warnings.about_population(online)
    population = max(declared, online)
    if wrapper is plan.parts.wrapper:
        return _for_accountant(wrapper, noise, size, population)
    # It pays for itself, knowing only what was declared.
    if size < population and not (strategies.is_central_dp(wrapper) and size < declared):
        raise ConfigError(
            f"{type(wrapper).__name__} samples {size} of {population} clients, and inside your "
            "own aggregation it would report too small an ε. Put the wrapper outermost."
        )
    return None


def _for_accountant(
    wrapper: Any, noise_multiplier: float, sample_size: int, population_size: int
) -> GaussianPrivacyEvent:
    """Flower's accountant does not know that a sampled client has a replacement."""
    if strategies.is_central_dp(wrapper):
        return GaussianPrivacyEvent(noise_multiplier, sample_size, population_size)
    noise = noise_multiplier / (REPLACED if sample_size < population_size else 1)
    return GaussianPrivacyEvent(noise, sample_size, wrapper.accountant.config.population_size)
