"""Keeping a node online while it trains. ExecuTorch holds the GIL for the whole of a step."""

import _thread
import logging
import signal
import threading
import time

from fedet.node import flower
from fedet.node.connection import Connection
from fedet.node.pacing import jittered, retry_pause

_log = logging.getLogger("flwr")
_LONGEST_INTERVAL = 1800  # Flower's limit.
_LONGEST_YIELD = 2.0


class Heartbeat:
    """A thread that tells the SuperLink that a node is alive. Build it on the main thread."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._node = 0
        self._beating = threading.Lock()
        signal.signal(signal.SIGURG, self._make_way)
        threading.Thread(target=self._run, name="fedet-heartbeat", daemon=True).start()

    def keep(self, node: int) -> None:
        """Send heartbeats for `node`, or none if it is 0. This waits for one that is being sent."""
        with self._beating:
            self._node = node

    def _run(self) -> None:
        failures = 0
        while True:
            pause = jittered(self._connection.settings.heartbeat / 2)
            pause = min(pause, retry_pause(failures)) if failures else pause
            due = time.monotonic() + pause
            time.sleep(pause)
            if time.monotonic() - self._connection.looked_at < 0.75 * self._connection.heartbeat:
                continue
            with self._beating:
                # Pause the main thread. An HTTP call releases the GIL dozens of times, and would
                # otherwise wait for a whole training step each time.
                _thread.interrupt_main(signal.SIGURG)
                self._allow_for(time.monotonic() - due)
                failures = 0 if self._beat() else failures + 1

    def _make_way(self, *_: object) -> None:
        """Hold the main thread, between two steps, until the beat has left."""
        if self._beating.acquire(timeout=_LONGEST_YIELD):
            self._beating.release()

    def _allow_for(self, delay: float) -> None:
        """Lengthen the interval if a step delayed this thread, since later steps will too."""
        if self._connection.heartbeat < (needed := min(2 * delay, _LONGEST_INTERVAL)):
            self._connection.heartbeat = min(2 * needed, _LONGEST_INTERVAL)
            _log.warning(
                "A step held up the heartbeat for %.0f s, so it is now %.0f s. To start with that, "
                "pass --heartbeat.",
                delay,
                self._connection.heartbeat,
            )

    def _beat(self) -> bool:
        request = flower.heartbeat_pb2.SendNodeHeartbeatRequest(
            node=flower.Node(node_id=self._node), heartbeat_interval=self._connection.heartbeat
        )
        # If the SuperLink has forgotten the node, the next look for a request finds out.
        return not self._node or bool(self._connection.try_once("SendNodeHeartbeat", request))
