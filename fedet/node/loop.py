"""The node's life: look for a request, have the app answer it, and look again."""

import contextlib
import logging
import math
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from flwr.app import Message
from flwr.clientapp import ClientApp

from fedet.errors import FedetError
from fedet.node import apps, memory
from fedet.node.connection import CallError, Connection, Settings, UnreachableError
from fedet.node.membership import Membership
from fedet.node.pacing import Shutdown, Stopped, poll_pause, retry_pause
from fedet.node.runs import Runs
from fedet.node.transfer import Transfer
from fedet.wire import delivery, flower, messages

_log = logging.getLogger("flwr")
# The SuperLink drops a reply if its node goes offline before the server has looked for it.
_COLLECTION_SECONDS = 3.0


class Node:
    """Serves one `ClientApp` to one SuperLink, a request at a time.

    Args:
        idle_seconds: How long after the last request its program is unloaded.
    """

    def __init__(
        self,
        app: ClientApp,
        settings: Settings,
        node_config: Mapping[str, Any],
        idle_seconds: float,
        shutdown: Shutdown,
    ) -> None:
        self._app, self._idle_seconds, self._shutdown = app, idle_seconds, shutdown
        self._connection = Connection(settings, shutdown)
        self._membership = Membership(self._connection, shutdown, apps.home(node_config))
        self._runs = Runs(self._connection, node_config)
        self._last_reply, self._last_release = -math.inf, time.monotonic()

    def run(self) -> None:
        """Returns when the node is told to stop."""
        refusals = 0
        memory.settle()
        try:
            self._membership.join()
            while True:
                try:
                    self._look()
                    refusals = 0
                except CallError as error:
                    refusals += 1
                    if refusals == 1:
                        _log.warning("Cannot look for requests. %s", error)
                    self._shutdown.sleep(retry_pause(refusals))
                    if error.status == HTTPStatus.UNAUTHORIZED:  # It has forgotten this node.
                        self._membership.join()
        except Stopped:
            time.sleep(max(self._last_reply + _COLLECTION_SECONDS - time.monotonic(), 0))
            _log.info("Stopped.")
        finally:
            self._membership.leave()

    def _look(self) -> None:
        self._shutdown.check()
        started = time.monotonic()
        if transfer := Transfer.next(self._connection, self._membership.id):
            self._serve(transfer)
            memory.trim()
            self._last_reply = self._last_release = time.monotonic()
            self._shutdown.sleep(poll_pause(0, 0))
            return
        now = time.monotonic()
        if now - self._last_release > self._idle_seconds:
            self._runs.release_ended(self._membership.id)
            memory.unload_programs()
            self._last_release = now
        self._shutdown.sleep(poll_pause(now - self._last_reply, now - started))

    def _serve(self, transfer: Transfer) -> None:
        """Answer a request. If that fails, the server gets the error and the node carries on."""
        header, started = transfer.header, time.monotonic()
        label = f"Run {header.metadata.run_id}, {header.metadata.message_type!r:.40}"
        try:
            reply = self._answer(transfer)
        except Stopped:
            reply = messages.error_reply(header, "The node was stopped.")
        except UnreachableError:
            raise
        except (Exception, SystemExit) as error:
            if isinstance(error, FedetError):
                reply = messages.error_reply(header, str(error))
            else:
                _log.exception("%s raised an exception.", label)
                reply = messages.error_reply(header, f"{type(error).__name__}: {error}")
        try:
            taken = transfer.send(reply, time.monotonic() - started)
        except UnreachableError:
            raise
        except Exception as error:
            _log.warning("%s: the reply was not sent. %s", label, error)
            with contextlib.suppress(CallError):
                transfer.send(messages.error_reply(header, f"The reply was not sent. {error}"), 0)
            return
        if not taken:
            _log.warning("%s: the server no longer waits for the reply.", label)
        elif delivery.wants_program(reply):
            _log.info("%s: asked for the program.", label)
        elif (received := delivery.base_received(reply)) is not None:
            _log.info("%s: has %.1f MB of the program's base.", label, received / 1e6)
        elif reply.has_error():
            _log.warning("%s: %s", label, reply.error.reason)
        else:
            _log.info("%s: answered in %.2f s.", label, time.monotonic() - started)

    def _answer(self, transfer: Transfer) -> Message:
        metadata = transfer.header.metadata
        context = self._runs.context(metadata.run_id, metadata.dst_node_id)
        request = transfer.receive(self._shutdown)
        memory.trim()
        # An app needs these to build a message that is not a reply.
        flower.TaskIdentity.run_id = flower.TaskIdentity.task_id = metadata.run_id
        flower.TaskIdentity.node_id = metadata.dst_node_id
        with self._shutdown.interruptible():
            reply = self._app(request, context)
        if not isinstance(reply, Message):
            raise FedetError(f"The app returned a {type(reply).__name__}, not a Message.")
        return reply
