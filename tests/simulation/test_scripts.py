"""The federation's examples and simulations, run as a user would run them."""

import copy
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fedet
from fedet.data import digits
from tests import fleet

ROOT = Path(__file__).parents[2]
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")


def python(*arguments, cwd):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_private_example(capsys):
    runpy.run_path(str(ROOT / "examples" / "private_rounds.py"))
    accuracy, epsilon = re.search(r"Accuracy (\S+)%.*= (\S+)", capsys.readouterr().out).groups()
    assert float(accuracy) > 50
    assert float(epsilon) <= 8


def test_the_moon_example_trains_as_its_definition_does_in_pytorch():
    example = runpy.run_path(str(ROOT / "examples" / "moon.py"))
    net, loss = example["Net"], example["loss"]
    x, y = (torch.as_tensor(part[:48]) for part in digits()[0])
    torch.manual_seed(0)
    model, z = net(), torch.randn(24, 32)
    program = fedet.export(model, loss, (x[:24], {"label": y[:24], "global": z, "last": -z}))
    parts = list(zip(x.split(24), y.split(24), strict=True))
    options = {"rounds": 3, "config": {"lr": 0.5, "local-epochs": 2}, "workers": 0}
    result = fedet.simulate(program, parts, algorithm=example["Moon"](), **options)

    last = [model, model]
    for _ in range(3):
        for i, (x, y) in enumerate(parts):
            targets = {"global": model(x)["z"].detach(), "last": last[i](x)["z"].detach()}
            last[i] = copy.deepcopy(model)
            sgd = torch.optim.SGD(last[i].parameters(), lr=0.5)
            for _ in range(2):
                sgd.zero_grad()
                loss(last[i](x), {"label": y, **targets}).backward()
                sgd.step()
        first, second = (each.state_dict() for each in last)
        model.load_state_dict({name: (first[name] + second[name]) / 2 for name in first})
    fleet.assert_close(result.state_dict, fleet.state_of(model))
    weights = sum(array.nbytes for array in result.state_dict.values())
    assert result.history[-1].bytes_up < 1.1 * len(parts) * weights


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moon", "feddyn"])
def test_the_examples_of_algorithms(tmp_path, name):
    output = python(ROOT / "examples" / f"{name}.py", cwd=tmp_path)
    assert float(re.findall(r"accuracy (\S+)", output)[-1]) > 0.85


@pytest.mark.long
@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs dataset-fashion-mnist")
def test_fedbuff_needs_under_half_of_fedavgs_simulated_time(tmp_path):
    script = ROOT / "simulations" / "fedbuff.py"
    table = python(script, "--seeds=1", "--rounds=8", "--examples=12000", cwd=tmp_path)
    assert float(table.split("|")[-2]) <= 0.5


@pytest.mark.slow
def test_the_pytest_example_in_a_project_of_its_own(tmp_path):
    (tmp_path / "test_rounds.py").write_text((ROOT / "examples" / "test_rounds.py").read_text())
    assert "3 passed" in python("-m", "pytest", "-q", cwd=tmp_path)


@pytest.mark.long
def test_flowers_own_engine(tmp_path):
    output = python(ROOT / "simulations" / "flower_engine.py", cwd=tmp_path)
    assert float(re.search(r"Accuracy: (\S+)%", output)[1]) > 90


def test_the_reproduction_does_not_carry_on_a_shorter_trial(tmp_path, monkeypatch):
    fleet.simulate(config={"local-epochs": 1}, run_dir=tmp_path / "fedavg-iid")
    folders = ["--runs", str(tmp_path), "--data-dir", str(tmp_path)]
    monkeypatch.setattr(sys, "argv", ["niid_bench.py", "fedavg-iid", *folders])
    with pytest.raises(SystemExit, match="a run with --epochs 1, not 10"):
        runpy.run_path(str(ROOT / "simulations" / "niid_bench.py"), run_name="__main__")


@pytest.mark.long
@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs dataset-fashion-mnist")
def test_the_reproduction_resumes_and_reports(tmp_path):
    script = ROOT / "simulations" / "niid_bench.py"
    for rounds in (1, 2):
        output = python(script, "fedprox-dirichlet", "--epochs=1", "--rounds", rounds, cwd=tmp_path)
        assert re.findall(r"^round (\d+)", output, re.MULTILINE) == [str(rounds)]
    history = fedet.load_run(tmp_path / "runs" / "fedprox-dirichlet").history
    best = 100 * max(record.metrics["accuracy"] for record in history)
    table = python(script, "results", "--plot", "curves.png", cwd=tmp_path)
    assert f"| FedProx, Dirichlet 0.5 | 88.15 ± 0.42 | {best:.2f} |" in table
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")
