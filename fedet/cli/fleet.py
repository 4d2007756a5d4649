"""``fedet fleet``."""

import json
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from fedet.cli.common import given, inert, print_table
from fedet.errors import ConfigError, FedetError

if TYPE_CHECKING:
    from fedet.fleet.hub import Hub
    from fedet.fleet.runs import Run

fleet_app = typer.Typer(no_args_is_help=True, help="Set up a fleet of devices, and train on it.")

Folder = Annotated[Path, Argument(metavar="HUB", help="The fleet's folder.", show_default=False)]
Names = Annotated[list[str], Argument(help="The devices' names.", show_default=False)]
_PATIENCE = 10  # Seconds for a server that was started just before the command.


@fleet_app.command()
def init(
    folder: Folder,
    host: Annotated[str, Option(help="The DNS name or IP address that devices connect to.")],
    port: Annotated[int, Option(min=1, max=65535, help="The port for devices.")] = 8443,
    listen: Annotated[
        str | None, Option(help="The address to bind. By default all, unless the host is loopback.")
    ] = None,
) -> None:
    """Make a fleet's folder, with its certificate authority and settings."""
    from fedet.fleet.hub import Hub

    hub = Hub.create(folder.expanduser(), host, port, listen)
    print(f"Made a fleet for {hub.settings.address} in {folder}. Keep that folder private.")


@fleet_app.command()
def serve(
    folder: Folder,
    systemd: Annotated[
        bool, Option("--systemd", help="Write a systemd unit that does so, and exit.")
    ] = False,
) -> None:
    """Serve the devices, carry out the run, and give each device the current release."""
    hub = _hub(folder)
    if systemd:
        from fedet.node.systemd import install

        arguments = ["fleet", "serve", str(hub.folder)]
        print(install(arguments, hub.folder, ["ca.key", "fleet.toml"]))
    else:
        from fedet.fleet import serving

        serving.serve(hub)


@fleet_app.command()
def add(
    folder: Folder,
    names: Names,
    out: Annotated[Path, Option(help="The folder for the invites.")] = Path("invites"),
    public_key: Annotated[
        typer.FileBinaryRead | None, Option(help="The .pub file of a key made on the device.")
    ] = None,
) -> None:
    """Let devices in, and write an invite for each."""
    from fedet.fleet import devices

    devices.add(
        _hub(folder), names, out.expanduser(), public_key.read(4096) if public_key else None
    )
    where = out / f"{names[0] if len(names) == 1 else 'NAME'}.invite"
    print(f"Added {len(names)} device(s). On each, run: fedet node --join {where} --device DIR ...")


@fleet_app.command()
def key(device: Annotated[Path, Argument(help="The device's folder.")]) -> None:
    """On a device: make a key that never leaves it, and print the public half for `add`."""
    from fedet.fleet.keys import public_line
    from fedet.node import joining

    print(public_line(joining.make_key(device.expanduser())).decode())


@fleet_app.command()
def revoke(folder: Folder, names: Names) -> None:
    """Shut devices out, at once. Their names are then free."""
    from fedet.fleet import devices

    devices.revoke(_hub(folder), names)
    print(f"Revoked {', '.join(names)}.")


