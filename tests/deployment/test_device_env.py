"""Programs exported here, in an environment that has no PyTorch."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fedet
from benchmarks import models
from tests import fleet
from tests.device_env import device_env

pytestmark = pytest.mark.online

ROUND = """
import importlib.util
import numpy as np
import fedet
from fedet.data import load_arrays

assert importlib.util.find_spec("torch") is None
device = fedet.Device("device")
client = fedet.ExecuTorchClient("model.pte", "data.npz", "data.npz", device=device)
arrays, _, _ = client.fit(client.get_parameters(), {"lr": 0.01, "momentum": 0.9, "shuffle": False})
client.evaluate(arrays, {})
predicted = device.latest_model().predict(load_arrays("data.npz")[0])
np.savez("result", **dict(zip(client.parameter_names, arrays)), predicted=predicted)
"""


@pytest.fixture
def python(tmp_path_factory, tmp_path):
    hidden = ("FEDET_RUNTIME", "PYTHONPATH")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}

    def call(*arguments, **variables):
        command = [device_env(tmp_path_factory) / "bin" / "python", *arguments]
        return subprocess.run(
            command, cwd=tmp_path, env=environment | variables, capture_output=True, text=True,
            timeout=1200,
        )  # fmt: skip

    return call


def normed():
    return (
        fleet.normed(),
        torch.nn.CrossEntropyLoss(),
        lambda n: map(torch.tensor, fleet.examples(n)),
    )


@pytest.mark.parametrize("build", [models.mlp, models.lenet, models.transformer, normed])
def test_a_round_gives_pytorchs_numbers(python, tmp_path, build):
    torch.manual_seed(0)
    model, loss, make_batch = build()
    x, y = make_batch(21)
    fedet.export(model, loss, (x[:8], y[:8])).save(tmp_path / "model.pte")
    np.savez(tmp_path / "data.npz", x=x, y=y)
    done = python("-c", ROUND)
    assert done.returncode == 0, done.stderr

    expected = fleet.train(model, (x.numpy(), y.numpy()), lr=0.01, momentum=0.9)
    expected["predicted"] = model.eval()(x).detach().numpy()
    fleet.assert_close(dict(np.load(tmp_path / "result.npz")), expected)


def test_the_commands(python, tmp_path):
    fleet.program().save(tmp_path / "model.pte")
    np.savez(tmp_path / "data.npz", *fleet.examples(20))
    done = python("-m", "fedet", "doctor", "model.pte", "data.npz", "--device", "device")
    assert done.returncode == 0 and ", lean," in done.stdout, done.stdout + done.stderr
    assert fleet.program().digest in python("-m", "fedet", "inspect", "model.pte").stdout

    done = python("-m", "fedet", "doctor", FEDET_RUNTIME="torch")
    assert done.returncode == 1 and "torch is not installed" in done.stdout
    done = python("-m", "fedet", "export", "absent:build", "-o", "other.pte")
    assert done.stderr.startswith("error: fedet.export needs PyTorch"), done.stderr


def test_a_whole_device_stays_small(tmp_path_factory):
    """The benchmark, for its sizes. Its times depend on the machine."""
    command = [sys.executable, "-m", "benchmarks.device", "long", "install", "--long-rounds", "5"]
    command += ["--env", device_env(tmp_path_factory)]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    resident, install = map(float, re.findall(r"([\d.]+) MiB \|  \|", done.stdout))
    assert resident < 120 and install < 300, done.stdout
