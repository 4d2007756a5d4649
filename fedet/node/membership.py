"""Joining a SuperLink, staying online and leaving."""

import logging
from http import HTTPStatus
from pathlib import Path

from fedet.node.connection import CallError, Connection, UnreachableError
from fedet.node.heartbeat import Heartbeat
from fedet.node.pacing import Shutdown, retry_pause
from fedet.node.saved_id import SavedId
from fedet.wire import flower

_log = logging.getLogger("flwr")
# Long enough for a server, which looks every 3 s, to see that a node is offline.
_NOTICE_SECONDS = 5.0


class Membership:
    """Keeps one node online.

    Args:
        folder: Where a node with a key of its own saves its id while it is online.

    Attributes:
        id: The node's id, or 0 while it has not joined.
    """

    def __init__(self, connection: Connection, shutdown: Shutdown, folder: Path) -> None:
        self._connection, self._shutdown = connection, shutdown
        self._saved_id = None
        if connection.settings.private_key is not None:
            self._saved_id = SavedId(folder, connection.settings.address, connection.public_key)
        self._heartbeat = Heartbeat(connection)
        self._has_joined = False
        self.id = 0

    def join(self) -> None:
        """Returns once the node is online. A refusal is an error only on the first join."""
        self._heartbeat.keep(0)
        self.id, refusals = 0, 0
        while not self.id:
            try:
                self.id = self._activate()
            except CallError as error:
                if not refusals and self._end_old_session(error):
                    # The node may have lost a request. If it rejoined at once, the server would
                    # never see it offline, and would keep waiting for the reply.
                    self._shutdown.sleep(_NOTICE_SECONDS)
                    continue
                if not self._has_joined:
                    raise UnreachableError(self._explain(error)) from error
                if not refusals:
                    _log.warning("%s Trying until that changes.", self._explain(error))
                refusals += 1
                self._shutdown.sleep(retry_pause(refusals))
        if self._saved_id:
            self._saved_id.write(self.id)
        self._heartbeat.keep(self.id)
        self._has_joined = True
        _log.info("Joined %s as node %d.", self._connection.settings.address, self.id)

    def leave(self) -> None:
        self._heartbeat.keep(0)  # A beat that came after leaving would undo it.
        node, self.id = self.id, 0
        if node and self._deactivate(node) and not self._saved_id:
            request = flower.fleet_pb2.UnregisterNodeFleetRequest(node_id=node)
            self._connection.try_once("UnregisterNode", request)

    def _activate(self) -> int:
        call, key = self._connection.call, self._connection.public_key
        if not self._saved_id:
            try:
                call("RegisterNode", flower.fleet_pb2.RegisterNodeFleetRequest(public_key=key))
            except CallError as error:
                if error.api_code != flower.api_errors.ApiErrorCode.PUBLIC_KEY_ALREADY_IN_USE:
                    raise
        request = flower.fleet_pb2.ActivateNodeRequest(
            public_key=key, heartbeat_interval=self._heartbeat.interval
        )
        return int(call("ActivateNode", request).node_id)

    def _deactivate(self, node: int) -> bool:
        request = flower.fleet_pb2.DeactivateNodeRequest(node_id=node)
        done = self._connection.try_once("DeactivateNode", request)
        if done and self._saved_id:
            self._saved_id.write(0)
        return done

    def _end_old_session(self, error: CallError) -> bool:
        """Take this node offline, if it is refused because it was killed while online."""
        if error.api_code != flower.api_errors.ApiErrorCode.FLEET_NODE_ACTIVATION_FAILED:
            return False
        node = self._saved_id.read() if self._saved_id else 0
        return bool(node) and self._deactivate(node)

    def _explain(self, error: CallError) -> str:
        address, codes = self._connection.settings.address, flower.api_errors.ApiErrorCode
        if error.api_code == codes.FLEET_NODE_ACTIVATION_FAILED:
            return (
                f"The SuperLink at {address} refuses this node's key: it is not registered "
                "(flwr supernode register), or another node with that key counts as online."
            )
        if error.api_code == codes.FLEET_SUPERNODE_REGISTRATION_DISABLED:
            return f"The SuperLink at {address} wants a key. Pass --auth-supernode-private-key."
        if error.status == HTTPStatus.UNAUTHORIZED:
            return (
                f"The SuperLink at {address} refuses this node's signature. Check the clock: it "
                "may be at most 5 seconds ahead of the server's, or 5 minutes behind."
            )
        return f"Cannot join {address}. {error} Check --superlink."
