"""The checks that every batch passes before it reaches native code."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedet.data import frames
from fedet.data.arrays import as_rows, padded
from fedet.data.names import Names, find_columns, folded
from fedet.data.source import Source, arrange, as_array, as_source, is_table
from fedet.data.tables import table
from fedet.errors import DataError

_FROM_EXAMPLE = "its dtype in the example that the program was exported on"


@dataclass(frozen=True)
class InputSpec:
    """One array of a batch.

    ``shape`` is that of a full batch. An input that the model uses as an index has a ``limit``:
    its values lie in ``[0, limit)`` or equal ``ignore``. One that is not ``finite``, such as an
    attention mask, may hold ``-inf``. ``sample`` is a value that the model is known to take.
    ``columns`` are the names of the table's columns that make up the input, in order, if the
    program was exported on a table, and ``classes`` and ``encoding`` are as in `Names`. Axis 1 of
    a sequence may have any of ``lengths``, and is filled up with ``pad``. Each of its rows is as
    long as that of the input which it is ``like``.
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
    lengths: tuple[int, ...] | None = None
    pad: float | None = None
    like: str | None = None
    classes: tuple[str | float, ...] | None = None
    encoding: str | None = None

    def shape_for(self, rows: int, length: Any = None) -> tuple[int, ...]:
        if self.lengths and length:
            return rows, length, *self.shape[2:]
        return (rows, *self.shape[1:]) if self.batched else self.shape


def names_in(specs: Sequence[InputSpec]) -> Names:
    """The names of the table that a program with these inputs was exported on."""
    return Names.of(
        {spec.name: spec.columns or () for spec in specs},
        next((spec.classes for spec in specs if spec.classes), ()),
        next((spec.encoding for spec in specs if spec.encoding), ""),
    )


def source_for(data: Any, specs: Sequence[InputSpec]) -> Source:
    """``data`` as a source for a program with these inputs.

    An input with no batch axis goes whole into each batch, and a table is arranged to the
    program's names.
    """
    if not isinstance(source := data, Source):
        if is_table(data) and (targets := [s for s in specs if s.name == "y" and s.columns]):
            data = _with_target(data, targets[0])
        by_name = {spec.name: spec for spec in specs}  # A dict's keys may come in any order.
        source = as_source(
            data, lambda i, name: i < len(specs) and not by_name.get(name, specs[i]).batched
        )
    return arrange(source, names_in(specs)) if source.names else source


def _with_target(data: Any, spec: InputSpec) -> Source:
    """A bare table, whose target and classes are those that the program names."""
    columns, wanted = frames.names_of(data), list(spec.columns or ())
    if not {*map(folded, wanted)} <= {*map(folded, columns)}:
        return table(data)
    y = wanted if len(wanted) > 1 or spec.shape[1:] == (1,) else wanted[0]
    if spec.classes:
        cells = frames.stored_column(data, find_columns(wanted, columns)[wanted[0]])
        if any(isinstance(cell, str) for cell in cells[:1].tolist()):
            return table(data, y=y, classes=spec.classes)
    return table(data, y=y)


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
        _require(result == array, name, array, f"is not a value of {dtype}, {_FROM_EXAMPLE}")
    return result


def _require(good: np.ndarray, name: str, array: np.ndarray, complaint: str) -> None:
    if not good.all():
        raise DataError(f"{name} holds {array[~good].flat[0]}, which {complaint}.")


def conform(given: dict[str, Any], specs: Sequence[InputSpec]) -> tuple[list[np.ndarray], int]:
    """The arrays of one batch, in the order and dtypes of ``specs``, and its number of rows."""
    arrays, rows = [], None
    values = [_values(spec, *pair) for spec, pair in zip(specs, _match(given, specs), strict=True)]
    length = max((_fitting(spec, name, a) for spec, name, a in values if spec.lengths), default=0)
    for spec, name, array in values:
        if spec.lengths and array.shape[1:2] != (length,):
            array = padded(name, array, length, spec.pad)
        if spec.batched and rows is None and array.ndim:
            rows = len(array)
        if array.shape != spec.shape_for(rows or 0, length):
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
    if length:
        _require_aligned({spec.name: (spec, array) for spec, _, array in values})
    return arrays, 1 if rows is None else rows


def _require_aligned(inputs: dict[str, tuple[InputSpec, np.ndarray]]) -> None:
    """Padding would hide that a row has more labels than tokens, which PyTorch refuses."""
    for spec, rows in inputs.values():
        if spec.like is None:
            continue
        other, others = inputs[spec.like]
        for a, b in zip(rows, others, strict=True):
            excess, pad = (a[len(b) :], spec.pad) if len(a) > len(b) else (b[len(a) :], other.pad)
            if len(excess) and (excess != pad).any():
                raise DataError(
                    f"An example has length {len(b)} in {other.name} but {len(a)} in {spec.name}, "
                    "and the model needs them equally long. Correct it, or pad both yourself."
                )


def _values(spec: InputSpec, name: str, value: Any) -> tuple[InputSpec, str, np.ndarray]:
    if is_table(value):
        table = arrange((value,), Names(spec.columns or ()))
        value = table.take(np.arange(len(table)))[0]
    return spec, name, as_rows(name, value) if spec.lengths else as_array(name, value)


def _fitting(spec: InputSpec, name: str, rows: np.ndarray) -> int:
    """The smallest of the program's lengths that holds each of ``rows``."""
    assert spec.lengths
    if rows.dtype != object and rows.ndim < 2:
        raise _misshapen(name, rows.shape, spec, None)
    longest = max(map(len, rows)) if rows.dtype == object else rows.shape[1]
    if longest > spec.lengths[-1]:
        raise DataError(
            f"{name} holds a sequence of length {longest}, which is too long: the program takes "
            f"up to {spec.lengths[-1]}. Cut or split it, or export with a greater one in lengths=."
        )
    return next(length for length in spec.lengths if length >= longest)


def _misshapen(name: str, shape: tuple[int, ...], spec: InputSpec, rows: int | None) -> DataError:
    seen: tuple[Any, ...] = shape
    wanted = (rows or "rows", *spec.shape[1:]) if spec.batched else spec.shape
    if spec.lengths:
        wanted = (wanted[0], "length", *wanted[2:])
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
