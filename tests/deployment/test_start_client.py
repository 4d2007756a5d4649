"""The NumPyClient in a process that stays warm, under Flower's older server."""

import os
import socket
import subprocess
import sys
import time

import numpy as np
import pytest

from tests import fleet

SERVER = """
import sys
import numpy as np
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

start_server(
    server_address=sys.argv[1],
    config=ServerConfig(num_rounds=3),
    strategy=FedAvg(
        fraction_evaluate=0.0, min_fit_clients=1, min_available_clients=1,
        on_fit_config_fn=lambda _: {"lr": 0.1, "shuffle": False},
        evaluate_fn=lambda number, arrays, _: np.savez(f"round{number}", *arrays),
    ),
)
"""
CLIENT = """
import sys
from flwr.client import start_client
import fedet

answers = iter(["charging"])
device = fedet.Device("device", limits=fedet.Limits(ready=lambda: next(answers, True)))
client = fedet.ExecuTorchClient("model.pte", "data.npz", device=device)
start_client(server_address=sys.argv[1], client=client.to_client(), insecure=True)
"""


@pytest.mark.slow
def test_a_client_declines_one_round_and_trains_the_next_two(tmp_path):
    data = fleet.examples(20)
    fleet.program().save(tmp_path / "model.pte")
    np.savez(tmp_path / "data.npz", *data)
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = free.getsockname()
    target = "{}:{}".format(*address)
    options = {
        "cwd": tmp_path,
        "env": os.environ | {"FEDET_RUNTIME": "lean", "no_proxy": "127.0.0.1"},
    }
    server = subprocess.Popen([sys.executable, "-c", SERVER, target], **options)
    try:
        for _ in range(1500):
            with socket.socket() as probe:
                if probe.connect_ex(address) == 0 or server.poll() is not None:
                    break
            time.sleep(0.2)
        command = [sys.executable, "-c", CLIENT, target]
        client = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
        assert (client.returncode, server.wait(120)) == (0, 0), client.stderr
    finally:
        server.kill()
        server.wait()
    assert "not ready: charging" in client.stderr
    expected = fleet.fedavg(fleet.mlp, [data], 2)[0]
    arrays = np.load(tmp_path / "round3.npz").values()
    fleet.assert_close(dict(zip(expected, arrays, strict=True)), expected)
