"""Hands jobs to workers as they fall idle. A worker that is lost costs one client its turn."""

import queue
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, as_completed, wait
from time import perf_counter
from typing import Protocol

from fedet.errors import FedetError
from fedet.simulation.grid import Job, Outcome, failed


class WorkerError(FedetError):
    """A worker could not start, crashed, or took too long."""


class Worker(Protocol):
    """A process that holds the ClientApp and answers one job at a time."""

    def wait_until_ready(self) -> None:
        """Raise a `WorkerError` unless the app has loaded."""

    def run(self, job: Job) -> Outcome:
        """Answer `job`, or raise a `WorkerError`. The next job then gets a fresh process."""

    def close(self) -> None:
        """End the process for good. Another thread may be inside `run`."""


class Pool:
    """An executor for a `LocalGrid`, with one thread to wait on each worker."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers = workers
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(len(workers), thread_name_prefix="fedet-worker")
        self._longest: dict[int, float] = {}

    def __call__(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        running: set[Future[Outcome]] = set()
        for job in jobs:
            running.add(self._threads.submit(self._run, job))
            # Each job holds a copy of the model, so build only enough to keep the workers fed.
            if len(running) >= 2 * len(self._workers):
                done, running = wait(running, return_when=FIRST_COMPLETED)
                yield from (future.result() for future in done)
        yield from (future.result() for future in as_completed(running))

    def cost(self, node: int) -> float:
        """The longest that `node` has taken. One that has never run might take any time."""
        return self._longest.get(node, float("inf"))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()
        self._threads.shutdown()

    def _run(self, job: Job) -> Outcome:
        worker, started = self._idle.get(), perf_counter()
        try:
            return worker.run(job)
        except WorkerError as error:
            return failed(job, str(error))
        finally:
            seconds = perf_counter() - started
            self._longest[job.node] = max(seconds, self._longest.get(job.node, 0))
            self._idle.put(worker)
