"""What a device keeps: across restarts, kills, full disks and damage."""

import contextlib
import resource
import subprocess
import sys

import numpy as np
import pytest
import torch

import fedet
from fedet.storage import write_tensors
from tests import fleet
from tests.device.support import PARTS, contents, fit, flip_a_bit, nodes, run
from tests.fleet import assert_close, assert_same, mlp, normed

HEAD = ("head.weight", "head.bias")

# Kills a writer before each line that it runs in turn, and then in the middle of its data.
KILL_EVERYWHERE = """
import itertools, os, resource, signal, sys
from pathlib import Path
import numpy as np
from fedet.device.state import DiskStore

store, digest = DiskStore(Path("state")), "0" * 64
keys = [f"{digest}.{kind}" for kind in ("personal", "residual", "global")]

def write(value):
    store[keys[0]] = store[keys[1]] = tensors = {"w": np.full(1000, value), "b": np.array(value)}
    store.save_global(digest, tensors, {"method": "forward"})

def before_line(number):
    lines = itertools.count()
    def trace(frame, event, _):
        if event == "line" and next(lines) == number:
            os.kill(os.getpid(), signal.SIGKILL)
        return trace if frame.f_globals["__name__"].startswith("fedet") else None
    sys.settrace(trace)

def at_byte(number):
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (number, number))

def values():
    found = [store.get(key) for key in keys]
    assert all((tensors["w"] == tensors["b"]).all() for tensors in found)
    assert store.latest() == digest
    return [int(tensors["b"]) for tensors in found]

write(0)
outcomes, versions = set(), itertools.count(1)
for arm, points in ((before_line, range(5000)), (at_byte, range(0, 20000, 500))):
    for point in points:
        old, new = values(), next(versions)
        if not (child := os.fork()):
            arm(point)
            write(new)
            os._exit(0)
        status = os.waitpid(child, 0)[1]
        assert all(now in (before, new) for now, before in zip(values(), old))
        outcomes.add(values().count(new))
        if not status:
            break
        assert os.WIFSIGNALED(status)
    assert point and not status
assert outcomes == {0, 1, 2, 3}
assert not list(Path("state").rglob("*.tmp"))
"""
APPLICATION = """
import sys
import numpy as np
import fedet

device, x = fedet.Device(sys.argv[1]), np.load(sys.argv[2])
print("ready", flush=True)
seen = [device.latest_model().predict(x)]
for _ in range(100_000):
    stop = (device.folder / "stop").exists()
    if not np.array_equal(output := device.latest_model().predict(x), seen[-1]):
        seen.append(output)
    if stop:
        break
np.save(sys.argv[3], seen)
assert not {"flwr", "torch"} & set(sys.modules)
"""


def state_file(folder, kind, build=mlp):
    return folder / "state" / fleet.program(build).digest / f"{kind}.safetensors"


def personal_client(folder):
    return fedet.ExecuTorchClient(
        fleet.program(), PARTS[0], personal="head.*", device=fedet.Device(folder)
    )


def predictions(state, x):
    return fleet.loaded(mlp, state)(torch.tensor(x)).detach().numpy()


