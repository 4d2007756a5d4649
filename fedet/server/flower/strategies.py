"""A Flower strategy of either family, read once into what a run needs to know of it.

Flower's aggregation needs all the updates at once, and takes every array for a parameter. So
where a strategy aggregates with Flower's own code, fedet reads it as settings and does that work.
The two families use the same class names, so the tables here go by name.
"""

import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import flwr.server.strategy
import flwr.serverapp.strategy

from fedet.errors import ConfigError
from fedet.privacy.central import CentralDP
from fedet.server.dp import DPStrategy, policy_of_wrapper
from fedet.server.rules import RULES, Rule
from fedet.wire.config import canonical
from fedet.wire.protocol import COUNT

LegacyStrategy = flwr.server.strategy.Strategy
MessageStrategy = flwr.serverapp.strategy.Strategy
Strategy = LegacyStrategy | MessageStrategy

_WRAPPERS = {
    f"DifferentialPrivacy{side}Side{kind}Clipping"
    for side in ("Server", "Client")
    for kind in ("Fixed", "Adaptive")
} | {DPStrategy.__name__}
_UNSUPPORTED = {
    "DPFedAvgFixed": "counts on a client wrapper that Flower has deprecated",
    "FedAvgAndroid": "has its own array format",
    "FedXgbBagging": "aggregates trees",
    "FedXgbCyclic": "aggregates trees",
    "FedXgbNnAvg": "aggregates trees",
}
# What a stock strategy carries from round to round. Flower gives no way to save it.
_CARRIED = {
    "FedAvgM": ("momentum_vector", "current_arrays", "initial_parameters"),
    "FedOpt": ("m_t", "v_t", "current_weights"),
}


@dataclass(frozen=True, kw_only=True)
class StrategyInfo:
    """What fedet reads in a strategy.

    Attributes:
        layers: The strategy, and each one that it wraps.
        inner: The strategy without its DP wrapper.
        dp: What that wrapper comes to.
        rule: How `inner` aggregates. None if it has an aggregation of its own.
        family: The rule of the stock class that it is, or that it derives from or wraps.
        optimizer: The layer that takes an optimiser's step from the mean, if any.
        weight_key: The metric by which it weighs replies.
        carried: For each layer, the attributes that hold its state.
        is_stock: Whether no layer has code of the user's.
    """

    layers: tuple[Any, ...]
    inner: Any
    dp: CentralDP | None
    rule: type[Rule] | None
    family: type[Rule] | None
    optimizer: Any
    weight_key: str
    carried: tuple[tuple[str, ...], ...]
    is_stock: bool
    is_legacy: bool

    @property
    def name(self) -> str:
        return type(self.inner).__name__

    @property
    def is_plain_mean(self) -> bool:
        """Whether its result can be the weighted mean of the updates, and nothing else."""
        return self.optimizer is None and (self.family is None or self.family.is_mean)

    def setting(self, name: str) -> Any:
        """The outermost attribute called `name` that is set, or None."""
        values = (getattr(layer, name, None) for layer in self.layers)
        return next((value for value in values if value is not None), None)

    def describe(self) -> str:
        """Its classes, such as `DP around FedAdam (Message)`."""
        names = [type(layer).__name__ for layer in self.layers]
        names[: bool(self.dp)] = ["DP"] * bool(self.dp)
        return f"{' around '.join(names)} ({'legacy' if self.is_legacy else 'Message'})"


def default_strategy(**fractions: Any) -> Strategy:
    """FedAvg over all the clients there are."""
    least: Any = {"min_train_nodes": 1, "min_evaluate_nodes": 1, "min_available_nodes": 1}
    return flwr.serverapp.strategy.FedAvg(**fractions, **least)


