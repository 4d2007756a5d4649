"""What a device holds for each program, and the removal of what is retired."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from fedet.device.folder import Device
from fedet.device.state import KINDS
from fedet.errors import ConfigError, FedetError, StateError

_SHORTEST_PREFIX = 4


@dataclass(frozen=True)
class HeldProgram:
    """All that a device keeps for one program.

    Attributes:
        digest: The program's digest.
        sizes: The bytes of each thing kept: `installed`, `cached`, and the kinds of state.
        last_used: When the newest of its files was written or used, in seconds since 1970.
        kept_because: Why it is not retired: it is the `latest`, `installed` or `pinned`.
    """

    digest: str
    sizes: dict[str, int]
    last_used: float
    kept_because: tuple[str, ...]


@dataclass(frozen=True)
class HeldBase:
    """A file of frozen weights, which programs share.

    Attributes:
        digest: The base's digest.
        kind: `installed`, `cached`, or `partial` while it is on its way to the cache.
        size: The bytes that are here.
        programs: The digests of the programs that need it.
    """

    digest: str
    kind: str
    size: int
    programs: tuple[str, ...]


def held_bases(device: Device) -> list[HeldBase]:
    """The installed bases, and then those in the cache."""
    store, held = device.programs, []
    users = store.base_users() if any(folder.bases.digests() for folder in store.folders) else {}
    for name, bases in (("installed", store.installed.bases), ("cached", store.cached.bases)):
        for base in sorted(bases.digests()):
            kind = name if bases.whole(base).exists() else "partial"
            held.append(HeldBase(base, kind, bases.size(base), tuple(users.get(base, ()))))
    return held


def bases_only_of(device: Device, programs: Collection[HeldProgram]) -> list[HeldBase]:
    """The bases in the cache that `prune` would remove with `programs`."""
    digests = {program.digest for program in programs}
    cached = (base for base in held_bases(device) if base.kind != "installed")
    return [base for base in cached if digests.issuperset(base.programs)]


def held_programs(device: Device) -> list[HeldProgram]:
    """Each program that has a file or state on the device, from the most recently used."""
    try:
        list(device.folder.iterdir())
    except OSError as error:
        raise ConfigError(
            f"Cannot read {device.folder}: {error.strerror}. Name the device's folder, and run "
            "this as a user who may read it."
        ) from error
    programs, pinned = device.programs, device.limits.programs or ()
    files: dict[str, dict[str, list[Path]]] = {}
    for name, folder in (("installed", programs.installed), ("cached", programs.cached)):
        for digest in folder.digests():
            files.setdefault(digest, {})[name] = folder.paths(digest)
    for key in device.state.stored():
        digest, _, name = key.partition(".")
        files.setdefault(digest, {})[name] = [device.state.path(key)]
    latest = None
    with contextlib.suppress(FedetError):  # Only `retired` needs to know, and it checks.
        latest = device.state.latest()
    in_use = next((r.program for r in reversed(device.rounds.read()) if r.program), None)
    held = []
    for digest, parts in files.items():
        sizes, last_used = dict.fromkeys(parts, 0), 0.0
        for name, path in ((name, path) for name, paths in parts.items() for path in paths):
            with contextlib.suppress(OSError):  # A node may remove it meanwhile.
                status = path.stat()
                sizes[name] += status.st_size
                last_used = max(last_used, status.st_mtime)
        reasons = {
            "latest": digest in (latest, in_use),  # That of the served model, or of the last round.
            "installed": "installed" in parts,
            "pinned": digest in pinned,
        }
        kept_because = tuple(reason for reason, holds in reasons.items() if holds)
        held.append(HeldProgram(digest, sizes, last_used, kept_because))
    return sorted(held, key=lambda program: (-program.last_used, program.digest))


def retired(device: Device, prefixes: Collection[str] = ()) -> list[HeldProgram]:
    """The programs that are not latest, installed or pinned. `prefixes` chooses among them."""
    held = held_programs(device)
    try:
        device.state.latest()
    except FedetError as error:
        raise StateError(
            f"It is not clear which program is in use, so none is retired. {error}"
        ) from error
    if not prefixes:
        return [program for program in held if not program.kept_because]
    chosen = {_named(held, prefix).digest for prefix in prefixes}
    return [program for program in held if program.digest in chosen]


def prune(device: Device, programs: Collection[HeldProgram]) -> list[HeldProgram]:
    """Remove the state and cached files of `programs`, and return those removed.

    One that a round has used since it was listed stays. A cached base goes with its last program.
    """
    removed = [program for program in retired(device) if program in programs]
    for program in removed:
        try:
            device.programs.evict(program.digest)
            device.state.remove(program.digest, KINDS)
        except OSError as error:
            raise StateError(
                f"Cannot remove {error.filename}: {error.strerror}. Run this as the node's user."
            ) from error
    return removed


def _named(held: list[HeldProgram], prefix: str) -> HeldProgram:
    prefix = prefix.strip().lower()
    found = [program for program in held if program.digest.startswith(prefix)]
    if len(prefix) < _SHORTEST_PREFIX or len(found) != 1:
        raise ConfigError(
            f"{prefix!r:.80} must be the first {_SHORTEST_PREFIX} or more digits of exactly one "
            "program's digest. `fedet device status` lists them."
        )
    if found[0].kept_because:
        raise ConfigError(
            f"The program {found[0].digest[:12]} is not retired: it is "
            f"{' and '.join(found[0].kept_because)}."
        )
    return found[0]
