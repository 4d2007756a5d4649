"""Hands jobs to workers as they fall idle. A worker that is lost costs one client its turn."""

import math
import queue
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from time import perf_counter
from typing import Protocol

from fedet.errors import FedetError
from fedet.simulation.jobs import Job, Outcome, failed, size_of

STARTUP_SECONDS = 600
# Short jobs go to a worker together, since waiting for each would be a good part of its time.
_BATCH_SECONDS = 0.05
# A job that takes less than this gains nothing by starting early.
_SHORT_SECONDS = 0.02
# With this many bytes of outcomes unread, a worker waits to hand in another.
_BACKLOG = 1 << 20


class WorkerError(FedetError):
    """A worker could not start, crashed, or took too long."""


class Worker(Protocol):
    """A process that holds the ClientApp and answers its jobs one at a time."""

    def start(self) -> None:
        """Start a process unless one is running, and wait until it has loaded the app."""

    def run(self, jobs: Sequence[Job]) -> Iterator[list[Outcome]]:
        """Answer `jobs` in order, in lots. If it cannot, end the process with a `WorkerError`."""

    def close(self) -> None:
        """End the process for good. Another thread may be waiting on it."""


class Pool:
    """An executor for a `LocalGrid`, with one thread to wait on each worker.

    A worker takes jobs only while it is ready. One that cannot start is left out, which is an
    error only when no other remains. Workers that outrun the caller wait for it, so that their
    replies do not pile up in memory.

    Args:
        may_repeat: Whether jobs can run twice, as they must if a crash takes a lot with it.
    """

    def __init__(self, workers: Sequence[Worker], *, may_repeat: bool = False) -> None:
        self._workers, self._remaining, self._may_repeat = workers, len(workers), may_repeat
        self._jobs, self._waiting = deque[Job](), threading.Condition()
        # Outcomes, none from a worker that has become ready, or what ended a worker's thread.
        self._news: queue.SimpleQueue[list[Outcome] | BaseException] = queue.SimpleQueue()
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
            self._next_outcomes()
        jobs = list(jobs)
        self._unanswered = len(jobs)
        self._put_first(jobs)
        while self._unanswered:
            yield from self._next_outcomes()

    def cost(self, node: int) -> float:
        """The longest that `node` has taken, or 0 if that is short.

        One that has never run might take any time, unless the others are short.
        """
        seconds = self._longest.get(node, 0 if self._usual < _SHORT_SECONDS else math.inf)
        return 0 if seconds < _SHORT_SECONDS else seconds

    def close(self) -> None:
        self._closed = True
        for condition in self._room, self._waiting:
            with condition:
                condition.notify_all()
        for worker in self._workers:
            worker.close()
        for thread in self._threads:
            thread.join()

    def _next_outcomes(self) -> list[Outcome]:
        outcomes = self._listen()
        self._unanswered -= len(outcomes)
        with self._room:
            self._backlog -= size_of(outcomes)
            self._room.notify_all()
        return outcomes

    def _listen(self) -> list[Outcome]:
        while isinstance(news := self._news.get(), BaseException):
            self._remaining -= 1
            if not (isinstance(news, WorkerError) and self._remaining):
                raise news
        return news

    def _put_first(self, jobs: Sequence[Job]) -> None:
        with self._waiting:
            self._jobs.extendleft(reversed(jobs))
            self._waiting.notify_all()

    def _serve(self, worker: Worker) -> None:
        try:
            worker.start()
            self._news.put([])
            while batch := self._next_batch():
                self._work(worker, batch)
        except BaseException as error:
            self._news.put(error)

    def _next_batch(self) -> list[Job]:
        """A job and the short ones after it, but never so many that another worker runs dry."""
        jobs, batch, seconds = self._jobs, list[Job](), 0.0
        with self._waiting:
            self._waiting.wait_for(lambda: jobs or self._closed)
            while jobs and not self._closed and (not batch or self._has_room(batch, seconds)):
                batch.append(job := jobs.popleft())
                seconds += self._longest.get(job.node, self._usual)
        return batch

    def _has_room(self, batch: list[Job], seconds: float) -> bool:
        return seconds < _BATCH_SECONDS and len(self._jobs) > len(batch) * len(self._workers)

    def _work(self, worker: Worker, batch: list[Job]) -> None:
        done, started = 0, perf_counter()
        try:
            for outcomes in worker.run(batch):
                self._note(outcomes, (perf_counter() - started) / len(outcomes))
                self._hand_in(outcomes)
                done, started = done + len(outcomes), perf_counter()
        except WorkerError as error:
            if len(left := batch[done:]) == 1 or not self._may_repeat:
                self._put_first(left[1:])
                self._hand_in([failed(left[0], str(error))])
            else:  # Any of them may be the cause, so each gets a turn by itself.
                self._longest |= {job.node: math.inf for job in left}
                self._put_first(left)
            worker.start()

    def _hand_in(self, outcomes: list[Outcome]) -> None:
        with self._room:
            self._room.wait_for(lambda: self._backlog < _BACKLOG or self._closed)
            self._backlog += size_of(outcomes)
        self._news.put(outcomes)

    def _note(self, outcomes: list[Outcome], seconds: float) -> None:
        for node, *_ in outcomes:
            self._longest[node] = max(seconds, self._longest.get(node, 0))
        self._usual = seconds if self._usual == math.inf else (3 * self._usual + seconds) / 4
