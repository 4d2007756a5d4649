"""What a run needs of a grid, beyond what Flower's `Grid` declares."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple, Protocol, runtime_checkable

from flwr.app import Message
from flwr.serverapp import Grid

from fedet.errors import FedetError
from fedet.wire import messages, packing, sizes
from fedet.wire.codes import Refusal
from fedet.wire.protocol import Reply, Request

_log = logging.getLogger("flwr")


class Answer(NamedTuple):
    node: int
    reply: Reply | Refusal


class Channel(Protocol):
    """Requests that are under way, at most one to each node. More may be sent at any time."""

    def send(self, requests: Mapping[int, Request], timeout: float) -> None:
        """Give each request `timeout` seconds from now."""

    def receive(self) -> Answer | None:
        """Wait for the next request to be answered or to time out. None if there is none."""

    def hurry(self, seconds: float) -> None:
        """End every request under way within `seconds`. A reply that is being uploaded counts."""


class Timeline(Channel, Protocol):
    """A channel that gives replies in the order of simulated time.

    Attributes:
        now: The time of the last reply, which is when the next requests count as sent.
    """

    now: float


class NodeStates(Protocol):
    """The serialised state of each simulated node, which the checkpoint must keep."""

    def __setitem__(self, node: int, state: bytes, /) -> None: ...

    def unsaved(self) -> Iterator[tuple[int, bytes]]:
        """Those that have changed since `mark_saved`, one at a time."""

    def mark_saved(self) -> None: ...


@runtime_checkable
class Fleet(Protocol):
    """The nodes of a run: real ones behind a SuperLink, or simulated ones.

    Attributes:
        grid: What the strategy samples from.
        identity: Settings of the nodes that a resumed run must share.
    """

    grid: Grid
    identity: dict[str, object]

    @property
    def population(self) -> int | None:
        """The number of nodes, if they are simulated and so neither come nor go."""

    def open(self) -> Channel:
        """A channel that gives replies in whatever order is quickest."""

    def timeline(self) -> Timeline | None:
        """None for real nodes, whose replies come in the order of real time anyway."""

    def lap(self) -> float | None:
        """The simulated seconds since the last lap, if the fleet keeps such time."""

    @property
    def states(self) -> NodeStates | None:
        """None for real nodes, which keep their own."""


def answer_in(message: Message, request: Request) -> Reply | Refusal:
    """What a node's message says. This is the one place where the server decodes a reply."""
    try:
        if message.has_content():
            message.content = packing.unpack(message.content)
        reply = messages.read_reply(message, request)
        reply.size = sizes.of_content(message.content)
    except FedetError as error:
        return Refusal(str(error), error.code)
    return reply


def online_nodes(grid: Grid) -> Sequence[int]:
    """The ids of the nodes that are online, in order. A simulation's are never listed."""
    nodes = grid.get_node_ids()
    return nodes if isinstance(nodes, range) and nodes.step > 0 else sorted(nodes)


def wait_for_nodes(
    grid: Grid, count: int, timeout: float, may_ask: Callable[[int], bool] | None = None
) -> Sequence[int]:
    """The ids of the nodes that are online, once there are `count`. With `may_ask`, just those."""

    def find() -> Sequence[int]:
        nodes = online_nodes(grid)
        return list(islice(filter(may_ask, nodes), count)) if may_ask else nodes

    within = " within the limits on participation" if may_ask else ""
    deadline, next_word = time.monotonic() + timeout, time.monotonic() + 5
    while len(nodes := find()) < count:
        if time.monotonic() >= next_word:
            _log.info("Waiting for nodes: %d of %d are online%s.", len(nodes), count, within)
            next_word += 300
        if time.monotonic() >= deadline:
            raise FedetError(
                f"The run needs {count} clients{within}, but there are {len(nodes)} after "
                f"{timeout:g} s. Connect more, or ask for fewer."
            )
        time.sleep(0.2)
    return nodes
