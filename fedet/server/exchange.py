"""One stage of a round on the wire: requests out, and for each a reply or a failure back."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from flwr.app import Message, RecordDict

from fedet.aliases import Stage
from fedet.data.names import Names
from fedet.errors import FedetError
from fedet.server.detour import Detour
from fedet.server.fleet import Channel
from fedet.server.history import Failure
from fedet.server.tables import TableNames
from fedet.wire import messages
from fedet.wire.codes import CODES, code_of
from fedet.wire.delivery import ProgramSender
from fedet.wire.protocol import Request, Terms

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
        self._detours: dict[int, Detour] = {}
        self._proposals: dict[int, tuple[Message, Names]] = {}
        self._has_names: set[int] = set()
        self.tally = Tally()

    def ask(self, requests: Mapping[int, Request], number: int) -> None:
        group = str(number)
        self.send(
            [Message(r.content, node, r.kind, group_id=group) for node, r in requests.items()]
        )

    def send(self, requests: Sequence[Message], timeout: float | None = None) -> None:
        contents = {id(request.content): request.content for request in requests}
        sizes = {key: messages.size(content) for key, content in contents.items()}
        self.tally.bytes_down += sum(sizes[id(request.content)] for request in requests)
        if requests:
            self._channel.send(requests, timeout or self._timeout)

    def receive(
        self, read: Callable[[int, RecordDict], T], enough: int = 0
    ) -> Iterator[T | Failure]:
        """What `read` makes of each node's reply, as they come.

        A reply that is missing, is an error, or makes `read` raise a `FedetError` is a `Failure`.

        Args:
            enough: The usable replies after which the others have only a little more time.
        """
        started, timeout, usable = time.monotonic(), self._timeout, 0
        for node, reply in self._last_words():
            arrival = self._read(node, reply, read)
            if not isinstance(arrival, Failure) and (usable := usable + 1) == enough:
                self._timeout = min(max(time.monotonic() - started, _LEAST_GRACE), timeout)
                self._channel.hurry(self._timeout)
            yield arrival
        self._timeout = timeout

    def fail(self, node: int, error: FedetError) -> Failure:
        self.tally.failures.append(Failure(node, self.stage, str(error)[:2000], error.code))
        return self.tally.failures[-1]

    def _read(
        self, node: int, reply: Message | None, read: Callable[[int, RecordDict], T]
    ) -> T | Failure:
        try:
            if reply is None:
                raise FedetError(CODES["lost"].words, code="lost")
            if reply.has_error():
                code = code_of(reply.error.code)
                raise FedetError(reply.error.reason or CODES[code].words, code=code)
            self.tally.bytes_up += messages.size(reply.content)
            return read(node, reply.content)
        except FedetError as error:
            return self.fail(node, error)

    def _last_words(self) -> Iterator[tuple[int, Message | None]]:
        """Each node's answer to its request, once it has been sent all that it needs."""
        while True:
            if self._proposals:
                self._settle_names()
            while (answer := self._channel.receive()) is not None:
                request, reply = answer
                node = request.metadata.dst_node_id
                record = (
                    reply.content.get(messages.DETAILS) if reply and reply.has_content() else None
                )
                if record is not None and "wants" not in record and node not in self._detours:
                    yield node, reply
                    continue
                detour = self._detours.pop(node, None) or Detour(
                    request, self._program, self._timeout
                )
                if record is not None and (names := self._proposal(node, record)) is not None:
                    self._proposals[node] = detour.request, names
                elif step := detour.next(reply):
                    self._detours[node] = detour
                    self.send([step[0]], step[1])
                else:
                    yield node, detour.outcome(reply)
            if not self._proposals:
                return

    def _proposal(self, node: int, details: Mapping[str, object]) -> Names | None:
        """The names of a client's table, if it waits for the run's. It may ask only once."""
        if details.get("wants") == "columns" and node not in self._has_names:
            with contextlib.suppress(FedetError):
                return Names.from_json(str(details.get("columns")))
        return None

    def _settle_names(self) -> None:
        """Let the clients that wait for them vote on the tables' names, and ask them again."""
        waiting, self._proposals = dict(sorted(self._proposals.items())), {}
        self._tables.vote([names for _, names in waiting.values()])
        self._has_names.update(waiting)
        agreed, again = Terms(columns=self._tables.agreed.to_json()).as_config(), []
        for request, _ in waiting.values():
            config = messages.read_config(request.content) | agreed
            again.append(
                messages.readdressed(request, messages.with_config(request.content, config))
            )
        self.send(again)
