"""Checks of values. Those that take an argument's name raise a `ConfigError` that gives it."""

import math
import re
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any

import numpy as np

from fedet.errors import ConfigError, ProgramError

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_WHOLE, _REAL = (int, Integral), (float, int, Real)  # The plain types first, which is far quicker.


def whole(name: str, value: Any, low: int, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, _WHOLE) or not low <= int(value) <= high:
        span = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ConfigError(f"{name} must be a whole number {span}, not {value!r}.")
    return int(value)


def real(name: str, value: Any, high: float = _FLOAT32_MAX, *, signed: bool = False) -> float:
    low = -high if signed else 0
    if isinstance(value, bool) or not isinstance(value, _REAL) or not low <= float(value) <= high:
        raise ConfigError(f"{name} must be a number from {low:.3g} to {high:.3g}, not {value!r}.")
    return float(value)


def require_positive(name: str, value: object, *, below: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < below:
        limit = "" if below == math.inf else f" and below {below}"
        raise ConfigError(f"{name} is {value!r}, but must be a number above 0{limit}.")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ConfigError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def patterns_in(name: str, value: Any) -> tuple[str, ...]:
    """The patterns of tensors' names in an argument that takes one, several or None."""
    given = () if value is None else [value] if isinstance(value, str) else value
    patterns = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ConfigError(
            f"{name} is {value!r:.80}, but must be a pattern such as 'head.*', or a list."
        )
    return patterns


def is_digest(value: object) -> bool:
    """Whether `value` is a SHA-256 in lower-case hexadecimal."""
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{64}", value) is not None


def checked_digest(value: object) -> str:
    """`value`, if it is a digest. Nothing else from the network becomes part of a path."""
    if not is_digest(value):
        raise ProgramError(
            f"{value!r:.80} is not a program's digest, which has 64 hexadecimal digits. "
            "Use Program.digest."
        )
    return str(value)


def all_finite(array: np.ndarray) -> bool:
    """Whether `array` holds no NaN and no infinity. It allocates nothing large."""
    # One quick pass settles it, unless the squares overflow.
    if array.dtype == np.float32 and array.flags.c_contiguous and np.vdot(array, array) < math.inf:
        return True
    if array.size <= 4096:  # One call less counts for more here.
        return np.count_nonzero(np.isfinite(array)) == array.size
    return math.isfinite(array.min()) and math.isfinite(array.max())
