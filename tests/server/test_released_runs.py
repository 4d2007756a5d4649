"""Run directories that released commits wrote. The scripts in `released/` say how."""

import shutil

import numpy as np
import pytest

import fedet
from tests.fleet import assert_close
from tests.server.released.write import HERE, RUNS
from tests.server.released.write_v2 import RUNS_V2, V2


@pytest.mark.parametrize("name", ["personal", "adam"])
def test_a_released_run_resumes_to_the_released_result(tmp_path, name):
    folder = shutil.copytree(HERE / name, tmp_path / name)
    seen = []
    RUNS[name](rounds=3, run_dir=folder, resume=True, on_round=seen.append)
    result = RUNS[name](rounds=4, run_dir=folder, resume=True, on_round=seen.append)
    assert [record.round for record in seen] == [3, 4]
    assert [record.round for record in result.history] == [1, 2, 3, 4]
    assert fedet.load_run(folder).history == result.history
    assert_close(result.state_dict, dict(np.load(HERE / f"{name}.npz")), 1e-6)


@pytest.mark.parametrize("name", ["private", "sampled", "accountant"])
def test_a_released_run_resumes_with_the_epsilon_that_it_truly_spent(tmp_path, name):
    folder = shutil.copytree(HERE / name, tmp_path / name)
    true = [record.epsilon for record in RUNS[name](rounds=4).history]
    for rounds in (2, 3, 4):  # The first has no round left to run.
        resumed = RUNS[name](rounds=rounds, run_dir=folder, resume=True)
        assert [record.epsilon for record in resumed.history] == pytest.approx(true[:rounds])
        assert fedet.load_run(folder).history == resumed.history


def test_a_released_fleet_has_its_history_in_the_checkpoint():
    assert [record.round for record in fedet.load_run(HERE / "adam").history] == [1, 2]


def test_a_released_history_loads():
    saved = fedet.load_run(HERE / "personal")
    assert [len(record.client_scores) for record in saved.history] == [4, 4]
    assert saved.settings["compression"] == "topk:0.2"
    assert saved.round == 2
    assert list(saved.state_dict) == ["body.weight", "body.bias"]
    assert sum(saved.labels[2].values()) == 36


def test_a_second_format_run_resumes_with_its_algorithms_state_and_best_model(tmp_path):
    folder = shutil.copytree(V2 / "scaffold", tmp_path / "run")
    assert fedet.load_run(folder).best.round == 2
    result = RUNS_V2["scaffold"](rounds=4, run_dir=folder, resume=True)
    assert_close(result.state_dict, dict(np.load(V2 / "scaffold.npz")), 1e-6)
    assert fedet.load_run(folder).history == result.history


@pytest.mark.parametrize("name", ["adaptive", "accountant"])
def test_a_second_format_run_resumes_with_its_epsilon(tmp_path, name):
    folder = shutil.copytree(V2 / name, tmp_path / name)
    true = [record.epsilon for record in RUNS_V2[name](rounds=4).history]
    stored = [record.epsilon for record in fedet.load_run(folder).history]
    resumed = RUNS_V2[name](rounds=4, run_dir=folder, resume=True)
    assert [record.epsilon for record in resumed.history] == pytest.approx(stored + true[2:])


def test_a_released_device_serves_the_same_model(tmp_path):
    device = fedet.Device(shutil.copytree(V2 / "device", tmp_path / "device"))
    device.install(HERE / "model.pte")
    assert_close(device.latest_model().state_dict(), dict(np.load(V2 / "device.npz")), 0)
