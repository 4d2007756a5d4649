"""``fedet device status`` and ``fedet device prune``."""

import dataclasses
import json
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

import fedet
from fedet.cli.common import print_table
from fedet.errors import ConfigError

if TYPE_CHECKING:
    from fedet.device.inventory import HeldBase, HeldProgram
    from fedet.device.rounds import LoggedRound

device_app = typer.Typer(no_args_is_help=True, help="Look after a device's folder.")

Folder = Annotated[Path | None, typer.Argument(help="The device's folder.", show_default=False)]
FolderOption = Annotated[
    Path | None, typer.Option("--device", help="The same, as `fedet doctor` takes it.")
]

_LOSSES = {
    "personal": "personal tensors ({}), which exist nowhere else",
    "algorithm": "the algorithm's state ({}), which exists nowhere else",
    "residual": "updates that compression has not sent yet ({})",
    "global": "the last global model ({}), which a server can send again",
    "cached": "the cached program ({}), which a server can send again",
}


@device_app.command()
def status(
    folder: Folder = None,
    device: FolderOption = None,
    rounds: Annotated[int, typer.Option(min=0, help="How many of the last rounds to show.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show what a device holds, the privacy that it has spent, and its last rounds."""
    from fedet.device.inventory import held_bases, held_programs

    target = _device(folder, device)
    held, logged = held_programs(target), target.rounds.read()
    bases, last = held_bases(target), logged[-rounds:] if rounds else []
    limits, releases = target.limits, len(target.ledger.read())
    if as_json:
        privacy = {
            "epsilon": target.epsilon if math.isfinite(target.epsilon) else None,
            "delta": limits.delta,
            "max_epsilon": limits.max_epsilon,
            "require_dp": limits.requires_dp,
            "releases": releases,
        }
        found = {"folder": str(target.folder), "programs": held, "bases": bases, "rounds": last}
        print(json.dumps(found | {"privacy": privacy}, default=dataclasses.asdict, indent=2))
        return
    print(f"{target.folder} holds {_total(held, bases)}.")
    if releases or limits.requires_dp:
        cap = "" if limits.max_epsilon is None else f" of {limits.max_epsilon:g}"
        print(
            f"It has spent epsilon {target.epsilon:.4g}{cap} at delta {limits.delta:g}, in "
            f"{releases:,} noised step(s) and update(s). "
            + ("DP is required." if limits.requires_dp else "Work without DP is not counted.")
        )
    print_table(("PROGRAM", "STATUS", "LAST USED", "HOLDS"), map(_program_row, held))
    print_table(("BASE", "STATUS", "SIZE", "NEEDED BY"), map(_base_row, bases))
    print_table(
        ("TIME", "PROGRAM", "ROUND", "STAGE", "EXAMPLES", "LOSS", "STEPS", "SECONDS", "OUTCOME"),
        map(_round_row, last),
    )
    if not logged:
        print("\nNo round is logged yet.")


@device_app.command()
def prune(
    folder: Folder = None,
    device: FolderOption = None,
    program: Annotated[
        list[str] | None,
        typer.Option(help="Only the program whose digest begins so. May be repeated."),
    ] = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove without asking.")] = False,
) -> None:
    """Remove the state of retired programs: those not latest, installed or pinned.

    It lists what would be lost, and removes nothing unless you agree or pass --yes.
    """
    from fedet.device import inventory

    target = _device(folder, device)
    if not (retired := inventory.retired(target, program or ())):
        print(f"{target.folder} holds no retired program.")
        return
    for each in retired:
        print(f"{each.digest[:12]}, last used {_moment(each.last_used)}, would lose:")
        for name, loss in _LOSSES.items():
            if name in each.sizes:
                print(f"  {loss.format(decimal(each.sizes[name]))}")
    bases = inventory.bases_only_of(target, retired)
    for base in bases:
        print(
            f"The base {base.digest[:12]} ({decimal(base.size)}) would go too, since no other "
            "program needs it. A server can send it again."
        )
    question = f"\nRemove {_total(retired, bases)} for good?"
    if yes or (sys.stdin.isatty() and typer.confirm(question)):
        removed, left = inventory.prune(target, retired), target.programs.cached.bases.digests()
        print(f"\nRemoved {_total(removed, [base for base in bases if base.digest not in left])}.")
    else:
        print("\nNothing was removed. To remove them, add --yes.")


def _device(folder: Path | None, option: Path | None) -> "fedet.Device":
    given = [path for path in (folder, option) if path is not None]
    if len(given) != 1:
        raise ConfigError("Name the device's folder once, as in: fedet device status FOLDER")
    return fedet.Device(given[0])


def _program_row(program: "HeldProgram") -> list[str]:
    holds = ", ".join(f"{name} {decimal(size)}" for name, size in program.sizes.items())
    standing = ", ".join(program.kept_because) or "retired"
    return [program.digest[:12], standing, _moment(program.last_used), holds]


def _base_row(base: "HeldBase") -> list[str]:
    users = ", ".join(digest[:12] for digest in base.programs)
    return [base.digest[:12], base.kind, decimal(base.size), users or "nothing"]


def _round_row(entry: "LoggedRound") -> list[object]:
    loss, seconds = (None if n is None else f"{n:.4g}" for n in (entry.loss, entry.seconds))
    return [
        _moment(entry.time), entry.program and entry.program[:12], entry.server_round, entry.stage,
        entry.examples, loss, entry.steps, seconds,
        f"{entry.outcome}: {entry.reason}" if entry.reason else entry.outcome,
    ]  # fmt: skip


def _total(programs: Sequence["HeldProgram"], bases: Sequence["HeldBase"]) -> str:
    size = sum(sum(program.sizes.values()) for program in programs)
    size += sum(base.size for base in bases)
    return f"{len(programs)} program(s) in {decimal(size)}"


def _moment(seconds: float) -> str:
    try:
        return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))
    except (OverflowError, OSError, ValueError):
        return "-"
