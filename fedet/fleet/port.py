"""The public port: Flower's Fleet API for devices with a key, and nothing else.

Flower's handlers do the work. Its own app is not used, since that also serves the calls that start
a run, and its layers cost more than the handlers do.
"""

import asyncio
import base64
import contextlib
import functools
import inspect
import sqlite3
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from fastapi import HTTPException
from google.protobuf.message import DecodeError
from pydantic import BaseModel, Field, ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from fedet.fleet import devices, flower
from fedet.fleet.link import Link
from fedet.wire.codes import code_of
from fedet.wire.link import NODE_HEADER, PING, REPORT_HEADER, hold_seconds

# Only a SecAgg+ update from another client than fedet's comes as one object of many megabytes.
_LARGEST = {"push_object": 128 * 2**20, "push_messages": 4 * 2**20}
_LARGEST_OTHER = 64 * 1024
_CALLS = {
    path.encode(): (path.removeprefix("/v1/fleet/").replace("-", "_"), kind)
    for (_, path), kind in flower.PROTOBUF_REQUEST_TYPES.items()
    if path.startswith("/v1/fleet/")
}
_DUE = """
    SELECT dst_node_id FROM message_ins WHERE delivered_at = '' AND created_at + ttl > ?
        AND message_id NOT IN (SELECT root_object_id FROM object_push_session_roots)
    UNION SELECT node_id FROM node WHERE status = 'unregistered'
"""


class _Said(BaseModel):
    version: str = Field(max_length=40)
    release: int | None = Field(default=None, ge=1, lt=2**63)
    heartbeat: float = Field(ge=10, le=1800)


class Port:
    """An ASGI app. It holds a node's look for requests until there is one."""

    def __init__(self, link: Link, reports: devices.Reports) -> None:
        self._link, self._reports = link, reports.nodes
        self._held: dict[int, asyncio.Future[bool]] = {}
        self._calls: set[asyncio.Task[Response]] = set()
        self._is_closed = False
        self.state = SimpleNamespace(linkstate_factory=link.factory)  # Where Flower looks for it.

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, headers = Request({**scope, "app": self}, receive), dict[str, str]()
        call = asyncio.create_task(
            flower.http_error_translator(request, lambda _: self._answer(request, headers))
        )
        self._calls.add(call)
        try:
            response = await call
        except asyncio.CancelledError:  # The server stops. The node calls again when it is back.
            response = Response(status_code=503)
        finally:
            self._calls.remove(call)
        response.headers.update(headers)
        await response(scope, receive, send)

    async def watch(self, database: sqlite3.Connection, is_over: Callable[[], bool]) -> None:
        """Release the nodes for which any process has stored a whole request, and revoked ones.

        Once it is over, every call is refused: those held, those half read, and any later one.
        """
        while not is_over():
            await asyncio.sleep(0.05)
            with contextlib.suppress(sqlite3.OperationalError):
                for (node,) in database.execute(_DUE, [time.time()]).fetchall():
                    self._release(node % 2**64, is_due=True)
        self._is_closed = True
        for call in self._calls:
            call.cancel()

    async def _answer(self, request: Request, headers: dict[str, str]) -> Response:
        if self._is_closed:
            raise HTTPException(503)
        if request.method != "POST" or request.scope["raw_path"] not in _CALLS:
            raise HTTPException(404)
        name, kind = _CALLS[request.scope["raw_path"]]
        limit = _LARGEST.get(name, _LARGEST_OTHER)
        if int(request.headers.get("content-length", 0)) > limit:
            raise HTTPException(413, f"This call takes at most {limit} bytes.")
        key = _signer(request)  # Before the body is read, so that a stranger's is never held.
        node = self._node(key)
        if not node and name not in ("activate_node", "register_node"):  # Flower refuses those.
            raise HTTPException(401, "Invalid SuperNode authentication")
        call = await _read(request, kind, limit)
        if not _is_own(call, node, key):
            raise HTTPException(401, "Invalid SuperNode authentication")
        headers[NODE_HEADER] = str(node)
        if node:
            self._reports[node].seen_at = time.time()
        if name in ("activate_node", "deactivate_node", "pull_messages"):
            self._release(node, is_due=False)  # Nobody may be listening to the earlier look.
        if name == "pull_messages" and REPORT_HEADER in request.headers:
            if not await self._hold(node, request.headers[REPORT_HEADER]):
                return Response(media_type=flower.PROTOBUF_MEDIA_TYPE)
            self._node(key)
        state, handler = self._link.state, getattr(flower.fleet_handlers, name)
        known = {"state": state, "store": state.object_store, "enable_supernode_auth": True}
        with state.session():
            answer = handler(call, *(known[key] for key in _needs(handler)))
        if name == "push_messages":
            self._note_error(node, call.messages_list[0])
        return Response(answer.SerializeToString(), media_type=flower.PROTOBUF_MEDIA_TYPE)

    def _node(self, key: bytes) -> int:
        node = self._link.state.get_node_id_by_public_key(key)
        if node is None and devices.is_known(self._link, key):
            raise HTTPException(410, "This device's key was revoked.")
        return node or 0

    async def _hold(self, node: int, header: str) -> bool:
        try:
            said = _Said.model_validate_json(header)
        except ValidationError:
            raise HTTPException(400, f"The header {REPORT_HEADER} is malformed.") from None
        self._link.state.acknowledge_node_heartbeat(node, said.heartbeat)
        report = self._reports[node]
        report.version = said.version
        # Until this fleet has given the device a release, it may be speaking of another fleet's.
        if report.release is not None and "release" in said.model_fields_set:
            report.release = said.release
        held = self._held[node] = asyncio.get_running_loop().create_future()
        await asyncio.wait([held], timeout=hold_seconds(said.heartbeat))
        return held.done() and held.result()

    def _release(self, node: int, *, is_due: bool) -> None:
        if (held := self._held.pop(node, None)) is not None:
            held.set_result(is_due)

    def _note_error(self, node: int, header: Any) -> None:
        is_detour = (
            header.metadata.message_type == PING or code_of(header.error.code) == "no-program"
        )
        if header.HasField("error") and not is_detour:
            self._reports[node].complain(header.error.reason)


@functools.cache
def _needs(handler: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(handler).parameters)[1:]


def _signer(request: Request) -> bytes:
    """The public key that has signed a call."""
    try:
        key = base64.b64decode(request.headers[flower.FLEET_HTTP_PUBLIC_KEY_HEADER])
    except (KeyError, ValueError):
        key = b""
    request.state.protobuf_request = flower.fleet_pb2.ActivateNodeRequest(public_key=key)
    flower.authenticate_node(request)
    return key


async def _read(request: Request, kind: Any, limit: int) -> Any:
    body = bytearray()
    try:
        async for piece in request.stream():
            if len(body) + len(piece) > limit:
                raise HTTPException(413, f"This call takes at most {limit} bytes.")
            body += piece
        return kind.FromString(bytes(body))
    except (ClientDisconnect, DecodeError):
        raise HTTPException(400, "The call is malformed.") from None


def _is_own(call: Any, node: int, key: bytes) -> bool:
    """Whether a call speaks only for its signer. Flower would let a node send requests, too."""
    if hasattr(call, "public_key"):
        return call.public_key == key
    sent = [message.metadata for message in getattr(call, "messages_list", ())]
    if any(each.src_node_id != node or not each.reply_to_message_id for each in sent):
        return False
    return getattr(call, "node", call).node_id == node
