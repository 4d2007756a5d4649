"""Users' arrays and data sets behind one interface: a length, and rows by index."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from fedet.data.arrays import as_array, as_rows, leaves, map_leaves
from fedet.data.base import Source, Wrapper
from fedet.data.frames import is_table
from fedet.data.names import Names
from fedet.data.tables import from_pair, table
from fedet.errors import DataError

__all__ = [
    "Source",
    "Subset",
    "Wrapper",
    "arrange",
    "as_array",
    "as_pair",
    "as_source",
    "is_table",
    "leaves",
    "map_leaves",
]


class _Items(Source):
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        items = [self._item(int(index)) for index in indices]
        rows = [leaves(x, "x") | leaves(y, "y") for x, y in items]

        def stack(name: str, _: Any) -> np.ndarray:
            try:
                arrays = [as_array(name, row[name]) for row in rows]
                is_ragged = len({array.shape[:1] for array in arrays}) > 1
                return as_rows(name, arrays) if is_ragged else np.stack(arrays)
            except (KeyError, ValueError) as error:
                raise DataError(
                    f"The data set's items differ in {name} ({error}). Give all items the same "
                    "inputs, in the same shapes but for a sequence's length."
                ) from error

        return map_leaves(stack, items[0][0], "x"), map_leaves(stack, items[0][1], "y")

    def _item(self, index: int) -> tuple[Any, Any]:
        try:
            item = self._dataset[index]
        except Exception as error:
            raise DataError(f"Reading item {index} of the data set failed: {error!r}") from error
        if not isinstance(item, tuple | list) or len(item) < 2:
            raise DataError(
                f"Item {index} of the data set is a {type(item).__name__}, not an (x, y) pair."
            )
        return as_pair(item)


class Subset(Wrapper):
    """The examples of ``data`` at ``indices``, or where that mask is true, with no copy."""

    def __init__(self, data: Any, indices: Collection[int] | np.ndarray) -> None:
        super().__init__(as_source(data))
        given, count = np.asarray(indices), len(self.source)
        if given.dtype == bool and given.shape == (count,):
            given = np.flatnonzero(given)
        is_list = given.ndim == 1 and (not given.size or given.dtype.kind in "iu")
        if not is_list or (given.size and not -count <= given.min() <= given.max() < count):
            raise DataError(
                f"A subset of {count} examples takes row numbers below that, or a mask of that "
                f"length, not {indices!r:.80}."
            )
        self.indices = given.astype(np.int64, copy=False)

    def __len__(self) -> int:
        return len(self.indices)

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        return self.source.take(self.indices[indices])

    def targets(self, indices: np.ndarray) -> Any:
        return self.source.targets(self.indices[indices])


def as_pair(arrays: tuple[Any, ...] | list[Any]) -> tuple[Any, Any]:
    """``(x, y)`` from a flat list of inputs of any length; the last of several is ``y``."""
    if len(arrays) == 1:
        return arrays[0], None
    return (arrays[0] if len(arrays) == 2 else tuple(arrays[:-1])), arrays[-1]


def arrange(data: Any, names: Names) -> Source:
    """The examples of ``data``, with their columns, targets and classes in the order of ``names``.

    Letter case and surrounding blanks do not count, unless they tell two names apart. What either
    side has no names for is left as it is.

    Raises:
        DataError: The data cannot be arranged so. The message names the difference.
    """
    source = as_source(data)
    result = source.names.arranged(names)
    return source if result == source.names else source.arranged(result)


def as_source(data: Any, is_whole: Callable[[int, str], bool] = lambda *_: False) -> Source:
    """Wrap a pair of arrays, a map-style data set of ``(x, y)`` items, or a table.

    ``is_whole(position, name)`` marks arrays that have no batch axis, and go whole into each batch.
    """
    if isinstance(data, Source):
        return data
    if is_table(data):
        return table(data)
    is_items = isinstance(data, list) and (len(data) != 2 or all(type(i) is tuple for i in data))
    if isinstance(data, tuple | list) and data and not is_items:
        return from_pair(*as_pair(data), is_whole)
    is_dataset = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if is_dataset and not isinstance(data, str | bytes | Mapping) and not hasattr(data, "shape"):
        return _Items(data)
    raise DataError(
        f"Data must be a pair (X, Y), a table or a map-style data set of (x, y) items, not a "
        f"{type(data).__name__}."
        + (" Pass the loader's .dataset." if hasattr(data, "dataset") else "")
    )
