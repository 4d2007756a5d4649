import json

import numpy as np
import pandas
import pytest
import torch
from flwr.serverapp.strategy import FedProx

import fedet
from fedet.data import table
from tests import fleet

PARTS = fleet.partitions()


def lines_of(folder):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    text = (folder / "history.jsonl").read_text()
    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


def test_the_file_holds_the_history_the_settings_and_the_versions(tmp_path):
    result = fleet.simulate(
        [*PARTS, None],
        strategy=FedProx(proximal_mu=0.5),
        config=lambda number: {"lr": np.float32(0.5) / number},
        test=PARTS[0],
        client_tests=[*PARTS, None],
        speeds=np.full(4, 10),
        run_dir=tmp_path,
    )
    saved = fedet.load_run(tmp_path)
    assert saved.history == result.history
    assert saved.history[0].failures[0].client == 3
    assert saved.settings["strategy"][0]["proximal_mu"] == 0.5
    assert saved.settings["program"] == fleet.program().digest
    assert saved.versions["fedet"] == fedet.__version__
    assert torch.__version__.startswith(saved.versions["torch"])
    assert saved.labels == {i: dict(enumerate(np.bincount(y))) for i, (_, y) in enumerate(PARTS)}
    configs = [line["config"] for line in lines_of(tmp_path) if line["type"] == "round"]
    assert configs == [{"lr": lr, "proximal-mu": 0.5} for lr in (0.5, 0.25)]

    frame = saved.to_frame()
    assert frame.equals(result.to_frame())
    last = result.history[-1]
    assert frame.loc[2, ["loss", "accuracy", "client_accuracy"]].tolist() == [
        last.loss,
        last.metrics["accuracy"],
        last.client_metrics["accuracy"],
    ]
    assert (frame.participants.tolist(), frame.bytes_up[2]) == ([3, 3], last.bytes_up)


def test_counting_labels_reads_no_input_and_cannot_end_the_run(tmp_path):
    frame, batches, reads = pandas.DataFrame(PARTS[0][0]).assign(label=PARTS[0][1]), [], []

    class Flaky:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            reads.append(index)
            if reads.count(1) == 2 and index:
                raise OSError("the share is gone")
            return PARTS[1] if index else table(frame, transform=lambda x: batches.append(x) or x)

    fleet.simulate(Flaky(), rounds=1, run_dir=tmp_path)
    assert list(fedet.load_run(tmp_path).labels) == [0]
    assert sum(map(len, batches)) == len(frame)


def test_load_run_takes_a_path():
    with pytest.raises(fedet.ConfigError, match="not a RunResult"):
        fedet.load_run(fleet.simulate(rounds=1))


def test_a_score_that_is_not_a_number_is_still_json(tmp_path):
    fleet.simulate(test=PARTS[0], metrics={"odd": lambda *_: np.nan}, run_dir=tmp_path)
    assert lines_of(tmp_path)[-1]["metrics"]["odd"] is None
    assert np.isnan(fedet.load_run(tmp_path).history[-1].metrics["odd"])


@pytest.mark.parametrize("damage", ["none", "torn", "removed"])
def test_a_resumed_run_has_each_round_once(tmp_path, damage):
    fleet.simulate(run_dir=tmp_path)
    file = tmp_path / "history.jsonl"
    if damage == "torn":
        file.write_bytes(file.read_bytes()[:-30])
        assert len(fedet.load_run(file).history) == 1
    if damage == "removed":
        file.unlink()
    resumed = fleet.simulate(run_dir=tmp_path, resume=True, rounds=4)
    saved = fedet.load_run(tmp_path)
    assert saved.history == resumed.history == fleet.simulate(rounds=4).history
    assert saved.settings["rounds"] == 4
    assert [line["client"] for line in lines_of(tmp_path) if "client" in line] == [0, 1, 2]


def test_a_refused_run_leaves_the_history_alone(tmp_path):
    noise = fedet.LocalDP(clipping_norm=1, epsilon=1, delta=1e-5)
    fleet.simulate(run_dir=tmp_path, local_dp=noise)
    before = lines_of(tmp_path)
    with pytest.raises(fedet.ConfigError, match="earlier run"):
        fleet.simulate(run_dir=tmp_path)
    with pytest.raises(fedet.ConfigError, match="local_dp"):
        fleet.simulate(run_dir=tmp_path, resume=True, rounds=3)
    assert lines_of(tmp_path) == before


@pytest.mark.parametrize(("answer", "rounds"), [(True, 2), (np.True_, 2), (17, 4), (None, 4)])
def test_only_true_from_the_callback_stops_the_run(tmp_path, answer, rounds):
    result = fleet.simulate(rounds=4, run_dir=tmp_path, on_round=lambda r: r.round > 1 and answer)
    assert len(result.history) == len(fedet.load_run(tmp_path).history) == rounds


@pytest.mark.parametrize(
    ("change", "text"),
    [
        (lambda text: text.replace('"version": 2', '"version": 3'), "version 3.*Upgrade"),
        (lambda text: text.replace("\n", "\n{oops\n", 1), "Line 2 of"),
        (lambda text: text.replace('"updated"', '"up"'), "is damaged"),
        (lambda text: '{"type": "other"}\n', "not a fedet history"),
        (lambda text: "[1]\n", "Line 1 of"),
    ],
)
def test_a_file_that_cannot_be_read_is_refused(tmp_path, change, text):
    fleet.simulate(run_dir=tmp_path)
    file = tmp_path / "history.jsonl"
    file.write_text(change(file.read_text()))
    with pytest.raises(fedet.FedetError, match=text):
        fedet.load_run(tmp_path)


def test_the_settings_of_a_private_run_hold_no_internals(tmp_path):
    strategy = fedet.central_dp(clients=3, clipping_norm=1, noise_multiplier=1)
    fleet.simulate(rounds=1, strategy=strategy, run_dir=tmp_path)
    settings = fedet.load_run(tmp_path).settings
    assert settings["dp"]["sample_size"] == 3 and "on_release" not in settings["dp"]
    assert "fraction_train" not in settings["strategy"][0]
