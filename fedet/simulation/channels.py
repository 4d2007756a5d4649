"""The two orders in which a simulated grid gives its replies."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from flwr.app import Message

from fedet.server.fleet import Answer


class Worked(NamedTuple):
    """A request that its node has worked on.

    Attributes:
        seconds: How long that took in simulated time.
        commit: Gives the node its new state.
    """

    request: Message
    reply: Message | None
    seconds: float
    commit: Callable[[], None]

    def answer(self, timeout: float) -> Answer:
        self.commit()
        return Answer(self.request, self.reply if self.seconds <= timeout else None)


Work = Callable[[Sequence[Message]], Iterable[Worked]]


class AsComputed:
    """Gives each reply as soon as a worker has it. A batch lasts as long as its slowest client."""

    def __init__(self, work: Work, advance: Callable[[float], None]) -> None:
        self._work, self._advance = work, advance
        self._batches: deque[Iterator[Answer]] = deque()

    def send(self, requests: Sequence[Message], timeout: float) -> None:
        self._batches.append(self._answers(requests, timeout))

    def receive(self) -> Answer | None:
        while self._batches:
            if (answer := next(self._batches[0], None)) is not None:
                return answer
            self._batches.popleft()
        return None

    def hurry(self, seconds: float) -> None:
        """Which replies count must not depend on how fast this machine is."""

    def _answers(self, requests: Sequence[Message], timeout: float) -> Iterator[Answer]:
        longest = 0.0
        for finished in self._work(requests):
            longest = max(longest, finished.seconds)
            yield finished.answer(timeout)
        self._advance(min(longest, timeout))


class InSimulatedTime:
    """Gives each reply when it is due, and among equals in the order of their requests.

    Which reply is next is known only once all the work under way has been done, so the replies
    wait here. A node's state changes when its reply is given, which keeps a checkpoint whole.
    """

    def __init__(self, work: Work) -> None:
        self.now = 0.0
        self._work, self._numbers = work, itertools.count()
        self._new: list[tuple[Message, int, float, float]] = []
        self._due: list[tuple[float, int, float, Worked]] = []

    def send(self, requests: Sequence[Message], timeout: float) -> None:
        self._new += [(request, next(self._numbers), self.now, timeout) for request in requests]

    def receive(self) -> Answer | None:
        new, self._new = self._new, []
        terms = {id(request): rest for request, *rest in new}
        for finished in self._work([request for request, *_ in new]):
            number, sent, timeout = terms[id(finished.request)]
            due = sent + min(finished.seconds, timeout)
            heapq.heappush(self._due, (due, int(number), timeout, finished))
        if not self._due:
            return None
        self.now, _, timeout, finished = heapq.heappop(self._due)
        return finished.answer(timeout)

    def hurry(self, seconds: float) -> None:
        """Only a synchronous round has a quorum."""
