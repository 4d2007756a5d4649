"""Finds the runs that repeat one experiment with other seeds."""

import re
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from fedet.server import SavedRun

_NO_EFFECT = ("seed", "engine", "workers")
_DRAWN = ("speeds", "dropout_rates")

_Facts = dict[Hashable, object]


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
    initial weights, the split and each client's speed. The others must agree in those too.
    """

    def repeats(names: Iterable[str], *, drawn: bool) -> list[list[str]]:
        facts = {name: _facts(name, named[name], drawn=drawn) for name in names}
        return [
            alike
            for alike in _agreeing(facts)
            if len(alike) == len({str(named[name].settings.get("seed")) for name in alike}) > 1
        ]

    found = repeats(named, drawn=False)
    taken = {name for names in found for name in names}
    found += repeats((name for name in named if name not in taken), drawn=True)
    members = {name: tuple(names) for names in found for name in names}
    groups = []
    for names in dict.fromkeys(members.get(name, (name,)) for name in named):
        title, *others = {_stem(name, named[name]) for name in names}
        if others or not title or len(names) == 1:
            title = ", ".join(names) if len(names) <= 3 else f"{names[0]} … {names[-1]}"
        groups.append(Group(title, {name: named[name] for name in names}))
    return groups


def _agreeing(facts: Mapping[str, _Facts]) -> list[list[str]]:
    """Sets of runs in which no two contradict each other. A run that is behind has fewer facts."""
    sets: list[tuple[list[str], _Facts]] = []
    for name, own in facts.items():
        for names, known in sets:
            if all(known.get(key, value) == value for key, value in own.items()):
                names.append(name)
                known.update(own)
                break
        else:
            sets.append(([name], dict(own)))
    return [names for names, _ in sets]


def _stem(name: str, run: SavedRun) -> str:
    """A run's name without its seed, as in `fedavg-seed3`, `fedavg_s03` or `fedavg/3`."""
    seed = re.escape(str(run.settings.get("seed")))
    pattern = rf"(?i)[-_/ ]?(?:seed[-_= ]?|(?<![a-z])s|(?<![\d.]))0*{seed}(?!\.?\d)"
    found = list(re.finditer(pattern, name))
    if not found:
        return name
    part = next((each for each in found if "seed" in each[0].lower()), found[-1])
    return (name[: part.start()] + name[part.end() :]).strip("-_/ ")


def _facts(name: str, run: SavedRun, *, drawn: bool) -> _Facts:
    """What a run was trained with. Unless `drawn`, its name stands for what a seed may draw."""
    settings = {key: value for key, value in run.settings.items() if key not in _NO_EFFECT}
    settings["config"] = _unseeded(settings.get("config"))
    facts: _Facts = {"settings": settings}
    facts |= {("config", number): _unseeded(config) for number, config in run.configs.items()}
    if drawn:
        return facts | {("labels", client): counts for client, counts in run.labels.items()}
    settings |= {key: "each" for key in _DRAWN if isinstance(settings.get(key), list)}
    settings.pop("program", None)
    return facts | {"name": _stem(name, run)}


def _unseeded(config: object) -> object:
    return config | {"seed": None} if isinstance(config, dict) else config
