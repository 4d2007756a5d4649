"""Hands jobs to workers as they fall idle. A worker that is lost costs one client its turn."""

import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Protocol

from fedet.errors import FedetError
from fedet.simulation.grid import Job, Outcome, failed

STARTUP_SECONDS = 600


class WorkerError(FedetError):
    """A worker could not start, crashed, or took too long."""


class Worker(Protocol):
    """A process that holds the ClientApp and answers one job at a time."""

    def start(self) -> None:
        """Start a process unless one is running, and wait until it has loaded the app."""

    def run(self, job: Job) -> Outcome:
        """Answer `job`, or else end the process and raise a `WorkerError`."""

    def close(self) -> None:
        """End the process for good. Another thread may be waiting on it."""


class Pool:
    """An executor for a `LocalGrid`, with one thread to wait on each worker.

    A worker takes jobs only while it is ready. One that cannot start is left out, which is an
    error only when no other remains.
    """

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers, self._remaining = workers, len(workers)
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        # An outcome, None from a worker that has become ready, or what ended a worker's thread.
        self._news: queue.SimpleQueue[Outcome | BaseException | None] = queue.SimpleQueue()
        self._longest: dict[int, float] = {}
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        """Start all the workers, and wait for the first."""
        for worker in self._workers:
            thread = threading.Thread(target=self._serve, args=(worker,), daemon=True)
            thread.start()
            self._threads.append(thread)
        self._listen()

    def __call__(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        unanswered = 0
        for job in jobs:
            self._jobs.put(job)
            # Each job holds a copy of the model, so build only enough to keep the workers fed.
            if unanswered < 2 * len(self._workers):
                unanswered += 1
            else:
                yield self._next_outcome()
        for _ in range(unanswered):
            yield self._next_outcome()

    def cost(self, node: int) -> float:
        """The longest that `node` has taken. One that has never run might take any time."""
        return self._longest.get(node, float("inf"))

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _next_outcome(self) -> Outcome:
        while (outcome := self._listen()) is None:
            pass
        return outcome

    def _listen(self) -> Outcome | None:
        while isinstance(news := self._news.get(), BaseException):
            self._remaining -= 1
            if not (isinstance(news, WorkerError) and self._remaining):
                raise news
        return news

    def _serve(self, worker: Worker) -> None:
        try:
            worker.start()
            self._news.put(None)
            while (job := self._jobs.get()) is not None:
                started = perf_counter()
                try:
                    outcome = worker.run(job)
                except WorkerError as error:
                    self._news.put(failed(job, str(error)))
                    worker.start()
                    continue
                seconds = perf_counter() - started
                self._longest[job.node] = max(seconds, self._longest.get(job.node, 0))
                self._news.put(outcome)
        except BaseException as error:
            self._news.put(error)
