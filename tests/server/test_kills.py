"""A kill leaves a folder as it is at that moment, so each moment's copy must resume."""

import os
import pathlib
import shutil
import sqlite3

import pytest
from flwr.serverapp.strategy import FedAdam, FedAvg

import fedet
from fedet.algorithms import Ditto, FedBuff, Scaffold
from fedet.simulation import states
from tests import fleet
from tests.fleet import assert_same
from tests.server.released import write as released

PARTS = fleet.partitions(10, 19, 12)
RUNS = {
    "adam": lambda: {"strategy": FedAdam(), "build": fleet.normed},
    "client state": lambda: {"personal": "head.*", "compression": "topk:0.2"},
    "scaffold": lambda: {"algorithm": Scaffold(), "strategy": FedAvg(fraction_train=0.7)},
    "ditto": lambda: {"algorithm": Ditto()},
    "fedbuff": lambda: {
        "strategy": FedBuff(buffer=2, concurrency=3),
        "speeds": [10, 7, 30],
        "compression": "topk:0.2",
    },
}


def moments(folder, monkeypatch, run):
    """What `run` returns, and the folder's files before and after each write that it makes."""
    seen = {}

    def look(*_):
        files = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
        seen[frozenset(files.items())] = files

    def watched(function):
        def call(*args, **kwargs):
            look()
            result = function(*args, **kwargs)
            look()
            return result

        return call

    def connect(*args, connect=sqlite3.connect, **kwargs):
        db = connect(*args, **kwargs)
        db.set_trace_callback(look)
        return db

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", watched(os.fsync))
        patch.setattr(pathlib.Path, "replace", watched(pathlib.Path.replace))
        patch.setattr(sqlite3, "connect", connect)
        result = run(run_dir=folder, on_round=look)
    return result, list(seen.values())


def laid_out(folder, files):
    folder.mkdir()
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def assert_same_run(actual, expected):
    assert actual.history == expected.history
    assert_same(actual.state_dict, expected.state_dict)
    assert actual.best == expected.best
    if expected.best is not None:
        assert_same(actual.best.state_dict, expected.best.state_dict)


@pytest.mark.parametrize("name", RUNS)
def test_a_kill_at_any_write_resumes_to_the_same_bits(tmp_path, monkeypatch, name):
    def run(**options):
        # The last round is a bad one, so the best model is another than the last.
        options |= {"config": lambda n: {"lr": 9.0 if n == 3 else 0.1}, "keep_best": "train_loss"}
        return fleet.simulate(PARTS, rounds=3, **RUNS[name](), **options)

    monkeypatch.setattr(states, "IN_MEMORY", 1)
    (tmp_path / "run").mkdir()
    whole, snapshots = moments(tmp_path / "run", monkeypatch, run)
    assert len(snapshots) > 15
    for index, files in enumerate(snapshots):
        folder = laid_out(tmp_path / str(index), files)
        if "checkpoint.safetensors" in files:
            assert fedet.load_run(folder).best is not None
        resumed = run(run_dir=folder, resume=True)
        assert_same_run(resumed, whole)
        assert_same_run(fedet.load_run(folder), whole)
        assert list(resumed.personal) == list(whole.personal)
        for client, tensors in whole.personal.items():
            assert_same(resumed.personal[client], tensors)


def test_a_kill_while_a_released_run_is_upgraded(tmp_path, monkeypatch):
    def run(**options):
        return released.simulated(rounds=3, resume=True, **options)

    first = shutil.copytree(released.HERE / "personal", tmp_path / "run")
    whole, snapshots = moments(first, monkeypatch, run)
    for index, files in enumerate(snapshots):
        assert_same_run(run(run_dir=laid_out(tmp_path / str(index), files)), whole)