def read_strategy(strategy: object) -> StrategyInfo:
    """Raises a `ConfigError` for one that cannot train a program as privately as it says."""
    if not isinstance(strategy, Strategy):
        raise ConfigError(
            f"strategy is {strategy!r}, but must be an instance of a Flower strategy, such as "
            "flwr.serverapp.strategy.FedAvg()."
        )
    layers = tuple(_layers(strategy))
    bases = [_stock_bases(layer) for layer in layers]
    names = [name for each in bases for name in each]
    if name := next((name for name in names if name in _UNSUPPORTED), None):
        raise ConfigError(
            f"{name} {_UNSUPPORTED[name]}, so it cannot train a program. Use another."
        )
    is_wrapped = _aggregates_as(strategy) in _WRAPPERS
    if hidden := next((n for each in bases[is_wrapped:] for n in each if n in _WRAPPERS), None):
        raise ConfigError(
            f"{'central_dp' if hidden == DPStrategy.__name__ else hidden} is inside another "
            "strategy's aggregation, or has one of its own, so fedet cannot see to its noise. Put "
            "the wrapper outermost, as it was written, and your strategy inside it."
        )
    inner, dp = layers[is_wrapped], None
    if is_wrapped:
        dp = strategy.policy if isinstance(strategy, DPStrategy) else policy_of_wrapper(strategy)
    if getattr(inner, "weighted_by_key", COUNT) is None:
        raise ConfigError(
            "weighted_by_key must name a metric. To weigh all alike, pass weighting='uniform'."
        )
    key = next((k for layer in layers if (k := getattr(layer, "weighted_by_key", None))), COUNT)
    steps = (
        "FedOpt" in each or ("FedAvgM" in each and layer.server_opt)
        for layer, each in zip(layers, bases, strict=True)
    )
    return StrategyInfo(
        layers=layers,
        inner=inner,
        dp=dp,
        rule=RULES.get(_aggregates_as(inner) or ""),
        family=min((RULES[n] for n in names if n in RULES), key=lambda r: r.is_mean, default=None),
        optimizer=next((layer for layer, has in zip(layers, steps, strict=True) if has), None),
        weight_key=key,
        carried=tuple(tuple(a for name in each for a in _CARRIED.get(name, ())) for each in bases),
        is_stock=all(is_stock(type(layer)) for layer in layers),
        is_legacy=isinstance(strategy, LegacyStrategy),
    )


def counts_examples(weight_key: str) -> bool:
    return canonical(weight_key) == COUNT


def is_stock(definition: Any) -> bool:
    """Whether a class or a function is Flower's or fedet's, and not the user's."""
    return str(getattr(definition, "__module__", "")).startswith(("flwr.", "fedet."))


def _layers(strategy: Strategy) -> Iterator[Any]:
    layer: Any = strategy
    seen: set[int] = set()
    while isinstance(layer, Strategy) and id(layer) not in seen:
        yield layer
        seen.add(id(layer))
        # Flower's wrappers call the one inside `strategy`. A user's may call it anything.
        held = [value for value in vars(layer).values() if isinstance(value, Strategy)]
        layer = held[0] if len(held) == 1 else getattr(layer, "strategy", None)


def _stock_bases(layer: Strategy) -> list[str]:
    return [cls.__name__ for cls in type(layer).__mro__ if is_stock(cls)]


def _aggregates_as(layer: Strategy) -> str | None:
    """The name of the stock class whose aggregation `layer` has, with nothing replaced."""
    method = "aggregate_fit" if isinstance(layer, LegacyStrategy) else "aggregate_train"
    classes = type(layer).__mro__
    stock = [cls for cls in classes if is_stock(cls)]
    steps = {
        name
        for cls in stock
        for name, value in vars(cls).items()
        if inspect.isfunction(value) and (name == method or (name[0] == "_" and name[1] != "_"))
    }
    if any(steps & vars(own).keys() for own in (layer, *classes) if own not in stock):
        return None
    for name in ("selection_rule", "first_aggregation_rule"):  # Bulyan's.
        if hasattr(layer, name) and not is_stock(getattr(layer, name)):
            return None
    names = [cls.__name__ for cls in stock if method in vars(cls)]
    if not (names and {"FedAvg", "Strategy"}.issuperset(names[1:])):
        return None  # A class with two stock bases may chain their aggregations.
    return next(cls.__name__ for cls in stock if cls.__name__ in (*RULES, names[0]))
