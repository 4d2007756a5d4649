"""Checks of arguments. Each returns the value in its plain type, or raises a `ConfigError`."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from fedet.errors import ConfigError


def whole(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ConfigError(f"{name} must be a whole number {span}, not {value!r}.")
    return int(value)


def real(name: str, value: Any, high: float = float(np.finfo(np.float32).max)) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= high:
        raise ConfigError(f"{name} must be a number from 0 to {high:.3g}, not {value!r}.")
    return float(value)


def require_positive(name: str, value: object, *, below: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < below:
        limit = "" if below == math.inf else f" and below {below}"
        raise ConfigError(f"{name} is {value!r}, but must be a number above 0{limit}.")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{name} must be True or False, not {value!r}.")
    return bool(value)
