import dataclasses
import os
import pickle
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
from flwr.app import Context, RecordDict
from flwr.server.strategy import FedAvg

import fedet
from fedet.server.run_dir import history, journal
from fedet.simulation import run as simulation
from fedet.simulation import states
from fedet.simulation.grid import LocalGrid
from fedet.storage import write_tensors
from fedet.testing import Federation
from tests import fleet
from tests.fleet import assert_same

PARTS = fleet.partitions()
PERSONAL = {"personal": "head.*", "client_tests": PARTS}


def test_a_round_adds_the_same_to_the_folder_whatever_its_number(tmp_path):
    sizes = []

    def measure(_):
        sizes.append({path.name: path.stat().st_size for path in tmp_path.iterdir()})

    fleet.simulate(rounds=30, run_dir=tmp_path, on_round=measure, **PERSONAL)
    assert abs(sizes[-1]["checkpoint.safetensors"] - sizes[1]["checkpoint.safetensors"]) <= 16
    assert sizes[-1]["checkpoint.sqlite"] - sizes[1]["checkpoint.sqlite"] < 28 * 1000


def test_a_checkpoint_writes_only_the_states_that_changed(tmp_path, monkeypatch):
    written, unsaved = [], states.States.unsaved

    def spy(self):
        written.append(tuple(dict(unsaved(self))))
        return unsaved(self)

    monkeypatch.setattr(states.States, "unsaved", spy)
    parts = fleet.partitions(*[8] * 6)
    options = {"personal": "head.*", "client_tests": parts, "run_dir": tmp_path, "resume": True}
    for rounds in (3, 5):
        result = fleet.simulate(parts, rounds=rounds, strategy=FedAvg(fraction_fit=0.4), **options)
    assert written == [record.participants for record in result.history]


def test_states_on_disk_and_in_parts_give_the_same_bits(tmp_path, monkeypatch):
    expected = fleet.simulate(rounds=3, **PERSONAL)
    assert type(expected.personal) is dict
    monkeypatch.setattr(states, "IN_MEMORY", 1)
    monkeypatch.setattr(simulation, "IN_MEMORY", 1)
    monkeypatch.setattr(journal, "_PART", 100)
    fleet.simulate(run_dir=tmp_path / "run", **PERSONAL)
    result = fleet.simulate(rounds=3, run_dir=tmp_path / "run", resume=True, **PERSONAL)
    shutil.rmtree(tmp_path / "run")
    assert result.personal.get(3) is None
    for personal in (result.personal, pickle.loads(pickle.dumps(result)).personal):
        assert list(personal) == [0, 1, 2]
        for client, tensors in expected.personal.items():
            assert_same(personal[client], tensors)


def test_states_of_changing_sizes(monkeypatch):
    monkeypatch.setattr(states, "IN_MEMORY", 500)
    rng, file, expected = np.random.default_rng(0), states.States(), {}
    for size in range(300):
        node = int(rng.integers(5))
        file[node] = expected[node] = rng.bytes(int(rng.integers(size + 1)))
        assert all(file.get(node, b"") == state for node, state in expected.items())
    assert file.size < 4 * 5 * 300


def test_what_a_strategy_reports_survives_a_resume_exactly(tmp_path):
    odd = {"blob": b"\xff\0", "pair": (1, float("inf")), "counts": np.arange(6).reshape(2, 3)}

    def run(**options):
        strategy = FedAvg(fit_metrics_aggregation_fn=lambda _: odd)
        return fleet.simulate(strategy=strategy, run_dir=tmp_path, **options)

    first = run().history[0].strategy_metrics
    np.testing.assert_equal(run(resume=True).history[0].strategy_metrics, first)
    assert first["train"]["blob"] == odd["blob"]


def test_two_runs_cannot_share_a_folder(tmp_path):
    def intrude(_):
        with pytest.raises(fedet.ConfigError, match="Another run is using"):
            fleet.simulate(run_dir=tmp_path, resume=True, rounds=5)

    fleet.simulate(run_dir=tmp_path, on_round=intrude)
    assert len(fleet.simulate(run_dir=tmp_path, resume=True, rounds=3).history) == 3


def test_without_a_lock_two_runs_still_do_not_mix(tmp_path):
    first = Federation(fleet.app(), fleet.program(), run_dir=tmp_path)
    first.run_round()
    second = Federation(fleet.app(), fleet.program(), run_dir=tmp_path, resume=True)
    second.run_round()
    with pytest.raises(fedet.ConfigError, match="perhaps another run"):
        first.run_round()
    assert fedet.load_run(tmp_path).history == second.history


HOLDER = """
import os, signal, sys
from tests import fleet

def die(_):
    if os.fork():
        os.kill(os.getpid(), signal.SIGKILL)
    print(flush=True)
    sys.stdin.read()
    os._exit(0)

fleet.simulate(run_dir=sys.argv[1], on_round=die)
"""


