"""The devices of a fleet: letting them in, shutting them out, and what is known of each."""

import contextlib
import re
import sqlite3
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

from fedet.errors import ConfigError
from fedet.fleet import flower, keys
from fedet.fleet.hub import Hub
from fedet.fleet.link import Link
from fedet.fleet.runs import Run
from fedet.node.joining import Invite, new_key
from fedet.node.records import Record

REPORTS = "devices.json"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}")
_OWNER = flower.constant.NOOP_FLWR_AID


class Report(BaseModel):
    """What a device has said. `problem` is why it last declined or failed."""

    seen_at: float = 0.0
    version: str | None = None
    release: int | None = None
    problem: str | None = None
    problem_at: float = 0.0

    def complain(self, reason: str) -> None:
        self.problem, self.problem_at = reason[:500], time.time()


class Reports(Record):
    nodes: defaultdict[int, Annotated[Report, Field(default_factory=Report)]] = defaultdict(Report)


def enrolled(link: Link) -> dict[str, flower.NodeInfo]:
    """By name. One that `flwr supernode register` added may have only its id."""
    nodes = link.state.get_node_info(statuses=["registered", "online", "offline"])
    return {node.name or str(node.node_id): node for node in nodes}


def add(hub: Hub, names: Sequence[str], out: Path, public_key: bytes | None) -> None:
    """Write an invite for each name and let its key in. It does so for all, or for none."""
    if public_key is not None and len(names) > 1:
        raise ConfigError("--public-key is the key of one device. Give one name.")
    if odd := [name for name in names if not _NAME.fullmatch(name)]:
        raise ConfigError(
            f"{odd[0]!r:.80} cannot be a device's name. Use up to 64 of A-Z, a-z, 0-9 and ._-, "
            "with a letter or a digit first."
        )
    link, authority = Link(hub), hub.authority.read_text()
    with hub.lock("devices"):
        counts = Counter(name.lower() for name in [*names, *enrolled(link)])
        if taken := [name for name in names if counts[name.lower()] > 1]:
            raise ConfigError(
                f"The name {taken[0]} is taken, or comes twice. To give a device a new key, "
                "revoke it first."
            )
        _refuse_return_during_limits(hub, link, names)
        private = {name: None if public_key is not None else new_key() for name in names}
        lines = {n: keys.public_line(k.encode()) if k else public_key for n, k in private.items()}
        public = {
            n: flower.public_key_to_bytes(keys.read_public(k or b"")) for n, k in lines.items()
        }
        if public_key and is_known(link, public[names[0]]):
            raise ConfigError(
                "That key is in use, or was revoked. Delete it on the device, and make a new one."
            )
        for name, key in private.items():
            invite = Invite(name=name, address=hub.settings.address, ca=authority, key=key)
            invite.write(out / f"{name}.invite")
        with link.state.session():
            for name, pem in public.items():
                link.state.create_node(
                    _OWNER, flower.constant.NOOP_ACCOUNT_NAME, pem, 30, name=name
                )
    _flush(hub)


def revoke(hub: Hub, names: Sequence[str]) -> None:
    link = Link(hub)
    with hub.lock("devices"):
        nodes = enrolled(link)
        if unknown := [name for name in names if name not in nodes]:
            raise ConfigError(f"The fleet has no device {unknown[0]!r:.80}. `status` lists them.")
        for name in set(names):
            link.state.delete_node(_OWNER, nodes[name].node_id)
    _flush(hub)


def _refuse_return_during_limits(hub: Hub, link: Link, names: Sequence[str]) -> None:
    """A device that came back under a new id could take part more often than ε allows for."""
    run = Run.latest(hub)
    if run is None or run.outcome or not run.training.has_limits:
        return
    former = {str(row["name"]).lower() for row in link.state.query("SELECT name FROM node")}
    if again := [name for name in names if name.lower() in former]:
        raise ConfigError(
            f"{again[0]} was revoked, and run {run.number} limits how often each device takes "
            "part. It would count as a new one, so add it again when that run has ended."
        )


def is_known(link: Link, public_key: bytes) -> bool:
    """Whether a key was ever let in."""
    return bool(link.state.query("SELECT 1 FROM node WHERE public_key = :key", {"key": public_key}))


def _flush(hub: Hub) -> None:
    """Flower's commits do not wait for the disk, so a power cut could undo a revocation."""
    with contextlib.closing(sqlite3.connect(hub.database, timeout=30)) as database:
        database.execute("PRAGMA wal_checkpoint(FULL)")
