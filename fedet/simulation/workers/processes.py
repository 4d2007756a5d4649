"""The embedded engine's workers: fresh interpreters on this machine.

They are not forked, which torch's and ExecuTorch's thread pools do not survive. Nor are they
started by `multiprocessing`, which would run the user's script again.
"""

import contextlib
import math
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedet.simulation.jobs import Job, Outcome
from fedet.simulation.workers.channel import Channel
from fedet.simulation.workers.last_model import LastModel
from fedet.simulation.workers.pool import STARTUP_SECONDS, Worker, WorkerError
from fedet.simulation.workers.shared_data import SharedData, Span
from fedet.simulation.workers.worker import ENVIRONMENT

# Ctrl-C reaches the whole process group, and it is for the parent to act on.
_BOOT = """\
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
descriptor, data_file, *sys.path[:] = sys.argv[1:]
from fedet.simulation.workers.worker import main
main(int(descriptor), int(data_file))
"""


def usable_cores() -> int:
    """The cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        return min(cores or 1, math.ceil(quota / period))
    return cores or 1


@contextlib.contextmanager
def local_workers(shared: SharedData, count: int, timeout: float) -> Iterator[list[Worker]]:
    """`count` workers that share one copy of the shared data, in a file that has no name."""
    if os.name != "posix":
        raise WorkerError("Worker processes need Linux or macOS.")
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(tempfile.TemporaryFile())
            spans = shared.write(file)
        except OSError as error:
            raise WorkerError(
                f"The workers' copy of the data cannot be written ({error}). Set TMPDIR to a "
                "folder with room for it."
            ) from error
        yield [_Process(file.fileno(), spans, timeout) for _ in range(count)]


class _Process:
    def __init__(self, data_file: int, spans: list[Span], timeout: float) -> None:
        self._data_file, self._spans, self._timeout = data_file, spans, timeout
        self._process: subprocess.Popen[bytes] | None = None
        self._lock = threading.Lock()
        self._closed = False

    def start(self) -> None:
        if self._process is not None and self._process.poll() is None:
            return
        self._stop()
        self._spawn()
        with self._talking(STARTUP_SECONDS) as channel:
            channel.send(self._spans)
            problem = channel.receive()
        if problem is not None:
            self._stop()
            raise WorkerError(f"A worker cannot load the clients ({problem}).")

    def run(self, jobs: Sequence[Job]) -> Iterator[list[Outcome]]:
        self.start()  # No client is to blame for a process that died while it was idle.
        with self._talking(self._timeout) as channel:
            channel.send(self._model.left_out_of(jobs))
            left = len(jobs)
            while left:
                outcomes, caught = channel.receive()
                for text, category in caught:
                    warnings.warn(text, category, stacklevel=1)
                left -= len(outcomes)
                yield outcomes

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._stop()

    def _spawn(self) -> None:
        with self._lock:
            if self._closed:
                raise WorkerError("The simulation has ended.")
            try:
                ours, theirs = socket.socketpair()
                self._channel, self._model = Channel(ours), LastModel()
                with theirs:
                    descriptors = (theirs.fileno(), self._data_file)
                    self._process = subprocess.Popen(
                        [sys.executable, "-P", "-c", _BOOT, *map(str, (*descriptors, *sys.path))],
                        stdin=subprocess.PIPE,
                        pass_fds=descriptors,
                        env=os.environ | ENVIRONMENT,
                    )
            except OSError as error:
                raise WorkerError(f"A worker cannot start ({error}).") from error

    @contextlib.contextmanager
    def _talking(self, timeout: float) -> Iterator[Channel]:
        """Stops a process that leaves or is silent for too long, and says which it was."""
        try:
            self._channel.wait_at_most(timeout)
            yield self._channel
        except TimeoutError:
            self._stop()
            raise WorkerError(
                f"No reply came in {timeout:g} s, so the worker was stopped."
            ) from None
        except (EOFError, OSError):
            raise WorkerError(f"The worker process {_ending(self._stop(grace=5))}.") from None

    def _stop(self, *, grace: float = 0) -> int:
        """The exit code, which is the process's own if it ends within `grace` seconds."""
        if (process := self._process) is None:
            return 0
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(grace)
        process.kill()
        self._channel.close()
        if process.stdin is not None:
            process.stdin.close()
        return process.wait()


def _ending(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed, perhaps for want of memory"
    return f"crashed ({signal.strsignal(-code)})" if code < 0 else f"exited with code {code}"
