"""One stage of a round on the wire: requests out, and for each a reply or a failure back."""

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from fedet.aliases import Stage
from fedet.data.names import Names
from fedet.errors import FedetError
from fedet.server.detour import Detour, ProgramSender
from fedet.server.history import Failure
from fedet.server.nodes import Channel
from fedet.server.tables import TableNames
from fedet.wire import messages, sizes
from fedet.wire.codes import Refusal
from fedet.wire.protocol import Reply, Request

T = TypeVar("T")

# Once enough have replied, the others get as long again as those took, and at least this.
_LEAST_GRACE = 10.0


@dataclass
class Tally:
    """What a stage cost, and what went otherwise than planned."""

    failures: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    bytes_down: int = 0
    bytes_up: int = 0


class Exchange:
    """Sends requests, and then whatever a client needs before it can answer.

    It keeps no reply, so that a caller who keeps none needs the memory of one.
    """

    def __init__(
        self,
        channel: Channel,
        stage: Stage,
        program: ProgramSender,
        tables: TableNames,
        timeout: float,
    ) -> None:
        self._channel, self._program, self._tables = channel, program, tables
        self._timeout, self.stage = timeout, stage
        self._asked: dict[int, Request] = {}
        self._detours: dict[int, Detour] = {}
        self._proposals: dict[int, Names] = {}  # Of the clients that wait for the run's names.
        self._has_names: set[int] = set()
        self.tally = Tally()

    def ask(self, requests: Mapping[int, Request]) -> None:
        self._asked |= requests
        self._send(requests, self._timeout)

    def receive(
        self, read: Callable[[Request, Reply], T], enough: int = 0
    ) -> Iterator[T | Failure]:
        """What `read` makes of each node's reply, as they come.

        A reply that is missing, is an error, or makes `read` raise a `FedetError` is a `Failure`.

        Args:
            enough: The usable replies after which the others have only a little more time.
        """
        started, timeout, usable = time.monotonic(), self._timeout, 0
        self._vote()
        while (answer := self._channel.receive()) or self._vote():
            if answer is None or (reply := self._final(*answer)) is None:
                continue
            arrival = self._read(answer.node, reply, read)
            if not isinstance(arrival, Failure) and (usable := usable + 1) == enough:
                self._timeout = min(max(time.monotonic() - started, _LEAST_GRACE), timeout)
                self._channel.hurry(self._timeout)
            yield arrival
        self._timeout = timeout

    def fail(self, node: int, reason: str, code: str) -> Failure:
        self.tally.failures.append(Failure(node, self.stage, reason[:2000], code))
        return self.tally.failures[-1]

    def _send(self, requests: Mapping[int, Request], timeout: float) -> None:
        for request, count in Counter(requests.values()).items():
            self.tally.bytes_down += count * sizes.of_content(messages.write_request(request))
        if requests:
            self._channel.send(requests, timeout)

    def _read(
        self, node: int, reply: Reply | Refusal, read: Callable[[Request, Reply], T]
    ) -> T | Failure:
        request = self._asked.pop(node)
        if isinstance(reply, Refusal):
            return self.fail(node, *reply)
        reply.client = node
        self.tally.bytes_up += reply.size
        try:
            return read(request, reply)
        except FedetError as error:
            return self.fail(node, str(error), error.code)

    def _final(self, node: int, reply: Reply | Refusal) -> Reply | Refusal | None:
        """The node's answer to its request. None if it first needs the program or the names."""
        detour, details = self._detours.pop(node, None), getattr(reply, "details", None)
        if details and details.wants == "columns" and node not in self._has_names:
            with contextlib.suppress(FedetError):
                self._proposals[node] = Names.from_json(str(details.columns))
                return None
        if detour is None and isinstance(reply, Reply) and not (details and details.wants):
            return reply
        detour = detour or Detour(self._asked[node], self._program, self._timeout)
        if (step := detour.next(reply)) is None:
            return detour.outcome(reply)
        self._detours[node] = detour
        self._send({node: step[0]}, step[1])
        return None

    def _vote(self) -> bool:
        """If any clients wait for the tables' names, let them vote, and ask them again."""
        waiting, self._proposals = dict(sorted(self._proposals.items())), {}
        if waiting:
            self._tables.vote(list(waiting.values()))
            self._has_names.update(waiting)
            names = self._tables.agreed.to_json()
            self.ask({node: self._asked[node].with_terms(columns=names) for node in waiting})
        return bool(waiting)
