"""Setting a run up, and carrying it out in a process of its own."""

import dataclasses
import json
import logging
import os
import re
import shutil
import threading
import traceback
from pathlib import Path
from typing import Any

import numpy as np
from flwr.app import Context, RecordDict
from flwr.serverapp import strategy as strategies
from sqlalchemy.exc import OperationalError

import fedet
from fedet import algorithms
from fedet.errors import ConfigError, FedetError
from fedet.fleet import flower, releases
from fedet.fleet.devices import REPORTS, Reports, enrolled
from fedet.fleet.hub import Hub
from fedet.fleet.link import Link
from fedet.fleet.runs import TRAINING, Progress, Run, Training
from fedet.metrics import BUILT_IN as METRICS
from fedet.node import apps
from fedet.runtime import bindings
from fedet.server.app import FedetServerApp
from fedet.server.options import Options
from fedet.server.plan import Plan
from fedet.server.refusals import check_turns
from fedet.server.results import NamedState
from fedet.storage import write_atomic

_NAMED = {
    name.lower(): kind
    for name, kind in (vars(strategies) | vars(algorithms)).items()
    if name.startswith("Fed") or name in ("Bulyan", "Krum", "MultiKrum", *algorithms.BUILT_IN)
    if "Xgb" not in name
}


def submit(hub: Hub, training: Training, path: Path | None, test: Path | None, fresh: bool) -> Run:
    """Check a run and leave it for `serve`, with its own copy of the program and the test data."""
    if training.app:
        program = _own_app(training).plan.program.source
    elif path is None:
        raise ConfigError("Name the program to train, as a .pte file, or an --app.")
    else:
        program = fedet.load(path)
    if path and fedet.load(path).digest != program.digest:
        raise ConfigError(f"The app {training.app} trains another program than {path}.")
    with hub.lock("change"):
        if (last := Run.latest(hub)) and last.outcome is None:
            raise ConfigError(
                f"Run {last.number} is still going. Follow it with `fedet fleet watch`, or end it "
                "with `fedet fleet stop`."
            )
        known = releases.Releases.of(hub)
        taken = [last.number if last else 0, *(release.run for release in known.releases)]
        run, served = Run(hub, max(taken) + 1), known.served
        if served and served.program == program.digest and not fresh:
            training.start = served.run
        shutil.rmtree(run.folder, ignore_errors=True)  # A command that failed may have left it.
        program.save(run.program)
        if test is not None:
            run.examples(test)
            (shutil.copytree if test.is_dir() else shutil.copyfile)(test.expanduser(), run.test)
            os.sync()
        plan = _server(run, training, link := Link(hub)).plan
        try:
            check_turns(plan, len(enrolled(link)))
        except ConfigError as error:
            run.log.write_text(f"The run will wait until more devices are added. {error}\n")
        training.has_limits = bool(plan.dp and plan.dp.limits)
        needs = max(plan.options.min_clients, plan.dp.fewest_online if plan.dp else 1)
        Progress(rounds=plan.rounds, needs=needs).write(run.progress)
        training.write(run.folder / TRAINING)
    return run


def _server(run: Run, training: Training, link: Link) -> FedetServerApp:
    reports = Reports.read_or_new(run.folder / REPORTS)
    own = _own_app(training).plan.options if training.app else Options(**_arguments(training))

    def note(record: fedet.RoundRecord) -> object:
        for failure in record.failures:
            reports.nodes[failure.client].complain(failure.reason)
        reports.write(run.folder / REPORTS)
        done, dp = record.round - (not record.updated), server.plan.dp
        progress = Progress(round=done, rounds=plan.rounds, summary=str(record))
        if done < plan.rounds:
            progress.needs = dp.fewest_online if dp else 1
        if dp and dp.limits:
            ids = (node.node_id for node in enrolled(link).values())
            progress.barred = [node for node in ids if not dp.may_ask(node)]
        progress.write(run.progress)
        return own.on_round and own.on_round(record)

    options = dataclasses.replace(
        own, run_dir=run.folder, resume=True, deliver=False, on_round=note
    )
    if own.quorum is None and not isinstance(own.strategy, algorithms.FedBuff):  # It has a buffer.
        options.quorum = 0.5
    plan = Plan(run.program, options)
    if run.test.exists():
        options.test = run.examples(run.test)
    if own.initial is None and training.start:
        # All of `initial` travels in each round, so leave out what the program already holds.
        start = releases.model_of(Run(run.hub, training.start))
        changed = {
            name: array
            for name, array in start.arrays.items()
            if name in plan.schema.shared or not np.array_equal(array, plan.program.initial[name])
        }
        options.initial = NamedState(changed, start.names)
    server = FedetServerApp(Plan(run.program, options))
    return server


