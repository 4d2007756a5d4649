"""Downloading requests and uploading replies. Flower sends each object of a message in one call."""

import time
from typing import Any

from flwr.app import Message

from fedet.node import memory
from fedet.node.connection import Connection
from fedet.node.pacing import Shutdown
from fedet.wire import flower

# The SuperLink offers a request while the server is still uploading it. Flower would wait 1 s.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class Transfer:
    """One request's way from the SuperLink, and its reply's way back. Get one from `next`.

    Attributes:
        header: The request without its content.
    """

    def __init__(self, connection: Connection, header: Message, tree: Any) -> None:
        self._connection, self.header, self._tree = connection, header, tree
        self._node = flower.node_pb2.Node(node_id=header.metadata.dst_node_id)
        # Counted from now, since the clocks may differ. The SuperLink enforces the true deadline.
        self._deadline = time.monotonic() + header.metadata.ttl

    @classmethod
    def next(cls, connection: Connection, node: int) -> "Transfer | None":
        """The oldest request that waits for `node`, if any does."""
        request = flower.fleet_pb2.PullMessagesRequest(node={"node_id": node})
        response = connection.call("PullMessages", request)
        if not response.messages_list:
            return None
        header = flower.serde.message_from_proto(response.messages_list[0])
        return cls(connection, header, response.message_object_trees[0])

    def receive(self, shutdown: Shutdown) -> Message:
        def pull(request: Any) -> Any:
            shutdown.check()
            response = self._call("PullObject", request)
            memory.after_call(response.ByteSize())
            return response

        def confirm(request: Any) -> Any:
            return self._call("ConfirmMessageReceived", request)

        where = self._node, self.header.metadata.run_id
        message: Message = flower.inflation.pull_and_inflate_object_from_tree(
            self._tree,
            flower.object_calls.make_pull_object_fn_protobuf(pull, *where),
            flower.object_calls.make_confirm_message_received_fn_protobuf(confirm, *where),
            return_type=Message,
            max_time=self.header.metadata.ttl,
            max_tries_per_object=None,
            initial_backoff=_FIRST_PAUSE,
            backoff_cap=_LONGEST_PAUSE,
        )
        flower.set_message_id(message, self.header.metadata.message_id)
        return message

    def send(self, reply: Message, seconds: float) -> bool:
        """Returns whether the SuperLink took the reply, which it does not once it is late."""
        with flower.inflatable.no_object_id_recompute():
            flower.set_message_id(reply, reply.object_id)
            header = flower.message_module.remove_content_from_message(reply)
            request = flower.fleet_pb2.PushMessagesRequest(
                node=self._node,
                messages_list=[flower.serde.message_to_proto(header)],
                message_object_trees=[flower.inflatable.get_object_tree(reply)],
                clientapp_runtime_list=[seconds],
            )
            response = self._call("PushMessages", request)
            objects = flower.inflatable.get_all_nested_objects(reply)
            wanted, session = set(response.objects_to_push), response.session_id
            if not wanted and self._is_awaited(reply.object_id):
                # The call was repeated, and the server has already collected the first one's
                # header. With no session named, the SuperLink finds the one that call began.
                wanted, session = set(objects), ""

            def push(object_id: str, content: bytes) -> None:
                # "Not stored" is no failure: it is also the answer to a call that was repeated.
                request = flower.message_pb2.PushObjectRequest(
                    node=self._node,
                    run_id=self.header.metadata.run_id,
                    session_id=session,
                    object_id=object_id,
                    object_content=content,
                )
                self._call("PushObject", request)
                memory.after_call(len(content))

            flower.inflation.push_objects(objects, push, object_ids_to_push=wanted)
        return bool(wanted)

    def _is_awaited(self, object_id: str) -> bool:
        request = flower.message_pb2.PullObjectRequest(
            node=self._node, run_id=self.header.metadata.run_id, object_id=object_id
        )
        response = self._call("PullObject", request)
        return bool(response.object_found and not response.object_available)

    def _call(self, method: str, request: Any) -> Any:
        return self._connection.call(method, request, self._deadline)