@contextlib.contextmanager
def no_room_beyond(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_personal_tensors_survive_restarts_and_another_program(tmp_path):
    options = {"personal": "head.*", "run_dir": tmp_path / "run", "evaluate_clients": True}
    run(nodes(tmp_path, personal="head.*"), **options)
    run(nodes(tmp_path, personal="head.*"), normed, personal="head.*")
    assert "bn.weight" in fedet.Device(tmp_path / "0").latest_model().state_dict()
    run(nodes(tmp_path, personal="head.*"), rounds=2, resume=True, **options)

    shared, own = fleet.fedavg(mlp, PARTS, 2, personal=HEAD)
    for node, (x, _) in enumerate(PARTS):
        device = fedet.Device(tmp_path / str(node))
        expected = predictions(shared | own[node], x)
        np.testing.assert_allclose(device.latest_model().predict(x), expected, atol=1e-5)
        assert "bn.weight" in device.latest_model(fleet.program(normed).digest).state_dict()


def test_residuals_survive_a_restart(tmp_path):
    options = {"compression": "topk:0.1"}
    whole = run(nodes(tmp_path / "whole"), rounds=2, **options).state_dict

    def in_two_runs(root, between):
        run(nodes(root), run_dir=root / "run", **options)
        between(state_file(root / "0", "residual"))
        return run(nodes(root), run_dir=root / "run", rounds=2, resume=True, **options).state_dict

    assert_same(in_two_runs(tmp_path / "kept", lambda _: None), whole)
    lost = in_two_runs(tmp_path / "lost", lambda path: path.unlink())
    assert any((lost[name] != whole[name]).any() for name in whole)


def test_a_new_run_does_not_get_the_last_runs_residual(tmp_path):
    first, second = (run(nodes(tmp_path), rounds=2, compression="topk") for _ in range(2))
    assert_same(second.state_dict, first.state_dict)


def test_the_latest_model_is_the_one_scored_before_the_device_has_trained(tmp_path):
    device, start = fedet.Device(tmp_path), fleet.train(mlp(), PARTS[1])
    client = fedet.ExecuTorchClient(
        fleet.program(), PARTS[0], PARTS[0], personal="head.*", device=device
    )
    client.evaluate(list(start.values()), {})
    assert_same(device.latest_model().state_dict(), start)

    client.fit(list(start.values()), fleet.IN_ORDER)
    trained = fleet.train(fleet.loaded(mlp, start), PARTS[0])
    assert_close(device.latest_model().state_dict(), start | {name: trained[name] for name in HEAD})


def test_a_kill_at_any_point_of_a_write_leaves_the_old_file_or_the_new(tmp_path):
    command = [sys.executable, "-c", KILL_EVERYWHERE]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr


def test_a_full_disk_destroys_nothing(tmp_path):
    fit(personal_client(tmp_path))
    before, state = contents(tmp_path), personal_client(tmp_path).state_dict()
    client = personal_client(tmp_path)
    with pytest.raises(fedet.FedetError, match=r"personal.*untouched"), no_room_beyond(100):
        fit(client)
    assert contents(tmp_path) == before
    assert_same(client.state_dict(), state)
    expected = fleet.train(fleet.loaded(mlp, state), PARTS[0])
    assert_close(fit(client)[0], expected)


@pytest.mark.parametrize(
    ("kind", "options"), [("personal", {"personal": "head.*"}), ("residual", {})]
)
def test_a_damaged_file_that_only_the_device_has_is_named_and_left(tmp_path, kind, options):
    app = nodes(tmp_path, **options)
    options = options | {"compression": "topk", "run_dir": tmp_path / "run"}
    run(app, **options)
    flip_a_bit(path := state_file(tmp_path / "0", kind))
    damaged = path.read_bytes()
    (failure,) = run(app, rounds=2, resume=True, **options).history[-1].failures
    assert f"{path} is damaged" in failure.reason
    assert path.read_bytes() == damaged
    path.unlink()
    assert not run(app, rounds=3, resume=True, **options).history[-1].failures


def test_state_from_a_newer_fedet_is_refused(tmp_path):
    write_tensors(state_file(tmp_path, "personal"), {}, kind="personal state", version=2)
    with pytest.raises(fedet.FedetError, match="Upgrade fedet"):
        fit(personal_client(tmp_path))


@pytest.mark.parametrize("name", ["*/global.safetensors", "latest.safetensors", "../cache/*"])
def test_a_damaged_copy_is_named_and_the_next_run_replaces_it(tmp_path, name):
    device = fedet.Device(tmp_path / "0")
    with pytest.raises(fedet.StateError, match="no global model yet"):
        device.latest_model()
    run(nodes(tmp_path))
    flip_a_bit(next((device.folder / "state").glob(name)))
    with pytest.raises(fedet.FedetError, match="damaged"):
        device.latest_model()
    result = run(nodes(tmp_path))
    assert_same(device.latest_model().state_dict(), result.state_dict)


def test_a_model_that_is_not_finite_does_not_replace_the_latest(tmp_path):
    client = personal_client(tmp_path)
    fit(client)
    before = contents(tmp_path)
    with pytest.raises(fedet.FedetError, match="nan"):
        client.fit([array * np.nan for array in client.get_parameters()], {})
    assert contents(tmp_path) == before


def test_an_application_predicts_while_the_node_trains(tmp_path, monkeypatch):
    run(nodes(tmp_path))
    np.save(tmp_path / "x.npy", x := PARTS[0][0])
    monkeypatch.setenv("FEDET_RUNTIME", "lean")
    command = [sys.executable, "-c", APPLICATION, "0", "x.npy", "seen.npy"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE) as application:
        try:
            assert application.stdout.readline() == b"ready\n"
            run(nodes(tmp_path), rounds=12, evaluate_clients=True)
        finally:
            (tmp_path / "0" / "stop").touch()
    assert application.returncode == 0

    models = np.array([predictions(fleet.fedavg(mlp, PARTS, n)[0], x) for n in range(13)])
    distances = np.abs(np.load(tmp_path / "seen.npy")[:, None] - models).max(axis=(2, 3))
    assert distances.min(axis=1).max() < 1e-5  # Each answer is that of one whole round's model.
    rounds = distances.argmin(axis=1).tolist()
    assert rounds == sorted(rounds) and rounds[-1] == 12
