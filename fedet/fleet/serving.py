"""`fedet fleet serve`: the public port, and beside it the run and the delivery of releases."""

import asyncio.sslproto
import contextlib
import logging
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import filelock
import uvicorn

from fedet.errors import ConfigError
from fedet.fleet.delivery import Delivery
from fedet.fleet.devices import REPORTS, Reports
from fedet.fleet.hub import Hub
from fedet.fleet.link import Link
from fedet.fleet.port import Port
from fedet.fleet.runs import Progress, Run
from fedet.node.apps import allow_open_files

_log = logging.getLogger("flwr")
_MOST_CRASHES = 3
_DAY = 24 * 3600


def serve(hub: Hub) -> None:
    """Returns when the process is told to stop."""
    with contextlib.ExitStack() as stack:
        try:
            with hub.lock("probe"):
                stack.enter_context(hub.lock("serve").acquire(blocking=False))
        except filelock.Timeout:
            raise ConfigError(f"Another `fedet fleet serve` is serving {hub.folder}.") from None
        listener = stack.enter_context(_listen(hub))
        _log.setLevel(logging.WARNING)  # Flower logs each call, and each refusal as an error.
        _log.addFilter(lambda record: "[ApiError:" not in record.getMessage())
        link, reports = Link(hub), Reports.read_or_new(hub.folder / REPORTS)
        for purpose in ("training", "releases"):
            link.end_runs(purpose)
        port, runner = Port(link, reports), _Runner(hub, link)
        hub.renew_certificate()
        # h11 bounds the size of a request's head, which httptools does not.
        config = uvicorn.Config(
            port, http="h11", ws="none", lifespan="off", log_level="warning", proxy_headers=False,
            ssl_certfile=hub.certificate, timeout_keep_alive=30, timeout_graceful_shutdown=2,
        )  # fmt: skip
        config.load()
        # The port ends its own calls, so that timeout only cuts off devices that are silent.
        logging.getLogger("uvicorn.error").addFilter(lambda line: "graceful" not in str(line.msg))
        asyncio.sslproto.SSLProtocol.max_size = 2**15  # The buffer of each device, else 256 KiB.
        saved: object = None

        def save_reports() -> None:
            nonlocal saved
            nodes = reports.nodes.copy()
            news = [(r.version, r.release, r.problem_at, not r.seen_at) for r in nodes.values()]
            if (now := (news, time.time() // 10)) != saved:  # The times alone can wait.
                Reports(nodes=nodes).write(hub.folder / REPORTS)
                saved = now

        def renew() -> None:
            if abs(time.time() - hub.certificate.stat().st_mtime) > _DAY and config.ssl:
                hub.renew_certificate()
                config.ssl.load_cert_chain(hub.certificate)

        for chore in (runner.step, Delivery(hub, link, reports).step, save_reports, renew):
            threading.Thread(target=_repeat, args=[chore], daemon=True).start()
        print(f"Serving {hub.folder} to devices at {hub.settings.address}.", flush=True)
        server = uvicorn.Server(config)
        database = stack.enter_context(contextlib.closing(sqlite3.connect(hub.database)))

        async def run() -> None:
            watching = port.watch(database, lambda: server.should_exit)
            await asyncio.gather(server.serve([listener]), watching)

        for stop in (signal.SIGINT, signal.SIGTERM):  # uvicorn raises it again once it is done.
            signal.signal(stop, server.handle_exit)
        asyncio.run(run())
        Reports(nodes=reports.nodes.copy()).write(hub.folder / REPORTS)


def _listen(hub: Hub) -> socket.socket:
    allow_open_files()  # Each device holds a connection.
    host, port = hub.settings.listen, hub.settings.port
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        raise ConfigError(
            f"Cannot listen on port {port} of {host}: {error.strerror}. They are in fleet.toml."
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # Devices vanish.
    return listener


def _repeat(chore: Callable[[], None]) -> None:
    while True:
        started = time.thread_time()
        try:
            chore()
        except Exception as error:
            _log.error("%s This is tried again.", error)
            time.sleep(10)
        time.sleep(min(max(20 * (time.thread_time() - started), 0.25), 5))


class _Runner:
    """Keeps a process going for the run that has no outcome yet. That resumes from its folder."""

    def __init__(self, hub: Hub, link: Link) -> None:
        self._hub, self._link = hub, link
        self._crashes = Counter[tuple[int, int]]()

    def step(self) -> None:
        if (run := Run.latest(self._hub)) is None or run.outcome:
            return
        print(f"Run {run.number} is going. Its log is {run.log}.", flush=True)
        place = str(run.hub.folder), str(run.number)
        command = [sys.executable, "-Pm", "fedet", "fleet", "work", *place]
        with run.log.open("ab") as log:  # The process ends when its stdin closes.
            pipes: Any = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
            with subprocess.Popen(command, start_new_session=True, **pipes) as process:
                while process.poll() is None and run.outcome is None:
                    time.sleep(0.2)
                process.kill()
        self._link.end_runs("training")
        run.remove_spent_noise()  # The process may have written more after the run was stopped.
        stage = run.number, Progress.read_or_new(run.progress).round
        self._crashes[stage] += 1
        if self._crashes[stage] == _MOST_CRASHES:
            why = f"Its process died {_MOST_CRASHES} times in a round ({process.returncode})."
            with self._hub.lock("change"):
                run.end("failed", f"{why} Is there enough memory?")
        if outcome := run.outcome:
            print(f"Run {run.number} {outcome.state}.", flush=True)
