"""One fitted transformer, applied to a table."""

import hashlib
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedet.data.cells import is_missing
from fedet.data.encoding.blame import blame
from fedet.data.encoding.sparse import SparseRows
from fedet.data.encoding.structure import Expected, expectations, input_names
from fedet.data.names import folded, listed
from fedet.errors import DataError, FedetWarning

NEVER_FITS = (
    "fedet never fits it: each client would get an encoding of its own, and a fit on the pooled "
    "rows would disclose them. Fit it on public data or on a schema, and give each client a copy."
)
_PROBE = np.geomspace(1e-3, 1e6, 64)
"""Numbers of all sizes, which tell transformers apart."""


def is_transformer(value: Any) -> bool:
    """A function of a batch stays one, even if it also has a `transform`."""
    return hasattr(value, "transform") and (isinstance(value, type) or not callable(value))


class Encoder:
    """Turns some columns of a table into one input.

    Args:
        given: The columns that the user named for it, if any.

    Attributes:
        reads: The columns that the table must have.
    """

    def __init__(self, transformer: Any, given: Sequence[Any] | None) -> None:
        _require_fitted(transformer)
        self._transformer, fitted = transformer, input_names(transformer)
        if not (names := fitted or given):
            raise DataError(
                f"The {type(transformer).__name__} was fitted without the names of its columns, "
                "and sites may keep theirs in any order. Fit it on a frame, or list the columns "
                "in its order with x=[...]."
            )
        self._names = list(names)
        self._takes_array = fitted is None and hasattr(transformer, "n_features_in_")
        if self._takes_array and transformer.n_features_in_ != len(names):
            raise DataError(
                f"The {type(transformer).__name__} was fitted on {transformer.n_features_in_} "
                f"columns, but x names {len(names)}."
            )
        self._expected = expectations(transformer, self._names)
        self.reads = list(self._expected)
        if not self.reads:
            raise DataError(f"The {type(transformer).__name__} drops all its columns.")

    def encode(self, cells: Mapping[Any, Any]) -> tuple[Any, tuple[str, ...]]:
        """The rows as numbers, and their columns. `cells` has a series for each of `reads`."""
        index = next(iter(cells.values())).index
        if not len(index):
            raise DataError("The table has no rows to encode.")
        frame = self._frame({n: cells[n].reset_index(drop=True) for n in self.reads}).set_axis(
            index
        )
        try:
            rows = self._numbers(frame)
        except MemoryError:
            raise
        except Exception as error:
            raise blame(frame, self._numbers, self._expected, error) from error
        self._check_spelling(frame)
        return rows, self._output_names()

    def digest(self) -> str:
        """Equal for transformers that give the same numbers for the same made-up rows.

        It is empty for one that takes no such rows, as when it reads free text.
        """
        import pandas

        def spread(categories: list[Any] | None) -> Any:
            known = sorted((each for each in categories or () if not is_missing(each)), key=str)
            places = np.linspace(0, len(known) - 1, len(_PROBE)).astype(int)
            return pandas.Series([known[place] for place in places] if known else _PROBE)

        cells = {name: spread(expected.categories) for name, expected in self._expected.items()}
        for name, expected in self._expected.items():
            if expected.markers:
                cells[name] = cells[name].shift()  # So the first cell is missing.
        try:
            with warnings.catch_warnings(action="ignore"):
                rows = self._numbers(self._frame(cells))[np.arange(len(_PROBE))]
        except Exception:
            return ""
        if names := self._output_names():
            rows = rows[:, np.argsort([*map(folded, names)], kind="stable")]
        # Machines differ in the last bits.
        mantissas, exponents = np.frexp(rows.astype(np.float64).round(6))
        rounded = np.ldexp(mantissas.round(4), exponents) + 0.0
        return hashlib.sha256(rounded.tobytes()).hexdigest()[:16]

    def _frame(self, cells: Mapping[Any, Any]) -> Any:
        import pandas

        columns = {name: _as_expected(cells[name], e) for name, e in self._expected.items()}
        return pandas.DataFrame({name: columns.get(name, np.nan) for name in self._names})

    def _numbers(self, frame: Any) -> Any:
        result = self._transformer.transform(frame.to_numpy() if self._takes_array else frame)
        if hasattr(result, "tocsr"):
            rows: Any = SparseRows(result)
            values = rows.data
        else:
            values = np.asarray(result)
            if values.dtype.kind not in "biufO":
                raise TypeError(f"Its output has the dtype {values.dtype}.")
            with np.errstate(over="ignore"):  # Whole numbers stay whole, for an embedding.
                dtype = np.int64 if values.dtype.kind == "i" else np.float32
                rows = values = np.ascontiguousarray(values, dtype)
        if rows.shape[:1] != (len(frame),):
            raise ValueError(f"It gave the shape {rows.shape} for {len(frame)} rows.")
        if not np.isfinite(values).all():
            raise ValueError("Its output is not finite in float32.")
        return rows

    def _output_names(self) -> tuple[str, ...]:
        try:
            return tuple(map(str, self._transformer.get_feature_names_out()))
        except AttributeError:  # A step, such as a plain FunctionTransformer, cannot name them.
            return ()

    def _check_spelling(self, frame: Any) -> None:
        """An encoder that ignores the odd new category would also ignore a misspelt column."""
        for name, expected in self._expected.items():
            if expected.ignores_unknown and (known := expected.categories):
                seen = [value for value in frame[name].unique().tolist() if not is_missing(value)]
                if not seen or not set(known).isdisjoint(seen):
                    continue
                message = (
                    f"The transformer knows none of the values in the column {name!r}, and would "
                    f"encode them all alike. It has {listed(seen[:5])}, and the transformer knows "
                    f"{listed(known)}."
                )
                if not {*map(folded, known)}.isdisjoint(map(folded, seen)):
                    raise DataError(f"{message} Spell them as it does.")
                warnings.warn(message, FedetWarning, stacklevel=2)


