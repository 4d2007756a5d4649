"""``fedet doctor`` and ``fedet install``."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import fedet
from fedet.cli import main
from tests import fleet
from tests.device.support import contents, fit, flip_a_bit, sparse, with_limits

X, Y = fleet.examples(30)
DEVICE = Path("device")
DOCTOR = ("doctor", "model.pte", "data.npz", "--device", "device")


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command beside a program, its data, and a device that has trained it."""

    def call(*args):
        monkeypatch.setattr(sys, "argv", ["fedet", *args])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr().out

    monkeypatch.setenv("FEDET_RUNTIME", "auto")  # Or doctor sets it for the whole process.
    monkeypatch.chdir(tmp_path)
    fleet.program().save("model.pte")
    np.savez("data.npz", x=X, y=Y)
    device = fedet.Device(DEVICE)
    client = fedet.ExecuTorchClient("model.pte", "data.npz", personal="head.*", device=device)
    client.fit(client.fit(client.get_parameters(), {})[0], {})
    return call


def test_doctor_tries_the_runtime_of_fedet_node(run):
    environment = {key: value for key, value in os.environ.items() if key != "FEDET_RUNTIME"}
    command = [sys.executable, "-m", "fedet", *DOCTOR]
    text = subprocess.check_output(command, env=environment, text=True, timeout=120)
    assert ", lean, " in text and "ok    training" in text


def test_a_healthy_device_is_left_as_it_was(run, tmp_path):
    with_limits(DEVICE, 'max-memory = "0.5 GB"\nmax-seconds = 1e-9')
    before = contents(tmp_path)
    code, text = run(*DOCTOR)
    assert code == 0, text
    assert re.findall(r"^ok +(\w+)", text, re.MULTILINE) == [
        "runtime", "flower", "limits", "readiness", "state", "program", "memory", "disk", "data",
        "training",
    ]  # fmt: skip
    for fact in ("max-memory = 500.0 MB", "All 30 examples", "part of the data", "No problems"):
        assert fact in text
    assert contents(tmp_path) == before


FAULTS = {
    "limits +.*Did you mean 'threads'": lambda: (DEVICE / "device.toml").write_text("thread = 1"),
    "readiness +.*not ready: busy": lambda: with_limits(DEVICE, 'ready = "echo busy; false"'),
    "state +.*personal.* is damaged": lambda: flip_a_bit(next(DEVICE.rglob("personal.*"))),
    "program +.*truncated or altered": lambda: flip_a_bit("model.pte"),
    "program +.*No such file": lambda: Path("model.pte").unlink(),
    "program +.*max-program-size": lambda: sparse(Path("model.pte"), 10**12),
    "program +.*max-memory is 10": lambda: with_limits(DEVICE, "max-memory = 10"),
    "program +.*pinned": lambda: with_limits(DEVICE, "programs = []"),
    "data +.*no array named 'y'": lambda: np.savez("data.npz", x=X),
    r"data +.*takes \(rows, 4\)": lambda: np.savez("data.npz", x=X[:, :3], y=Y),
    "data +Rows 24 to 29: y holds 3": lambda: np.savez("data.npz", x=X, y=np.append(Y[1:], 3)),
    "data +.*no examples": lambda: np.savez("data.npz", x=X[:0], y=Y[:0]),
    "training +.*loss is": lambda: np.savez("data.npz", x=np.sign(X) * 3e38, y=Y),
}


@pytest.mark.parametrize("message", FAULTS)
def test_each_fault_is_one_finding(run, message):
    FAULTS[message]()
    code, text = run(*DOCTOR)
    assert (code, text.count("FAIL")) == (1, 1), text
    assert re.search(f"FAIL +{message}", text), text


def test_a_damaged_global_model_is_only_a_note(run):
    flip_a_bit(next(DEVICE.rglob("global.*")))
    code, text = run(*DOCTOR)
    assert code == 0 and re.search("note +state +.*next run replaces it", text), text


def test_a_program_whose_rows_cannot_be_shuffled(run):
    class Graph(torch.nn.Linear):
        def forward(self, x, edges):
            return edges @ super().forward(x)

    x = torch.tensor(X[:6]), torch.rand(6, 6, generator=torch.Generator().manual_seed(0))
    example = x, torch.tensor(Y[:6])
    fedet.export(Graph(4, 3), torch.nn.CrossEntropyLoss(), example).save("model.pte")
    np.savez("data.npz", y=Y[:6], **{"x.0": x[0].numpy(), "x.1": x[1].numpy()})
    code, text = run(*DOCTOR)
    assert code == 0 and "must set shuffle to false" in text, text


def test_it_does_not_vouch_for_data_that_it_has_not_seen(run):
    assert "Training was not tried" in run("doctor", "model.pte")[1]
    assert "fedet doctor model.pte data.npz" in run("doctor", "model.pte", "--data", "data.npz")[0]


def test_install(run):
    code, text = run("install", "model.pte", "--device", "new")
    assert code == 0 and fleet.program().digest in text
    client = fedet.ExecuTorchClient(train="data.npz", device=fedet.Device("new"))
    fleet.assert_close(fit(client)[0], fleet.train(fleet.mlp(), (X, Y)))

    with_limits(Path("pinned"), "programs = []")
    assert "pinned to other" in run("install", "model.pte", "--device", "pinned")[0]
    assert not Path("pinned/installed").exists()
