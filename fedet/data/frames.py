"""Reading columns from each kind of table: frames, Arrow, structured arrays and Hugging Face.

None of those libraries is imported here. Their objects are known by what they offer.
"""

import functools
from collections.abc import Mapping
from typing import Any, cast

import numpy as np

from fedet.data.arrays import PAD_ADVICE, as_rows, map_leaves
from fedet.data.cells import Labels, is_missing, missing, row_name
from fedet.errors import DataError


def is_table(data: Any) -> bool:
    """Whether ``data`` is a frame, an Arrow table, a structured array or a Hugging Face split."""
    return is_in_memory(data) or _has(data, "with_format", "select")


def is_in_memory(data: Any) -> bool:
    """Whether ``data`` is a table whose columns can be read whole."""
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    return _has(data, "columns", "shape", "__getitem__") and not _has(data, "with_format")


def names_of(data: Any) -> list[Any]:
    """The columns that a batch of the table has."""
    if is_in_memory(data):
        return stored_names(data)
    if data.format["type"] == "custom":
        return list(data[:1])
    return list(data.column_names if data.format["output_all_columns"] else data.format["columns"])


def stored_names(data: Any) -> list[Any]:
    if isinstance(data, np.ndarray):
        return list(data.dtype.names or ())
    return list(data.column_names if _has(data, "column_names") else data.columns)


def stored_column(data: Any, name: Any) -> np.ndarray:
    """One whole column of any type, as it is stored."""
    rows = data if is_in_memory(data) else data.with_format("arrow", columns=[name])[:]
    return np.asarray(rows[name])


def class_labels(data: Any, name: Any) -> list[str]:
    """What a Hugging Face data set calls the numbers in a column, if that is a `ClassLabel`."""
    is_plain = not is_in_memory(data) and data.format["type"] != "custom"
    return getattr(data.features[name], "names", []) if is_plain else []


def series(data: Any, name: Any) -> Any:
    """One whole column as pandas has it, under the labels of its rows."""
    import pandas

    return data[name] if _has(data, "iloc") else pandas.Series(stored_column(data, name))


def row_labels(data: Any) -> Labels:
    """A frame's index, unless that is just the rows' positions."""
    if not _has(data, "iloc"):
        return None
    is_counted = _has(data.index, "step") and (data.index.start, data.index.step) == (0, 1)
    return None if is_counted else np.asarray(data.index)


def read(data: Any, names: Any) -> np.ndarray:
    """A column of a table in memory, or a list of them side by side. A view, where that can be."""
    if isinstance(names, list) and len(set(names)) == len(names) > 0:
        if _has(data, "iloc") and all(map(_is_plain, data.dtypes[names])):
            if (values := data[names].to_numpy()).dtype != object:
                return values
        elif type(data) is np.ndarray and all(_is_plain(data.dtype[name]) for name in names):
            from numpy.lib import recfunctions  # It loads all of numpy.ma.

            return recfunctions.structured_to_unstructured(data[names])
    return _side_by_side(data, names, row_labels(data))


def read_all(data: Any) -> np.ndarray:
    """All the columns of a table in memory, side by side."""
    if _has(data, "iloc") and (values := data.to_numpy()).dtype != object:
        return values
    return read(data, stored_names(data))


class BatchReader:
    """Reads some columns of a Hugging Face data set, a batch at a time.

    The library's own NumPy format is slow, and fails beside some versions of torchvision. So
    numbers come from Arrow, and what must be decoded, such as an image, from plain indexing.
    """

    def __init__(self, dataset: Any, names: list[Any]) -> None:
        self._is_custom = dataset.format["type"] == "custom"
        self._views = [dataset]
        if not self._is_custom:
            schema = dataset.features.arrow_schema
            formats: dict[str | None, list[Any]] = {}
            for name in dict.fromkeys(names):
                is_encoded = _innermost(schema.field(name).type).num_fields > 0
                formats.setdefault(None if is_encoded else "arrow", []).append(name)
            self._views = [dataset.with_format(key, columns=each) for key, each in formats.items()]

    def read(self, indices: np.ndarray, wanted: Any) -> Any:
        """``wanted``, with each name or list of names replaced by its array for these rows."""
        batch: dict[Any, Any] = {}
        for view in self._views:
            rows = view[indices.tolist()]
            names = rows if isinstance(rows, Mapping) else stored_names(rows)
            batch |= {name: rows[name] for name in names}

        def array(_: str, names: Any) -> np.ndarray:
            values = _side_by_side(batch, names, indices)
            if self._is_custom or values.dtype.kind != "f":
                return values
            with np.errstate(over="ignore"):  # As the library's own formats give floats.
                return values.astype(np.float32, copy=False)

        return map_leaves(array, wanted, "")


