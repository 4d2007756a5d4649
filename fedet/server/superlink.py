"""The `Fleet` of any Flower `Grid`, on its public calls to push and pull messages.

Either call can block for minutes, and the SuperLink drops a reply when its request expires, even
if it came in time. So threads make the calls, whatever the server is busy with, and the server
only ever waits for an answer or a deadline.

Each pull asks for one reply. The SuperLink hands over a reply as soon as its upload starts, and a
pull of several would lose them all to one that is never finished.
"""

import math
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedet.server.fleet import Answer, Channel
from fedet.server.inbox import Inbox
from fedet.wire import messages, packing
from fedet.wire.flower import RunNotRunningException

# The seconds between two looks for one reply grow with the time since anything happened.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.05, 3.0
_PULLS = 4
# A pull that takes longer than this, or than a tenth of the time left, makes way for others.
_LONGEST_TURN = 30.0
# How long a request waits for others to share its push, such as others that hold the program.
_LONGEST_HOLD = 0.3
# How long a reply that is being fetched at its deadline may still take.
_LONGEST_GRACE = 15.0


class SuperLinkFleet:
    """Nodes that keep their own state and their own time."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.population: int | None = None
        self.identity: dict[str, object] = {}
        self._protocols: dict[int, int] = {}

    def open(self) -> Channel:
        return _Polling(self.grid, self._protocols)

    def timeline(self) -> None:
        return None

    def lap(self) -> None:
        return None

    @property
    def states(self) -> None:
        return None


@dataclass(eq=False)
class _Pending:
    """A request that has no answer yet.

    Attributes:
        message_id: Its id on the SuperLink, once it is there.
        pulled_at: When the pull that is under way began.
    """

    request: Message
    sent_at: float
    timeout: float
    message_id: str = ""
    pulled_at: float | None = None

    @property
    def node(self) -> int:
        return self.request.metadata.dst_node_id

    @property
    def deadline(self) -> float:
        return self.sent_at + self.timeout


class _Polling:
    """A `Channel`. One lock guards all its state, and no call to the grid holds that lock.

    Args:
        protocols: The protocol that each node gave in its last answer.
    """

    def __init__(self, grid: Grid, protocols: dict[int, int]) -> None:
        self._grid, self._protocols = grid, protocols
        self._changed = threading.Condition()
        self._wake = threading.Event()
        self._inbox = Inbox()
        self._pending: dict[_Pending, None] = {}
        self._unpushed: list[_Pending] = []
        self._idle: dict[_Pending, None] = {}  # Pushed and not being pulled, the next one first.
        self._pulling: set[_Pending] = set()
        self._pushing = self._scheduling = False
        self._last_news = self._next_pull = 0.0
        self._first_deadline = math.inf
        self._stopped: Exception | None = None

    def send(self, requests: Sequence[Message], timeout: float) -> None:
        with self._changed:
            now = time.monotonic()
            batch = [_Pending(request, now, timeout) for request in requests]
            self._pending |= dict.fromkeys(batch)
            self._unpushed += batch
            self._first_deadline = min(self._first_deadline, now + timeout)
            if not self._scheduling:
                self._scheduling = True
                _start(_schedule, weakref.WeakMethod(self._advance), self._wake)
        self._wake.set()

    def hurry(self, seconds: float) -> None:
        with self._changed:
            end = time.monotonic() + seconds
            for pending in self._pending:
                pending.timeout = min(pending.timeout, end - pending.sent_at)
            self._first_deadline = min(self._first_deadline, end)

    def receive(self) -> Answer | None:
        with self._changed:
            self._changed.wait_for(lambda: self._stopped or self._inbox or not self._pending)
            if self._stopped:
                raise self._stopped
            return self._inbox.take() if self._inbox else None

    def _advance(self) -> float | None:
        """Start what is due. Returns the seconds until more may be, or None if all is done."""
        with self._changed:
            now = time.monotonic()
            self._expire(now)
            if not self._pending or self._stopped:
                self._scheduling = False
                return None
            due = min(self._push_if_due(now), self._pull_if_due(now), self._first_deadline)
            return min(max(due - now, 0.005), _LONGEST_PAUSE)

    def _expire(self, now: float) -> None:
        if now < self._first_deadline:
            return
        self._first_deadline = math.inf
        for pending in list(self._pending):
            end = pending.deadline
            if pending.pulled_at is not None:
                end += min(pending.timeout / 2, _LONGEST_GRACE)
            if end <= now:
                self._answer(pending, None)
            else:
                self._first_deadline = min(self._first_deadline, end)

    def _push_if_due(self, now: float) -> float:
        if self._pushing or not self._unpushed:
            return math.inf
        first = self._unpushed[0]
        due = first.sent_at + min(first.timeout / 10, _LONGEST_HOLD)
        if now < due and (self._inbox or len(self._unpushed) < len(self._pending)):
            return due
        batch = [pending for pending in self._unpushed if pending in self._pending]
        self._unpushed, self._pushing = [], True
        _start(self._push, batch)
        return math.inf

    def _pull_if_due(self, now: float) -> float:
        if not self._idle:
            return math.inf
        pending = next(iter(self._idle))
        turn = min((pending.deadline - now) / 10, _LONGEST_TURN)
        ends = [each.pulled_at + turn for each in self._pulling if each.pulled_at is not None]
        ends = sorted(end for end in ends if end > now)
        if (due := max(self._next_pull, ends[0] if len(ends) >= _PULLS else 0)) > now:
            return due
        del self._idle[pending]
        self._pulling.add(pending)
        pending.pulled_at = now
        self._next_pull = now + min(_SHORTEST_PAUSE, turn)  # Unless this pull ends before that.
        _start(self._pull, pending, now)
        return self._next_pull

    def _push(self, batch: list[_Pending]) -> None:
        refusal = "The SuperLink did not take the request."
        ids = [""] * len(batch)
        try:
            sent = self._for_the_wire(batch)
            accepted = set(self._grid.push_messages(sent))
            ids = [m.metadata.message_id if m.metadata.message_id in accepted else "" for m in sent]
        except Exception as error:
            refusal = f"{refusal} {self._describe(error)}"
        with self._changed:
            self._pushing, self._last_news = False, time.monotonic()
            for pending, message_id in zip(batch, ids, strict=True):
                if not message_id:
                    self._answer(pending, messages.error_reply(pending.request, refusal))
                elif pending in self._pending:
                    pending.message_id, self._idle[pending] = message_id, None
            self._next_pull = min(self._next_pull, self._last_news + _SHORTEST_PAUSE)
        self._wake.set()

    def _for_the_wire(self, batch: list[_Pending]) -> list[Message]:
        packer, sent = packing.RequestPacker(), []
        for pending in batch:
            content = pending.request.content
            if self._protocols.get(pending.node, 0):
                content = packer.pack(content)
            # With this TTL, a node never starts on a request that the server has given up.
            ttl = max(pending.deadline - time.monotonic(), 1e-3)
            sent.append(messages.readdressed(pending.request, content, ttl))
        return sent

    def _pull(self, pending: _Pending, started: float) -> None:
        try:
            reply = self._reply_to(pending)
        except Exception as error:
            reason = f"The reply could not be read. {self._describe(error)}"
            reply = messages.error_reply(pending.request, reason)
        with self._changed:
            now = time.monotonic()
            self._pulling.discard(pending)
            pending.pulled_at = None
            if reply is not None:
                self._answer(pending, reply)
                self._last_news = self._next_pull = now
            elif pending in self._pending:
                self._idle[pending] = None
                self._first_deadline = min(self._first_deadline, pending.deadline)
                self._next_pull = now + self._gap(now, now - started, pending.deadline - now)
        self._wake.set()

    def _gap(self, now: float, last_pull: float, left: float) -> float:
        """The seconds from a pull that found nothing to the next."""
        pause = min(max((now - self._last_news) / 5, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        # Such pulls take at most half of the SuperLink's time, until all need a last look.
        gap = max(pause / len(self._idle), min(last_pull, _LONGEST_PAUSE))
        return min(gap, left / 2 / len(self._idle) - last_pull)

    def _reply_to(self, pending: _Pending) -> Message | None:
        for reply in self._grid.pull_messages([pending.message_id]):
            if reply.metadata.reply_to_message_id != pending.message_id:
                continue
            if reply.has_content():
                return Message(packing.unpack(reply.content, copy=True), reply_to=pending.request)
            if reply.metadata.src_node_id == pending.node:
                return reply
            if time.monotonic() < pending.deadline:  # Later, it would only say that time is up.
                reason = f"The SuperLink says: {reply.error.reason}"
                return messages.error_reply(pending.request, reason)
        return None

    def _answer(self, pending: _Pending, reply: Message | None) -> None:
        if pending not in self._pending:
            return
        del self._pending[pending]
        self._idle.pop(pending, None)
        self._pulling.discard(pending)
        # A node that fails may have been replaced by one that cannot read a packed request.
        if reply is None or reply.has_error():
            self._protocols.pop(pending.node, None)
        if reply is not None and (protocol := messages.is_from_fedet(reply)):
            self._protocols[pending.node] = protocol
        self._changed.notify_all()
        try:
            self._inbox.put(Answer(pending.request, reply))
        except OSError as error:
            reason = f"The server has no room for the reply in a temporary file: {error}"
            self._inbox.put(Answer(pending.request, messages.error_reply(pending.request, reason)))

    def _describe(self, error: Exception) -> str:
        """An error of one call fails its requests. One that says the run is over ends it."""
        if isinstance(error, RunNotRunningException):
            with self._changed:
                self._stopped = error
                self._changed.notify_all()
        return f"{type(error).__name__}: {error}"


def _schedule(
    advance: Callable[[], Callable[[], float | None] | None], wake: threading.Event
) -> None:
    """Drive a channel through a weak reference, so that one which is dropped stops polling."""
    while (step := advance()) is not None:
        wake.clear()
        seconds = step()
        del step
        if seconds is None:
            return
        wake.wait(seconds)


def _start(function: Callable[..., None], *arguments: Any) -> None:
    threading.Thread(target=function, args=arguments, name="fedet-grid", daemon=True).start()
