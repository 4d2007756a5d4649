"""What fedet's server and nodes agree on about a SuperLink, and the calls beneath a `Grid`."""

from collections.abc import Collection
from typing import Any, NamedTuple, cast

from flwr.app import Message
from flwr.common import serde
from flwr.common.constant import SUPERLINK_NODE_ID
from flwr.proto.message_pb2 import ConfirmMessageReceivedRequest, PullObjectRequest
from flwr.proto.runtime_pb2 import PullAppMessagesRequest
from flwr.supercore.inflatable.inflatable_object import iterate_object_tree
from flwr.supercore.inflatable.inflatable_utils import inflate_object_from_contents

# A node answers its requests in order. So any answer to this one proves that the node has either
# answered or lost all that came before it.
PING = "query.fedet_ping"
# The HTTP headers in which `fedet node` describes itself, and `fedet fleet serve` names the node.
REPORT_HEADER, NODE_HEADER = "fedet-report", "fedet-node"
_IDS_IN_A_CALL = 2000


def hold_seconds(heartbeat: float) -> float:
    """How long `fedet fleet serve` holds a node's call for a request while it has none."""
    return min(heartbeat * 2 / 3, 40)


class Announced(NamedTuple):
    """A reply whose content may still be on its way, as the objects of `tree`."""

    header: Message
    tree: Any = None


class Replies:
    """The replies on a grid.

    A SuperLink hands over a reply as soon as its upload starts, and `Grid.pull_messages` then
    blocks until the upload ends, with all the other replies of that call. So this makes the
    calls itself where the grid has them.
    """

    def __init__(self, grid: Any) -> None:
        self._grid, self._calls = grid, getattr(grid, "_runtime_client", None)

    def announced(self, request_ids: Collection[str]) -> list[Announced]:
        if self._calls is None:
            return [Announced(reply) for reply in self._grid.pull_messages(list(request_ids))]
        ids, found = list(request_ids), list[Announced]()
        for start in range(0, len(ids), _IDS_IN_A_CALL):
            request = PullAppMessagesRequest(message_ids=ids[start : start + _IDS_IN_A_CALL])
            response = self._calls.PullMessages(request)
            headers = map(serde.message_from_proto, response.messages_list)
            found += map(Announced, headers, response.message_object_trees)
        return found

    def whole(self, reply: Announced) -> Message | None:
        """None while it is being uploaded. Raises `LookupError` if the SuperLink has dropped it."""
        if reply.tree is None:
            return reply.header
        contents: dict[str, bytes] = {}
        for part in reversed(list(iterate_object_tree(reply.tree))):  # The root is uploaded last.
            request = PullObjectRequest(**self._where(), object_id=part.object_id)
            response = cast(Any, self._calls).PullObject(request)
            if not response.object_found:
                raise LookupError(part.object_id)
            if not response.object_available:
                return None
            contents[part.object_id] = response.object_content
        try:
            return cast(Message, inflate_object_from_contents(reply.tree.object_id, contents))
        except LookupError as error:
            raise ValueError("Its objects do not fit together.") from error

    def delete(self, message_id: str) -> None:
        """Free the objects of a message. A request that no node has taken is thus withdrawn."""
        if self._calls is not None:
            request = ConfirmMessageReceivedRequest(**self._where(), message_object_id=message_id)
            self._calls.ConfirmMessageReceived(request)

    def _where(self) -> dict[str, Any]:
        return {"node": {"node_id": SUPERLINK_NODE_ID}, "run_id": self._grid.run.run_id}
