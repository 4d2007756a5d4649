"""The grid that a strategy is given."""

import time
from collections.abc import Iterable, Sequence
from typing import Any

from flwr.app import Message
from flwr.serverapp import Grid

from fedet.errors import FedetError
from fedet.server.nodes import online_nodes

# A strategy may well look at the nodes this often in a row without waiting for any.
_LOOKS = 3
# A strategy that computes for this many seconds between two looks is at work, not waiting.
_WORK = 0.5


class StrategyGrid(Grid):
    """`grid` with its nodes in order of id, so that a seed decides the sample, and no endless wait.

    A strategy waits by asking again and again. Such a loop ends in a `FedetError` after
    `node_timeout` seconds if it asks for nodes, and after `timeout` if it asks for replies.
    """

    def __init__(self, grid: Grid, node_timeout: float, timeout: float) -> None:
        self._grid, self._node_timeout, self._timeout = grid, node_timeout, timeout
        self._online: Sequence[int] = []
        self._listed: list[int] = []
        self.restart()

    def restart(self) -> None:
        """Note that whatever wait there was is over."""
        self._looks, self._since, self._worked = 0, time.monotonic(), time.thread_time()

    @property
    def run(self) -> Any:
        return self._grid.run

    def set_run(self, run: Any) -> None:
        self._grid.set_run(run)

    def create_message(self, *args: Any, **kwargs: Any) -> Message:
        return self._grid.create_message(*args, **kwargs)

    def online(self) -> Sequence[int]:
        """As `get_node_ids`, in a time that does not grow with a simulation's population."""
        nodes = online_nodes(self._grid)
        self._look_for_nodes(len(nodes))
        return nodes

    def get_node_ids(self) -> list[int]:
        if (nodes := self.online()) != self._online:
            self._online, self._listed = nodes, list(nodes)
        return self._listed.copy()  # A fraction of the time that a large range takes to list.

    def get_nodes(self) -> list[Any]:
        nodes = sorted(self._grid.get_nodes(), key=lambda node: node.node_id)
        self._look_for_nodes(len(nodes))
        return nodes

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        ids = self._grid.push_messages(messages)
        self.restart()
        return ids

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        if replies := list(self._grid.pull_messages(message_ids)):
            self.restart()
        elif self._has_waited(self._timeout):
            raise FedetError(
                f"The strategy has waited {self._timeout:g} s for replies to its own messages. "
                "Have it go on without them, or raise timeout."
            )
        return replies

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        seconds = self._timeout if timeout is None else min(timeout, self._timeout)
        replies = self._grid.send_and_receive(messages, timeout=seconds)
        self.restart()
        return replies

    def _look_for_nodes(self, count: int) -> None:
        if self._has_waited(self._node_timeout):
            raise FedetError(
                f"The strategy needs more clients, but there are {count} after "
                f"{self._node_timeout:g} s. Connect more, or ask for fewer."
            )

    def _has_waited(self, seconds: float) -> bool:
        if not self._looks or time.thread_time() - self._worked > _WORK:
            self.restart()
        self._looks, self._worked = self._looks + 1, time.thread_time()
        return self._looks > _LOOKS and time.monotonic() - self._since >= seconds
