"""The `Fleet` of any Flower `Grid`.

One thread makes the calls, whatever the server is busy with, since the SuperLink drops a reply
whose node has gone offline or whose request has expired.

The SuperLink hands out a request only once. A node that may have lost one joins anew, as it does
after a crash. The server sees that, pings the node, and repeats the request if the ping's answer
comes first. So no node does the same work twice.
"""

import logging
import math
import threading
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import httpx
from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from fedet.errors import FedetError
from fedet.server.nodes import Answer, Channel, answer_in
from fedet.server.spool import Waiting
from fedet.wire import link, messages, packing, sizes
from fedet.wire.codes import LOST, Refusal
from fedet.wire.flower import RunNotRunningException
from fedet.wire.protocol import Reply, Request

T = TypeVar("T")

_log = logging.getLogger("flwr")
# The seconds between two looks for replies grow with the time since anything happened.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.03, 1.0
# A node is offline for 5 s when it joins anew.
_TIME_TO_REJOIN = 7.0
# How long after its deadline a request waits for a last look.
_LONGEST_GRACE = 15.0
_MOST_ASKS, _TRIES_OF_A_CALL, _REQUESTS_IN_A_PUSH = 6, 8, 25
# Up to this size a request travels as one object, for which each node has a copy of the model.
_LARGEST_WHOLE = 200 * 1024


class SuperLinkFleet:
    """Nodes that keep their own state and their own time."""

    def __init__(self, grid: Grid) -> None:
        self.grid = cast(Grid, _PatientGrid(grid))
        self.population: int | None = None
        self.identity: dict[str, object] = {}
        self._courier = _Courier(grid)

    def open(self) -> Channel:
        return _Channel(self._courier)

    def timeline(self) -> None:
        return None

    def lap(self) -> None:
        return None

    @property
    def states(self) -> None:
        return None


class _PatientGrid:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid

    def get_node_ids(self) -> Any:
        return _repeated(self._grid.get_node_ids)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._grid, name)


@dataclass(eq=False)
class _Pending:
    """A request that has no answer yet.

    Attributes:
        message_id: Its id on the SuperLink, while a reply to that may come.
        session: When its node had last joined, as of the request or the last ping.
        reply: What the node has begun to upload, which it must finish by `upload_by`.
        is_lost: Whether it must be sent again.
    """

    node: int
    request: Request
    channel: "weakref.ref[_Channel]"
    packer: packing.RequestPacker
    timeout: float
    deadline: float
    message_id: str = ""
    session: str | None = None
    reply: link.Announced | None = None
    upload_by: float = 0.0
    is_lost: bool = True
    asks: int = 0
    offline_since: float = math.inf
    pings: set[str] = field(default_factory=set)

    @property
    def end(self) -> float:
        return self.deadline if self.reply is None else self.upload_by

    @property
    def grace(self) -> float:
        return min(self.timeout / 2, _LONGEST_GRACE)


class _Channel:
    def __init__(self, courier: "_Courier") -> None:
        self._courier = courier
        self.inbox = Waiting()
        self.pending: set[_Pending] = set()

    def send(self, requests: Mapping[int, Request], timeout: float) -> None:
        shared = weakref.ref(self), packing.RequestPacker(), timeout, time.monotonic() + timeout
        batch = [_Pending(node, request, *shared) for node, request in requests.items()]
        with self._courier.changed:
            self.pending.update(batch)
            self._courier.take(batch)

    def hurry(self, seconds: float) -> None:
        with self._courier.changed:
            for pending in self.pending:
                pending.deadline = min(pending.deadline, time.monotonic() + seconds)

    def receive(self) -> Answer | None:
        courier = self._courier
        with courier.changed:
            while not (courier.stopped or self.inbox) and self.pending:
                if not courier.changed.wait(0.2):
                    for pending in list(self.pending):  # In case a call hangs.
                        if max(pending.end, courier.last_call) + pending.grace < time.monotonic():
                            courier.answer(pending, LOST)
            if courier.stopped:
                raise courier.stopped
            return Answer(node := self.inbox.first(), self.inbox.take(node)) if self.inbox else None


