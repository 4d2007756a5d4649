"""Users' arrays and data sets behind one interface: a length, and rows by index."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from fedet.errors import DataError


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
        if isinstance(value, np.ma.MaskedArray) and value.mask.any():
            raise ValueError("it has masked entries")
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DataError(
            f"{name} is not a rectangular array of numbers ({error}). "
            "Give several inputs as a tuple or a dict."
        ) from error
    if array.dtype.kind not in "biuf":
        raise DataError(f"{name} has dtype {array.dtype}; convert it to real numbers.")
    return array


class Source(ABC):
    """Examples that can be read a batch at a time."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of examples."""

    @abstractmethod
    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        """The examples at ``indices`` as ``(x, y)``, stacked along a new first axis."""

    def targets(self, indices: np.ndarray) -> Any:
        """The ``y`` of `take`, which some sources can read on its own."""
        return self.take(indices)[1]

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        batch = self.take(np.array([range(len(self))[index]]))
        return map_leaves(lambda _, array: array[0], batch, "")


class _Arrays(Source):
    def __init__(self, x: Any, y: Any, is_whole: Callable[[int, str], bool]) -> None:
        self._x, self._y = map_leaves(as_array, x, "x"), map_leaves(as_array, y, "y")
        arrays = leaves(self._x, "x") | leaves(self._y, "y")
        self._whole = {name for i, name in enumerate(arrays) if is_whole(i, name)}
        counts = {n: a.shape[:1] for n, a in arrays.items() if n not in self._whole}
        if len(set(counts.values())) != 1 or () in counts.values():
            seen = ", ".join(f"{name} has shape {arrays[name].shape}" for name in counts)
            raise DataError(f"Each array needs one row per example, but {seen or 'none is given'}.")
        self._length = next(iter(counts.values()))[0]

    def __len__(self) -> int:
        return self._length

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        def rows(name: str, array: np.ndarray) -> np.ndarray:
            if name in self._whole:
                return array
            # take is the faster, but would first copy all of an array that has another layout.
            is_plain = array.flags.c_contiguous and array.flags.aligned
            return array.take(indices, 0) if is_plain else array[indices]

        return map_leaves(rows, self._x, "x"), map_leaves(rows, self._y, "y")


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
                return np.stack([as_array(name, row[name]) for row in rows])
            except (KeyError, ValueError) as error:
                raise DataError(
                    f"The data set's items differ in {name} ({error}). Give them one shape."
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


class Subset(Source):
    """The examples of ``data`` at ``indices``, or where that mask is true, with no copy."""

    def __init__(self, data: Any, indices: Collection[int] | np.ndarray) -> None:
        self.source = as_source(data)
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


def is_table(data: Any) -> bool:
    """Whether ``data`` is a pandas frame or a Hugging Face data set."""
    kind = type(data)
    is_frame = hasattr(kind, "iloc") and hasattr(kind, "columns")
    return is_frame or (hasattr(kind, "with_format") and hasattr(kind, "select"))


def as_source(data: Any, is_whole: Callable[[int, str], bool] = lambda *_: False) -> Source:
    """Wrap a pair of arrays, a map-style data set of ``(x, y)`` items, or a table.

    ``is_whole(position, name)`` marks arrays that have no batch axis, and go whole into each batch.
    """
    if isinstance(data, Source):
        return data
    if is_table(data):
        from fedet.data.tables import table  # It builds on this module.

        return table(data)
    is_items = isinstance(data, list) and (len(data) != 2 or all(type(i) is tuple for i in data))
    if isinstance(data, tuple | list) and data and not is_items:
        return _Arrays(*as_pair(data), is_whole)
    is_dataset = hasattr(data, "__len__") and hasattr(data, "__getitem__")
    if is_dataset and not isinstance(data, str | bytes | Mapping) and not hasattr(data, "shape"):
        return _Items(data)
    raise DataError(
        f"Data must be a pair (X, Y) or a map-style data set of (x, y) items, not a "
        f"{type(data).__name__}."
        + (" Pass the loader's .dataset." if hasattr(data, "dataset") else "")
    )