def _side_by_side(batch: Any, names: Any, rows: Labels) -> np.ndarray:
    if not isinstance(names, list):
        return _numbers(names, batch[names], rows)
    arrays = [_numbers(name, batch[name], rows) for name in names]
    if deep := [name for name, array in zip(names, arrays, strict=True) if _is_deep(array)]:
        raise DataError(
            f"The column {deep[0]!r} holds arrays, so it cannot stand beside {len(names) - 1} "
            "other(s). Name the input with x=, as a dict or a tuple if there are several."
        )
    if not arrays:
        raise DataError("An input or target is made of no columns. Name at least one.")
    return np.stack(arrays, axis=1)


def _is_deep(array: np.ndarray) -> bool:
    return array.ndim != 1 or array.dtype == object


def _numbers(name: Any, values: Any, rows: Labels) -> np.ndarray:
    column, is_arrow = f"The column {name!r}", _has(values, "null_count", "type")
    if not is_arrow and _has(values, "to_numpy"):
        values = values.to_numpy()
    try:
        array = _from_arrow(column, values) if is_arrow else values
        if isinstance(array, np.ndarray) and array.dtype == object:
            array = array.tolist()  # Each cell may hold an array.
        return as_rows(column, array)
    except DataError:
        _refuse_cells(name, values.to_pylist() if is_arrow else list(values), rows)
        raise


def _refuse_cells(name: Any, cells: list[Any], rows: Labels) -> None:
    """Point to the cell that keeps a column from being numbers, if one does."""
    words = (i for i, cell in enumerate(cells) if isinstance(cell, str) and _is_word(cell))
    if (position := next(words, None)) is not None:
        raise DataError(
            f"The column {name!r} has dtype text: {row_name(rows, position)} holds "
            f"{str(cells[position])!r:.80}. For an input, give fedet.data.table a fitted "
            "scikit-learn transformer as transform= (the object itself, not its method). For a "
            "target, list its values as classes=."
        ) from None
    for position, cell in enumerate(cells):
        if any(map(is_missing, cell if isinstance(cell, list) else [cell])):
            raise missing(name, row_name(rows, position)) from None


def _is_word(text: str) -> bool:
    """One stray word makes pandas read a whole column of numbers as text."""
    try:
        float(text)
    except ValueError:
        return not is_missing(text)
    return False


def _from_arrow(column: str, values: Any) -> np.ndarray:
    values = values.combine_chunks() if _has(values, "combine_chunks") else values
    values, shape = getattr(values, "storage", values), [len(values)]
    while _has(values, "value_lengths") and not values.null_count:
        lengths = np.unique(values.value_lengths().to_numpy())
        if len(lengths) > 1 and len(shape) == 1:
            return np.fromiter((_from_arrow(column, row.values) for row in values), object)
        if len(lengths) > 1:
            raise DataError(
                f"{column} holds lists of {lengths[0]} to {lengths[-1]} values. {PAD_ADVICE}."
            )
        values = values.flatten()
        shape.append(int(lengths.sum()))
    if values.null_count:
        raise DataError(f"{column} has missing values. Drop or fill those rows.")
    return values.to_numpy(zero_copy_only=False).reshape(shape)


def _innermost(arrow_type: Any) -> Any:
    arrow_type = getattr(arrow_type, "storage_type", arrow_type)
    return _innermost(arrow_type.value_type) if hasattr(arrow_type, "value_type") else arrow_type


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _has(value: Any, *names: str) -> bool:
    return _offers(cast(Any, type(value)), names)


@functools.lru_cache(maxsize=1024)
def _offers(kind: type, names: tuple[str, ...]) -> bool:
    return all(hasattr(kind, name) for name in names)
