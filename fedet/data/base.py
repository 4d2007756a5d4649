"""The interface of all data, a length and rows by index, and its plainest forms."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Collection
from typing import Any

import numpy as np

from fedet.data.arrays import leaves, map_leaves
from fedet.data.names import Groups, Names, listed, permutations
from fedet.errors import DataError


class Source(ABC):
    """Examples that can be read a batch at a time.

    Attributes:
        names: What its table calls its columns, targets and classes. Empty for plain arrays.
        groups: The columns that make up each array, in a source that reads a table itself.
        may_draw: Whether reading runs a user's code, which may draw random numbers.
    """

    names: Names = Names()
    may_draw: bool = True
    groups: Groups

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the columns that become ``x``, in order, or None if the data has none."""
        return self.names.columns or None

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

    def arranged(self, names: Names) -> "Source":
        """The work of `arrange`. ``names`` is what the result's `names` will be."""
        return _Arranged(self, names)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        batch = self.take(np.array([range(len(self))[index]]))
        return map_leaves(lambda _, array: array[0], batch, "")


class Wrapper(Source):
    """A source that passes on all that a subclass does not override, its `names` too."""

    def __init__(self, source: Source) -> None:
        self.source, self.names, self.may_draw = source, source.names, source.may_draw

    def __len__(self) -> int:
        return len(self.source)

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        return self.source.take(indices)

    def may_read_ahead(self) -> bool:
        return not self.may_draw and self.source.may_read_ahead()

    def targets(self, indices: np.ndarray) -> Any:
        return self.source.targets(indices)

    def arranged(self, names: Names) -> Source:
        wrapper = copy.copy(self)
        wrapper.source, wrapper.names = self.source.arranged(names), names
        return wrapper


class ArraySource(Source):
    """Examples in arrays. Those whose names are in ``whole`` go into every batch."""

    may_draw = False

    def __init__(self, x: Any, y: Any, groups: Groups, whole: Collection[str] = ()) -> None:
        self._x, self._y, self._whole = x, y, whole
        arrays = leaves(x, "x") | leaves(y, "y")
        counts = {n: a.shape[:1] for n, a in arrays.items() if n not in self._whole}
        if len(set(counts.values())) != 1 or () in counts.values():
            seen = ", ".join(f"{name} has shape {arrays[name].shape}" for name in counts)
            raise DataError(f"Each array needs one row per example, but {seen or 'none is given'}.")
        self._length = next(iter(counts.values()))[0]
        self.groups, self.names = groups, Names.of(groups) if groups else self.names

    def __len__(self) -> int:
        return self._length

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        return self._rows(self._x, "x", indices), self._rows(self._y, "y", indices)

    def targets(self, indices: np.ndarray) -> Any:
        return self._rows(self._y, "y", indices)

    def _rows(self, tree: Any, letter: str, indices: np.ndarray) -> Any:
        def rows(name: str, array: Any) -> np.ndarray:
            if name in self._whole:
                return array
            # take is the faster, but would first copy all of an array that has another layout.
            flags = getattr(array, "flags", None)  # Sparse rows have none.
            is_plain = flags is not None and flags.c_contiguous and flags.aligned
            return array.take(indices, 0) if is_plain else array[indices]

        return map_leaves(rows, tree, letter)


class _Arranged(Wrapper):
    """Permutes and renumbers each batch, so that the table itself is never copied."""

    def __init__(self, source: Source, names: Names) -> None:
        super().__init__(source)
        self.names, self._orders = names | source.names, permutations(source.groups, names)
        self._numbers = source.names.numbering(names.classes)

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        x, y = self.source.take(indices)
        return map_leaves(self._permuted, x, "x"), self._arranged_targets(y)

    def targets(self, indices: np.ndarray) -> Any:
        return self._arranged_targets(self.source.targets(indices))

    def arranged(self, names: Names) -> Source:
        return self.source.arranged(names | self.names)

    def _permuted(self, name: str, array: np.ndarray) -> np.ndarray:
        return array.take(self._orders[name], 1) if name in self._orders else array

    def _arranged_targets(self, y: Any) -> Any:
        return map_leaves(self._numbered if self._numbers else self._permuted, y, "y")

    def _numbered(self, _: str, values: np.ndarray) -> np.ndarray:
        cells = values.ravel().tolist()
        # A negative number that is no class marks a row with no label, as in PyTorch's losses.
        if unknown := [cell for cell in cells if cell not in self._numbers and not cell < 0]:
            raise DataError(
                f"The column {self.names.targets[0]!r} has {unknown[0]!r}, which is not one of the "
                f"classes {listed(self.names.classes)}."
            )
        return np.array([self._numbers.get(cell, cell) for cell in cells]).reshape(values.shape)
