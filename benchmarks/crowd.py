"""More nodes than one machine has memory for as processes."""

import asyncio
import json
import logging
import ssl
import threading
import time
from types import SimpleNamespace

import httpx
import numpy as np
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from flwr.app import Context, RecordDict

import fedet
from fedet.errors import FedetError
from fedet.node import apps, flower, joining
from fedet.node.connection import Connection, Settings
from fedet.node.pacing import Shutdown, Stopped, jittered, poll_pause
from fedet.node.transfer import Transfer
from fedet.wire.link import REPORT_HEADER


def connect(fleet, name, shutdown, kind):
    """A node's connection and its id, once it has joined."""
    invite = joining.Invite.read(fleet.folder / "invites" / f"{name}.invite")
    (path := fleet.folder / "light.key").write_text(invite.key)
    files = {"root_certificates": fleet.hub / "ca.crt", "private_key": path}
    connection = kind(Settings(address=invite.address, **files), shutdown)
    key = connection.public_key
    request = flower.fleet_pb2.ActivateNodeRequest(public_key=key, heartbeat_interval=30)
    return connection, connection.call("ActivateNode", request).node_id


async def rest(fleet, count, measure):
    """`measure()`, while nodes make the one call that `fedet node` makes when it has no work."""
    apps.allow_open_files()
    trust = ssl.create_default_context(cafile=fleet.hub / "ca.crt")
    report = json.dumps({"version": fedet.__version__, "release": None, "heartbeat": 30})

    async def look(name, node, delay):
        text = joining.Invite.read(fleet.folder / "invites" / f"{name}.invite").key
        key = load_ssh_private_key(text.encode(), None)
        signer = flower.NodeAuthHttpInterceptor(key, key.public_key())
        body = flower.fleet_pb2.PullMessagesRequest(node={"node_id": node}).SerializeToString()
        url = f"https://127.0.0.1:{fleet.port}/v1/fleet/pull-messages"
        await asyncio.sleep(delay)
        async with httpx.AsyncClient(verify=trust, timeout=60, trust_env=False) as client:
            while True:
                request = client.build_request(
                    "POST", url, content=body, headers={REPORT_HEADER: report}
                )
                signer.intercept(SimpleNamespace(request=request), lambda _: None)
                (await client.send(request)).raise_for_status()

    nodes = enumerate(fleet.add(*(f"light{index}" for index in range(count))).items())
    looks = asyncio.gather(*(look(name, node, 20 * index / count) for index, (name, node) in nodes))
    await asyncio.sleep(25)
    result = await asyncio.to_thread(measure)
    if looks.done():
        looks.result()
    looks.cancel()
    await asyncio.gather(looks, return_exceptions=True)
    return result


def client_fn(context):
    """Each node has its own data, since the SuperLink would take equal replies only once."""
    x = np.random.default_rng(context.node_id).normal(size=(16, 4)).astype(np.float32)
    data = x, x[:, :3].argmax(axis=1)
    return fedet.ExecuTorchClient(train=data, test=data)


class Crowd:
    """Threads that make `fedet node`'s calls, and train with its client. `calls` counts them."""

    def __init__(self, fleet, count):
        apps.allow_open_files()
        self._fleet, self._names = fleet, [f"light{index}" for index in range(count)]
        self._shutdown, self._turn, self.calls = Shutdown(), threading.Lock(), 0
        self._at_work = threading.Semaphore(8)  # More would starve the heartbeats of the GIL.
        self._app = fedet.client_app(client_fn)

    def __enter__(self):
        crowd = self

        class Counted(Connection):
            def intercept(self, *arguments):
                crowd.calls += 1
                return super().intercept(*arguments)

        self._fleet.command("add", *self._names)
        for name in self._names:
            connection, node = connect(self._fleet, name, self._shutdown, Counted)
            threading.Thread(target=self._serve, args=(connection, node), daemon=True).start()
            threading.Thread(target=self._beat, args=(connection, node), daemon=True).start()
        return self

    def _beat(self, connection, node):
        """As a node's own thread does, once its last look for requests is some time ago."""
        request = flower.heartbeat_pb2.SendNodeHeartbeatRequest(
            node={"node_id": node}, heartbeat_interval=30
        )
        while not self._shutdown.requested:
            time.sleep(jittered(15))
            if time.monotonic() - connection.looked_at > 22.5:
                connection.try_once("SendNodeHeartbeat", request)

    def __exit__(self, *_):
        logging.getLogger("flwr").setLevel(logging.ERROR)  # The server is about to go away.
        self._shutdown.requested = True

    def _serve(self, connection, node):
        home = self._fleet.folder / "device"  # They take turns in it.
        context = Context(0, node, {"fedet-device": str(home)}, RecordDict(), {})
        try:
            while True:
                if transfer := Transfer.next(connection, node):
                    with self._at_work:
                        request = transfer.receive(self._shutdown)
                        with self._turn:
                            reply = self._app(request, context)
                        transfer.send(reply, 0)
                self._shutdown.sleep(poll_pause(0, 0))
        except (FedetError, Stopped):
            if not self._shutdown.requested:
                raise
