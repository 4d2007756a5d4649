"""Hands jobs to workers as they fall idle. A worker that is lost costs one client its turn."""

import contextlib
import math
import queue
import threading
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Protocol

from fedet.errors import FedetError
from fedet.simulation.grid import Job, Outcome, failed

STARTUP_SECONDS = 600
# Short jobs go to a worker together, since waiting for each would be a good part of its time.
_BATCH_SECONDS = 0.05
# With this many bytes of outcomes unread, a worker waits to hand in another.
_BACKLOG = 1 << 20


class WorkerError(FedetError):
    """A worker could not start, crashed, or took too long."""


class Worker(Protocol):
    """A process that holds the ClientApp and answers its jobs one at a time."""

    def start(self) -> None:
        """Start a process unless one is running, and wait until it has loaded the app."""

    def run(self, jobs: Sequence[Job]) -> Iterator[Outcome]:
        """Answer `jobs` in order. At one that it cannot, end the process with a `WorkerError`."""

    def close(self) -> None:
        """End the process for good. Another thread may be waiting on it."""


class Pool:
    """An executor for a `LocalGrid`, with one thread to wait on each worker.

    A worker takes jobs only while it is ready. One that cannot start is left out, which is an
    error only when no other remains. Workers that outrun the caller wait for it, so that their
    replies do not pile up in memory.
    """

    def __init__(self, workers: Sequence[Worker]) -> None:
        self._workers, self._remaining = workers, len(workers)
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        # An outcome, None from a worker that has become ready, or what ended a worker's thread.
        self._news: queue.SimpleQueue[Outcome | BaseException | None] = queue.SimpleQueue()
        self._unanswered = 0
        self._backlog, self._closed, self._room = 0, False, threading.Condition()
        self._longest: dict[int, float] = {}
        self._usual = math.inf  # A running mean of the seconds that a job takes.
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        """Start all the workers, and wait for the first."""
        for worker in self._workers:
            thread = threading.Thread(target=self._serve, args=(worker,), daemon=True)
            thread.start()
            self._threads.append(thread)
        self._listen()

    def __call__(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        while self._unanswered:  # The last caller stopped listening.
            self._next_outcome()
        for job in jobs:
            self._jobs.put(job)
            self._unanswered += 1
        while self._unanswered:
            yield self._next_outcome()

    def cost(self, node: int) -> float:
        """The longest that `node` has taken. One that has never run might take any time."""
        return self._longest.get(node, math.inf)

    def close(self) -> None:
        with self._room:
            self._closed = True
            self._room.notify_all()
        for worker in self._workers:
            worker.close()
            self._jobs.put(None)
        for thread in self._threads:
            thread.join()

    def _next_outcome(self) -> Outcome:
        while (outcome := self._listen()) is None:
            pass
        self._unanswered -= 1
        with self._room:
            self._backlog -= outcome.size
            self._room.notify_all()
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
                self._work(worker, self._batch_from(job))
        except BaseException as error:
            self._news.put(error)

    def _batch_from(self, first: Job) -> list[Job]:
        """`first` and the short jobs after it, but never so many that another worker runs dry."""
        batch, seconds = [first], self._longest.get(first.node, self._usual)
        with contextlib.suppress(queue.Empty):
            while seconds < _BATCH_SECONDS and self._jobs.qsize() > len(batch) * len(self._workers):
                if (job := self._jobs.get_nowait()) is None:
                    self._jobs.put(None)
                    break
                batch.append(job)
                seconds += self._longest.get(job.node, self._usual)
        return batch

    def _work(self, worker: Worker, batch: list[Job]) -> None:
        done, started = 0, perf_counter()
        try:
            for outcome in worker.run(batch):
                self._note(outcome.node, perf_counter() - started)
                self._hand_in(outcome)
                done, started = done + 1, perf_counter()
        except WorkerError as error:
            for job in batch[done + 1 :]:
                self._jobs.put(job)
            self._hand_in(failed(batch[done], str(error)))
            worker.start()

    def _hand_in(self, outcome: Outcome) -> None:
        with self._room:
            self._room.wait_for(lambda: self._backlog < _BACKLOG or self._closed)
            self._backlog += outcome.size
        self._news.put(outcome)

    def _note(self, node: int, seconds: float) -> None:
        self._longest[node] = max(seconds, self._longest.get(node, 0))
        self._usual = seconds if self._usual == math.inf else (7 * self._usual + seconds) / 8
