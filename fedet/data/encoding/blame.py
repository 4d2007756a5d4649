"""Finds the cell that a transformer fails on. scikit-learn's own errors name no row or column.

The transformer is only ever called, so this works whatever its steps are.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from fedet.data.cells import is_missing, missing, plain, row_name
from fedet.data.encoding.structure import Expected
from fedet.data.names import listed
from fedet.errors import DataError

_MOST_TRIED = 50


def blame(
    frame: Any, encode: Callable[[Any], Any], expected: Mapping[Any, Expected], error: Exception
) -> DataError:
    """The error for a `frame` on which `encode` raised `error`."""

    def fault(rows: Any) -> Exception | None:
        try:
            with warnings.catch_warnings(action="ignore"):
                encode(rows)
        except Exception as error:
            return error
        return None

    low, high = 0, len(frame)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if fault(frame.iloc[low:middle]) else (middle, high)
    bad = frame.iloc[low:high]
    if (cause := fault(bad)) is None:
        return DataError(f"The transformer fails on the table: {error}")
    row = row_name(np.asarray(bad.index), 0)
    # A row that works takes the bad row's cells, one at a time.
    others = (frame.iloc[[position]] for position in range(min(len(frame), _MOST_TRIED)))
    for good in (*others, _typical(bad, expected)):
        if fault(good) is None:
            for name in expected:
                mixed = good.copy()
                mixed[name] = bad[name].set_axis(good.index)
                if found := fault(mixed):
                    return _about(name, plain(bad[name].iloc[0]), row, expected[name], found)
            break
    return DataError(f"The transformer fails on {row}: {cause}")


def _typical(row: Any, expected: Mapping[Any, Expected]) -> Any:
    """A row that should work, for a table in which none does."""
    row = row.copy()
    for name, column in expected.items():
        row[name] = column.categories[0] if column.categories else 1.0
        if column.is_text:
            row[name] = row[name].astype(object)
    return row


def _about(name: Any, value: Any, row: str, expected: Expected, cause: Exception) -> DataError:
    if is_missing(value):
        advice = "The transformer does not fill them. Add an imputer to it, or drop such rows."
        return missing(name, row, advice)
    start = f"The column {name!r} has {value!r:.80} in {row}, which"
    if expected.categories is not None and value not in expected.categories:
        return DataError(
            f"{start} is not one of the transformer's categories: {listed(expected.categories)}. "
            "Correct it, add it to the schema, or set the encoder's handle_unknown."
        )
    return DataError(f"{start} the transformer cannot turn into a number. {cause}")
