"""The interface of all data, a length and rows by index, and its plainest forms."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from fedet.data.arrays import as_rows, leaves, map_leaves
from fedet.data.columns import Groups, permutations
from fedet.errors import DataError


class Source(ABC):
    """Examples that can be read a batch at a time.

    Attributes:
        columns: The names of the feature columns, in the order in which they become ``x``, or None
            if the data has no names.
        may_draw: Whether reading runs a user's code, which may draw random numbers.
    """

    columns: tuple[str, ...] | None = None
    may_draw: bool = True
    _groups: Groups | None = None

    @abstractmethod
    def __len__(self) -> int:
        """The number of examples."""

    @abstractmethod
    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        """The examples at ``indices`` as ``(x, y)``, stacked along a new first axis."""

    def may_read_ahead(self) -> bool:
        """Whether training may read examples before it knows that it will get to them."""
        return not self.may_draw

    def targets(self, indices: np.ndarray) -> Any:
        """The ``y`` of `take`, which some sources can read on its own."""
        return self.take(indices)[1]

    def name_columns(self, groups: Groups) -> None:
        """Say which columns make up each input."""
        self._groups = groups
        self.columns = tuple(name for group in groups.values() for name in group) or None

    def reordered(self, names: tuple[str, ...]) -> "Source":
        """The work of `with_columns`, for a source that has `columns`."""
        return _Reordered(self, names, self._groups or {"x": self.columns or ()})

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        batch = self.take(np.array([range(len(self))[index]]))
        return map_leaves(lambda _, array: array[0], batch, "")


class Wrapper(Source):
    """A source that passes on all that a subclass does not override, its `columns` too."""

    def __init__(self, source: Source) -> None:
        self.source, self.columns, self.may_draw = source, source.columns, source.may_draw

    def __len__(self) -> int:
        return len(self.source)

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        return self.source.take(indices)

    def may_read_ahead(self) -> bool:
        return not self.may_draw and self.source.may_read_ahead()

    def targets(self, indices: np.ndarray) -> Any:
        return self.source.targets(indices)

    def reordered(self, names: tuple[str, ...]) -> Source:
        wrapper = copy.copy(self)
        wrapper.source, wrapper.columns = self.source.reordered(names), names
        return wrapper


class ArraySource(Source):
    """Examples in arrays. Those that ``is_whole(position, name)`` marks go into every batch."""

    may_draw = False

    def __init__(
        self, x: Any, y: Any, is_whole: Callable[[int, str], bool], groups: Groups
    ) -> None:
        self._x, self._y = map_leaves(as_rows, x, "x"), map_leaves(as_rows, y, "y")
        arrays = leaves(self._x, "x") | leaves(self._y, "y")
        self._whole = {name for i, name in enumerate(arrays) if is_whole(i, name)}
        counts = {n: a.shape[:1] for n, a in arrays.items() if n not in self._whole}
        if len(set(counts.values())) != 1 or () in counts.values():
            seen = ", ".join(f"{name} has shape {arrays[name].shape}" for name in counts)
            raise DataError(f"Each array needs one row per example, but {seen or 'none is given'}.")
        self._length = next(iter(counts.values()))[0]
        self.name_columns(groups)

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


class _Reordered(Wrapper):
    """Permutes each batch, so that the table itself is never copied."""

    def __init__(self, source: Source, names: tuple[str, ...], groups: Groups) -> None:
        super().__init__(source)
        self.columns, self._orders = names, permutations(groups, names)

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        def permute(name: str, array: np.ndarray) -> np.ndarray:
            return array.take(self._orders[name], 1) if name in self._orders else array

        x, y = self.source.take(indices)
        return map_leaves(permute, x, "x"), y

    def reordered(self, names: tuple[str, ...]) -> Source:
        return self.source.reordered(names)
