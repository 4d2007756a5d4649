"""The inside of a worker: a process that is set up like a device, and answers jobs."""

import contextlib
import gc
import os
import socket
import sys
import threading
import time
import warnings
from collections.abc import Iterator

from fedet.errors import FedetWarning
from fedet.runtime import bindings
from fedet.server.flower.drivers import quiet_flower
from fedet.simulation.clients import Clients
from fedet.simulation.grid import claim_identity
from fedet.simulation.jobs import Job, Outcome, reason_for, run_job, size_of
from fedet.simulation.workers.channel import Channel
from fedet.simulation.workers.last_model import LastModel
from fedet.simulation.workers.shared_data import SharedData

# The workers already fill the cores, and a result's rounding must not depend on their number.
ENVIRONMENT = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
# Otherwise glibc returns the memory of each lot's replies, and the next lot faults it in again.
ENVIRONMENT |= dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**24))
_LOT_SECONDS, _LOT_BYTES = 0.01, 1 << 20


def load_app(shared: SharedData) -> Clients:
    """Set this process up, and load the clients in `shared`."""
    bindings.prefer_lean()
    bindings.set_thread_count(1)
    claim_identity()
    return shared.unpack()


def main(descriptor: int, data_file: int) -> None:
    """Say whether the app loaded, and then answer jobs with their outcomes and warnings."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # A process that a client starts must not keep the socket open, and so hide this one's crash.
    os.set_inheritable(descriptor, False)
    os.register_at_fork(after_in_child=lambda: os.dup2(0, descriptor, inheritable=False))
    parent = Channel(socket.socket(fileno=descriptor))
    with contextlib.suppress(EOFError):
        spans = parent.receive()
        try:
            app = load_app(SharedData.read(data_file, spans))
        except Exception as error:
            parent.send(reason_for(error))
        else:
            parent.send(None)
            _serve(app, parent)


def _serve(app: Clients, parent: Channel) -> None:
    gc.freeze()  # What is loaded by now stays, so no collection need look at it again.
    model = LastModel()
    with quiet_flower(), warnings.catch_warnings(record=True) as caught:
        while True:
            for outcomes in _in_lots(app, model.put_into(parent.receive())):
                sys.stdout.flush()
                parent.send((outcomes, list(map(_portable, caught))))
                caught.clear()


def _in_lots(app: Clients, jobs: list[Job]) -> Iterator[list[Outcome]]:
    """Handing in a small client's outcome by itself would take half as long as its training."""
    lot, size, due = [], 0, time.monotonic() + _LOT_SECONDS
    for job in jobs:
        lot.append(outcome := run_job(app, job))
        size += size_of([outcome])
        if not app.may_repeat or job is jobs[-1] or size > _LOT_BYTES or time.monotonic() > due:
            yield lot
            lot, size, due = [], 0, time.monotonic() + _LOT_SECONDS


def _portable(warning: warnings.WarningMessage) -> tuple[str, type]:
    """A warning's text, and the nearest category that the parent is sure to have."""
    known = (c for c in warning.category.__mro__ if c is FedetWarning or c.__module__ == "builtins")
    return str(warning.message), next(known)


def _exit_with_parent() -> None:
    """The parent holds the other end of standard input, which closes however the parent ends."""
    os.read(0, 1)
    os._exit(1)
