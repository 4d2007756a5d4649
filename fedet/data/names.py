"""The names of a table's columns, targets and classes, matched as people spell them."""

import json
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from fedet.errors import DataError

# The columns that make up each array, by its dotted name, such as `x`, `x.0` or `y`.
Groups = Mapping[str, tuple[str, ...]]

LABEL_NAMES = ("label", "labels", "target", "y")
"""These all mean "the target"."""
_MOST_LISTED = 50
_SAME_ONES = {
    "column": "Rename them, or choose them with fedet.data.table(data, x=[...]).",
    "target": "Rename them, or choose them with fedet.data.table(data, y=...).",
}


@dataclass(frozen=True)
class Names:
    """What a table calls the numbers that a model reads and predicts. An empty field is unknown.

    Attributes:
        columns: The columns of the input, in the order in which they become `x`.
        targets: Those that become `y`.
        classes: The values of the target, in the order of their numbers.
        places: Where `x` or `y` is several arrays, each column with the array that it is in.
        encoding: A digest of what the table's transformers do.
    """

    columns: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    classes: tuple[str | float, ...] = ()
    places: tuple[tuple[str, str], ...] = ()
    encoding: str = ""

    @classmethod
    def of(cls, groups: Groups, classes: Iterable[Any] = (), encoding: str = "") -> "Names":
        """The names of arrays that are made of `groups`."""
        x, y = sides = [_side(groups, letter) for letter in "xy"]
        places = [(n, key) for side in sides if len(side) > 1 for key in side for n in side[key]]
        known = tuple(
            each if isinstance(each, str | int | float) else str(each) for each in classes
        )
        return cls(_flat(x), _flat(y), known, tuple(sorted(places)), encoding)

    def __bool__(self) -> bool:
        return bool(self.columns or self.targets or self.classes or self.places or self.encoding)

    def __or__(self, other: "Names") -> "Names":
        """These names, and those of `other` where these are unknown."""
        return replace(other, **{field: value for field, value in vars(self).items() if value})

    def arranged(self, wanted: "Names") -> "Names":
        """The names that a table with these has, once it is arranged to `wanted`.

        Raises:
            DataError: It cannot be. The message names the difference.
        """
        if self == wanted or not (self and wanted):
            return self
        spelt = _paired("column", self.columns, wanted.columns)
        spelt |= _paired("target", self.targets, wanted.targets)
        places = sorted((spelt.get(name, name), key) for name, key in self.places)
        agreed = {name for name, _ in wanted.places}
        if moved := {pair for pair in places if pair[0] in agreed} - {*wanted.places}:
            name, key = min(moved)
            raise DataError(
                f"The table has the column {name!r} in {key}, but it belongs in "
                f"{dict(wanted.places)[name]}. Give every table the same x= and y=."
            )
        if self.encoding and wanted.encoding not in ("", self.encoding):
            raise DataError(
                "The table's transformer gives other numbers for the same cells than the one that "
                "the model goes with. Fit one transformer, and give each site a copy."
            )
        classes = wanted.classes if self.numbering(wanted.classes) else self.classes
        columns = self.columns and (wanted.columns or self.columns)
        targets = self.targets and (wanted.targets or self.targets)
        return Names(columns, targets, classes, tuple(places), self.encoding)

    def numbering(self, classes: Sequence[Any]) -> dict[Any, int]:
        """The position in `classes` of each value that a table with these names gives as `y`."""
        position = {name: number for number, name in enumerate(classes)}
        if not (classes and self.classes):
            # A table that lists no classes gives its cells, which only numbers can be.
            are_cells = len(self.targets) == 1 and not any(isinstance(c, str) for c in classes)
            return position if are_cells else {}
        found = _matches(self.classes, classes)
        if unknown := [name for name in self.classes if name not in found]:
            raise DataError(
                f"The table has the class(es) {listed(unknown)}, but the model's classes are "
                f"{listed(classes)}. Classes are matched by name, so rename or drop them."
            )
        return {number: position[found[name]] for number, name in enumerate(self.classes)}

    def to_json(self) -> str:
        """Text that `from_json` reads."""
        return json.dumps({field: value for field, value in asdict(self).items() if value})

    @classmethod
    def from_json(cls, text: str | bytes) -> "Names":
        """The names in the text of `to_json`, or a `DataError`."""
        try:
            fields = json.loads(text)
            x, y = (tuple(map(str, fields.get(key, ()))) for key in ("columns", "targets"))
            places = tuple((str(name), str(key)) for name, key in fields.get("places", ()))
            known = cls.of({}, fields.get("classes", ()), str(fields.get("encoding", "")))
        except (AttributeError, RecursionError, TypeError, ValueError) as error:
            raise DataError("This is not the JSON of a table's names.") from error
        return replace(known, columns=x, targets=y, places=places)