def _require_fitted(transformer: Any) -> None:
    if isinstance(transformer, type):
        raise DataError(f"transform is the class {transformer.__name__}, not a fitted one.")
    if not hasattr(transformer, "get_params"):  # It is not scikit-learn's, and cannot be asked.
        return
    from sklearn.exceptions import NotFittedError
    from sklearn.utils.validation import check_is_fitted

    try:
        check_is_fitted(transformer)
    except NotFittedError:
        raise DataError(
            f"The {type(transformer).__name__} is not fitted, and {NEVER_FITS}"
        ) from None


def _as_expected(column: Any, expected: Expected) -> Any:
    """`column`, with its missing values as its imputer or its encoder knows them.

    scikit-learn takes None, NaN, `pandas.NA` and a blank for four different values, and pandas
    reads a column of text that is all empty as floats.
    """
    import pandas

    if column.dtype.kind in "biuf" and not expected.is_text:
        if not column.hasnans:
            return column
        known = [*(expected.categories or ()), *expected.markers]
        if all(type(each) in (int, float) for each in known):  # Else it was fitted on objects.
            return column if isinstance(column.dtype, np.dtype) else column.astype(np.float64)
    if column.dtype.kind in "mM" or not (expected.markers or expected.categories):
        return column
    values, spellings = column.to_numpy(object, copy=True), set(map(_spelling, expected.markers))
    codes, distinct = pandas.factorize(values)
    blanks = [code for code, value in enumerate(distinct) if is_missing(value)]
    for row in np.flatnonzero(np.isin(codes, [-1, *blanks])):
        if _spelling(values[row]) not in spellings:
            values[row] = next(iter(expected.markers), np.nan)
    return pandas.Series(values, dtype=object)


def _spelling(marker: Any) -> str:
    return "nan" if isinstance(marker, float | np.floating) else repr(marker)
