"""The `Fleet` of any Flower `Grid`, on its public calls to push and pull messages."""

import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedet.server.fleet import Answer, Channel
from fedet.wire import messages

_SHORTEST_SLEEP, _LONGEST_SLEEP = 0.02, 3.0


class SuperLinkFleet:
    """Nodes that keep their own state and their own time."""

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.population: int | None = None
        self.identity: dict[str, object] = {}

    def open(self) -> Channel:
        return _Polling(self.grid)

    def timeline(self) -> None:
        return None

    def lap(self) -> None:
        return None

    def state_dict(self) -> None:
        return None

    def load_state_dict(self, states: Any) -> None:
        pass


class _Polling:
    def __init__(self, grid: Grid) -> None:
        self._grid = grid
        self._waiting: dict[str, tuple[Message, float]] = {}
        self._answers: deque[Answer] = deque()

    def send(self, requests: Sequence[Message], timeout: float) -> None:
        # With this TTL, a node never starts on a request that the server has given up.
        sent = [messages.readdressed(request, request.content, timeout) for request in requests]
        deadline = time.monotonic() + timeout
        accepted = set(self._grid.push_messages(sent))
        for request, message in zip(requests, sent, strict=True):
            if message.metadata.message_id in accepted:
                self._waiting[message.metadata.message_id] = request, deadline
            else:
                refusal = messages.error_reply(request, "The SuperLink did not take the request.")
                self._answers.append(Answer(request, refusal))

    def receive(self) -> Answer | None:
        started = time.monotonic()
        while self._waiting and not self._answers:
            self._pull()
            if not self._answers:
                now, first = time.monotonic(), min(end for _, end in self._waiting.values())
                pause = min(max((now - started) / 10, _SHORTEST_SLEEP), _LONGEST_SLEEP)
                time.sleep(max(min(pause, first - now), 0))
        return self._answers.popleft() if self._answers else None

    def _pull(self) -> None:
        now = time.monotonic()
        for reply in self._grid.pull_messages(list(self._waiting)):
            # The SuperLink's own errors come from no client, so only this id says whose they are.
            if found := self._waiting.pop(reply.metadata.reply_to_message_id, None):
                request, _ = found
                if reply.has_error() and reply.metadata.src_node_id != request.metadata.dst_node_id:
                    reason = f"The SuperLink says: {reply.error.reason}"
                    reply = messages.error_reply(request, reason)
                self._answers.append(Answer(request, reply))
        for key in [key for key, (_, deadline) in self._waiting.items() if deadline <= now]:
            self._answers.append(Answer(self._waiting.pop(key)[0], None))
