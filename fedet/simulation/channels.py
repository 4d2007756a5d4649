"""The two orders in which a simulated grid gives its replies."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping

from fedet.server.nodes import Answer
from fedet.simulation.jobs import Outcome
from fedet.simulation.states import States
from fedet.wire.codes import LOST
from fedet.wire.protocol import Request

Work = Callable[[Mapping[int, Request]], Iterable[Outcome]]


class AsComputed:
    """Gives each reply as soon as a worker has it. A batch lasts as long as its slowest client."""

    def __init__(self, work: Work, states: States, advance: Callable[[float], None]) -> None:
        self._work, self._states, self._advance = work, states, advance
        self._batches: deque[Iterator[Answer]] = deque()

    def send(self, requests: Mapping[int, Request], timeout: float) -> None:
        self._batches.append(self._answers(requests, timeout))

    def receive(self) -> Answer | None:
        while self._batches:
            if (answer := next(self._batches[0], None)) is not None:
                return answer
            self._batches.popleft()
        return None

    def hurry(self, seconds: float) -> None:
        """Which replies count must not depend on how fast this machine is."""

    def _answers(self, requests: Mapping[int, Request], timeout: float) -> Iterator[Answer]:
        longest = 0.0
        for outcome in self._work(requests):
            longest = max(longest, outcome.seconds)
            yield _taken(outcome, self._states, timeout)
        self._advance(min(longest, timeout))


class InSimulatedTime:
    """Gives each reply when it is due, and among equals in the order of their requests.

    Which reply is next is known only once all the work under way has been done, so the replies
    wait here. A node's state changes when its reply is given, which keeps a checkpoint whole.
    """

    def __init__(self, work: Work, states: States) -> None:
        self.now = 0.0
        self._work, self._states, self._numbers = work, states, itertools.count()
        self._new: dict[int, Request] = {}
        self._sent: dict[int, tuple[int, float, float]] = {}
        self._due: list[tuple[float, int, float, Outcome]] = []

    def send(self, requests: Mapping[int, Request], timeout: float) -> None:
        self._new |= requests
        self._sent |= {node: (next(self._numbers), self.now, timeout) for node in requests}

    def receive(self) -> Answer | None:
        new, self._new = self._new, {}
        for outcome in self._work(new):
            number, sent, timeout = self._sent.pop(outcome.node)
            due = sent + min(outcome.seconds, timeout)
            heapq.heappush(self._due, (due, number, timeout, outcome))
        if not self._due:
            return None
        self.now, _, timeout, outcome = heapq.heappop(self._due)
        return _taken(outcome, self._states, timeout)

    def hurry(self, seconds: float) -> None:
        """Only a synchronous round has a quorum."""


def _taken(outcome: Outcome, states: States, timeout: float) -> Answer:
    states[outcome.node] = outcome.state
    return Answer(outcome.node, outcome.reply if outcome.seconds <= timeout else LOST)
