"""What fedet knows about Flower's stock strategies, in both families.

The two families use the same class names, so the tables here go by name.
"""

from collections.abc import Iterator
from typing import Any

import flwr.server.strategy
import flwr.serverapp.strategy
import numpy as np

from fedet.aliases import Tensors
from fedet.errors import ConfigError
from fedet.privacy import central
from fedet.wire.compression import Compression
from fedet.wire.messages import COUNT

LegacyStrategy = flwr.server.strategy.Strategy
MessageStrategy = flwr.serverapp.strategy.Strategy
Strategy = LegacyStrategy | MessageStrategy

CLIPS_ON_SERVER = (
    "DifferentialPrivacyServerSideFixedClipping",
    "DifferentialPrivacyServerSideAdaptiveClipping",
    "CentralDP",
)
CLIPS_ON_CLIENTS = (
    "DifferentialPrivacyClientSideFixedClipping",
    "DifferentialPrivacyClientSideAdaptiveClipping",
)
ADAPTIVE = (CLIPS_ON_SERVER[1], CLIPS_ON_CLIENTS[1], "AdaptiveCentralDP")
_COORDINATE_WISE = ("Bulyan", "FedMedian", "FedTrimmedAvg")
_ROBUST = (*_COORDINATE_WISE, "Krum", "MultiKrum")
NOT_A_MEAN = (*_ROBUST, "QFedAvg")
_UNSUPPORTED = {
    "DPFedAvgFixed": "counts on a client wrapper that Flower has deprecated",
    "FedAvgAndroid": "has its own array format",
    "FedXgbBagging": "aggregates trees",
    "FedXgbCyclic": "aggregates trees",
    "FedXgbNnAvg": "aggregates trees",
}
_MINIMA = ("min_available_clients", "min_available_nodes", "min_fit_clients", "min_train_nodes")
_EVALUATE_MINIMA = ("min_evaluate_clients", "min_evaluate_nodes")


def default_strategy() -> Strategy:
    """FedAvg over all the clients there are."""
    return flwr.serverapp.strategy.FedAvg(
        min_train_nodes=1, min_evaluate_nodes=1, min_available_nodes=1
    )


def layers(strategy: Strategy) -> Iterator[Any]:
    """A strategy, and each one that it wraps."""
    layer: Any = strategy
    seen: set[int] = set()
    while isinstance(layer, Strategy) and id(layer) not in seen:
        yield layer
        seen.add(id(layer))
        # Flower's wrappers call the one inside `strategy`. A user's may call it anything.
        held = [value for value in vars(layer).values() if isinstance(value, Strategy)]
        layer = held[0] if len(held) == 1 else getattr(layer, "strategy", None)


def is_stock(definition: Any) -> bool:
    """Whether a class or function is Flower's own, or one that `central_dp` adds to those."""
    return str(getattr(definition, "__module__", "")).startswith(("flwr.", central.__name__))


def all_stock(strategy: Strategy) -> bool:
    return all(is_stock(type(layer)) for layer in layers(strategy))


def is_a(layer: object, *names: str) -> bool:
    """Whether `layer` is one of the stock strategies `names`, or a subclass of one."""
    return any(is_stock(cls) and cls.__name__ in names for cls in type(layer).__mro__)


def find(strategy: Strategy, *names: str) -> Any:
    return next((layer for layer in layers(strategy) if is_a(layer, *names)), None)


def setting(strategy: Strategy, name: str) -> Any:
    """The outermost attribute called `name` that is set, or None."""
    values = (getattr(layer, name, None) for layer in layers(strategy))
    return next((value for value in values if value is not None), None)


def dp_wrapper(strategy: Strategy) -> Any:
    return find(strategy, *CLIPS_ON_SERVER, *CLIPS_ON_CLIENTS)


def is_central_dp(layer: object) -> bool:
    """Whether `central_dp` built `layer`."""
    return isinstance(getattr(layer, "accountant", None), central.ClientAccountant)


def optimizer(strategy: Strategy) -> Any:
    """The layer that takes an optimiser's step from the mean, or None."""
    momentum = find(strategy, "FedAvgM")
    return momentum if momentum and momentum.server_opt else find(strategy, "FedOpt")