@fleet_app.command()
def train(
    context: typer.Context,
    folder: Folder,
    program: Annotated[Path | None, Argument(help="A .pte file.", show_default=False)] = None,
    rounds: Annotated[int | None, Option(min=1, help="By default 10, or 1 for statistics.")] = None,
    config: Annotated[
        list[str] | None, Option(help="The round config, as in 'lr=0.1'. May be repeated.")
    ] = None,
    test: Annotated[
        Path | None, Option(exists=True, help="Examples that score each round, and the release.")
    ] = None,
    evaluate_clients: Annotated[
        bool, Option("--evaluate-clients", help="Have the devices score each round too.")
    ] = False,
    metric: Annotated[
        list[str] | None, Option(help="One of fedet.metrics, such as auc. May be repeated.")
    ] = None,
    evaluate_every: Annotated[int, Option(min=1, help="Score every Nth round, and the last.")] = 1,
    weighting: Annotated[
        str, Option(help="Weigh updates by 'examples', or 'uniform'.")
    ] = "examples",
    keep_best: Annotated[
        str | None, Option(help="Release the best round by this score, not the last.")
    ] = None,
    algorithm: Annotated[
        list[str] | None, Option(help="As in scaffold, fedbuff, statistics, or 'fedadam eta=0.01'.")
    ] = None,
    personal: Annotated[
        list[str] | None, Option(help="A pattern for tensors that stay on the devices.")
    ] = None,
    compression: Annotated[str | None, Option(help="int8, topk or topk:FRACTION.")] = None,
    secagg: Annotated[bool, Option("--secagg", help="Aggregate through SecAgg+.")] = False,
    central_dp: Annotated[
        str | None,
        Option(
            help="As in 'clients-per-round=100 max-participations=2 min-separation=50 "
            "clipping-norm=1 target-epsilon=2'."
        ),
    ] = None,
    quorum: Annotated[
        str | None,
        Option(
            help="The replies that a round needs: a count, or a share such as 1.0.",
            show_default="0.5",
        ),
    ] = None,
    min_clients: Annotated[int, Option(min=1, help="How many devices to wait for.")] = 1,
    timeout: Annotated[float, Option(help="The seconds that a device has for a reply.")] = 3600,
    seed: Annotated[int, Option(help="Decides the sampling and the shuffling.")] = 0,
    app: Annotated[
        str | None, Option(metavar="MODULE:NAME", help="A fedet.server_app of your own.")
    ] = None,
    fresh: Annotated[
        bool, Option("--fresh", help="Start from the program's weights, not the release's.")
    ] = False,
) -> None:
    """Train on the fleet, and release the result. The run goes on if this command is stopped."""
    from fedet.fleet import training
    from fedet.fleet.runs import Training
    from fedet.node.apps import read_pairs
    from fedet.runtime import bindings

    bindings.prefer_lean()
    hub = _hub(folder)
    if app and (flags := given(context).keys() - {"folder", "program", "test", "app", "fresh"}):
        raise ConfigError(f"An --app sets its own --{min(flags).replace('_', '-')}.")
    options = {
        "rounds": rounds, "config": read_pairs("--config", " ".join(config or ())),
        "evaluate_clients": evaluate_clients, "keep_best": keep_best, "personal": personal or [],
        "compression": compression, "min_clients": min_clients, "timeout": timeout, "seed": seed,
        "evaluate_every": evaluate_every, "weighting": weighting, "metrics": metric or [],
        **read_pairs("--quorum", f"quorum={quorum}" if quorum else ""),
    }  # fmt: skip
    plan = Training(
        options=options, algorithms=algorithm or [], central_dp=central_dp, secagg=secagg, app=app,
        folder=Path.cwd(),
    )  # fmt: skip
    deadline = time.monotonic() + _PATIENCE
    while not hub.is_served():
        if time.monotonic() > deadline:
            raise ConfigError(f"Nothing serves the fleet. Start `fedet fleet serve {folder}`.")
        time.sleep(0.1)
    run = training.submit(hub, plan, program, test, fresh)
    print(f"Run {run.number} starts from {'the current release' if plan.start else 'the program'}.")
    _follow(run)


@fleet_app.command(hidden=True)
def work(folder: Folder, number: int) -> None:
    """Carry out a run. `serve` starts this."""
    from fedet.fleet import training
    from fedet.fleet.runs import Run

    training.carry_out(Run(_hub(folder), number))


@fleet_app.command()
def watch(folder: Folder) -> None:
    """Follow the latest run to its end, and exit as `train` would."""
    _follow(_latest(folder))


@fleet_app.command()
def stop(folder: Folder) -> None:
    """End the run, with no release."""
    run = _latest(folder)
    with run.hub.lock("change"):
        if run.outcome:
            raise ConfigError(f"No run is going. Run {run.number} has ended.")
        run.end("stopped", "`fedet fleet stop` ended it.")
    print(f"Stopped run {run.number}.")


