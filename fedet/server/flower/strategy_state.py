"""What a strategy carries from round to round."""

import copy
from typing import Any

from fedet.errors import ConfigError
from fedet.server.dp import has_run
from fedet.server.flower.strategies import StrategyInfo, is_stock


def unsavable(info: StrategyInfo) -> str | None:
    """The name of a class in the strategy that may have state that fedet cannot see."""
    own = (layer for layer in info.layers if not is_stock(type(layer)))
    return next((type(layer).__name__ for layer in own if not _saves_itself(layer)), None)


def check_fresh(info: StrategyInfo) -> None:
    """Refuse a strategy that would bring another run's state into this one."""
    # FedAvgM's `current_arrays` are its own, where FedOpt takes them from each request.
    momenta = ("m_t",) if hasattr(info.optimizer, "m_t") else ("momentum_vector", "current_arrays")
    has_momentum = any(getattr(info.optimizer, name, None) is not None for name in momenta)
    if held := "momentum" if has_momentum else info.dp and has_run(info.layers[0], info.dp):
        raise ConfigError(
            f"This {info.describe()} has already run, and holds that run's {held}. "
            "Build a new strategy for each run, or carry that one on with resume=True."
        )


def snapshot(info: StrategyInfo) -> list[dict[str, Any]]:
    """The state of each layer. Stock strategies replace their arrays, so none is copied."""
    states: list[dict[str, Any]] = []
    for layer, names in zip(info.layers, info.carried, strict=True):
        states.append({"attributes": {n: getattr(layer, n) for n in names if hasattr(layer, n)}})
        if _saves_itself(layer):
            states[-1]["own"] = copy.deepcopy(layer.state_dict())
    return states


def restore(info: StrategyInfo, states: list[dict[str, Any]]) -> None:
    for layer, state in zip(info.layers, states, strict=True):
        vars(layer).update(state["attributes"])
        if "own" in state:
            layer.load_state_dict(state["own"])


def _saves_itself(layer: object) -> bool:
    return hasattr(layer, "state_dict") and hasattr(layer, "load_state_dict")
