"""What the report says about a set of runs. The template escapes all of it but the charts."""

import importlib.resources
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup

from fedet.errors import ConfigError
from fedet.report import charts, tables
from fedet.report.groups import Group, by_seed, separately
from fedet.server import RoundRecord, SavedRun
from fedet.server.best import Goal, scores_of

Value = Callable[[RoundRecord], float | None]


class _Chart(NamedTuple):
    caption: str
    svg: str


def render(
    named: Mapping[str, SavedRun],
    *,
    score: str | None = None,
    target: float | None = None,
    separate: bool = False,
) -> str:
    """The page for runs by name. It has no script and loads nothing.

    Args:
        named: The runs.
        score: What to compare them by, written as for `keep_best`.
        target: The value of that score up to which to count the rounds, bytes and time.
        separate: Do not group the runs that differ only in seed.
    """
    if target is not None and not math.isfinite(target):
        raise ConfigError(f"--target is {target}, but must be a finite number.")
    groups = separately(named) if separate else by_seed(named)
    metrics = _score_names(record.metrics for run in named.values() for record in run.history)
    goal = _goal(list(named.values()), metrics, score)
    differing, shared = tables.settings(groups)
    text = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.from_string(text).render(
        trusted=Markup,
        groups=groups,
        style=charts.style,
        summary=tables.summary(groups, goal),
        to_target=tables.to_target(groups, goal, target),
        sections=[
            ("Learning curves", list(_learning(groups, metrics)), "No round has been scored."),
            ("Cost", list(_cost(groups, goal)), "No round has been scored."),
            ("Spread across clients", list(_spread(groups, goal)), "No client has scored a model."),
            ("Labels per client", list(_labels(groups)), "No simulated client has class labels."),
        ],
        clients={name: tables.clients(run) for name, run in named.items() if run.history},
        failures=tables.failures(groups),
        differing=differing,
        shared=shared,
    )


def _goal(runs: Sequence[SavedRun], metrics: Sequence[str], score: str | None) -> Goal:
    """The score that was asked for, or the runs' `keep_best`, or the first of known direction."""
    present = {name for run in runs for record in run.history for name in scores_of(record)}
    if score is not None:
        if (goal := Goal.parse("--score", score)).name not in present and present:
            raise ConfigError(
                f"--score is {score!r:.80}, but the runs have only {sorted(present)}."
            )
        return goal
    kept = [Goal.parse("keep_best", k) for run in runs if (k := run.settings.get("keep_best"))]
    usual = filter(None, map(Goal.usual, [*metrics, "loss"]))
    goals = (goal for goal in (*kept, *usual) if goal.name in present)
    return next(goals, Goal("train_loss", higher=False))


def _learning(groups: Sequence[Group], metrics: list[str]) -> Iterator[_Chart]:
    values: list[tuple[str, Value]] = [(name, Goal(name, True).of) for name in (*metrics, "loss")]
    values.append(("training loss", lambda record: record.train_loss))
    values.append(("ε spent", lambda record: record.epsilon))
    values.append(("largest ε of a round's clients", _largest_client_epsilon))
    if any(record.failures for group in groups for record in _records(group)):
        values.append(("participants", lambda record: len(record.participants)))
    for name, value in values:
        if any(curves := [_curve(group, value) for group in groups]):
            yield _Chart(name, charts.curves(curves, "Round"))


def _largest_client_epsilon(record: RoundRecord) -> float | None:
    largest = max(record.client_epsilons.values(), default=math.inf)
    return largest if math.isfinite(largest) else None


def _cost(groups: Sequence[Group], goal: Goal) -> Iterator[_Chart]:
    costs: list[tuple[str, str, Value]] = [
        ("bytes uploaded", "B", lambda record: record.bytes_up),
        ("bytes in both directions", "B", lambda record: record.bytes_up + record.bytes_down),
        ("simulated time", "s", lambda record: record.simulated_seconds),
    ]
    for name, unit, cost in costs:
        if any(curves := [_curve(group, goal.of, cost) for group in groups]):
            svg = charts.curves(curves, f"{name.capitalize()}, in total", unit=unit)
            yield _Chart(f"{goal.name} against {name}", svg)


def _spread(groups: Sequence[Group], goal: Goal) -> Iterator[_Chart]:
    """The clients of a group's seeds are taken together."""
    records = [record for group in groups for record in _records(group) if record.client_scores]
    if not records:
        return
    names = [*_score_names(record.client_metrics for record in records), "loss"]
    name = wanted if (wanted := goal.name.removeprefix("client_")) in names else names[0]
    curves, last = [], []
    for group in groups:
        runs = [
            {r.round: scores for r in run.history if (scores := _client_scores(r, name))}
            for run in group.runs.values()
        ]
        pooled = {n: list(itertools.chain(*each)) for n, each in _shared_rounds(runs).items()}
        curves.append([(n, *np.percentile(scores, (50, 10, 90))) for n, scores in pooled.items()])
        last.append([score for run in runs if run for score in run[max(run)]])
    yield _Chart(f"{name}: median, and 80% of clients", charts.curves(curves, "Round"))
    yield _Chart(f"{name} of each client in the last round", charts.ranking(last))


def _labels(groups: Sequence[Group]) -> Iterator[_Chart]:
    for group in groups:
        name, run = next(iter(group.runs.items()))
        if run.labels:
            yield _Chart(name, charts.labels(run.labels))


def _curve(group: Group, value: Value, cost: Value | None = None) -> charts.Curve:
    """The seeds' mean and its band in each round, against the round or the mean cost so far."""
    runs = []
    for run in group.runs.values():
        values = _by_round(run, value)
        places: Mapping[int, float] = {number: number for number in values}
        if cost is not None:
            costs = _by_round(run, cost)
            places = dict(zip(costs, itertools.accumulate(costs.values()), strict=True))
        runs.append({n: (places[n], y) for n, y in values.items() if n in places})
    if not (points := np.array(list(_shared_rounds(runs).values()))).size:
        return []
    x, y = points.mean(axis=1).T
    deviation = points[..., 1].std(axis=1, ddof=1) if points.shape[1] > 1 else 0
    return list(zip(x, y, y - deviation, y + deviation, strict=True))


def _shared_rounds(
    runs: Sequence[Mapping[int, Sequence[float]]],
) -> dict[int, list[Sequence[float]]]:
    """The rounds that all the runs have. With others, a mean would jump where a run ends."""
    begun = [run for run in runs if run]
    rounds = (n for n in (begun[0] if begun else ()) if all(n in run for run in begun))
    return {number: [run[number] for run in begun] for number in rounds}


def _by_round(run: SavedRun, value: Value) -> dict[int, float]:
    pairs = ((record.round, value(record)) for record in run.history)
    return {number: y for number, y in pairs if y is not None and math.isfinite(y)}


def _records(group: Group) -> Iterator[RoundRecord]:
    return (record for run in group.runs.values() for record in run.history)


def _score_names(scores: Iterable[Mapping[str, float]]) -> list[str]:
    return sorted({name for each in scores for name in each}, key=lambda n: (n != "accuracy", n))


def _client_scores(record: RoundRecord, name: str) -> list[float]:
    scores = (each.get(name, math.nan) for each in record.client_scores.values())
    return list(filter(math.isfinite, scores))
