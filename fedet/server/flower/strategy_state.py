"""What a strategy carries from round to round. Flower gives no way to save it."""

import contextlib
import copy
import weakref
from collections.abc import Iterator
from typing import Any

from fedet.errors import ConfigError
from fedet.server.flower import strategies
from fedet.server.flower.strategies import Strategy

# An adaptive wrapper's norm overwrites its initial one, with no sign of having done so.
_adapted: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_CARRIED = {
    "FedAvgM": ("momentum_vector", "current_arrays", "initial_parameters"),
    "FedOpt": ("m_t", "v_t", "current_weights"),
    **dict.fromkeys(strategies.ADAPTIVE, ("clipping_norm",)),
}


def describe(strategy: Strategy) -> str:
    """The strategy's classes, such as `FedAdam (Message)`."""
    family = "Message" if isinstance(strategy, strategies.MessageStrategy) else "legacy"
    names = " around ".join(type(layer).__name__ for layer in strategies.layers(strategy))
    return f"{names} ({family})"


def unsavable(strategy: Strategy) -> str | None:
    """The name of a class in `strategy` that may have state that fedet cannot see."""
    for layer in strategies.layers(strategy):
        if not strategies.is_stock(type(layer)) and not _saves_itself(layer):
            return type(layer).__name__
    return None


def check_fresh(strategy: Strategy) -> None:
    """Refuse a strategy that would bring another run's state into this one."""
    optimizer, accountant = (
        strategies.optimizer(strategy),
        strategies.setting(strategy, "accountant"),
    )
    # FedAvgM's `current_arrays` are its own, where FedOpt takes them from each request.
    is_fedopt = strategies.is_a(optimizer, "FedOpt")
    momenta = ("m_t",) if is_fedopt else ("momentum_vector", "current_arrays")
    held = None
    if any(getattr(optimizer, name, None) is not None for name in momenta):
        held = "momentum"
    elif accountant is not None and accountant.get_privacy_spent().num_releases:
        held = "spent ε"
    elif id(strategy) in _adapted:
        held = "clipping norm"
    if held:
        raise ConfigError(
            f"This {describe(strategy)} has already run, and holds that run's {held}. "
            "Build a new strategy for each run, or carry that one on with resume=True."
        )


def note_adapted(wrapper: Strategy) -> None:
    _adapted[id(wrapper)] = wrapper


def snapshot(strategy: Strategy) -> list[dict[str, Any]]:
    """The state of each layer. Stock strategies replace their arrays, so none is copied."""
    states = []
    for layer in strategies.layers(strategy):
        state: dict[str, Any] = {
            "attributes": {
                name: getattr(layer, name)
                for cls, names in _CARRIED.items()
                for name in names
                if strategies.is_a(layer, cls) and hasattr(layer, name)
            }
        }
        if getattr(layer, "accountant", None) is not None:
            state["accountant"] = layer.accountant.state_dict()
        if _saves_itself(layer):
            state["own"] = copy.deepcopy(layer.state_dict())
        states.append(state)
    return states


def restore(strategy: Strategy, states: list[dict[str, Any]]) -> None:
    for layer, state in zip(strategies.layers(strategy), states, strict=True):
        accountant = getattr(layer, "accountant", None)
        try:
            if (accountant is None) == ("accountant" in state):
                raise ValueError("only one of them has an accountant")
            if accountant is not None:
                accountant.load_state_dict(state["accountant"])
        except ValueError as error:
            raise ConfigError(
                f"The checkpoint and the strategy differ in privacy accounting ({error}). "
                "Resume with the settings that the run began with."
            ) from error
        for name, value in state["attributes"].items():
            setattr(layer, name, value)
        if "own" in state:
            layer.load_state_dict(state["own"])


@contextlib.contextmanager
def restored_on(error: type[Exception], strategy: Strategy) -> Iterator[None]:
    """Undo what the block did to `strategy`, if it raises `error`."""
    before = snapshot(strategy)
    try:
        yield
    except error:
        restore(strategy, before)
        raise


def _saves_itself(layer: object) -> bool:
    return hasattr(layer, "state_dict") and hasattr(layer, "load_state_dict")
