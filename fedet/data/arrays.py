"""Arrays of numbers, alone or in nested tuples and dicts."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fedet.errors import DataError

PAD_ADVICE = (
    "Pad sequences of different lengths to one length, or export with lengths= and name this "
    "input in pad="
)


def leaves(tree: Any, name: str) -> dict[str, Any]:
    """The arrays in nested tuples and dicts, under dotted names such as ``x.input_ids``."""
    if type(tree) is not np.ndarray and isinstance(tree, Mapping | tuple):  # The first is quick.
        items = tree.items() if isinstance(tree, Mapping) else enumerate(tree)
        return {k: v for key, item in items for k, v in leaves(item, f"{name}.{key}").items()}
    return {} if tree is None else {name: tree}


def map_leaves(function: Callable[[str, Any], Any], tree: Any, name: str) -> Any:
    """``tree`` with each array replaced by ``function(its name, it)``."""
    if type(tree) is np.ndarray:
        return function(name, tree)
    if isinstance(tree, Mapping):
        return {key: map_leaves(function, item, f"{name}.{key}") for key, item in tree.items()}
    if isinstance(tree, tuple):
        items = (map_leaves(function, item, f"{name}.{i}") for i, item in enumerate(tree))
        return getattr(tree, "_make", tuple)(items)  # A named tuple stays one.
    return None if tree is None else function(name, tree)


def as_array(name: str, value: Any) -> np.ndarray:
    """``value`` as a numeric array, with no copy where it already is one."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    try:
        if hasattr(value, "detach"):
            value = value.detach().cpu()
            if str(value.dtype) == "torch.bfloat16":
                value = value.float()
        if hasattr(value, "toarray"):  # A SciPy sparse matrix.
            value = value.toarray()
        if isinstance(value, np.ma.MaskedArray) and value.mask.any():
            raise ValueError("it has masked entries")
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"{name} is not a rectangular array of numbers ({error}). "
            f"{PAD_ADVICE}. Give several inputs as a tuple or a dict."
        ) from error
    if array.dtype.kind not in "biuf":
        if array.dtype == object and array.size and isinstance(array.flat[0], list | np.ndarray):
            return as_array(name, array.tolist())  # Each cell holds an array.
        raise DataError(f"{name} has dtype {array.dtype}; convert it to real numbers.")
    return array


def as_rows(name: str, value: Any) -> np.ndarray:
    """`as_array`, but sequences of different lengths become an array of objects, one for each."""
    if type(value) is np.ndarray and value.dtype != object:
        return as_array(name, value)
    is_listed = isinstance(value, list) or getattr(value, "dtype", None) == np.dtype(object)
    try:
        is_ragged = is_listed and len({len(row) for row in value}) > 1
    except TypeError:
        is_ragged = False
    if not is_ragged:
        return as_array(name, value)
    return np.fromiter((as_array(name, row) for row in value), object, len(value))


def padded(name: str, rows: np.ndarray, length: int, fill: Any) -> np.ndarray:
    """The result of `as_rows`, with each row filled up to ``length``."""
    full: Sequence[np.ndarray] = [row for row in rows if len(row)] or [np.zeros(0, np.int64)]
    if len({row.shape[1:] for row in full}) > 1:
        raise DataError(f"The sequences in {name} differ in more than their length.")
    dtype = np.result_type(*{row.dtype for row in full}, np.min_scalar_type(fill))
    result = np.full((len(rows), length, *full[0].shape[1:]), fill, dtype)
    for i, row in enumerate(rows):
        if len(row):
            result[i, : len(row)] = row
    return result