def _own_app(training: Training) -> FedetServerApp:
    app = apps.imported(training.app or "")
    if not isinstance(app, FedetServerApp):
        raise ConfigError(
            f"{training.app} is a {type(app).__name__}. --app takes what fedet.server_app returns."
        )
    return app


def _arguments(training: Training) -> dict[str, Any]:
    arguments = dict(training.options)
    arguments["secagg"] = fedet.SecAgg() if training.secagg else None
    names = [name for text in arguments.get("metrics", ()) for name in text.split(",")]
    if unknown := set(names) - METRICS.keys():
        raise ConfigError(f"--metric is {min(unknown)!r:.80}, but must be one of {list(METRICS)}.")
    arguments["metrics"] = {name: METRICS[name] for name in names}
    for text in training.algorithms:
        name, _, settings = text.strip().partition(" ")
        if name.lower() not in _NAMED:
            raise ConfigError(f"--algorithm is {name!r:.80}, but must be one of {sorted(_NAMED)}.")
        built = apps.read_settings(f"--algorithm {name}", settings, _NAMED[name.lower()])
        role = "algorithm" if isinstance(built, algorithms.Algorithm) else "strategy"
        if role in arguments:
            raise ConfigError(f"{training.algorithms} do not go together: a run has one {role}.")
        arguments[role] = built
    if arguments["rounds"] is None:
        arguments["rounds"] = 10 if arguments.get("algorithm", algorithms.Algorithm).trains else 1
    if dp := training.central_dp:
        known = {"strategy": arguments.get("strategy")}
        if re.search("(?i)target.epsilon", dp):
            known["rounds"] = arguments["rounds"]
        arguments["strategy"] = apps.read_settings("--central-dp", dp, fedet.central_dp, **known)
    return arguments


def _report_findings(run: Run) -> None:
    """End a run that trains nothing, and so has no release."""
    text = json.dumps(fedet.load_run(run.folder).server_state, default=np.ndarray.tolist)
    write_atomic(run.findings, text.encode())
    with run.hub.lock("change"):
        run.end("finished", f"It found {text:.1000}{'...' * (len(text) > 1000)}, in {run.findings}")


def carry_out(run: Run) -> None:
    """The whole life of a run's process."""

    def exit_with_the_server() -> None:
        os.read(0, 1)
        os._exit(1)

    threading.Thread(target=exit_with_the_server, daemon=True).start()
    log = logging.getLogger("flwr")
    log.handlers = [logging.StreamHandler()]  # With no colours.
    log.addFilter(lambda line: line.levelno > logging.INFO or "/flwr/" not in line.pathname)
    log.setLevel(logging.INFO)
    bindings.prefer_lean()
    try:
        training = run.training
        os.chdir(training.folder if training.app else run.folder)
        grid = (link := Link(run.hub)).start_run("training")
        context = Context(grid.run.run_id, 1, {}, RecordDict(), {})
        (server := _server(run, training, link))(grid, context)
        if server.plan.trains:
            releases.conclude(run, server.plan)
        else:
            _report_findings(run)
    except flower.RunNotRunningException:
        with run.hub.lock("change"):
            run.end("stopped", "Its Flower run was stopped.")
    except OperationalError:
        raise  # The database was busy. The server starts this process again.
    except Exception as error:
        if not isinstance(error, FedetError):
            traceback.print_exc()
        with run.hub.lock("change"):
            run.end("failed", str(error) if isinstance(error, FedetError) else repr(error))
