"""Notices a run in which every client fails for a reason that will not pass by itself."""

from collections.abc import Sequence

from fedet.aliases import Stage
from fedet.server.history import RoundRecord

# How the reasons begin for which a client may well succeed next time.
_PASSING = (
    "The device declines",
    "The device stopped",
    "The client dropped",
    "The SuperLink",
    "No reply",
)
_ROUNDS = 3


def all_failed(record: RoundRecord, stage: Stage) -> bool:
    """Whether no client got through `stage`, and each for a lasting reason."""
    reasons = [failure.reason for failure in record.failures if failure.stage == stage]
    succeeded = record.participants if stage == "train" else record.client_scores
    return bool(reasons) and not succeeded and not any(r.startswith(_PASSING) for r in reasons)


def is_hopeless(history: Sequence[RoundRecord]) -> bool:
    """Whether a run has begun with several rounds in which no client could train."""
    return len(history) == _ROUNDS and all(all_failed(record, "train") for record in history)
