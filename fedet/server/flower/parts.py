"""A strategy taken apart: its DP wrapper, and the rule by which it combines updates.

Flower's aggregation needs all the updates at once, and takes every array for a parameter. So
where a strategy aggregates with Flower's own code, fedet reads it as settings and does that work.
"""

import inspect
from typing import Any, NamedTuple

from fedet.errors import ConfigError
from fedet.server.flower import strategies
from fedet.server.flower.strategies import Strategy

MEANS = ("FedAvg", "FaultTolerantFedAvg", "FedAvgM", "FedAdam", "FedAdagrad", "FedYogi")
_RULES = (*MEANS, *strategies.NOT_A_MEAN)
_BASES = {"FedAvg", "Strategy"}


class Parts(NamedTuple):
    """What fedet reads in a strategy.

    Attributes:
        wrapper: Its outermost layer, if that is a DP wrapper with Flower's own aggregation.
        inner: The rest of it.
        rule: The stock class whose aggregation `inner` has. None if it has its own.
    """

    wrapper: Any
    inner: Any
    rule: str | None

    @property
    def hidden_wrapper(self) -> Any:
        """A DP wrapper that the user's code calls, and that therefore runs as Flower wrote it."""
        return strategies.dp_wrapper(self.inner)

    def check(self) -> None:
        if strategies.find(self.inner, "CentralDP"):
            raise ConfigError(
                "With sample_rate, strategy or target_clipped_quantile, central_dp cannot be "
                "inside another strategy. Pass it to the run as it is."
            )
        if adaptive := strategies.find(self.inner, *strategies.ADAPTIVE):
            raise ConfigError(
                "Flower's adaptive clipping moves its norm away from the target, and fedet cannot "
                f"mend that while your own aggregation calls {type(adaptive).__name__}. Put the "
                "wrapper outermost, as Flower wrote it, and your strategy inside it."
            )


def parts_of(strategy: Any) -> Parts:
    wrapper, inner = None, strategy
    if _aggregates_as(strategy) in (*strategies.CLIPS_ON_SERVER, *strategies.CLIPS_ON_CLIENTS):
        wrapper, inner = strategy, strategy.strategy
    rule = _aggregates_as(inner)
    return Parts(wrapper, inner, rule if rule in _RULES else None)


def _aggregates_as(layer: Strategy) -> str | None:
    """The name of the stock class whose aggregation `layer` has, with nothing replaced."""
    method = "aggregate_fit" if isinstance(layer, strategies.LegacyStrategy) else "aggregate_train"
    classes = type(layer).__mro__
    stock = [cls for cls in classes if strategies.is_stock(cls)]
    steps = {
        name
        for cls in stock
        for name, value in vars(cls).items()
        if inspect.isfunction(value) and (name == method or (name[0] == "_" and name[1] != "_"))
    }
    if any(steps & vars(own).keys() for own in (layer, *classes) if own not in stock):
        return None
    for name in ("selection_rule", "first_aggregation_rule"):  # Bulyan's.
        if hasattr(layer, name) and not strategies.is_stock(getattr(layer, name)):
            return None
    names = [cls.__name__ for cls in stock if method in vars(cls)]
    # A class with two stock bases may chain their aggregations.
    return names[0] if names and _BASES.issuperset(names[1:]) else None
