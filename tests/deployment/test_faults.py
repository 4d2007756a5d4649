"""Real processes that are killed, and real connections that are cut."""

import contextlib
import functools
import random
import select
import socket
import socketserver
import threading
import time

import psutil
import pytest

import fedet
from tests import fleet
from tests.deployment.conftest import FEDET, PARTS, loopback, save, served

pytestmark = pytest.mark.slow

SERVER_KILLS, RUN_KILLS, NODE_KILLS, CUTS = 3, 2, 10, 185


class Cutter(socketserver.ThreadingTCPServer):
    """A relay that now and then drops a connection with its next bytes, in either direction."""

    daemon_threads = True

    def __init__(self, port, seed):
        super().__init__((loopback.HOST, 0), None)
        self.target, self.random, self.cuts = port, random.Random(seed), 0
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def finish_request(self, near, _):
        with (
            contextlib.suppress(OSError),
            socket.create_connection((loopback.HOST, self.target)) as far,
        ):
            passed = 0
            while ready := select.select([near, far], [], [], 60)[0]:
                if not (data := ready[0].recv(2**16)):
                    return
                passed += 1
                # The first few pieces are TLS's handshake, and hold no call.
                if passed > 4 and self.cuts < CUTS and self.random.random() < 0.06:
                    self.cuts += 1
                    return
                (far if ready[0] is near else near).sendall(data)


def test_200_faults_stall_no_round_and_lose_nothing(tmp_path):
    chance, nodes = random.Random(0), dict(zip("abc", PARTS, strict=True))
    victims = ["serve"] * SERVER_KILLS + ["run"] * RUN_KILLS + chance.choices("abc", k=NODE_KILLS)
    chance.shuffle(victims)
    (tmp_path / "mine.py").write_text(
        "import os, fedet\n"
        f"app = fedet.server_app('model.pte', rounds=1000, config={fleet.IN_ORDER}, quorum=1.0,\n"
        "    min_clients=3, on_round=lambda _: os.path.exists('enough'))"
    )
    with served(tmp_path) as running, Cutter(running.port, 0) as cutter:
        ids = running.add(*nodes)
        for node, part in nodes.items():
            relay = "--superlink", f"{loopback.HOST}:{cutter.server_address[1]}"
            running.start_node(node, "--train", save(tmp_path / node / "x.npz", part), *relay)
        running.start(
            "train", FEDET, "fleet", "train", running.hub, "--app", "mine:app", cwd=tmp_path
        )

        def await_a_round():
            done = len(running.rounds())
            # A lost message that went unnoticed would hold the round for an hour.
            running.wait_until(lambda: len(running.rounds()) > done, needs="train")

        for victim in victims:
            await_a_round()
            time.sleep(chance.uniform(0, 0.3))
            if victim == "serve":
                running.serve()
            elif victim == "run":
                (process,) = psutil.Process(running.processes["serve"].pid).children()
                process.kill()
            else:
                running.start(victim, FEDET, "node", "--device", "device")
        while cutter.cuts < CUTS:
            await_a_round()
        (tmp_path / "enough").touch()
        assert running.processes["train"].wait(300) == 0, running.log("train")
        devices = [fedet.Device(tmp_path / node / "device") for node in nodes]
        running.wait_until(lambda: all(device.release for device in devices))
        cutter.shutdown()

    state, parts = fleet.state_of(fleet.mlp()), {ids[node]: part for node, part in nodes.items()}
    for number, record in enumerate(running.rounds(), start=1):
        assert (record["round"], record["updated"], record["failures"]) == (number, True, [])
        start = functools.partial(fleet.loaded, fleet.mlp, state)
        state = fleet.fedavg(start, [parts[node] for node in record["participants"]], 1)[0]
    for device in devices:
        fleet.assert_close(device.latest_model().state_dict(), state, 1e-4)


def test_a_node_with_no_key_waits_for_its_superlink_and_joins_one_that_has_forgotten_it(tmp_path):
    with loopback.Fleet(tmp_path) as running:
        flags = "--insecure", "--superlink", f"127.0.0.1:{running.port}", "--train", "."
        running.start("node", FEDET, "node", *flags)
        running.wait_until(lambda: "Cannot reach" in running.log("node"), needs="node")
        for joins in (1, 2):
            flags = "--insecure", "--host", "127.0.0.1", "--port", running.port
            running.start("link", FEDET.with_name("flower-superlink"), *flags)
            running.wait_until(
                lambda n=joins: running.log("node").count("Joined") == n, needs="node"
            )
        running.processes["node"].terminate()
        assert running.processes["node"].wait(300) == 0
    assert "Traceback" not in running.log("node")
