"""The report's tables, as text. A figure of several seeds is their mean ± standard deviation."""

import json
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from fedet.report.groups import Group
from fedet.server import RoundRecord, SavedRun
from fedet.server.best import Goal
from fedet.server.results import client_rows

_REASONS = 10
_CLIENTS = 200
_NAMED = 3


class Table(NamedTuple):
    """The columns at the positions `texts` hold text, and the others numbers."""

    titles: Sequence[str]
    rows: Sequence[Sequence[object]]
    texts: Sequence[int] = (0,)
    note: str = ""


def summary(groups: Sequence[Group], goal: Goal) -> Table:
    rows = []
    for group in groups:
        runs = list(group.runs.values())
        histories = [run.history for run in runs]
        scored = [scores for run in runs if (scores := _scores(run, goal))]
        best = _spread([_best(scores.values(), goal) for scores in scored], ".4f")
        if len(runs) == 1 and scored:
            first = _first_at(runs[0], goal, _best(scored[0].values(), goal))
            best += f" (round {first[-1].round})"
        rows.append(
            [
                group.name,
                _spread([scores[max(scores)] for scores in scored], ".4f"),
                best,
                len(runs),
                _counts(list(map(len, histories))),
                _counts(_totals(histories, lambda record: len(record.failures))),
                _bytes(_totals(histories, lambda record: record.bytes_up)),
                _bytes(_totals(histories, lambda record: record.bytes_down)),
                _seconds(_totals(histories, lambda record: record.seconds)),
            ]
        )
    titles = ["Run", f"Last {goal.name}", "Best", "Seeds", "Rounds", "Failures"]
    note = "Figures are the mean ± the standard deviation over the seeds, and so are the bands."
    several = any(len(group.runs) > 1 for group in groups)
    return Table([*titles, "Uploaded", "Downloaded", "Time"], rows, note=note if several else "")


def to_target(groups: Sequence[Group], goal: Goal, target: float | None) -> Table:
    """What it took to reach `target`, or else the best score that every run has reached."""
    note = "The figures count up to the first round with that score, in the runs that reached it."
    if target is None:
        scored = [s.values() for g in groups for r in g.runs.values() if (s := _scores(r, goal))]
        if not scored:
            return Table([], [])
        target = (min if goal.higher else max)(_best(scores, goal) for scores in scored)
        note = "This is the best score that every run has reached. Choose another with --target."
    rows = []
    for group in groups:
        reached = [h for run in group.runs.values() if (h := _first_at(run, goal, target))]
        timed = [h for h in reached if any(record.simulated_seconds is not None for record in h)]
        rows.append(
            [
                group.name,
                f"{len(reached)} of {len(group.runs)}",
                _counts([history[-1].round for history in reached]),
                _bytes(_totals(reached, lambda record: record.bytes_up)),
                _bytes(_totals(reached, lambda record: record.bytes_down)),
                _seconds(_totals(timed, lambda record: record.simulated_seconds or 0)),
            ]
        )
    reach = f"Reached {goal.name} {'≥' if goal.higher else '≤'} {target:.6g}"
    titles = ["Run", reach, "Rounds", "Uploaded", "Downloaded", "Simulated time"]
    if not any(row[-1] for row in rows):  # Only a simulation with `speeds` has that time.
        titles, rows = titles[:-1], [row[:-1] for row in rows]
    return Table(titles, rows, note=note)


def clients(run: SavedRun) -> Table:
    """Each client's last scores. Of very many, those with the highest loss."""
    found, note = client_rows(run.history, run.names), ""
    if len(found) > _CLIENTS:
        order = "highest loss" if any("loss" in row for row in found) else "most failures"
        note = f"These are the {_CLIENTS} of {len(found):,} clients with the {order}."
        found.sort(key=lambda row: (row.get("loss", float("-inf")), row["failures"]), reverse=True)
        del found[_CLIENTS:]
    keys = list({key: None for row in found for key in row})
    rows = [[_cell(row.get(key)) for key in keys] for row in found]
    return Table(keys, rows, (1,) if run.names else (), note)


