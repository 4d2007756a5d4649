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
    devices: list[dict[str, Any]] = []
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
    online = {int(device["id"]) for device in devices if device["online"]}
    return {
        "address": hub.settings.address,
        "serving": is_served,
        "run": run and _about(run, is_served, online),
        "release": releases.current,
        "releases": [
            each.model_dump()
            | {"made_at": _time(each.made_at)}
            | {"scores": {k: v if math.isfinite(v) else None for k, v in each.scores.items()}}
            for each in releases.releases
        ],
        "devices": devices,
    }


def _about(run: Run, is_served: bool, online: set[int]) -> dict[str, Any]:
    progress, state, message = Progress.read_or_new(run.progress), "running", None
    if outcome := run.outcome:
        state, message = outcome.state, outcome.message
    elif not is_served:
        state = "paused"
    elif (ready := len(online.difference(progress.barred))) < progress.needs:
        message = f"It waits for devices: it needs {progress.needs}, and {ready} are online."
        if resting := len(online) - ready:
            message += f" Its limits on participation bar {resting} more."
    about = progress.model_dump(include={"round", "rounds", "summary"})
    return {"number": run.number, **about, "state": state, "message": message}


def _time(seconds: float) -> str | None:
    moment = datetime.datetime.fromtimestamp(seconds, datetime.UTC)
    return moment.isoformat(timespec="seconds") if seconds else None
