"""A node's place on its SuperLink: joining, staying online and leaving."""

import logging
import threading
import time
from http import HTTPStatus

from fedet.node.connection import CallError, Connection, UnreachableError
from fedet.node.pacing import Shutdown, jittered, retry_pause
from fedet.wire import flower

_log = logging.getLogger("flwr")
# The SuperLink counts a node as online for two heartbeat intervals after its last beat.
_ONLINE_INTERVALS = 2
# Long enough for a server, which looks every 3 s, to see that a node is offline.
_NOTICE_SECONDS = 5.0


class Membership:
    """Keeps one node online.

    Attributes:
        id: The node's id, or 0 while it has not joined.
    """

    def __init__(self, connection: Connection, shutdown: Shutdown) -> None:
        self._connection, self._shutdown = connection, shutdown
        self._interval = connection.settings.heartbeat
        self._has_key = connection.settings.private_key is not None
        self._beating = threading.Lock()  # A beat that came after leaving would undo it.
        self._has_joined = False
        self.id = 0

    def join(self) -> None:
        """Returns once the node is online. Only a node that has never been gives up."""
        self.id, refusals = 0, 0
        while not self.id:
            try:
                self.id = self._activate()
            except CallError as error:
                refusals += 1
                self._shutdown.sleep(self._pause_after(error, refusals))
        _log.info("Joined %s as node %d.", self._connection.settings.address, self.id)
        if not self._has_joined:
            threading.Thread(target=self._beat, name="fedet-heartbeat", daemon=True).start()
        self._has_joined = True

    def leave(self) -> None:
        with self._beating:
            node, self.id = self.id, 0
        if not node:
            return
        request = flower.fleet_pb2.DeactivateNodeRequest(node_id=node)
        if self._connection.try_once("DeactivateNode", request) and not self._has_key:
            request = flower.fleet_pb2.UnregisterNodeFleetRequest(node_id=node)
            self._connection.try_once("UnregisterNode", request)

    def _activate(self) -> int:
        call, key = self._connection.call, self._connection.public_key
        if not self._has_key:
            try:
                call("RegisterNode", flower.fleet_pb2.RegisterNodeFleetRequest(public_key=key))
            except CallError as error:
                if error.code != flower.api_errors.ApiErrorCode.PUBLIC_KEY_ALREADY_IN_USE:
                    raise
        request = flower.fleet_pb2.ActivateNodeRequest(
            public_key=key, heartbeat_interval=self._interval
        )
        return int(call("ActivateNode", request).node_id)

    def _pause_after(self, error: CallError, refusals: int) -> float:
        """Say why the SuperLink refuses, once, and decide how long to wait for that to change."""
        address, codes = self._connection.settings.address, flower.api_errors.ApiErrorCode
        pause, may_pass = retry_pause(refusals), False
        if error.code == codes.FLEET_NODE_ACTIVATION_FAILED:
            # A node that was killed may have lost a request. Were it back the moment it could
            # be, the server would never see it offline, and would wait for the reply.
            pause, may_pass = _ONLINE_INTERVALS * self._interval + _NOTICE_SECONDS, refusals == 1
            text = (
                f"The SuperLink at {address} refuses this node's key: it is not registered "
                "(flwr supernode register), or a node with that key still counts as online."
            )
        elif error.code == codes.FLEET_SUPERNODE_REGISTRATION_DISABLED:
            text = f"The SuperLink at {address} wants a key. Pass --auth-supernode-private-key."
        elif error.status == HTTPStatus.UNAUTHORIZED:
            text = (
                f"The SuperLink at {address} refuses this node's signature. Check the clock: it "
                "may be at most 5 seconds ahead of the server's, or 5 minutes behind."
            )
        else:
            text = f"Cannot join {address}. {error} Check --superlink."
        if not (self._has_joined or may_pass):
            raise UnreachableError(text) from error
        if refusals == 1:
            _log.warning("%s Trying again in %.0f s.", text, pause)
        return pause

    def _beat(self) -> None:
        failures = 0
        while True:
            pause = jittered(self._interval / 2)
            time.sleep(min(pause, retry_pause(failures)) if failures else pause)
            with self._beating:
                request = flower.heartbeat_pb2.SendNodeHeartbeatRequest(
                    node={"node_id": self.id}, heartbeat_interval=self._interval
                )
                # If the SuperLink has forgotten the node, the next look for a request finds out.
                arrived = not self.id or self._connection.try_once("SendNodeHeartbeat", request)
            failures = 0 if arrived else failures + 1
