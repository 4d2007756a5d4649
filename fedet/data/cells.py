"""Single cells of a table: which are missing, and how an error points to one."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedet.data.arrays import leaves
from fedet.data.base import Source, Wrapper
from fedet.data.names import listed
from fedet.errors import DataError

# What a user calls each row: a frame's index. None stands for the rows' positions.
Labels = np.ndarray | None

_INPUT_ADVICE = "Drop or fill such rows, or give fedet.data.table a transformer that imputes them."
_TARGET_ADVICE = "Drop the rows that have no target."


def is_missing(value: Any) -> bool:
    """Whether `value` is None, NaN, one of pandas' own markers, or text with nothing in it."""
    if isinstance(value, str | bytes):
        return not value.strip()
    is_marker = value is None or type(value).__name__ in ("NAType", "NaTType")
    return is_marker or (isinstance(value, float | np.floating) and bool(np.isnan(value)))


def row_name(labels: Labels, position: int) -> str:
    return f"row {plain(position if labels is None else labels[position])!r:.80}"


def plain(value: Any) -> Any:
    """`value` as its owner would write it, without NumPy's type around it."""
    if isinstance(value, np.datetime64):
        return str(value)
    return value.item() if isinstance(value, np.generic) else value


def missing(column: Any, row: str, advice: str = _INPUT_ADVICE) -> DataError:
    return DataError(f"The column {column!r} has missing values, such as in {row}. {advice}")


def class_numbers(column: Any, values: np.ndarray, classes: Sequence[Any], rows: Labels) -> Any:
    """The position of each value in `classes`."""
    numbers, found = {name: i for i, name in enumerate(classes)}, np.empty(len(values), np.int64)
    for position, value in enumerate(values.tolist()):
        if is_missing(value):
            raise missing(column, row_name(rows, position), _TARGET_ADVICE)
        if isinstance(value, list | dict | np.ndarray) or value not in numbers:
            raise DataError(
                f"The column {column!r} has {value!r:.80} in {row_name(rows, position)}, which is "
                f"not one of the classes {listed(classes)}."
            )
        found[position] = numbers[value]
    return found


class Located(Wrapper):
    """Refuses a batch that holds NaN, by the cell that it came from.

    Only rows that are read count, and a user's transform may still fill the cell.

    Args:
        source: The examples.
        cells: The same rows as they stand in the table.
        names: `(x, y)`, with a column's name, or a list of them, in place of each array.
    """

    def __init__(self, source: Source, cells: Source, names: Any, rows: Labels) -> None:
        super().__init__(source)
        self._cells, self._names, self._rows = cells, leaves(names, ""), rows

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        batch = self.source.take(indices)
        if _has_nan(batch[0]) or _has_nan(batch[1]):
            for key, array in leaves(self._cells.take(indices), "").items():
                if key in self._names and _has_nan(array):
                    names, (row, *rest) = self._names[key], np.argwhere(np.isnan(array))[0]
                    column = names[rest[0]] if isinstance(names, list) else names
                    advice = _INPUT_ADVICE if key.startswith(".0") else _TARGET_ADVICE
                    raise missing(column, row_name(self._rows, indices[row]), advice)
        return batch


def _has_nan(tree: Any) -> bool:
    if isinstance(tree, np.ndarray):
        return tree.dtype.kind == "f" and bool(np.count_nonzero(np.isnan(tree)))
    return isinstance(tree, Mapping | tuple) and any(map(_has_nan, leaves(tree, "").values()))
