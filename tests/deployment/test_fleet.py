"""The `fedet fleet` commands, from nothing to a model on a device."""

import functools
import importlib
import os
import re
import signal
import ssl
import subprocess
import sys

import numpy as np
import pytest
import torch
from sklearn.metrics import f1_score

import fedet
from tests import fleet
from tests.deployment.conftest import EXAMPLE, IN_ORDER, PARTS, loopback, save, served
from tests.device_env import device_env


def by_name(running):
    return {device["name"]: device for device in running.status()["devices"]}


@pytest.mark.slow
def test_the_life_of_a_fleet(tmp_path):
    def serves(node, number):
        device = fedet.Device(tmp_path / node / "device")
        running.wait_until(lambda: device.release and device.release.number == number)
        return device.latest_model().state_dict()

    test = save(tmp_path / "test.npz", fleet.examples(200, seed=9))
    with served(tmp_path) as running:
        train = functools.partial(running.command, "train")
        running.add("a", "b", "late")

        # A run waits for data, and outlives its command.
        for node in "ab":
            running.start_node(node, "--train", "days", "--test", "days")
        running.start_training(
            "--rounds", 2, "--min-clients", 2, "--quorum", 1.0, "--test", test, *IN_ORDER
        )
        running.wait_until(lambda: all(by_name(running)[node]["problem"] for node in "ab"))
        assert "no examples" in by_name(running)["a"]["problem"]
        running.processes["train"].send_signal(signal.SIGINT)
        assert running.processes["train"].wait(300) == 130
        with pytest.raises(RuntimeError, match="Run 1 is still going"):
            train("model.pte")
        for node, part in zip("ab", PARTS, strict=False):
            save(tmp_path / node / "new" / "1.npz", part).parent.rename(tmp_path / node / "days")
        assert "It is release 1." in running.command("watch")
        first = fleet.fedavg(fleet.mlp, PARTS[:2], 2)[0]
        fleet.assert_close(serves("a", 1), first)

        # The next starts from the release. One that scores worse is held back, and one that fails.
        assert "It is release 2." in train("model.pte", "--rounds", 6, "--quorum", 2, *IN_ORDER)
        fleet.assert_close(serves("b", 2), fleet.fedavg(fleet.mlp, PARTS[:2], 8)[0])
        assert "not released" in train("model.pte", "--fresh", "--rounds", 1, "--config", "lr=1e-6")
        with pytest.raises(RuntimeError, match=r"(?s)Run 4 failed.*same personal="):
            train("model.pte", "--personal", "head.*")

        # Another program, a roll-back from it, and a device that was off for all of this.
        fleet.program(fleet.normed).save(tmp_path / "other.pte")
        train("other.pte", "--rounds", 1, "--algorithm", "scaffold", "--compression", "int8")
        running.command("release", "--run", 5)
        assert "bn.running_mean" in serves("a", 3)
        running.command("release", 1)
        running.start_node("late", "--train", "days")
        for node in ("a", "late"):
            fleet.assert_close(serves(node, 1), first)
        running.wait_until(lambda: {d["release"] for d in by_name(running).values()} == {1})

        # Questions to the fleet. Statistics makes no release.
        said = train("model.pte", "--algorithm", "statistics", "--secagg", "--quorum", 2)
        assert '"count": 29' in said
        assert running.status()["release"] == 1
        train("model.pte", "--rounds", 1, "--quorum", 2, "--evaluate-clients", "--metric", "f1")
        saved = fedet.load_run(running.hub / "runs" / "7")
        x, y = map(np.concatenate, zip(*PARTS[:2], strict=True))
        said = fleet.loaded(fleet.mlp, saved.state_dict)(torch.tensor(x)).argmax(1)
        assert saved.history[0].metrics["f1"] == pytest.approx(f1_score(y, said, average="macro"))
        running.command("release", 1)

        running.command("revoke", "b")
        assert running.processes["b"].wait(300) == 1
        assert "has revoked this device's key" in running.log("b")
        running.add("b")
        running.start_node("b", "--heartbeat", 20)
        running.wait_until(lambda: by_name(running)["b"]["release"] == 1)
        assert by_name(running)["b"]["version"] == fedet.__version__
        certificate = functools.partial(ssl.get_server_certificate, (loopback.HOST, running.port))
        old = certificate()
        os.utime(running.hub / "server.pem", (0, 0))
        running.wait_until(lambda: certificate() != old)
        with pytest.raises(RuntimeError, match="Another `fedet fleet serve`"):
            running.command("serve")
        running.processes["serve"].terminate()
        assert running.processes["serve"].wait(300) == 0
    assert "Traceback" not in running.log("serve")


@pytest.mark.online
def test_both_kinds_of_node_train_with_no_pytorch(tmp_path, tmp_path_factory):
    environment = device_env(tmp_path_factory)
    assert not list(environment.glob("lib/*/site-packages/torch*"))
    importlib.import_module("prepare").prepare(tmp_path)
    with loopback.Fleet(tmp_path, environment) as running:
        running.serve()
        running.add("node0")
        running.start_node("node0")
        running.start_supernode("node1")
        flags = "--rounds", 2, "--min-clients", 2, "--quorum", 1.0, "--evaluate-clients"
        config = "--personal", "norm.*", "--config", "local-epochs=2 lr=0.05 momentum=0.9"
        running.command("train", "model.pte", *flags, *config)
        running.wait_until(lambda: all(d["release"] for d in by_name(running).values()))

    first, second = running.rounds()
    assert (len(first["participants"]), len(second["participants"])) == (2, 2)
    assert not first["failures"] + second["failures"]
    assert second["metrics"]["accuracy"] > 0.9
    for node in (tmp_path / "node0", tmp_path / "node1"):
        examples = fedet.data.load_arrays(node / "data/test")
        score = fedet.Device(node / "device").latest_model().evaluate(examples)
        reported = [scores["loss"] for scores in second["client_scores"].values()]
        assert pytest.approx(score.loss, abs=1e-5) in reported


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
