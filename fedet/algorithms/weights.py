"""Named arrays with arithmetic, and their way to and from one flat set of tensors."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import StateError

_SEPARATOR = "/"


def _elementwise(function: Callable[[Any, Any], Any]) -> Callable[["Weights", Any], "Weights"]:
    def method(self: "Weights", other: Any) -> "Weights":
        if not isinstance(other, Mapping):
            # A NumPy float64 would widen every array, where a Python number does not.
            number = other.item() if np.ndim(other) == 0 and hasattr(other, "item") else other
            return self.map(lambda array: function(array, number))
        if odd := sorted(self.keys() ^ other.keys()):
            raise StateError(
                f"Only one of two sets of weights has {odd[:6]}. To leave out what the other "
                "lacks, use weights.only(other)."
            )
        return Weights({name: np.asarray(function(self[name], other[name])) for name in self})

    return method


class Weights(dict[str, np.ndarray]):
    """A dict of arrays on which `+`, `-`, `*`, `/` and `**` work name by name.

    The other operand is a number, or a dict with the same names. Nothing changes in place.

    Example:
        >>> start = Weights(bias=np.array([1.0, 2.0]))
        >>> (start * 4 - start) / 3
        {'bias': array([1., 2.])}
        >>> start.dot(start)
        5.0
    """

    __array_ufunc__ = None  # So that NumPy leaves `scalar * weights` to this class.

    __add__ = __radd__ = _elementwise(operator.add)
    __mul__ = __rmul__ = _elementwise(operator.mul)
    __sub__ = _elementwise(operator.sub)
    __rsub__ = _elementwise(lambda right, left: left - right)
    __truediv__ = _elementwise(operator.truediv)
    __rtruediv__ = _elementwise(lambda right, left: left / right)
    __pow__ = _elementwise(operator.pow)

    def __neg__(self) -> "Weights":
        return self.map(operator.neg)

    def map(self, function: Callable[[np.ndarray], Any]) -> "Weights":
        """Apply `function` to each array."""
        return Weights({name: np.asarray(function(array)) for name, array in self.items()})

    def copy(self) -> "Weights":
        """Copies of the arrays, which may be changed."""
        return self.map(np.copy)

    def only(self, names: Iterable[str]) -> "Weights":
        """The arrays of these names, which may be the keys of other weights."""
        return Weights({name: self[name] for name in names})

    def zeros(self) -> "Weights":
        """Zeros with these names and shapes."""
        return self.map(np.zeros_like)

    def dot(self, other: Mapping[str, np.ndarray]) -> float:
        """The inner product over all the arrays."""
        return sum(float(array.sum(dtype=np.float64)) for array in (self * other).values())

    def norm(self) -> float:
        """The L2 norm over all the arrays."""
        return math.sqrt(self.dot(self))


class _ReadOnly(Weights):
    """Weights in which a change would have no effect, so that it is refused."""

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise StateError(
            "These weights are read-only. Change a weights.copy(), and assign that as a whole."
        )

    __setitem__ = update = _refuse

    def __ior__(self, other: Any) -> Weights:  # type: ignore[override, misc]
        return Weights(self | other)

    def __reduce__(self) -> tuple[Any, ...]:
        return Weights, (dict(self),)


def read_only(tensors: Mapping[str, np.ndarray]) -> Weights:
    """Views of `tensors` through which nothing can be written."""
    views = {name: np.asarray(array).view() for name, array in tensors.items()}
    for view in views.values():
        view.setflags(write=False)
    return _ReadOnly(views)


def flatten(values: Mapping[str, Any], where: str) -> Tensors:
    """An algorithm's numbers, arrays and dicts of arrays as tensors such as `control/fc.bias`."""
    flat = {}
    for key, value in values.items():
        if not isinstance(key, str) or not key or _SEPARATOR in key:
            raise StateError(f"{where} has the key {key!r}, but a key must be a name with no '/'.")
        if not isinstance(value, Mapping):
            flat[key] = _as_tensor(value, f"{where}[{key!r}]")
            continue
        for name, array in value.items():
            if not isinstance(name, str):
                raise StateError(f"{where}[{key!r}] has the key {name!r}, which is no string.")
            flat[f"{key}{_SEPARATOR}{name}"] = _as_tensor(array, f"{where}[{key!r}][{name!r}]")
    return flat


def nest(flat: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Undo `flatten`. A dict comes back as `Weights`, and a number as a Python number."""
    values: dict[str, Any] = {}
    for path, array in flat.items():
        key, separator, name = path.partition(_SEPARATOR)
        if separator:
            values.setdefault(key, Weights())[name] = array
        else:
            values[key] = array if array.ndim else array.item()
    return values


def _as_tensor(value: Any, where: str) -> np.ndarray:
    if isinstance(value, np.ndarray | np.generic | int | float):
        array = np.asarray(value)
        if array.dtype.kind in "fiub":
            return array
    raise StateError(
        f"{where} is {value!r:.60}, but must be a number, a NumPy array of numbers, or a dict of "
        "such arrays."
    )
