"""Numbers that depend on the batch size.

A batch has few possible sizes, so such a number is simply its value at each of them. Arithmetic
and equality are then exact, whatever the formula, and the device looks the value up in a table.
"""

import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any


class Narrowed(BaseException):
    """The model took a decision that holds for only some batch sizes. Trace again with those."""

    def __init__(self, sizes: tuple[int, ...]) -> None:
        self.sizes = sizes


def _lifted(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: "Varying", other: Any) -> Any:
        if not isinstance(other, int | float | Varying):
            return NotImplemented
        return apply(function, self, other)

    return method


@dataclass(frozen=True)
class Varying:
    """One value for each batch size of a graph, not all equal."""

    values: tuple[Any, ...]

    __add__ = __radd__ = _lifted(operator.add)
    __mul__ = __rmul__ = _lifted(operator.mul)
    __sub__ = _lifted(operator.sub)
    __rsub__ = _lifted(lambda a, b: b - a)
    __truediv__ = _lifted(operator.truediv)
    __rtruediv__ = _lifted(lambda a, b: b / a if a else math.inf)
    __floordiv__ = _lifted(operator.floordiv)

    def __repr__(self) -> str:
        return f"{self.values[0]}..{self.values[-1]}"


Size = Any  # An int or a Varying.
Shape = tuple[Size, ...]


def number(values: Iterable[Any]) -> Any:
    """A plain number if all of ``values`` agree, and else a `Varying`."""
    table = tuple(values)
    return table[0] if len(set(table)) == 1 else Varying(table)


def apply(function: Callable[..., Any], *numbers: Any) -> Any:
    """``function`` of ``numbers`` at each batch size."""
    count = next((len(n.values) for n in numbers if isinstance(n, Varying)), 1)
    return number(map(function, *(spread(n, count) for n in numbers)))


def spread(value: Any, count: int) -> tuple[Any, ...]:
    return value.values if isinstance(value, Varying) else (value,) * count


def largest(size: Size) -> int:
    return max(size.values) if isinstance(size, Varying) else size


def numel(shape: Shape) -> int:
    """The most elements that a tensor of ``shape`` can have."""
    return math.prod(map(largest, shape))


def is_static(shape: Shape) -> bool:
    return not any(isinstance(size, Varying) for size in shape)


def broadcast(*shapes: Shape) -> Shape:
    """The common shape of ``shapes``, which have one rank."""
    return tuple(next((n for n in sizes if n != 1), 1) for sizes in zip(*shapes, strict=True))
