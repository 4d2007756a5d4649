"""How the checkpoints of earlier versions become one of today's. Nothing else knows of those."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from fedet.accounting import Ledger, Release
from fedet.aliases import Tensors
from fedet.data.names import Names
from fedet.privacy.central import REPLACED
from fedet.server.history import RoundRecord

_WRAPPER = re.compile(r"^(DifferentialPrivacy\w+Clipping|(Adaptive)?CentralDP)(?= around )")


def upgrade_checkpoint(info: dict[str, Any], arrays: Tensors) -> bool:
    """Bring a checkpoint's `info` up to version 3. Returns whether it was older."""
    state, identity = info["state"], info["identity"]
    if "dp" in state:
        return False
    is_first = "journal" not in state
    if is_first:  # Version 1 held the history and the nodes' states itself, and no best model.
        info.setdefault("names", list(arrays))
        info.setdefault("shapes", {name: array.shape for name, array in arrays.items()})
        state |= {"round": len(state["history"]), "keep_best": None, "best": None}
        state |= {"algorithm": None, "training": None, "columns": None}
    # Until version 3, a DP wrapper was saved as one more layer of the strategy.
    identity["strategy"], wrappers = _WRAPPER.subn("DP", identity["strategy"])
    outer = state["strategy"][0]
    accountant = outer.pop("accountant", None)
    state["releases"] = _releases(accountant, is_first)
    ledger = Ledger()
    for release in state["releases"]:
        ledger = ledger.plus(release)
    state["dp"] = None
    if wrappers:
        counted = (
            accountant if accountant is None or "releases" in accountant else ledger.state_dict()
        )
        state["dp"] = {
            "ledger": counted,
            "clipping_norm": outer["attributes"].pop("clipping_norm", None),
        }
    identity["privacy accounting"] = accountant and "on"
    state["table_names"] = Names(tuple(state.pop("columns") or ())).to_json()
    state["algorithm"] = state["algorithm"] and state["algorithm"] | {"missed": {}}
    state["run"] = ""  # What its devices have kept of it has no run's name.
    return True


def first_history(state: Mapping[str, Any], delta: float | None) -> list[RoundRecord]:
    """The rounds of a version 1 checkpoint. Its ε was too small for a sample of fixed size."""
    history = [RoundRecord.from_dict(fields) for fields in state["history"]]
    releases, ledger, reported = list(state["releases"]), Ledger(), 0.0
    for index, record in enumerate(history if releases and delta else ()):
        has_paid = (record.epsilon or 0) > reported
        for _ in range(len(releases) if record is history[-1] else min(has_paid, len(releases))):
            ledger = ledger.plus(releases.pop(0))
        reported = record.epsilon or reported
        history[index] = dataclasses.replace(record, epsilon=ledger.epsilon(delta or 0))
    return history


def _releases(accountant: Mapping[str, Any] | None, is_first: bool) -> list[Release]:
    """The rounds in the state of Flower's `RdpAccountant`, in order."""
    releases = []
    for entry in (accountant or {}).get("compositions", ()):
        event = entry["event"]
        is_sample = is_first and event["sample_size"] < event["population_size"]
        releases += [Release(event["noise_multiplier"] / (REPLACED if is_sample else 1))] * entry[
            "count"
        ]
    return releases
