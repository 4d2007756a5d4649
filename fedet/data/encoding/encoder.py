"""One fitted transformer, applied to a table."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedet.data.cells import is_missing
from fedet.data.columns import listed
from fedet.data.encoding.blame import blame
from fedet.data.encoding.encoded import SparseRows
from fedet.data.encoding.structure import Expected, expectations, input_names
from fedet.errors import DataError, FedetWarning

NEVER_FITS = (
    "fedet never fits it: each client would get an encoding of its own, and a fit on the pooled "
    "rows would disclose them. Fit it on public data or on a schema, and give each client a copy."
)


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
        import pandas

        index = next(iter(cells.values())).index
        if not len(index):
            raise DataError("The table has no rows to encode.")
        columns = {
            n: _as_expected(cells[n].reset_index(drop=True), e) for n, e in self._expected.items()
        }
        frame = pandas.DataFrame({n: columns.get(n, np.nan) for n in self._names}).set_axis(index)
        try:
            rows = self._numbers(frame)
        except MemoryError:
            raise
        except Exception as error:
            raise blame(frame, self._numbers, self._expected, error) from error
        self._warn_of_wholly_unknown(frame)
        return rows, self._output_names()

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

    def _warn_of_wholly_unknown(self, frame: Any) -> None:
        """An encoder that ignores the odd new category would also ignore a misspelt column."""
        for name, expected in self._expected.items():
            if expected.ignores_unknown and (known := expected.categories):
                seen = [value for value in frame[name].unique().tolist() if not is_missing(value)]
                if seen and set(known).isdisjoint(seen):
                    warnings.warn(
                        f"The transformer knows none of the values in the column {name!r}, and "
                        f"encodes them all alike. It has {listed(seen[:5])}, and the transformer "
                        f"knows {listed(known)}.",
                        FedetWarning,
                        stacklevel=2,
                    )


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
        is_nullable = not isinstance(column.dtype, np.dtype) and column.hasnans
        return column.astype(np.float64) if is_nullable else column
    if column.dtype.kind in "mM" or not (expected.markers or expected.categories):
        return column
    values, known = column.to_numpy(object, copy=True), set(map(_spelling, expected.markers))
    codes, distinct = pandas.factorize(values)
    blanks = [code for code, value in enumerate(distinct) if is_missing(value)]
    for row in np.flatnonzero(np.isin(codes, [-1, *blanks])):
        if _spelling(values[row]) not in known:
            values[row] = next(iter(expected.markers), np.nan)
    return pandas.Series(values, dtype=object)


def _spelling(marker: Any) -> str:
    return "nan" if isinstance(marker, float | np.floating) else repr(marker)