def robust(strategy: Strategy) -> Any:
    """A stock layer that is there to keep out bad updates, or None."""
    return find(strategy, *_ROBUST)


def malicious(layer: Any) -> int:
    """The number of bad updates that Krum or Bulyan is set to withstand."""
    is_legacy = isinstance(layer, LegacyStrategy)
    return int(layer.num_malicious_clients if is_legacy else layer.num_malicious_nodes)


def beyond_the_mean(strategy: Strategy) -> Any:
    """A stock layer whose result is not the weighted mean of the updates, or None."""
    return optimizer(strategy) or find(strategy, *NOT_A_MEAN)


def weight_key(strategy: Strategy) -> str:
    """The metric by which the strategy weighs replies."""
    return str(setting(strategy, "weighted_by_key") or COUNT)


def check_combination(strategy: object, *, secagg: bool, compression: Compression | None) -> None:
    """Refuse what would run but give something other than what was asked for."""
    if not isinstance(strategy, Strategy):
        raise ConfigError(
            f"strategy is {strategy!r}, but must be an instance of a Flower strategy, such as "
            "flwr.serverapp.strategy.FedAvg()."
        )
    for name, reason in _UNSUPPORTED.items():
        if find(strategy, name):
            raise ConfigError(f"{name} {reason}, so it cannot train a program. Use another.")
    fair = find(strategy, "QFedAvg")
    if isinstance(fair, LegacyStrategy) and setting(fair, "evaluate_fn") is None:
        raise ConfigError("The legacy QFedAvg weighs updates by a loss. Give it an evaluate_fn.")
    if secagg and compression:
        raise ConfigError(
            "SecAgg+ sums whole masked updates, so they cannot be compressed. Leave out one of "
            "secagg and compression."
        )
    layer = None if is_central_dp(strategy) else find(strategy, *NOT_A_MEAN, *CLIPS_ON_SERVER)
    if secagg and layer:
        raise ConfigError(
            f"{type(layer).__name__} needs each client's update, and under SecAgg+ the server "
            "sees only their mean. Use a strategy that averages, with clipping on the clients."
        )
    if compression and (layer := find(strategy, *CLIPS_ON_CLIENTS)):
        raise ConfigError(
            f"Compression can push an update past the norm that {type(layer).__name__} relies "
            "on. Clip on the server, or leave out compression."
        )
    if compression and compression.fraction < 1 and (layer := find(strategy, *_COORDINATE_WISE)):
        raise ConfigError(
            f"Under top-k most clients send 0 for any one value, so {type(layer).__name__} would "
            "discard the others as outliers and hardly train. Use compression='int8'."
        )


def check_arrays(strategy: Strategy, arrays: Tensors) -> None:
    """Refuse a frozen infinity: Flower's norm of an update would be NaN, and clip nothing."""
    if find(strategy, *CLIPS_ON_SERVER):
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise ConfigError(
                    f"{name} holds non-finite values, so the server cannot clip updates. Leave "
                    "frozen entries out of the initial weights, or clip on the clients."
                )


def check_population(strategy: Strategy, clients: int, *, evaluates: bool) -> None:
    """Refuse a strategy that would wait for ever for more than `clients`."""
    needs = {name: setting(strategy, name) for name in (*_MINIMA, "num_sampled_clients")}
    fractions = ["fraction_fit", "fraction_train"]
    if evaluates and setting(strategy, "fraction_evaluate") != 0:
        needs |= {name: setting(strategy, name) for name in _EVALUATE_MINIMA}
        fractions.append("fraction_evaluate")
    needs |= {name: int((setting(strategy, name) or 0) * clients) for name in fractions}
    if (bulyan := find(strategy, "Bulyan")) and clients < 4 * malicious(bulyan) + 3:
        raise ConfigError(
            f"Bulyan needs {4 * malicious(bulyan) + 3} clients to withstand {malicious(bulyan)} "
            f"malicious one(s), but there are {clients}. Add clients, or use FedMedian."
        )
    for name, need in needs.items():
        if need is not None and need > clients:
            raise ConfigError(
                f"The strategy's {name}={setting(strategy, name)} needs {need} clients, but there "
                f"are {clients}. Lower it, or add clients."
            )
