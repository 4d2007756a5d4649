"""What `fedet fleet status` shows."""

import datetime
import math
from typing import Any

from fedet.fleet.devices import REPORTS, Reports, enrolled
from fedet.fleet.hub import Hub
from fedet.fleet.link import Link
from fedet.fleet.releases import Releases
from fedet.fleet.runs import Progress, Run


def status(hub: Hub) -> dict[str, Any]:
    """Values that JSON can hold. docs/deployment.md lists them."""
    is_served, run, releases = hub.is_served(), Run.latest(hub), Releases.of(hub)
    said = Reports.read_or_new(hub.folder / REPORTS).nodes
    found = (Reports.read_or_new(run.folder / REPORTS) if run else Reports()).nodes
    devices = []
    for name, node in sorted(enrolled(Link(hub)).items()):
        report = said[node.node_id]
        last = max(report, found[node.node_id], key=lambda each: each.problem_at)
        devices.append({
            "name": name,
            "id": str(node.node_id),
            "online": is_served and node.status == "online",
            "last_seen": _time(report.seen_at),
            "version": report.version,
            "release": report.release,
            "problem": last.problem,
            "problem_at": _time(last.problem_at),
        })  # fmt: skip
    return {
        "address": hub.settings.address,
        "serving": is_served,
        "run": run and _about(run, is_served),
        "release": releases.current,
        "releases": [
            each.model_dump()
            | {"made_at": _time(each.made_at)}
            | {"scores": {k: v if math.isfinite(v) else None for k, v in each.scores.items()}}
            for each in releases.releases
        ],
        "devices": devices,
    }


def _about(run: Run, is_served: bool) -> dict[str, Any]:
    going = {"state": "running" if is_served else "paused", "message": None}
    progress, outcome = Progress.read_or_new(run.progress), run.outcome
    about = progress.model_dump() | (outcome.model_dump() if outcome else going)
    return {"number": run.number} | {key: about[key] for key in about if key != "version"}


def _time(seconds: float) -> str | None:
    moment = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
    return moment.isoformat(timespec="seconds") if seconds else None
