"""Joining a SuperLink, staying online and leaving."""

import contextlib
import logging
from http import HTTPStatus
from pathlib import Path

from fedet.node import flower
from fedet.node.connection import CallError, Connection, UnreachableError
from fedet.node.heartbeat import Heartbeat
from fedet.node.pacing import Shutdown, retry_pause
from fedet.node.saved_id import SavedId

_log = logging.getLogger("flwr")
# Long enough for Flower's own server, which looks every 3 s, to see that a node is offline.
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
        self.id = self._announced = 0

    def join(self) -> None:
        """Returns once the node is online anew, which tells the server that it holds no request.

        A refusal is an error only on the first join.
        """
        self._heartbeat.keep(0)
        old = self.id or (self._saved_id.read() if self._saved_id else 0)
        self.id, refusals = 0, 0
        while not self.id:
            failures = self._connection.failures
            try:
                if old:
                    self._end_session(old)
                self.id = self._activate()
            except CallError as error:
                if self._connection.failures > failures:  # The node may itself hold the key.
                    old, self._has_joined = old or error.node, True
                if not self._has_joined:
                    raise UnreachableError(self._explain(error)) from error
                if refusals == 1:
                    _log.warning("%s Trying until that changes.", self._explain(error))
                refusals += 1
                self._shutdown.sleep(retry_pause(refusals))
        if self._saved_id:
            self._saved_id.write(self.id)
        self._heartbeat.keep(self.id)
        self._has_joined = True
        if self.id != self._announced:
            _log.info("Joined %s as node %d.", self._connection.settings.address, self.id)
        self._announced = self.id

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
            public_key=key, heartbeat_interval=self._connection.heartbeat
        )
        return int(call("ActivateNode", request).node_id)

    def _deactivate(self, node: int) -> bool:
        request = flower.fleet_pb2.DeactivateNodeRequest(node_id=node)
        done = self._connection.try_once("DeactivateNode", request) is not None
        if done and self._saved_id:
            self._saved_id.write(0)
        return done

    def _end_session(self, node: int) -> None:
        with contextlib.suppress(CallError):  # It may be offline already, or forgotten.
            self._connection.call(
                "DeactivateNode", flower.fleet_pb2.DeactivateNodeRequest(node_id=node)
            )
            self._shutdown.sleep(0 if self._connection.is_hub else _NOTICE_SECONDS)

    def _explain(self, error: CallError) -> str:
        address, codes = self._connection.settings.address, flower.api_errors.ApiErrorCode
        if error.api_code == codes.FLEET_NODE_ACTIVATION_FAILED:
            return (
                f"The SuperLink at {address} refuses this node's key: it is not registered "
                "(fedet fleet add), or another node with that key counts as online."
            )
        if error.api_code == codes.FLEET_SUPERNODE_REGISTRATION_DISABLED:
            return f"{address} wants a key. Pass --join, or --auth-supernode-private-key."
        if error.status == HTTPStatus.UNAUTHORIZED:
            return (
                f"The SuperLink at {address} refuses this node's signature. Check the clock: it "
                "may be at most 5 seconds ahead of the server's, or 5 minutes behind."
            )
        return f"Cannot join {address}. {error} Check --superlink."