def folded(name: Any) -> str:
    """A name without its letter case and surrounding blanks."""
    return unicodedata.normalize("NFC", str(name)).strip().casefold()


def find_columns(wanted: Sequence[Any], columns: Sequence[Any]) -> dict[Any, Any]:
    """The one column that each of `wanted` means."""
    found = _matches(wanted, columns)
    if missing := [name for name in wanted if name not in found]:
        raise DataError(f"There is no column {listed(missing)}; the columns are {listed(columns)}.")
    counts = Counter(columns)
    _refuse_repeats([name for name in found.values() if counts[name] > 1])
    return found


def permutations(groups: Groups, names: Names) -> dict[str, np.ndarray]:
    """For each array whose columns are not yet in the order of `names`, how to take them."""
    orders: dict[str, np.ndarray] = {}
    for letter, kind, wanted in (("x", "column", names.columns), ("y", "target", names.targets)):
        side, position = _side(groups, letter), {name: i for i, name in enumerate(wanted)}
        if not (spelt := _paired(kind, _flat(side), wanted)) or _flat(side) == wanted:
            continue
        ranks = {key: [position[spelt[name]] for name in group] for key, group in side.items()}
        runs = [sorted(each) for each in ranks.values()]
        if not all(part.isdigit() for key in side for part in key.split(".")[1:]):
            runs.sort()  # The arrays in a dict go by their keys, in any order.
        if [index for run in runs for index in run] != list(range(len(wanted))):
            raise DataError(
                f"The table's {letter} is made of the columns {side!s:.300}, which does not fit "
                f"the order {listed(wanted)}. Give every table the same {letter}=."
            )
        orders |= {key: np.argsort(each) for key, each in ranks.items() if each != sorted(each)}
    return orders


def _side(groups: Groups, letter: str) -> dict[str, tuple[str, ...]]:
    return {key: group for key, group in groups.items() if key[0] == letter and group}


def _flat(groups: Groups) -> tuple[str, ...]:
    return tuple(name for group in groups.values() for name in group)


def _paired(kind: str, own: tuple[str, ...], wanted: tuple[str, ...]) -> dict[str, str]:
    """The one of `wanted` that each of `own` is. Empty if there is nothing to match."""
    if not (own and wanted) or own == wanted:
        return {}
    both = own + wanted
    if kind == "target" and len(both) == 2 and all(folded(n) in LABEL_NAMES for n in both):
        return {own[0]: wanted[0]}
    found = _matches(own, wanted)
    matched = set(found.values())
    faults = {
        "lacks": [name for name in wanted if name not in matched],
        "has the extra": [name for name in own if name not in found],
    }
    if told := [f"{verb} {kind}(s) {listed(which)}" for verb, which in faults.items() if which]:
        raise DataError(
            f"The table {', and '.join(told)}. They are matched by name, so every table needs "
            f"the same ones. {_SAME_ONES[kind]}"
        )
    _refuse_repeats([n for each in (own, wanted) for n, k in Counter(each).items() if k > 1])
    return found


def _matches(wanted: Sequence[Any], columns: Sequence[Any]) -> dict[Any, Any]:
    """Equal names, and then those of the rest that only one other resembles."""
    exact = set(wanted) & set(columns)
    found = {name: name for name in exact}
    alike: dict[str, tuple[set[Any], set[Any]]] = defaultdict(lambda: (set(), set()))
    for side, names in enumerate((wanted, columns)):
        for name in set(names) - exact:
            alike[folded(name)][side].add(name)
    for ours, theirs in alike.values():
        if len(ours) == len(theirs) == 1:
            found[ours.pop()] = theirs.pop()
    return found


def _refuse_repeats(repeated: Sequence[Any]) -> None:
    if repeated:
        raise DataError(
            f"More than one column is called {listed(repeated)}, so they cannot be matched by "
            "name. Rename or drop one."
        )


def listed(names: Iterable[Any]) -> str:
    shown = [f"{name!r:.80}" for name in dict.fromkeys(names)]
    more = f" and {len(shown) - _MOST_LISTED} more" if len(shown) > _MOST_LISTED else ""
    return ", ".join(shown[:_MOST_LISTED]) + more
