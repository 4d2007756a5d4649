"""The rows of a table as examples, and the partitions of a `flwr-datasets` partitioner."""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from fedet.data import frames
from fedet.data.arrays import leaves, map_leaves
from fedet.data.base import ArraySource, Source, Wrapper
from fedet.data.columns import Groups, find_columns, folded
from fedet.errors import DataError

Transform = Callable[[Any], Any]

_LABEL_NAMES = ("label", "labels", "target", "y")


def table(data: Any, *, x: Any = None, y: Any = None, transform: Transform | None = None) -> Source:
    """The rows of a table as examples.

    A table is a pandas frame, a Hugging Face data set, an Arrow table or a NumPy structured array.
    A Hugging Face data set is read a batch at a time, with its own format or transform.

    Args:
        data: The table.
        x: The input. A name is that column, and a list of names is those columns side by side.
            For a model with several inputs, give a tuple or a dict of either. The default is
            every column but the target.
        y: The target, named in the same way. The default is the column called `label`,
            `labels`, `target` or `y`.
        transform: Turns each batch of inputs into what the model takes.
    """
    return _Table(data, x=x, y=y, transform=transform)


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


def from_pair(x: Any, y: Any, is_whole: Callable[[int, str], bool]) -> Source:
    """Arrays as examples. A table among them is its columns side by side, and keeps their names."""

    def values(_: str, leaf: Any) -> Any:
        return frames.read_all(leaf) if frames.is_in_memory(leaf) else leaf

    tables = {name: leaf for name, leaf in leaves(x, "x").items() if frames.is_in_memory(leaf)}
    groups = {name: tuple(map(str, frames.names_of(leaf))) for name, leaf in tables.items()}
    x, y = map_leaves(values, (x, y), "")
    return ArraySource(x, y, is_whole, groups)


def split_off(data: Any, name: Any) -> tuple[np.ndarray, Source]:
    """One whole column of a table or of `table`'s result, and the examples without it."""
    data, options = _origin(data)
    if not frames.is_table(data):
        raise DataError(
            f"{name!r} can name a column only of a table, such as a pandas frame, or of what "
            "fedet.data.table returns. Pass the values themselves, one for each example."
        )
    stored = find_columns([name], frames.stored_names(data))[name]
    return frames.stored_column(data, stored), _examples(data, **options, ignore=[stored])


def without(data: Any, name: Any) -> Any:
    """A table's examples, with the column `name` left out of the default input."""
    origin, options = _origin(data)
    return _examples(origin, **options, ignore=[name]) if frames.is_table(origin) else data


def _origin(data: Any) -> tuple[Any, dict[str, Any]]:
    return data.origin if isinstance(data, _Table) and data.origin else (data, {})


def _examples(
    data: Any,
    *,
    x: Any = None,
    y: Any = None,
    transform: Transform | None = None,
    ignore: Collection[Any] = (),
) -> Source:
    if not frames.is_table(data):
        raise DataError(
            "table takes a pandas DataFrame, one split of a Hugging Face data set, an Arrow table "
            f"or a structured array, not a {type(data).__name__}."
        )
    if transform is not None and not callable(transform):
        raise DataError(f"transform is {transform!r:.80}, but must be a function of a batch.")
    columns = frames.names_of(data)
    x, y = _resolved((x, _default_target(columns) if y is None else y), columns)
    if x is None:
        taken = {*_names(y), *ignore}
        others = [name for name in columns if name not in taken]
        x = _resolved(others[0] if len(others) == 1 else others, columns)
    if not _names(x):
        raise DataError(f"The table has no column for the input; its columns are {columns}.")
    groups = {name: tuple(map(str, _names(leaf))) for name, leaf in leaves(x, "x").items()}
    source: Source
    if frames.is_in_memory(data):
        x, y = map_leaves(lambda _, names: frames.read(data, names), (x, y), "")
        source = ArraySource(x, y, lambda *_: False, groups)
    else:
        source = _HuggingFace(data, x, y, groups)
    return source if transform is None else _Transformed(source, transform)


class _Table(Wrapper):
    """What `table` returns. It remembers its table, so that `by_user` can read another column."""

    origin: tuple[Any, dict[str, Any]] | None = None

    def __init__(self, data: Any, **options: Any) -> None:
        super().__init__(_examples(data, **options))
        self.origin = data, options

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"origin": None}  # A worker needs only the examples.


class _HuggingFace(Source):
    def __init__(self, dataset: Any, x: Any, y: Any, groups: Groups) -> None:
        self._x, self._y, self._length = x, y, len(dataset)
        self._examples = frames.BatchReader(dataset, [*_names(x), *_names(y)])
        self._targets = frames.BatchReader(dataset, _names(y))
        self.name_columns(groups)

    def __len__(self) -> int:
        return self._length

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        return self._examples.read(indices, (self._x, self._y))

    def targets(self, indices: np.ndarray) -> Any:
        return self._targets.read(indices, self._y)


class _Transformed(Wrapper):
    def __init__(self, source: Source, transform: Transform) -> None:
        super().__init__(source)
        self._transform, self.may_draw = transform, True

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        x, y = self.source.take(indices)
        return self._transform(x), y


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


def _resolved(wanted: Any, columns: list[Any]) -> Any:
    """`wanted` with each name as the table spells it. An array of names becomes a list."""
    wanted = map_leaves(lambda _, n: n.tolist() if hasattr(n, "tolist") else n, wanted, "")
    own = find_columns(_names(wanted), columns)
    return map_leaves(
        lambda _, n: [own[name] for name in n] if isinstance(n, list) else own[n], wanted, ""
    )


def _names(wanted: Any) -> list[Any]:
    groups = leaves(wanted, "").values()
    return [name for group in groups for name in (group if isinstance(group, list) else [group])]


def _default_target(columns: list[Any]) -> Any:
    found = [name for name in columns if name in _LABEL_NAMES]
    if found in ([], ["y"]):
        # A `y` beside a `Label` may be a coordinate, and so may a `Y` anywhere.
        found = [n for n in columns if folded(n) in _LABEL_NAMES and str(n).strip() != "Y"]
    if len(found) != 1:
        raise DataError(
            f"It is not clear which of the columns {columns!s:.300} is the target. Name it with "
            "fedet.data.table(data, x=..., y=...)."
        )
    return found[0]
