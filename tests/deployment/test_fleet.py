"""The example app under `flwr run`."""

import re
import subprocess
import sys

import pytest

import fedet
from fedet.data import load_arrays
from tests.deployment.conftest import EXAMPLE
from tests.device_env import device_env


@pytest.mark.online
def test_both_kinds_of_node_train_with_no_pytorch(new_fleet, tmp_path_factory):
    environment = device_env(tmp_path_factory)
    assert not list(environment.glob("lib/*/site-packages/torch*"))
    with new_fleet(environment) as fleet:
        fleet.start_link()
        ids = sorted(fleet.register(node) for node in ("node0", "node1"))
        fleet.start_node("node0")
        for node in ("node1", "stranger"):
            fleet.start_node(node, supernode=True)
        fleet.start_run({"rounds": 2})
        fleet.wait_for_run()
        fleet.wait_until(lambda: fleet.processes["stranger"].poll() is not None, needs="link")
        assert fleet.processes["stranger"].returncode != 0
        assert "Failed to activate" in fleet.log("stranger")

    first, second = fleet.rounds()
    assert (first["participants"], second["participants"]) == (ids, ids)
    assert not first["failures"] + second["failures"]
    assert second["metrics"]["accuracy"] > 0.9
    program = (fleet.folder / "model.pte").read_bytes()
    assert first["bytes_down"] - second["bytes_down"] >= 2 * len(program)
    assert not (fleet.folder / "stranger" / "device").exists()
    for node in (fleet.folder / "node0", fleet.folder / "node1"):
        assert [path.read_bytes() for path in (node / "device" / "cache").iterdir()] == [program]
        score = (
            fedet.Device(node / "device").latest_model().evaluate(load_arrays(node / "data/test"))
        )
        reported = [scores["loss"] for scores in second["client_scores"].values()]
        assert pytest.approx(score.loss, abs=1e-5) in reported


@pytest.mark.slow
def test_the_same_app_in_simulation(new_fleet):
    with new_fleet() as fleet:
        fleet.start_link(simulation=True)
        resources = "num-supernodes=3 client-resources-num-cpus=1 init-args-num-cpus=1"
        fleet.start_run({"rounds": 2, "min-nodes": 3}, "--federation-config", resources)
        fleet.wait_for_run()
        assert [len(record["participants"]) for record in fleet.rounds()] == [3, 3], fleet.log(
            "flwr"
        )
    first, second = fleet.rounds()
    assert second["metrics"]["accuracy"] > 0.9
    assert second["bytes_down"] < first["bytes_down"]


@pytest.mark.slow
def test_the_one_command(tmp_path):
    command = [sys.executable, EXAMPLE / "run.py", "--nodes=1", "--rounds=1", "--folder=fleet"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout + done.stderr
    assert float(re.search(r"node0 predicts (\S+)%", done.stdout)[1]) > 90


@pytest.mark.slow
def test_the_one_command_stops_its_fleet_when_it_is_stopped(tmp_path):
    """`nothing_is_left_running` makes the last check."""
    command = [sys.executable, EXAMPLE / "run.py", "--folder=fleet"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=tmp_path, **pipes) as process:
        assert any(line.startswith("Starting node1") for line in process.stdout)
        process.terminate()
        assert "Stopped." in process.stdout.read()
