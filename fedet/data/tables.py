"""The rows of a table as examples, and the partitions of a `flwr-datasets` partitioner."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fedet.data import frames
from fedet.data.arrays import as_rows, leaves, map_leaves
from fedet.data.base import ArraySource, Source, Wrapper
from fedet.data.cells import Located, class_numbers, is_missing, missing, plain, row_name
from fedet.data.encoding import NEVER_FITS, Encoder, is_transformer
from fedet.data.names import LABEL_NAMES, Groups, Names, find_columns, folded
from fedet.errors import DataError

Transform = Callable[[Any], Any]


def table(
    data: Any,
    *,
    x: Any = None,
    y: Any = None,
    transform: Any = None,
    classes: Sequence[Any] | None = None,
) -> Source:
    """The rows of a table as examples.

    A table is a pandas frame, a Hugging Face data set, an Arrow table or a NumPy structured array.
    A Hugging Face data set is read a batch at a time, with its own format or transform.

    Args:
        data: The table.
        x: The input. A name is that column, and a list of names is those columns side by side.
            For a model with several inputs, give a tuple or a dict of either. The default is
            the columns that a transformer reads, or else every column but the target.
        y: The target, named in the same way, or `()` for none. The default is the column called
            `label`, `labels`, `target` or `y`.
        transform: A fitted scikit-learn transformer, which encodes the whole table now, or a
            tuple or a dict of them for several inputs. Or a function, which turns each batch of
            inputs into what the model takes.
        classes: The values that the target may have. Each becomes its position in this list.

    Raises:
        DataError: The transformer is not fitted, or it or `classes` cannot take a cell. The
            message names the column and the row.
    """
    return _Table(data, x=x, y=y, transform=transform, classes=classes)


def from_partitioner(
    partitioner: Any,
    *,
    x: Any = None,
    y: Any = None,
    transform: Any = None,
    classes: Sequence[Any] | None = None,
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
    read = functools.partial(table, x=x, y=y, transform=transform, classes=classes)
    partitions = _Partitions(partitioner, read)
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
    if y is None and (isinstance(x, Source) or (frames.is_table(x) and not frames.is_in_memory(x))):
        return _Inputs(x if isinstance(x, Source) else table(x, y=()))

    def values(name: str, leaf: Any) -> np.ndarray:
        return as_rows(name, frames.read_all(leaf) if frames.is_in_memory(leaf) else leaf)

    arrays = leaves(x, "x") | leaves(y, "y")
    tables = {name: leaf for name, leaf in arrays.items() if frames.is_in_memory(leaf)}
    groups = {name: tuple(map(str, frames.names_of(leaf))) for name, leaf in tables.items()}
    whole = {name for position, name in enumerate(arrays) if is_whole(position, name)}
    source = ArraySource(map_leaves(values, x, "x"), map_leaves(values, y, "y"), groups, whole)
    if not tables:
        return source

    def columns(name: str, _: Any) -> list[str] | None:
        return list(groups[name]) if name in groups else None

    names = map_leaves(columns, x, "x"), map_leaves(columns, y, "y")
    return Located(source, source, names, frames.row_labels(next(iter(tables.values()))))


def split_off(data: Any, name: Any) -> tuple[np.ndarray, Source]:
    """One whole column of a table or of `table`'s result, and the examples without it."""
    data, options = _origin(data)
    if not frames.is_table(data):
        raise DataError(
            f"{name!r} can name a column only of a table, such as a pandas frame, or of what "
            "fedet.data.table returns. Pass the values themselves, one for each example."
        )
    stored = find_columns([name], frames.stored_names(data))[name]
    values = frames.stored_column(data, stored)
    for position, value in enumerate(values.tolist() if values.dtype.kind in "fO" else ()):
        if not isinstance(value, str | bytes) and is_missing(value):
            row = row_name(frames.row_labels(data), position)
            raise missing(stored, row, "Drop or fill such rows.")
    return values, _examples(data, **options, ignore=[stored])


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
    transform: Any = None,
    classes: Sequence[Any] | None = None,
    ignore: Collection[Any] = (),
) -> Source:
    if not frames.is_table(data):
        raise DataError(
            "table takes a pandas DataFrame, one split of a Hugging Face data set, an Arrow table "
            f"or a structured array, not a {type(data).__name__}."
        )
    columns, rows = frames.names_of(data), frames.row_labels(data)
    if y is None and (y := default_target(columns)) is None:
        raise DataError(
            f"It is not clear which of the columns {columns!s:.300} is the target. Name it with "
            "fedet.data.table(data, x=..., y=...). If those are not the file's columns, read it "
            "with its own separator and header row, as in read_csv(path, sep=';', header=2)."
        )
    y = _resolved(y, columns)
    numbered = None if classes is None else _class_numbers(data, y, classes)
    read_y = y if numbered is None else None
    if _are_transformers(transform):
        cells = _encoded(data, x, read_y, transform, targets=_names(y))
        x = transform = None
    else:
        if x is None:
            taken = {*_names(y), *ignore}
            others = [name for name in columns if name not in taken]
            x = others[0] if len(others) == 1 else others
        if not _names(x := _resolved(x, columns)):
            raise DataError(f"The table has no column for the input; its columns are {columns}.")
        cells = _read(data, x, read_y)
    if numbered is not None:
        cells = _WithClasses(cells, _groups(y, "y"), *numbered)
    elif len(targets := _names(y)) == 1:
        cells.names = replace(cells.names, classes=tuple(frames.class_labels(data, targets[0])))
    source = cells if transform is None else _Transformed(cells, transform)
    return Located(source, cells, (x, read_y), rows)


