"""Matching the names of columns, as people spell them."""

import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedet.errors import DataError

# The columns that make up each input, by the input's dotted name, such as `x` or `x.0`.
Groups = Mapping[str, tuple[str, ...]]

_MOST_LISTED = 50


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


def permutations(groups: Groups, names: Sequence[str]) -> dict[str, np.ndarray]:
    """For each input whose columns are not yet in the order of `names`, how to take them."""
    columns = [name for group in groups.values() for name in group]
    found = _matches(names, columns)
    rank = {found[name]: index for index, name in enumerate(names) if name in found}
    faults = {
        "lacks": [name for name in names if name not in found],
        "has the extra": [name for name in columns if name not in rank],
    }
    if told := [f"{verb} column(s) {listed(which)}" for verb, which in faults.items() if which]:
        raise DataError(
            f"The table {', and '.join(told)}. Columns are matched by name, so every table needs "
            "the same ones. Rename them, or choose them with fedet.data.table(data, x=[...])."
        )
    _refuse_repeats([n for each in (columns, names) for n, k in Counter(each).items() if k > 1])
    ranks = {key: [rank[name] for name in group] for key, group in groups.items()}
    runs = [sorted(each) for each in ranks.values()]
    if not all(part.isdigit() for key in groups for part in key.split(".")[1:]):
        runs.sort()  # The inputs in a dict go by their keys, in any order.
    if [index for run in runs for index in run] != list(range(len(names))):
        raise DataError(
            f"The table's inputs are made of the columns {dict(groups)!s:.300}, which does not fit "
            f"the order {listed(names)}. Give every table the same x=."
        )
    return {key: np.argsort(each) for key, each in ranks.items() if each != sorted(each)}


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
