"""A reply's `fedet` record: what the client says of itself beside its metrics."""

import re
from dataclasses import dataclass, field, fields
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict

from fedet.wire.config import PROGRAM_KEY
from fedet.wire.flower import filled

RECORD = "fedet"
# Raised when clients come to understand more of a request. The first release sends none.
PROTOCOL = 2
# The first protocol in which a client reads packed requests.
PACKING = 2

_MAX_TEXT = 300


@dataclass(kw_only=True)
class Details:
    """The record's fields. Flower's own strategies never look at them.

    Attributes:
        program: The digest of the client's program.
        protocol: Which keys of a request the client understands.
        personal: The names that it keeps to itself.
        stop_reason: Why it cut its training short.
        algorithm: The name of the algorithm that it ran.
        columns: The columns of its table, in the order in which it read them.
        undefined: A line for each metric that has no value on its data.
        unread: The config's keys that nothing on the client reads.
        epsilon: All that its ledger holds, if it has record-level or local DP.
        steps, skipped, stopped_early: As in `FitResult`.
    """

    program: str
    protocol: int = PROTOCOL
    personal: list[str] = field(default_factory=list)
    stop_reason: str = ""
    algorithm: str = ""
    columns: list[str] = field(default_factory=list)
    undefined: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    epsilon: float | None = None
    steps: int | None = None
    skipped: int | None = None
    stopped_early: bool | None = None

    def write(self, reply: RecordDict) -> None:
        values = {name: value for name, value in vars(self).items() if value not in (None, "", [])}
        values = {PROGRAM_KEY: values.pop("program"), **values}
        is_plain = {str, int, float, bool}.issuperset(map(type, values.values()))
        reply[RECORD] = filled(ConfigRecord(), values) if is_plain else ConfigRecord(values)

    @classmethod
    def read(cls, reply: RecordDict) -> "Details | None":
        """None for a client that is not fedet's. A field of the wrong type is left out."""
        record: Any = reply.get(RECORD)
        if not isinstance(record, ConfigRecord) or PROGRAM_KEY not in record:
            return None
        details = cls(program=str(record[PROGRAM_KEY]), protocol=1)
        for name in (each.name for each in fields(cls) if each.name in record):
            value, usual = record[name], getattr(details, name)
            kind = float if name == "epsilon" else int if usual is None else type(usual)
            if isinstance(value, kind) and name != "program":
                setattr(details, name, list(map(str, value)) if isinstance(value, list) else value)
        if details.epsilon is not None and not details.epsilon >= 0:
            details.epsilon = None
        details.stop_reason = details.stop_reason[:_MAX_TEXT]
        details.undefined = [line[:_MAX_TEXT] for line in details.undefined]
        return details


def announce(reply: RecordDict) -> None:
    """Give the protocol in a reply that has no details, such as the first step of SecAgg+."""
    if RECORD not in reply:
        reply[RECORD] = ConfigRecord({"protocol": PROTOCOL})


def with_protocol(reason: str) -> str:
    """An error has no records, so it gives the protocol at the end of its reason."""
    return f"{reason} (fedet protocol {PROTOCOL})"


def protocol_of(reply: Message) -> int:
    """The protocol that a reply's sender speaks, or 0 if it does not say."""
    if reply.has_error():
        found = re.search(r"\(fedet protocol (\d{1,9})\)$", reply.error.reason or "")
        return int(found[1]) if found else 0
    protocol = reply.content.get(RECORD, ConfigRecord()).get("protocol")
    return protocol if isinstance(protocol, int) else 0
