"""The two orders in which a simulated grid gives its replies."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from flwr.app import Message

from fedet.server.fleet import Answer
from fedet.server.folding import Fold, Folded


class Finished(NamedTuple):
    """A request that its node has worked on.

    Attributes:
        seconds: How long that took in simulated time.
        commit: Gives the node its new state.
    """

    request: Message
    reply: Message | None
    seconds: float
    commit: Callable[[], None]
    folded: Folded | None = None

    def answer(self, timeout: float) -> Answer:
        self.commit()
        return Answer(self.request, self.reply if self.seconds <= timeout else None, self.folded)


Work = Callable[[Sequence[Message], Fold | None], Iterable[Finished]]


class AsComputed:
    """Gives each reply as soon as a worker has it. A batch lasts as long as its slowest client."""

    def __init__(self, work: Work, advance: Callable[[float], None]) -> None:
        self._work, self._advance = work, advance
        self._batches: deque[Iterator[Answer]] = deque()

    def send(self, requests: Sequence[Message], timeout: float, fold: Fold | None = None) -> None:
        self._batches.append(self._answers(requests, timeout, fold))

    def receive(self) -> Answer | None:
        while self._batches:
            if (answer := next(self._batches[0], None)) is not None:
                return answer
            self._batches.popleft()
        return None

    def _answers(
        self, requests: Sequence[Message], timeout: float, fold: Fold | None
    ) -> Iterator[Answer]:
        longest = 0.0
        for finished in self._work(requests, fold):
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
        self._due: list[tuple[float, int, float, Finished]] = []

    def send(self, requests: Sequence[Message], timeout: float, fold: Fold | None = None) -> None:
        self._new += [(request, next(self._numbers), self.now, timeout) for request in requests]

    def receive(self) -> Answer | None:
        new, self._new = self._new, []
        terms = {id(request): rest for request, *rest in new}
        for finished in self._work([request for request, *_ in new], None):
            number, sent, timeout = terms[id(finished.request)]
            due = sent + min(finished.seconds, timeout)
            heapq.heappush(self._due, (due, int(number), timeout, finished))
        if not self._due:
            return None
        self.now, _, timeout, finished = heapq.heappop(self._due)
        return finished.answer(timeout)
