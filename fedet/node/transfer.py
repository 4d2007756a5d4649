"""Downloading requests and uploading replies. Flower sends each object of a message in one call."""

import functools
import io
import time
from collections.abc import Callable
from typing import Any

from flwr.app import Array, Message

from fedet.node import flower, memory
from fedet.node.connection import CallError, Connection
from fedet.node.pacing import Shutdown
from fedet.wire import packing

# The SuperLink offers a request while the server is still uploading it. Flower would wait 1 s.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0
# The SuperLink drops an upload of which no object arrives for 180 s. This takes 66 s at 64 kbit/s.
_PIECE = 512 * 1024
_TRIES = 5


class Transfer:
    """One request's way from the SuperLink, and its reply's way back. Get one from `next`.

    Attributes:
        header: The request without its content.
        reply_id: The id of the last reply that was sent.
    """

    def __init__(self, connection: Connection, header: Message, tree: Any) -> None:
        self._connection, self.header, self._tree = connection, header, tree
        node = flower.Node(node_id=header.metadata.dst_node_id)
        self._where: dict[str, Any] = {"node": node, "run_id": header.metadata.run_id}
        self.reply_id = ""
        # Counted from now, since the clocks may differ. The SuperLink enforces the true deadline.
        self._deadline = time.monotonic() + header.metadata.ttl

    @classmethod
    def next(cls, connection: Connection, node: int) -> "Transfer | None":
        """The oldest request that waits for `node`, if any does."""
        request = flower.fleet_pb2.PullMessagesRequest(node=flower.Node(node_id=node))
        response = connection.call("PullMessages", request)
        if not response.messages_list:
            return None
        header = flower.serde.message_from_proto(response.messages_list[0])
        return cls(connection, header, response.message_object_trees[0])

    def receive(self, shutdown: Shutdown) -> Message:
        (tree,) = self._tree.children  # The root holds only what the header does.
        pull, parts = (
            functools.partial(self._pull, shutdown),
            list(flower.inflatable.iterate_object_tree(tree)),
        )
        contents = pull([part.object_id for part in parts if part.children or part is tree])
        large: Any = {
            part.object_id: _joined(part, contents[part.object_id], pull)
            for part in parts
            if len(part.children) > 1 and contents[part.object_id].startswith(b"Array ")
        }
        needed = {c.object_id for p in parts if p.object_id not in large for c in p.children}
        contents |= pull(list(needed - contents.keys()))
        inflate = flower.inflation.inflate_object_from_contents
        content: Any = inflate(tree.object_id, contents, objects=large)
        if len(parts) > 2 or not packing.is_packed(content):  # Otherwise the server deletes it.
            # This deletes the root too, which would fail the server's upload if it came first.
            pull([self._tree.object_id])
            request = flower.message_pb2.ConfirmMessageReceivedRequest(
                **self._where, message_object_id=self._tree.object_id
            )
            self._call("ConfirmMessageReceived", request)
        return flower.message_module.make_message(self.header.metadata, content)

    def send(self, reply: Message, seconds: float) -> bool:
        """Returns whether the SuperLink took the reply, which it does not once it is late."""
        flower.array_module.FLWR_PRIVATE_MAX_ARRAY_CHUNK_SIZE = _PIECE
        with flower.inflatable.no_object_id_recompute():
            self.reply_id = vars(reply.metadata)["_message_id"] = reply.object_id
            header = flower.message_module.remove_content_from_message(reply)
            request = flower.fleet_pb2.PushMessagesRequest(
                node=self._where["node"],
                messages_list=[flower.serde.message_to_proto(header)],
                message_object_trees=[flower.inflatable.get_object_tree(reply)],
                clientapp_runtime_list=[seconds],
            )
            response = self._call("PushMessages", request)
            # No object is wanted if the reply is late, but also if the call was repeated after
            # the server took the first one's header. With no session named, the SuperLink finds
            # the one which that call began.
            wanted = set(response.objects_to_push)
            if not wanted and not self._find(self.reply_id).object_found:
                return False
            return all(
                self._push(object_id, part.deflate(), response.session_id if wanted else "")
                for object_id, part in flower.inflatable.get_all_nested_objects(reply).items()
                if object_id in wanted or not wanted
            )

    def _pull(self, shutdown: Shutdown, ids: list[str]) -> dict[str, bytes]:
        def call(request: Any) -> Any:
            shutdown.check()
            response = self._call("PullObject", request)
            memory.after_call(response.ByteSize())
            return response

        return flower.inflation.pull_objects(
            ids,
            flower.object_calls.make_pull_object_fn_protobuf(call, **self._where),
            max_time=self.header.metadata.ttl,
            max_tries_per_object=None,
            initial_backoff=_FIRST_PAUSE,
            backoff_cap=_LONGEST_PAUSE,
        )

    def _push(self, object_id: str, content: bytes, session: str) -> bool:
        request = flower.message_pb2.PushObjectRequest(
            **self._where, session_id=session, object_id=object_id, object_content=content
        )
        memory.after_call(len(content))
        for _ in range(_TRIES):
            failures = self._connection.failures
            if self._call("PushObject", request).stored:
                return True
            # The call was a repeat, or the database was locked, or the reply has been dropped.
            is_repeat, found = self._connection.failures > failures, self._find(object_id)
            if not found.object_found:
                return is_repeat and object_id == self.reply_id  # Then the server has read it.
            if found.object_available:
                return True
        raise CallError("The SuperLink does not store the reply.")

    def _find(self, object_id: str) -> Any:
        request = flower.message_pb2.PullObjectRequest(**self._where, object_id=object_id)
        return self._call("PullObject", request)

    def _call(self, method: str, request: Any) -> Any:
        return self._connection.call(method, request, self._deadline)


def _joined(tree: Any, head: bytes, pull: Callable[[list[str]], dict[str, bytes]]) -> Array:
    """An array of many chunks, pulled one at a time. Flower would hold all of it three times."""
    # With each chunk's id in place of its data, Flower's own code gives their order.
    chunk, ids = flower.ArrayChunk, [child.object_id for child in tree.children]
    array = Array.inflate(head, {each: chunk(memoryview(f"{each} ".encode())) for each in ids})
    data = io.BytesIO()
    for each in array.data.decode().split():
        data.write(chunk.inflate(pull([each])[each]).data)
    array.data = data.getvalue()
    return array
