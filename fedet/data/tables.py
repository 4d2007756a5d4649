"""Data with named columns: pandas frames, Hugging Face data sets and their partitioners.

None of those libraries is imported here. Their objects are known by what they offer.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from fedet.data.source import Source, as_array, as_source, is_table, leaves, map_leaves
from fedet.errors import DataError

Transform = Callable[[Any], Any]

_LABEL_NAMES = ("label", "labels", "target", "y")


def table(data: Any, *, x: Any = None, y: Any = None, transform: Transform | None = None) -> Source:
    """The rows of a pandas frame or a Hugging Face data set, as examples.

    A Hugging Face data set is read a batch at a time, with its own format or transform.

    Args:
        data: The frame or data set.
        x: The input. A name is that column, and a list of names is those columns side by side.
            For a model with several inputs, give a tuple or a dict of either. The default is
            every column but the target.
        y: The target, named in the same way. The default is the column called `label`,
            `labels`, `target` or `y`.
        transform: Turns each batch of inputs into what the model takes.
    """
    return examples_of(data, x=x, y=y, transform=transform)


def from_partitioner(
    partitioner: Any, *, x: Any = None, y: Any = None, transform: Transform | None = None
) -> Sequence[Source]:
    """The partitions of a `flwr-datasets` partitioner, each loaded when it is indexed.

    The options are those of `table`.
    """
    if not is_partitioner(partitioner):
        raise DataError(
            f"from_partitioner takes a flwr-datasets partitioner, not a "
            f"{type(partitioner).__name__}. A FederatedDataset has one as .partitioners['train']."
        )
    if not partitioner.is_dataset_assigned():
        raise DataError(
            f"This {type(partitioner).__name__} has no data. Set partitioner.dataset first."
        )
    partitions = _Partitions(partitioner, functools.partial(table, x=x, y=y, transform=transform))
    # A partitioner draws its split at the first load, and all workers must get the same draw.
    try:
        partitions[0]
    except (KeyError, ValueError) as error:
        raise DataError(f"{type(partitioner).__name__} cannot split the data: {error}") from error
    return partitions


def is_partitioner(value: Any) -> bool:
    return hasattr(value, "load_partition") and hasattr(value, "is_dataset_assigned")


def examples_of(
    data: Any,
    *,
    x: Any = None,
    y: Any = None,
    transform: Transform | None = None,
    ignore: Collection[Any] = (),
) -> Source:
    """`table`, with the columns in `ignore` left out of the default input."""
    if not is_table(data):
        raise DataError(
            f"table takes a pandas DataFrame or one split of a Hugging Face data set, not a "
            f"{type(data).__name__}."
        )
    if transform is not None and not callable(transform):
        raise DataError(f"transform is {transform!r:.80}, but must be a function of a batch.")
    columns = list(data.columns if hasattr(data, "iloc") else data[:1])
    x, y = map_leaves(_plain_names, (x, y), "")
    if y is None:
        y = _default_target(columns)
    if x is None:
        others = [name for name in columns if name not in _names(y) and name not in ignore]
        x = others[0] if len(others) == 1 else others
    _require_columns([*_names(x), *_names(y)], columns)
    if not _names(x):
        raise DataError(f"The table has no column for the input; its columns are {columns}.")
    if hasattr(data, "iloc"):
        source = as_source(map_leaves(lambda _, names: _from_frame(data, names), (x, y), ""))
    else:
        source = _HuggingFace(data, x, y)
    return source if transform is None else _Transformed(source, transform)


def column(data: Any, name: str) -> np.ndarray:
    """One whole column, as it is stored."""
    if not is_table(data):
        raise DataError(
            f"{name!r} can name a column only of a pandas frame or a Hugging Face data set. "
            "Pass the values themselves, one for each example."
        )
    if hasattr(data, "iloc"):
        _require_columns([name], list(data.columns))
        return np.asarray(data[name])
    _require_columns([name], data.column_names)
    # The NumPy format would round float64 to float32, and so merge ids that are close.
    return np.asarray(data.with_format("pandas", columns=[name])[:][name])


class _HuggingFace(Source):
    def __init__(self, dataset: Any, x: Any, y: Any) -> None:
        self._x, self._y = x, y
        self._examples = self._targets = dataset
        if dataset.format["type"] != "custom":
            self._examples = dataset.with_format("numpy", columns=[*_names(x), *_names(y)])
            self._targets = dataset.with_format("numpy", columns=_names(y))

    def __len__(self) -> int:
        return len(self._examples)

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        batch = self._examples[indices.tolist()]
        return _from_batch(batch, self._x), _from_batch(batch, self._y)

    def targets(self, indices: np.ndarray) -> Any:
        return _from_batch(self._targets[indices.tolist()], self._y)


class _Transformed(Source):
    def __init__(self, source: Source, transform: Transform) -> None:
        self._source, self._transform = source, transform

    def __len__(self) -> int:
        return len(self._source)

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        x, y = self._source.take(indices)
        return self._transform(x), y

    def targets(self, indices: np.ndarray) -> Any:
        return self._source.targets(indices)


class _Partitions(Sequence[Source]):
    def __init__(self, partitioner: Any, read: Callable[[Any], Source]) -> None:
        self._partitioner, self._read = partitioner, read

    def __len__(self) -> int:
        return self._partitioner.num_partitions

    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        if isinstance(chosen, range):
            return [self[each] for each in chosen]
        return self._read(self._partitioner.load_partition(chosen))


def _from_frame(frame: Any, names: Any) -> np.ndarray:
    if isinstance(names, list) and all(_is_plain(dtype) for dtype in frame.dtypes[names]):
        values = frame[names].to_numpy()  # A view, if pandas keeps these columns in one block.
        if values.dtype != object:
            return values
    return _from_batch(frame, names)


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _from_batch(batch: Any, wanted: Any) -> Any:
    def read(_: str, names: Any) -> np.ndarray:
        if not isinstance(names, list):
            return _numbers(names, batch[names])
        arrays = {name: _numbers(name, batch[name]) for name in names}
        if deep := [name for name, array in arrays.items() if array.ndim != 1]:
            raise DataError(
                f"The column {deep[0]!r} holds arrays, so it cannot stand beside {len(names) - 1} "
                "other(s). Name the input with x=, as a dict or a tuple if there are several."
            )
        return np.stack(list(arrays.values()), axis=1)

    return map_leaves(read, wanted, "")


def _numbers(name: Any, values: Any) -> np.ndarray:
    values = values.to_numpy() if hasattr(values, "to_numpy") else values
    if isinstance(values, np.ndarray) and values.dtype == object:
        values = values.tolist()  # Each cell may hold an array.
    return as_array(f"The column {name!r}", values)


def _plain_names(_: str, names: Any) -> Any:
    """An array of names, such as `frame.columns[:4]`, as a list."""
    return names.tolist() if hasattr(names, "tolist") else names


def _names(wanted: Any) -> list[Any]:
    groups = leaves(wanted, "").values()
    return [name for group in groups for name in (group if isinstance(group, list) else [group])]


def _default_target(columns: list[Any]) -> str:
    found = [name for name in _LABEL_NAMES if name in columns]
    if len(found) != 1:
        raise DataError(
            f"It is not clear which of the columns {columns!s:.300} is the target. Name it with "
            "fedet.data.table(data, x=..., y=...)."
        )
    return found[0]


def _require_columns(names: list[Any], columns: list[Any]) -> None:
    known = set(columns)
    if missing := [name for name in names if name not in known]:
        raise DataError(f"There is no column {missing[0]!r}; the columns are {columns!s:.300}.")