class _Courier:
    """Carries the requests of all a run's channels. No call to the grid holds `changed`."""

    def __init__(self, grid: Grid) -> None:
        self._grid, self._replies = grid, link.Replies(grid)
        self.changed, self._wake = threading.Condition(), threading.Event()
        self.stopped: BaseException | None = None
        self.last_call = self._last_news = self._next_census = self._look_seconds = 0.0
        self._is_running = False
        self._pending: dict[_Pending, None] = {}
        # What the SuperLink has yet to answer. Until it has, it keeps even a needless message.
        self._asked: dict[str, weakref.ref[_Pending]] = {}
        self._garbage: list[str] = []
        self._sessions: dict[int, str] = {}
        self._reads_packed: set[int] = set()

    def take(self, batch: list[_Pending]) -> None:
        self._pending |= dict.fromkeys(batch)
        self.last_call = self._last_news = time.monotonic()
        self._wake.set()
        if not self._is_running:
            self._is_running = True
            threading.Thread(target=self._run, name="fedet-grid", daemon=True).start()

    def answer(self, pending: _Pending, reply: Reply | Refusal) -> None:
        with self.changed:
            if self._pending.pop(pending, False) is False:
                return
            self._forget(pending)
            self._last_news = time.monotonic()
            # A node that fails may have been replaced by one that cannot read a packed request.
            if isinstance(reply, Refusal) and reply.code != "no-program":
                self._reads_packed.discard(pending.node)
            elif isinstance(reply, Refusal) or reply.details:
                self._reads_packed.add(pending.node)
            if (channel := pending.channel()) is not None:
                channel.pending.remove(pending)
                self.changed.notify_all()
                try:
                    channel.inbox.put(pending.node, reply)
                except FedetError as error:
                    channel.inbox.put(pending.node, Refusal(str(error)))

    def _fail(self, pending: _Pending, reason: str, code: str = "lost") -> None:
        self.answer(pending, Refusal(reason, code))

    def _forget(self, pending: _Pending) -> None:
        """Have all that the SuperLink holds for a request deleted."""
        reply = pending.reply and pending.reply.header.metadata.message_id
        self._garbage += filter(None, [pending.message_id, reply, *pending.pings])
        pending.message_id, pending.reply, pending.pings = "", None, set()

    def _run(self) -> None:
        while True:
            self._wake.clear()
            started = time.monotonic()
            try:
                self._lap()
            except RunNotRunningException as error:
                self.stopped = error
            except Exception as error:  # Each request still has its deadline.
                _log.warning("A call to the SuperLink failed, and is made again: %r", error)
                self._wake.wait(_LONGEST_PAUSE)
            with self.changed:
                if self.stopped or not self._pending:
                    self._is_running = False
                    return
            # A look costs the SuperLink for each request, so many requests get fewer looks.
            busy = self._look_seconds if self._last_news > started else time.monotonic() - started
            time.sleep(min(8 * busy, 3 * _LONGEST_PAUSE))
            now = time.monotonic()
            pause = min(max((now - self._last_news) / 5, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._wake.wait(pause)

    def _lap(self) -> None:
        """Judge each request by what was known before the look for its reply."""
        with self.changed:
            batch, now = list(self._pending), time.monotonic()
        if now >= self._next_census or any(
            not pending.asks and pending.node not in self._sessions for pending in batch
        ):
            nodes = self._call(self._grid.get_nodes)
            self._sessions = {node.node_id: node.last_activated_at for node in nodes}
            self._next_census = now + max(_LONGEST_PAUSE, 20 * (time.monotonic() - now))
        started = time.monotonic()
        for reply in self._call(self._replies.announced, self._asked) if self._asked else ():
            self._note(reply)
        self._look_seconds = time.monotonic() - started
        due = [pending for pending in batch if self._advance(pending, now)]
        next_look = time.monotonic() + 2 * _LONGEST_PAUSE
        # A node is offered a request before its objects are there, so each push is a short one.
        for start in range(0, len(due), _REQUESTS_IN_A_PUSH):
            self._push(due[start : start + _REQUESTS_IN_A_PUSH])
            if time.monotonic() > next_look:  # The first replies must not wait for the last push.
                break
        while self._garbage:
            self._call(self._replies.delete, self._garbage.pop())

    def _note(self, reply: link.Announced) -> None:
        metadata = reply.header.metadata
        asked = metadata.reply_to_message_id
        pending = self._asked.pop(asked, lambda: None)()
        if pending and asked == pending.message_id and metadata.src_node_id == pending.node:
            pending.reply, pending.upload_by = reply, time.monotonic() + pending.timeout
            self._last_news = time.monotonic()
            return
        self._garbage.append(metadata.message_id)
        if pending and (asked == pending.message_id or asked in pending.pings):
            pending.is_lost = True
            if metadata.src_node_id != pending.node:  # The SuperLink knows better than the census.
                self._sessions.pop(pending.node, None)

    def _advance(self, pending: _Pending, now: float) -> bool:
        """Answer a request if it can be. Returns whether there is something to send for it."""
        if pending.reply is not None:
            self._fetch(pending, pending.reply)
        if pending not in self._pending:
            return False
        is_online = pending.node in self._sessions
        pending.offline_since = math.inf if is_online else min(pending.offline_since, now)
        if now >= pending.end or pending.channel() is None:
            self.answer(pending, LOST)
        elif not is_online:
            if now - pending.offline_since >= _TIME_TO_REJOIN:
                self._fail(pending, "The device went offline.")
        elif pending.is_lost and pending.asks == _MOST_ASKS:
            self._fail(pending, f"The device lost the request {_MOST_ASKS} times. Does it crash?")
        else:
            return pending.is_lost or pending.session != self._sessions[pending.node]
        return False

    def _fetch(self, pending: _Pending, announced: link.Announced) -> None:
        try:
            if (message := self._call(self._replies.whole, announced)) is not None:
                self.answer(pending, answer_in(message, pending.request))
        except LookupError:
            pending.is_lost = True
        except (httpx.HTTPError, RunNotRunningException):
            raise
        except Exception as error:
            self._fail(pending, f"The reply could not be read. {error!s:.200}", "update")

    def _push(self, batch: list[_Pending]) -> None:
        try:
            sent = [self._for_the_wire(pending) for pending in batch]
            accepted = set(self._call(self._grid.push_messages, sent))
        except RunNotRunningException:
            raise
        except Exception as error:
            for pending in batch:
                self._fail(pending, f"The SuperLink did not take the request: {error!r:.200}")
            return
        for pending, message in zip(batch, sent, strict=True):
            if (message_id := message.metadata.message_id) not in accepted:
                self._fail(pending, "The SuperLink did not take the request.")
                continue
            self._asked[message_id] = weakref.ref(pending)
            pending.session = self._sessions[pending.node]
            if pending.is_lost:
                self._forget(pending)
                pending.message_id, pending.is_lost = message_id, False
                pending.asks += 1
            else:
                pending.pings.add(message_id)
        self._last_news = time.monotonic()

    def _for_the_wire(self, pending: _Pending) -> Message:
        ttl = max(pending.end - time.monotonic(), 0) + pending.grace
        if not pending.is_lost:
            return Message(RecordDict(), pending.node, link.PING, ttl=ttl)
        request, content = pending.request, messages.write_request(pending.request)
        if pending.node in self._reads_packed:
            is_small = sizes.of_content(content) <= _LARGEST_WHOLE
            content = packing.pack(content) if is_small else pending.packer.pack(content)
        return Message(
            content, pending.node, request.kind, ttl=ttl, group_id=request.envelope.group
        )

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        result = _repeated(function, *arguments)
        self.last_call = time.monotonic()
        return result


def _repeated(function: Callable[..., T], *arguments: Any) -> T:
    """Flower's grid does not repeat a call after the 500 that a locked database gives."""
    for failures in range(_TRIES_OF_A_CALL - 1):
        try:
            return function(*arguments)
        except httpx.HTTPError:
            time.sleep(0.1 * 2**failures)
    return function(*arguments)