def failures(groups: Sequence[Group]) -> Table:
    rows: list[Sequence[object]] = []
    for group in groups:
        who: dict[tuple[str, str], Counter[str]] = {}
        for run in group.runs.values():
            for failure in (failure for record in run.history for failure in record.failures):
                name = run.names.get(failure.client, str(failure.client))
                who.setdefault((failure.stage, failure.reason), Counter())[name] += 1
        ranked = sorted(who.items(), key=lambda item: -item[1].total())
        for cause, names in ranked[:_REASONS]:
            shown = ", ".join(name for name, _ in names.most_common(_NAMED))
            more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
            rows.append((group.name, *cause, shown + more, names.total()))
        if others := sum(names.total() for _, names in ranked[_REASONS:]):
            rows.append((group.name, "", "Other reasons", "", others))
    return Table(["Run", "Stage", "Reason", "Clients", "Times"], rows, range(4))


def settings(groups: Sequence[Group]) -> tuple[Table, Table]:
    """What differs between the groups, and what does not."""
    columns = []
    for group in groups:
        each = [_flatten(_as_trained(run)) for run in group.runs.values()]
        keys = {key: None for one in each for key in one}
        column = {k: ", ".join(dict.fromkeys(one.get(k, "") for one in each)) for k in keys}
        columns.append(({"folders": ", ".join(group.runs)} if len(each) > 1 else {}) | column)
    rows = {key: [c.get(key, "") for c in columns] for column in columns for key in column}
    differing = [[key, *(v or "–" for v in row)] for key, row in rows.items() if len(set(row)) > 1]  # noqa: RUF001
    shared = [[key, row[0]] for key, row in rows.items() if len(set(row)) == 1 and row[0]]
    titles = ["What differs", *(group.name for group in groups)]
    return Table(titles, differing, range(len(titles))), Table([], shared, range(2))


def _as_trained(run: SavedRun) -> dict[str, Any]:
    """A run's settings, with the values that each key of its config took, in order."""
    settings: dict[str, Any] = run.settings | {"version of": run.versions}
    if configs := run.configs.values():
        settings["config"] = {}
    for key in {key: None for config in configs for key in config}:
        values = [value for value, _ in groupby(config.get(key) for config in configs)]
        settings["config"][key] = values[0] if len(values) == 1 else values
    return settings


def _scores(run: SavedRun, goal: Goal) -> dict[int, float]:
    return {r.round: score for r in run.history if (score := goal.of(r)) is not None}


def _best(scores: Iterable[float], goal: Goal) -> float:
    return max(scores) if goal.higher else min(scores)


def _first_at(run: SavedRun, goal: Goal, target: float) -> Sequence[RoundRecord]:
    """The rounds up to the first that is as good as `target`. None of them, if none is."""
    for count, record in enumerate(run.history, start=1):
        if (score := goal.of(record)) is not None and not goal.beats(target, score):
            return run.history[:count]
    return ()


def _totals(
    histories: Iterable[Sequence[RoundRecord]], value: Callable[[RoundRecord], float]
) -> list[float]:
    return [sum(map(value, history)) for history in histories]


def _spread(values: Sequence[float], spec: str, unit: str = "") -> str:
    if not values:
        return ""
    deviation = f" ± {statistics.stdev(values):{spec}}" if len(values) > 1 else ""
    return f"{statistics.mean(values):{spec}}{deviation}{unit}"


def _counts(values: Sequence[float]) -> str:
    return f"{values[0]:,}" if len(set(values)) == 1 else _spread(values, ",.1f")


def _seconds(values: Sequence[float]) -> str:
    return _spread(values, ",.1f", " s")


def _bytes(values: Sequence[float]) -> str:
    power = sum(max(values, default=0) >= 1000**n for n in range(2, 5))
    scaled = [value / 1000 ** (power + 1) for value in values]
    return _spread(scaled, ",.1f", f" {'kMGT'[power]}B")


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:,.0f}" if value.is_integer() and abs(value) > 1 else f"{value:.4f}"
    return "" if value is None else value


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
