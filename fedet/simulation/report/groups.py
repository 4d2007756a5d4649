"""Finds the runs that repeat one experiment with other seeds."""

import json
import re
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from fedet.server import SavedRun

_NO_EFFECT = ("seed", "engine", "workers")
_DRAWN = ("speeds", "dropout_rates")


class Group(NamedTuple):
    """Runs by their own names, under a name for them all."""

    name: str
    runs: dict[str, SavedRun]


def separately(named: Mapping[str, SavedRun]) -> list[Group]:
    return [Group(name, {name: run}) for name, run in named.items()]


def by_seed(named: Mapping[str, SavedRun]) -> list[Group]:
    """Group the runs, in the order given.

    The settings say nothing of the data, so the names come first: `iid-0` goes with `iid-1`, and
    not with `skewed-1`. Such runs may also differ in what a script draws from its seed: the
    initial weights and each client's speed. The others are grouped by their settings alone.
    """

    def repeats(names: Iterable[str], key: Callable[[str], Hashable]) -> list[list[str]]:
        alike: dict[Hashable, list[str]] = {}
        for name in names:
            alike.setdefault(key(name), []).append(name)
        seeds = ({str(named[n].settings.get("seed")) for n in each} for each in alike.values())
        return [g for g, s in zip(alike.values(), seeds, strict=True) if len(g) == len(s) > 1]

    found = repeats(named, lambda n: (_stem(n, named[n]), _settings(named[n], drawn=False)))
    taken = {name for names in found for name in names}
    found += repeats(
        (n for n in named if n not in taken), lambda n: _settings(named[n], drawn=True)
    )
    members = {name: tuple(names) for names in found for name in names}
    groups = []
    for names in dict.fromkeys(members.get(name, (name,)) for name in named):
        title, *others = {_stem(name, named[name]) for name in names}
        if others or not title or len(names) == 1:
            title = ", ".join(names) if len(names) <= 3 else f"{names[0]} … {names[-1]}"
        groups.append(Group(title, {name: named[name] for name in names}))
    return groups


def _stem(name: str, run: SavedRun) -> str:
    """A run's name without its seed, as in `fedavg-seed3`, `fedavg_s03` or `fedavg/3`."""
    seed = re.escape(str(run.settings.get("seed")))
    pattern = rf"(?i)[-_/ ]?(?:seed[-_= ]?|(?<![a-z])s|(?<![\d.]))0*{seed}(?!\.?\d)"
    found = list(re.finditer(pattern, name))
    if not found:
        return name
    part = next((each for each in found if "seed" in each[0].lower()), found[-1])
    return (name[: part.start()] + name[part.end() :]).strip("-_/ ")


def _settings(run: SavedRun, *, drawn: bool) -> str:
    settings = {key: value for key, value in run.settings.items() if key not in _NO_EFFECT}
    if isinstance(config := settings.get("config"), dict):
        settings["config"] = {key: value for key, value in config.items() if key != "seed"}
    if not drawn:
        settings |= {key: "each" for key in _DRAWN if isinstance(settings.get(key), list)}
        settings.pop("program", None)
    return json.dumps(settings, sort_keys=True)