def _groups(wanted: Any, letter: str) -> dict[str, tuple[str, ...]]:
    return {name: tuple(map(str, _names(leaf))) for name, leaf in leaves(wanted, letter).items()}


def _read(data: Any, x: Any, y: Any) -> Source:
    groups = _groups(x, "x") | _groups(y, "y")
    if not frames.is_in_memory(data):
        return _HuggingFace(data, x, y, groups)
    x, y = map_leaves(lambda _, names: frames.read(data, names), (x, y), "")
    return ArraySource(x, y, groups)


def _are_transformers(transform: Any) -> bool:
    """Whether `transform` is transformers, and not None or a function."""
    if getattr(transform, "__name__", None) == "fit_transform":
        raise DataError(f"transform would fit the transformer to each batch, but {NEVER_FITS}")
    if (parts := leaves(transform, "").values()) and all(map(is_transformer, parts)):
        return True
    if transform is None or callable(transform):
        return False
    raise DataError(
        f"transform is {transform!r:.80}, but must be a function of a batch, or a fitted "
        "scikit-learn transformer."
    )


def _encoded(data: Any, x: Any, y: Any, transform: Any, targets: list[Any]) -> Source:
    columns, groups, digests = frames.stored_names(data), {}, {}
    given = {name: _names(leaf) for name, leaf in leaves(_resolved(x, columns), "x").items()}
    if given and given.keys() != leaves(transform, "x").keys():
        raise DataError(f"x names the inputs {list(given)}, so transform needs one for each.")

    def encode(name: str, transformer: Any) -> Any:
        encoder = Encoder(transformer, given.get(name))
        own = find_columns(encoder.reads, given.get(name, columns))
        if leaked := [column for column in own.values() if column in targets and not given]:
            raise DataError(
                f"The transformer reads the target {leaked[0]!r}, so the model would be given its "
                "own answer. Fit it without that column."
            )
        rows, groups[name] = encoder.encode({k: frames.series(data, v) for k, v in own.items()})
        digests[name] = encoder.digest()
        return rows

    inputs = map_leaves(encode, transform, "x")
    groups = (groups if all(groups.values()) else {}) | _groups(y, "y")
    encoding = "".join(digests[name] for name in sorted(digests))
    if frames.is_in_memory(data):
        y = map_leaves(lambda _, names: frames.read(data, names), y, "y")
    elif _names(y):
        y = frames.BatchReader(data, _names(y)).read(np.arange(len(data)), y)
    source = ArraySource(inputs, y, groups)
    source.names = replace(source.names, encoding=encoding)
    return source


def _class_numbers(data: Any, y: Any, classes: Any) -> tuple[np.ndarray, list[Any]]:
    is_listed = isinstance(classes, list | tuple | range) or getattr(classes, "ndim", None) == 1
    known = list(map(plain, classes)) if is_listed else []
    if not known or not all(isinstance(c, Hashable) for c in known) or len({*known}) < len(known):
        raise DataError(
            f"classes is {classes!r:.80}, but must list each value of the target once, as in "
            "['no', 'yes']."
        )
    if len(names := _names(y)) != 1 or isinstance(y, tuple | Mapping):
        raise DataError(f"classes is for a target of one column, but y is {y!r:.80}.")
    values = frames.stored_column(data, names[0])
    numbers = class_numbers(names[0], values, known, frames.row_labels(data))
    return numbers[:, None] if isinstance(y, list) else numbers, known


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
        self.groups, self.names = groups, Names.of(groups)
        self.may_draw = dataset.format["type"] == "custom"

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


class _WithClasses(Wrapper):
    def __init__(self, inputs: Source, y: Groups, numbers: np.ndarray, classes: list[Any]) -> None:
        super().__init__(inputs)
        self._targets, self.groups = numbers, {**inputs.groups, **y}
        self.names = Names.of(self.groups, classes, inputs.names.encoding)

    def arranged(self, names: Names) -> Source:
        return Source.arranged(self, names)  # The targets are its own, and not its source's.

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        return self.source.take(indices)[0], self._targets[indices]

    def targets(self, indices: np.ndarray) -> Any:
        return self._targets[indices]


class _Inputs(Wrapper):
    """Examples that stand where only inputs are wanted, as in `Trainer.predict`."""

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        places = tuple(pair for pair in source.names.places if pair[1][0] == "x")
        self.names = replace(source.names, targets=(), classes=(), places=places)

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        return self.source.take(indices)[0], None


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


def default_target(columns: list[Any]) -> Any:
    """The one column whose name says that it is the target, or None."""
    found = [name for name in columns if name in LABEL_NAMES]
    if found in ([], ["y"]):
        # A `y` beside a `Label` may be a coordinate, and so may a `Y` anywhere.
        found = [n for n in columns if folded(n) in LABEL_NAMES and str(n).strip() != "Y"]
    return found[0] if len(found) == 1 else None
