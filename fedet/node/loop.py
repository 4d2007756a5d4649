"""The node's life: look for a request, have the app answer it, and look again."""

import contextlib
import logging
import time
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from flwr.app import Message
from flwr.clientapp import ClientApp

from fedet.client.context import named_device
from fedet.client.gate import Gate
from fedet.errors import FedetError
from fedet.node import apps, flower, memory
from fedet.node.connection import CallError, Connection, Settings, UnreachableError
from fedet.node.membership import Membership
from fedet.node.pacing import Shutdown, Stopped, poll_pause, retry_pause
from fedet.node.runs import Runs
from fedet.node.transfer import Transfer
from fedet.wire import link, messages
from fedet.wire.codes import code_of
from fedet.wire.protocol import GIVE_MODEL

_log = logging.getLogger("flwr")
_COLLECTION_SECONDS = 8.0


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
        self._last_work, self._is_loaded = time.monotonic(), False
        self._last_reply: tuple[int, str] | None = None
        self._device = named_device(node_config)

    def run(self) -> None:
        """Returns when the node is told to stop."""
        refusals = 0
        memory.settle()
        self._note_release()
        try:
            self._membership.join()
            while True:
                try:
                    self._look()
                    refusals = 0
                except CallError as error:  # It may have lost a request, or been forgotten.
                    refusals += 1
                    if refusals == 1 and error.status:
                        _log.warning("%s Joining it anew.", error)
                    self._shutdown.sleep(retry_pause(refusals - 1))
                    self._await_collection()
                    self._membership.join()
        except Stopped:
            self._await_collection()
            _log.info("Stopped.")
        finally:
            self._membership.leave()

    def _look(self) -> None:
        started = time.monotonic()
        with self._shutdown.interruptible():
            transfer = Transfer.next(self._connection, self._membership.id)
        if transfer:
            try:
                self._serve(transfer)
            except CallError as error:
                if error.status != HTTPStatus.FORBIDDEN:
                    raise
                _log.warning("Run %d has ended.", transfer.header.metadata.run_id)
            self._last_reply = transfer.header.metadata.run_id, transfer.reply_id
            if transfer.header.metadata.message_type == GIVE_MODEL:
                self._note_release()
            del transfer
            memory.trim()
            started = self._last_work = time.monotonic()
            self._is_loaded = True
        now = time.monotonic()
        if self._is_loaded and now - self._last_work > self._idle_seconds:
            memory.unload_programs()
            self._is_loaded = False
        waits = (0, 0) if self._connection.is_hub else (now - self._last_work, now - started)
        self._shutdown.sleep(poll_pause(*waits))

    def _note_release(self) -> None:
        if self._device is not None:
            self._connection.news["release"] = None
            with contextlib.suppress(FedetError):  # A damaged one is then sent again.
                self._connection.news["release"] = getattr(self._device.release, "number", None)

    def _await_collection(self) -> None:
        """The SuperLink drops a reply if its node goes offline before the server has looked."""
        end = time.monotonic() + _COLLECTION_SECONDS
        while self._last_reply and time.monotonic() < end:
            run_id, object_id = self._last_reply
            request = flower.message_pb2.PullObjectRequest(
                node=flower.Node(node_id=self._membership.id), run_id=run_id, object_id=object_id
            )
            answer = self._connection.try_once("PullObject", request)
            if answer is None or not answer.object_found:
                break
            time.sleep(0.2)
        self._last_reply = None

    def _serve(self, transfer: Transfer) -> None:
        """Answer a request. If that fails, the server gets the error and the node carries on."""
        header, started = transfer.header, time.monotonic()
        if header.metadata.message_type == link.PING:
            transfer.send(messages.error_reply(header, "The node holds no other request."), 0)
            return
        label = f"Run {header.metadata.run_id}, {header.metadata.message_type!r:.40}"
        try:
            reply = self._answer(transfer)
        except Stopped:
            reply = messages.error_reply(header, "The node was stopped.")
        except (CallError, UnreachableError):
            raise
        except flower.inflation.ObjectPullError:
            reply = messages.error_reply(header, "The request was withdrawn.")
        except (Exception, SystemExit) as error:
            is_ours = isinstance(error, FedetError)
            _log.warning("%s: %s", label, error, exc_info=not is_ours)
            cause = error if isinstance(error, Exception) else FedetError()
            reply = messages.error_reply(header, *Gate().refusal(cause))
        try:
            taken = transfer.send(reply, time.monotonic() - started)
        except (CallError, UnreachableError):
            raise
        except Exception as error:
            _log.warning("%s: the reply was not sent. %s", label, error)
            transfer.send(messages.error_reply(header, *Gate().refusal(error)), 0)
            return
        if not taken:
            _log.warning("%s: the server no longer waits for the reply.", label)
        elif reply.has_error() and code_of(reply.error.code) == "no-program":
            _log.info("%s: asked for the program.", label)
        elif reply.has_error():
            _log.warning("%s: %s", label, reply.error.reason)
        elif (details := messages.read_details(reply.content)) and details.wants == "base":
            _log.info("%s: has %.1f MB of the program's base.", label, details.received / 1e6)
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
