"""What the report says about a set of runs. The template escapes all of it but the charts."""

import importlib.resources
import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
from markupsafe import Markup
from rich.filesize import decimal

from fedet.server import RoundRecord, SavedRun
from fedet.simulation.report import charts

_REASONS = 10

Value = Callable[[RoundRecord], float | None]


@dataclass(frozen=True)
class _Chart:
    caption: str
    svg: str


def render(named: Mapping[str, SavedRun]) -> str:
    """The page for runs by name. It has no script and loads nothing."""
    runs = list(named.values())
    metrics = _score_names(record.metrics for run in runs for record in run.history)
    headline = metrics[0] if metrics else "loss"
    if not any(_points(run, _score(headline)) for run in runs):
        headline = "training loss"
    settings = [_flatten(run.settings | {"version of": run.versions}) for run in runs]
    rows = {key: [each.get(key, "") for each in settings] for each in settings for key in each}
    text = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
    template = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return template.from_string(text).render(
        trusted=Markup,
        runs=[
            {"name": name, "style": charts.style(index), **_summary(run, headline)}
            for index, (name, run) in enumerate(named.items())
        ],
        headline=headline,
        sections=[
            ("Learning curves", list(_learning(runs, metrics)), "No round has been scored."),
            ("Cost", list(_cost(runs, headline)), "No round has been scored."),
            ("Spread across clients", list(_spread(runs)), "No run was given client_tests."),
            (
                "Labels per client",
                [_Chart(n, charts.labels(run.labels)) for n, run in named.items() if run.labels],
                "No client with class labels has trained.",
            ),
        ],
        failures=[(name, *row) for name, run in named.items() for row in _failures(run)],
        differing={key: row for key, row in rows.items() if len(set(row)) > 1},
        shared={key: row[0] for key, row in rows.items() if len(set(row)) == 1 and row[0]},
    )


def _summary(run: SavedRun, headline: str) -> dict[str, Any]:
    history, points = run.history, _points(run, _score(headline))
    # Only of a loss and an accuracy is it known which way is better.
    pick = {"accuracy": max, "loss": min, "training loss": min}.get(headline)
    best = pick(points, key=lambda point: point[1]) if pick and points else None
    return {
        "rounds": len(history),
        "last": f"{points[-1][1]:.4f}" if points else "",
        "best": f"{best[1]:.4f} (round {best[0]})" if best else "",
        "failures": sum(len(record.failures) for record in history),
        "up": decimal(sum(record.bytes_up for record in history)),
        "down": decimal(sum(record.bytes_down for record in history)),
        "time": f"{sum(record.seconds for record in history):,.1f} s",
    }


def _learning(runs: Sequence[SavedRun], metrics: list[str]) -> Iterator[_Chart]:
    values = [(name, _score(name)) for name in (*metrics, "loss", "training loss")]
    values.append(("ε spent", lambda record: record.epsilon))
    if any(record.failures for run in runs for record in run.history):
        values.append(("participants", lambda record: len(record.participants)))
    for name, value in values:
        if any(points := [_points(run, value) for run in runs]):
            yield _Chart(name, charts.curves(points, "Round"))


def _cost(runs: Sequence[SavedRun], headline: str) -> Iterator[_Chart]:
    costs: list[tuple[str, str, Value]] = [
        ("bytes uploaded", "B", lambda record: record.bytes_up),
        ("bytes in both directions", "B", lambda record: record.bytes_up + record.bytes_down),
        ("simulated time", "s", lambda record: record.simulated_seconds),
    ]
    for name, unit, cost in costs:
        points = [_against(run, _score(headline), cost) for run in runs]
        if any(points):
            svg = charts.curves(points, f"{name.capitalize()}, in total", unit=unit)
            yield _Chart(f"{headline} against {name}", svg)


def _spread(runs: Sequence[SavedRun]) -> Iterator[_Chart]:
    records = [record for run in runs for record in run.history if record.client_scores]
    if not records:
        return
    name = next(iter(_score_names(record.client_metrics for record in records)), "loss")
    by_round = [
        {r.round: scores for r in run.history if (scores := _client_scores(r, name))}
        for run in runs
    ]
    yield _Chart(f"{name}: median, and 80% of clients", charts.spread(by_round))
    last = [scores[max(scores)] if scores else [] for scores in by_round]
    yield _Chart(f"{name} of each client in the last round", charts.ranking(last))


def _failures(run: SavedRun) -> list[tuple[str, str, int]]:
    counts = Counter((f.stage, f.reason) for record in run.history for f in record.failures)
    rows: list[tuple[str, str, int]] = [(*key, n) for key, n in counts.most_common(_REASONS)]
    if others := counts.total() - sum(count for *_, count in rows):
        rows.append(("", "Other reasons", others))
    return rows


def _score_names(scores: Iterable[Mapping[str, float]]) -> list[str]:
    return sorted({name for each in scores for name in each}, key=lambda n: (n != "accuracy", n))


def _score(name: str) -> Value:
    return lambda r: ({"loss": r.loss, "training loss": r.train_loss} | r.metrics).get(name)


def _client_scores(record: RoundRecord, name: str) -> list[float]:
    scores = (each.get(name, math.nan) for each in record.client_scores.values())
    return list(filter(math.isfinite, scores))


def _points(run: SavedRun, value: Value) -> list[tuple[float, float]]:
    pairs = ((record.round, value(record)) for record in run.history)
    return [(number, y) for number, y in pairs if y is not None and math.isfinite(y)]


def _against(run: SavedRun, value: Value, cost: Value) -> list[tuple[float, float]]:
    costs = dict(_points(run, cost))
    totals = dict(zip(costs, itertools.accumulate(costs.values()), strict=True))
    return [(totals[number], y) for number, y in _points(run, value) if number in totals]


def _flatten(value: Any, name: str = "") -> dict[str, str]:
    """Nested settings as short texts, under names such as `config lr`."""
    if isinstance(value, list) and value and all(isinstance(item, dict) for item in value):
        value = value[0] if len(value) == 1 else dict(enumerate(value, start=1))
    if isinstance(value, dict):
        parts = (_flatten(item, f"{name} {key}".strip()) for key, item in value.items())
        return {key: text for part in parts for key, text in part.items()}
    if value is None or value == []:
        return {name: ""}
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return {name: text if len(text) <= 200 else f"{text[:200]}…"}
