"""``fedet export``, ``inspect`` and ``profile``."""

import sys

import pytest
import torch
from executorch.runtime import Runtime

import fedet
from fedet.cli import main

FACTORY = """
import torch
from torch import nn

def build():
    model = nn.Sequential(nn.Linear(30, 20), nn.ReLU(), nn.Linear(20, 3))
    return model, nn.CrossEntropyLoss(), (torch.randn(8, 30), torch.randint(0, 3, (8,)))
"""


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    def call(*args):
        monkeypatch.setattr(sys, "argv", ["fedet", *args])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, " ".join(capsys.readouterr().out.split())

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return call


def test_export_inspect_and_profile(run, tmp_path):
    (tmp_path / "my_model.py").write_text(FACTORY)
    assert run("export", "my_model:build", "-o", "model.pte")[0] == 0
    program = fedet.load("model.pte")

    code, text = run("inspect", "model.pte")
    assert code == 0
    for fact in (
        program.digest,
        "0.weight 20 x 30 float32",
        "y rows int64 0 to 2",
        "2,732 each way",
    ):
        assert fact in text
    assert "Memory needed" in text and "Work delegated" in text

    code, text = run("profile", "model.pte", "--steps", "2", "--top", "30", "--batch-size", "4")
    assert code == 0
    assert "A step takes" in text and "0 (Linear), backward" in text and "XNNPACK mm" in text


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("inspect", "absent.pte"), "absent.pte"),
        (("export", "no_colon", "-o", "m.pte"), "module:factory"),
        (("export", "absent:build", "-o", "m.pte"), "No module named"),
        (("export", "os:getcwd", "-o", "m.pte"), "must return"),
    ],
)
def test_failures_are_one_line_and_no_traceback(run, args, message):
    code, _ = run(*args)
    assert code.startswith("error: ") and message in code


def test_export_for_inference(run, tmp_path):
    (tmp_path / "app_model.py").write_text(FACTORY)
    assert run("export", "app_model.py:build", "--inference", "-o", "app.pte")[0] == 0
    forward = Runtime.get().load_program(tmp_path / "app.pte").load_method("forward")
    assert forward.execute([torch.zeros(3, 30)])[0].shape == (3, 3)
