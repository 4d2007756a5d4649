"""The checks that every batch passes before it reaches native code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedet.data.source import Source, as_array, as_source, is_table, with_columns
from fedet.errors import DataError


@dataclass(frozen=True)
class InputSpec:
    """One array of a batch.

    ``shape`` is that of a full batch. An input that the model uses as an index has a ``limit``:
    its values lie in ``[0, limit)`` or equal ``ignore``. One that is not ``finite``, such as an
    attention mask, may hold ``-inf``. ``sample`` is a value that the model is known to take.
    ``columns`` are the names of the table's columns that make up the input, in order, if the
    program was exported on a table.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    batched: bool = True
    limit: int | None = None
    ignore: int | None = None
    finite: bool = True
    sample: int = 0
    columns: tuple[str, ...] | None = None

    def shape_for(self, rows: int) -> tuple[int, ...]:
        return (rows, *self.shape[1:]) if self.batched else self.shape


def source_for(data: Any, specs: Sequence[InputSpec]) -> Source:
    """``data`` as a source for a program with these inputs.

    An input with no batch axis goes whole into each batch, and a table's columns come in the order
    that the program names.
    """
    by_name = {spec.name: spec for spec in specs}  # A dict's keys may come in any order.
    source = as_source(
        data, lambda i, name: i < len(specs) and not by_name.get(name, specs[i]).batched
    )
    names = [name for spec in specs for name in spec.columns or ()]
    return with_columns(source, names or None)


def cast(name: str, array: np.ndarray, dtype: str, *, finite: bool = True) -> np.ndarray:
    """A contiguous, writable, finite ``array`` of ``dtype``, or an error if values would change."""
    result = array
    if array.dtype != dtype or not array.flags.carray:
        with np.errstate(all="ignore"):
            result = np.array(array, dtype=dtype, order="C")
    if result.dtype.kind == "f":
        good = np.isfinite(result) if finite else result < np.inf
        _require(good, name, array, f"is not finite in {dtype}")
    elif array.dtype != dtype:
        _require(result == array, name, array, f"is not a value of {dtype}")
    return result


def _require(good: np.ndarray, name: str, array: np.ndarray, complaint: str) -> None:
    if not good.all():
        raise DataError(f"{name} holds {array[~good].flat[0]}, which {complaint}.")


def conform(given: dict[str, Any], specs: Sequence[InputSpec]) -> tuple[list[np.ndarray], int]:
    """The arrays of one batch, in the order and dtypes of ``specs``, and its number of rows."""
    arrays, rows = [], None
    for spec, (name, value) in zip(specs, _match(given, specs), strict=True):
        if is_table(value):
            table = with_columns((value,), spec.columns)
            value = table.take(np.arange(len(table)))[0]
        array = as_array(name, value)
        if spec.batched and rows is None and array.ndim:
            rows = len(array)
        if array.shape != spec.shape_for(rows or 0):
            raise _misshapen(name, array.shape, spec, rows)
        array = cast(name, array, spec.dtype, finite=spec.finite)
        if (
            spec.limit is not None
            and array.size
            and not 0 <= array.min() <= array.max() < spec.limit
        ):
            good = (array >= 0) & (array < spec.limit)
            if spec.ignore is not None:
                good |= array == spec.ignore
            _require(good, name, array, f"is outside the range 0 to {spec.limit - 1}")
        arrays.append(array)
    return arrays, 1 if rows is None else rows


def _misshapen(name: str, shape: tuple[int, ...], spec: InputSpec, rows: int | None) -> DataError:
    seen: tuple[Any, ...] = shape
    wanted = (rows or "rows", *spec.shape[1:]) if spec.batched else spec.shape
    if spec.batched and seen[:1] == wanted[:1]:  # How many rows were read is beside the point.
        seen, wanted = ("rows", *seen[1:]), ("rows", *wanted[1:])
    shapes = f"shape {seen}, but the program takes {wanted}".replace("'", "")
    return DataError(f"{name} has {shapes}. Reshape it, or export with an example of this shape.")


def _match(given: dict[str, Any], specs: Sequence[InputSpec]) -> list[tuple[str, Any]]:
    """Pair arrays with specs by name where dict keys are involved, and else by position."""
    names = [spec.name for spec in specs]
    if given.keys() == set(names):
        return [(name, given[name]) for name in names]
    keyed = any(not part.isdigit() for name in [*given, *names] for part in name.split(".")[1:])
    if keyed or len(given) != len(names):
        raise DataError(f"The program takes the inputs {names}, but got {list(given)}.")
    return list(given.items())