@fleet_app.command()
def release(
    folder: Folder,
    number: Annotated[int | None, Argument(help="An earlier release.", show_default=False)] = None,
    run: Annotated[int | None, Option(help="Release this run's model, whatever it scores.")] = None,
) -> None:
    """Choose the model that the devices serve."""
    from fedet.fleet import releases
    from fedet.fleet.runs import Run

    hub = _hub(folder)
    with hub.lock("change"):
        if number is not None and run is None:
            releases.Releases.of(hub).serve(hub, number)
        elif run is None or number is not None or Run(hub, run).outcome is None:
            raise ConfigError("Give the number of a release, or with --run that of an ended run.")
        else:
            number = releases.release(Run(hub, run), releases.model_of(Run(hub, run)).scores)
    print(f"Release {number} is current.", flush=True)
    _await_delivery(hub)


@fleet_app.command()
def status(
    folder: Folder,
    as_json: Annotated[bool, Option("--json", help="Print JSON, for scripts.")] = False,
) -> None:
    """Show the run, the releases and each device."""
    from fedet.fleet.status import status

    found = status(_hub(folder))
    if as_json:
        print(json.dumps(found, indent=2))
        return
    print(f"The fleet at {found['address']} is {'' if found['serving'] else 'not '}being served.")
    if run := found["run"]:
        line = "Run {number}, {state}, has done {round} of {rounds} rounds.".format(**run)
        print(inert(f"{line} {run['message'] or run['summary'] or ''}"))
    for each in found["releases"]:
        scores = (
            f"{name} {score:.4g}" for name, score in each["scores"].items() if score is not None
        )
        mark = " (current)" if each["number"] == found["release"] else ""
        each |= {"release": f"{each['number']}{mark}", "scores": ", ".join(scores)}
        each["program"] = each["program"][:12]
        each["epsilon"] = each["epsilon"] and f"{each['epsilon']:.4g}"
    _print_table(found["releases"], "release", "run", "program", "made_at", "scores", "epsilon")
    for each in found["devices"]:
        each["online"] = "yes" if each["online"] else "no"
        each["last_problem"] = each["problem"] and "{problem_at} {problem}".format(**each)
    columns = "name", "online", "last_seen", "version", "release", "last_problem"
    _print_table(found["devices"], *columns)


def _hub(folder: Path) -> "Hub":
    from fedet.fleet.hub import Hub

    return Hub(folder)


def _latest(folder: Path) -> "Run":
    from fedet.fleet.runs import Run

    if (run := Run.latest(_hub(folder))) is None:
        raise ConfigError("The fleet has had no run. Start one with `fedet fleet train`.")
    return run


def _follow(run: "Run") -> None:
    was_served, outcome = True, None
    try:
        with run.log.open("a+", errors="replace") as log:
            log.seek(0)
            while outcome is None:
                time.sleep(0.2)
                outcome, is_served = run.outcome, run.hub.is_served()
                print(inert(log.read()), end="", flush=True)
                if was_served and not is_served and outcome is None:
                    print("The server is down. The run goes on when it is back.", flush=True)
                was_served = is_served
    except KeyboardInterrupt:
        print(f"\nRun {run.number} goes on. See `fedet fleet watch` and `stop`.", file=sys.stderr)
        raise typer.Exit(130) from None
    line = inert(f"Run {run.number} {outcome.state}. {outcome.message}")
    if outcome.state != "finished":
        raise FedetError(line)
    print(line, flush=True)
    if not run.findings.exists():
        _await_delivery(run.hub)


def _await_delivery(hub: "Hub") -> None:
    """Give the devices that are online a moment, so that the next command finds the model."""
    from fedet.fleet.status import status

    deadline = time.monotonic() + 2 * _PATIENCE
    while True:
        found = status(hub)
        lacking = [each for each in found["devices"] if each["release"] != found["release"]]
        if not any(each["online"] for each in lacking) or time.monotonic() > deadline:
            break
        time.sleep(0.3)
    total, rest = len(found["devices"]), " The others get it when they can." * bool(lacking)
    print(f"{total - len(lacking)} of {total} devices serve release {found['release']}.{rest}")


def _print_table(rows: list[dict[str, Any]], *keys: str) -> None:
    header = [key.replace("_", " ").upper() for key in keys]
    print_table(header, ([row[key] for key in keys] for row in rows))