def test_a_killed_run_leaves_no_lock_though_its_child_lives(tmp_path):
    command = [sys.executable, "-c", HOLDER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert holder.wait(60) == -signal.SIGKILL
        assert len(fleet.simulate(run_dir=tmp_path, resume=True).history) == 2


def flip_a_state(file, state):
    data = bytearray(file.read_bytes())
    data[data.rindex(state.tobytes())] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("damage", ["removed", "cut", "text", "bit", "other run", "older", "newer"])
def test_a_journal_that_does_not_fit_is_refused(tmp_path, damage):
    def run(name, rounds):
        return fleet.simulate(run_dir=tmp_path / name, rounds=rounds, resume=True, **PERSONAL)

    run("run", 1)
    early = shutil.copytree(tmp_path / "run", tmp_path / "early")
    head, file = run("run", 2).personal[0]["head.weight"], tmp_path / "run" / "checkpoint.sqlite"
    run("other", 2)
    {
        "removed": file.unlink,
        "cut": lambda: os.truncate(file, 5000),
        "text": lambda: file.write_text("no database " * 100),
        "bit": lambda: flip_a_state(file, head),
        "other run": lambda: shutil.copy(tmp_path / "other" / file.name, file),
        "older": lambda: shutil.copy(early / file.name, file),
        "newer": lambda: shutil.copy(early / "checkpoint.safetensors", file.parent),
    }[damage]()
    before = {path.name: path.read_bytes() for path in file.parent.iterdir()}
    with pytest.raises(fedet.FedetError, match=r"checkpoint\.sqlite is damaged or is not"):
        run("run", 3)
    assert {path.name: path.read_bytes() for path in file.parent.iterdir()} == before


def test_a_newer_checkpoint_is_refused(tmp_path):
    write_tensors(tmp_path / "checkpoint.safetensors", {}, kind="checkpoint", version=4)
    for call in (fedet.load_run, lambda path: fleet.simulate(run_dir=path, resume=True)):
        with pytest.raises(fedet.FedetError, match=r"version 4.*Upgrade"):
            call(tmp_path)


def test_a_wrong_or_oversized_history_is_refused_from_its_first_bytes(tmp_path, monkeypatch):
    fleet.simulate(run_dir=tmp_path)
    file, other = tmp_path / "history.jsonl", tmp_path / "video"
    other.write_bytes(b"{")
    os.truncate(other, 2**40)
    with pytest.raises(fedet.FedetError, match="not a fedet history"):
        fedet.load_run(other)
    os.truncate(file, 2**40)
    with pytest.raises(fedet.FedetError, match="more memory than is free"):
        fedet.load_run(file)
    os.truncate(file, 2**20)
    monkeypatch.setattr(history, "_LONGEST_LINE", 10_000)
    with pytest.raises(fedet.FedetError, match="more than 10,000 characters"):
        fedet.load_run(file)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(fedet.FedetError, match="not an ordinary file"):
        fedet.load_run(tmp_path / "pipe")


def test_a_history_that_an_editor_saved_is_the_same(tmp_path):
    result, file = fleet.simulate(run_dir=tmp_path), tmp_path / "history.jsonl"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert fedet.load_run(tmp_path).history == result.history
    assert len(fleet.simulate(run_dir=tmp_path, resume=True, rounds=3).history) == 3


def test_a_server_app_writes_the_history_as_it_goes(tmp_path):
    seen = []
    server = fedet.server_app(
        fleet.program(),
        rounds=2,
        config=fleet.IN_ORDER,
        test=PARTS[0],
        keep_best="loss",
        run_dir=tmp_path,
        on_round=lambda _: seen.append(fedet.load_run(tmp_path)),
    )
    server(LocalGrid.serving(fleet.app(), 3), Context(1, 0, {}, RecordDict(), {}))
    assert [(len(saved.history), saved.round) for saved in seen] == [(1, 1), (2, 2)]
    assert (seen[-1].history, seen[-1].best) == (server.result.history, server.result.best)
    assert seen[-1].settings["config"] == fleet.IN_ORDER


def test_the_last_model_has_all_of_its_own_names_shapes_and_types(tmp_path):
    result = fleet.simulate(build=fleet.normed, personal="head.*", run_dir=tmp_path)
    saved = fedet.load_run(tmp_path).state_dict
    assert_same(saved, result.state_dict)
    for name, array in result.state_dict.items():
        assert (saved[name].shape, saved[name].dtype) == (array.shape, array.dtype)
    fedet.apply_state(fleet.normed(), saved)
    assert fedet.load_run(tmp_path / "history.jsonl").state_dict is None


def test_on_round_reaches_the_model_and_the_history_does_not_hold_it():
    seen = []
    result = fleet.simulate(on_round=lambda r: seen.append((dataclasses.asdict(r), r.state_dict)))
    assert_same(seen[0][1], fleet.simulate(rounds=1).state_dict)
    assert_same(seen[1][1], result.state_dict)
    assert "state_dict" not in seen[0][0]
    with pytest.raises(fedet.FedetError, match="only inside on_round"):
        _ = result.history[0].state_dict


def test_the_users_of_by_user_keep_their_names(tmp_path):
    parts = fedet.data.by_user(fleet.examples(30), ["zoë", "amy", "bob"] * 10)
    assert [part.name for part in parts] == ["amy", "bob", "zoë"]
    chosen = [parts[2], fedet.data.Subset(parts[0], range(8))]
    for resume in (False, True):
        result = fleet.simulate(chosen, client_tests=chosen, run_dir=tmp_path, resume=resume)
    saved = fedet.load_run(tmp_path)
    assert result.names == saved.names == {0: "zoë", 1: "amy"}
    frame = saved.client_frame()
    assert frame.equals(result.client_frame())
    assert (frame.name.tolist(), frame.updates.tolist()) == (["zoë", "amy"], [2, 2])
    assert frame.loss[1] == result.history[-1].client_scores[1]["loss"]


def test_only_a_run_dir_needs_fcntl():
    code = "import sys; sys.modules['fcntl'] = None; import fedet.server"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
