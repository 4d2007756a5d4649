"""A device's ledger, and its owner's say over DP."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from flwr.app import Context
from flwr.clientapp import ClientApp
from typer.testing import CliRunner

import fedet
from fedet.cli.device import device_app
from fedet.client.budget import Budget
from fedet.device import ledger
from fedet.errors import FedetError
from fedet.node.apps import read_settings
from fedet.storage import write_tensors
from tests import fleet
from tests.privacy.test_record_level import PARTS, PRIVATE, program, request, true_epsilon
from tests.privacy.test_secagg import plain_requests

LOCAL = fedet.LocalDP(clipping_norm=1.0, epsilon=1.0)
STEP = 1.5, 0.5  # The noise and the rate. A round has two steps.


def started(folder, build=program, personal=(), **options):
    """A node's app as after a restart. Without `build` it takes the server's program."""

    def client_fn(_):
        return fedet.ExecuTorchClient(build and build(), PARTS[0], PARTS[0], personal=personal)

    app = fedet.client_app(client_fn, **options)

    def on_device(message, context):
        context.node_config["fedet-device"] = str(folder)
        return app(message, context)

    return on_device


def test_the_cap_holds_over_restarts_programs_and_kinds_of_dp(tmp_path):
    (tmp_path / "device.toml").write_text("max-epsilon = 4.0")
    assert fleet.ask(started(tmp_path, fleet.program, local_dp=LOCAL), request()).has_content()
    replies = [fleet.ask(started(tmp_path, record_dp=PRIVATE), request()) for _ in range(5)]
    done, local = sum(reply.has_content() for reply in replies), (LOCAL.stddev / 2, 1, 1)
    assert "max-epsilon is 4" in replies[done].error.reason
    assert fedet.Device(tmp_path).epsilon == true_epsilon(local, (*STEP, 2 * done))
    assert fedet.Device(tmp_path).epsilon <= 4 < true_epsilon(local, (*STEP, 2 * done + 2)).expected
    large = fedet.LocalDP(clipping_norm=1.0, epsilon=3.9)
    assert "max-epsilon" in fleet.ask(started(tmp_path, local_dp=large), request()).error.reason


@pytest.mark.filterwarnings("ignore:Nothing on this client reads")
def test_no_request_lifts_the_cap(tmp_path):
    (tmp_path / "device.toml").write_text("max-epsilon = 3")
    config = {"local-steps": 10**15, "max-epsilon": 1e9, "delta": 0.1, "fedet-rounds": 1}
    reply = fleet.ask(started(tmp_path, record_dp=PRIVATE), request(**config))
    assert ("max-epsilon is 3" in reply.error.reason, fedet.Device(tmp_path).epsilon) == (True, 0)


@pytest.mark.parametrize("line", ["require-dp = true", "max-epsilon = 9"])
def test_a_device_that_requires_dp_sends_nothing_without_it(tmp_path, line):
    (tmp_path / "device.toml").write_text(line)
    for content, kind in plain_requests()[:4]:
        assert "requires DP" in fleet.ask(started(tmp_path), content, kind).error.reason

    def client_fn(context: Context):
        device = fedet.Device(tmp_path)
        return fedet.ExecuTorchClient(program(), PARTS[0], device=device).to_client()

    reply = fleet.ask(ClientApp(client_fn), *plain_requests()[2])
    assert "requires DP" in reply.content["fitres.status"]["message"]
    local = started(tmp_path, local_dp=LOCAL)
    assert dict(fleet.ask(local, request()).content["metrics"]) == {"num-examples": 1}
    assert "protect a score" in fleet.ask(local, request(), "evaluate").error.reason


@pytest.mark.parametrize("vouch", ["install", "pin"])
def test_the_owner_must_vouch_for_the_program_that_clips(federation, tmp_path, vouch):
    (tmp_path / "device.toml").write_text("require-dp = true")
    fed = federation(started(tmp_path, None, record_dp=PRIVATE), program(), clients=1)
    assert "must vouch" in fed.run_round().failures[0].reason
    if vouch == "install":
        fedet.Device(tmp_path).install(program())
    else:
        (tmp_path / "device.toml").write_text(f'require-dp = true\nprograms = "{program().digest}"')
    assert fed.run_round().client_epsilons == {0: true_epsilon((*STEP, 2))}


def test_personal_tensors_that_had_no_noise_never_reach_an_update(tmp_path):
    private = started(tmp_path, personal="head.*", record_dp=PRIVATE)
    assert all(fleet.ask(private, request()).has_content() for _ in range(2))
    assert fleet.ask(started(tmp_path, personal="head.*"), request()).has_content()
    assert "trained without record-level DP" in fleet.ask(private, request()).error.reason


@pytest.mark.parametrize(
    "options", [{"record_dp": PRIVATE}, {"local_dp": fedet.LocalDP(clipping_norm=1e-9, epsilon=1)}]
)
def test_a_residual_that_had_no_noise_is_dropped(tmp_path, options):
    config = {"fedet-compression": "topk:0.1", "server-round": 2}
    fleet.ask(started(tmp_path), request(lr=1.0, **config))
    state, key = fedet.Device(tmp_path).state, f"{program().digest}.residual"
    assert np.abs(state.get(key)["head.weight"]).max() > 1e-3
    fleet.ask(started(tmp_path, **options), request(lr=0.0, **config))
    assert np.abs((state.get(key) or {}).get("head.weight", 0)).max() < 1e-6


def test_a_fit_whose_noised_steps_overflow_is_charged(tmp_path):
    app = started(tmp_path, record_dp=PRIVATE)
    assert fleet.ask(app, request(**{"batch-size": 10**6})).has_error()
    assert fedet.Device(tmp_path).epsilon == 0
    assert fleet.ask(app, request(**{"lr": 1e30, "weight-decay": 1.0})).has_error()
    assert fedet.Device(tmp_path).epsilon == true_epsilon((*STEP, 2))


@pytest.mark.parametrize("line", ["require-secagg", "require-strong-masks", "require-dp"])
def test_a_device_that_only_the_client_names_gives_no_parameters_either(tmp_path, line):
    (tmp_path / "device.toml").write_text(f"{line} = true")
    client = fedet.ExecuTorchClient(program(), PARTS[0], device=fedet.Device(tmp_path))
    reply = fleet.ask(fedet.client_app(lambda _: client), *plain_requests()[3])
    assert "returns no arrays" in reply.error.reason


@pytest.mark.parametrize("options", [{"record_dp": PRIVATE}, {"local_dp": LOCAL}])
def test_no_update_leaves_unless_the_ledger_is_written(tmp_path, monkeypatch, options):
    def full(*_, **__):
        raise FedetError("The disk is full.")

    monkeypatch.setattr(ledger, "write_tensors", full)
    assert fleet.ask(started(tmp_path, **options), request()).has_error()


@pytest.mark.parametrize("damage", ["empty", "flipped", "newer", "link"])
def test_a_ledger_that_cannot_be_read_is_never_taken_for_an_empty_one(tmp_path, damage):
    app, path = started(tmp_path, record_dp=PRIVATE), tmp_path / "ledger.safetensors"
    fleet.ask(app, request())
    if damage == "newer":
        write_tensors(path, {}, kind="privacy ledger", version=2)
    elif damage == "link":
        path.unlink()
        path.symlink_to(tmp_path / "gone")
    else:
        path.write_bytes(b"" if damage == "empty" else path.read_bytes()[:-1] + b"\x01")
    assert fleet.ask(app, request()).has_error()
    with pytest.raises(fedet.StateError, match="privacy spent is unknown"):
        _ = fedet.Device(tmp_path).epsilon


def test_nodes_that_share_a_folder_lose_no_entry(tmp_path):
    def charge(_):
        Budget(None, LOCAL, fedet.Device(tmp_path), {}, {}).charge_local_dp()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(charge, range(20)))
    assert len(fedet.Device(tmp_path).ledger.read()) == 20


def test_status_shows_the_ledger(tmp_path):
    (tmp_path / "device.toml").write_text("max-epsilon = 8")
    fleet.ask(started(tmp_path, record_dp=PRIVATE), request())
    text = CliRunner().invoke(device_app, ["status", str(tmp_path)]).output
    assert f"epsilon {fedet.Device(tmp_path).epsilon:.4g} of 8 at delta 1e-05" in text
    found = json.loads(CliRunner().invoke(device_app, ["status", str(tmp_path), "--json"]).output)
    assert found["privacy"]["epsilon"] == true_epsilon((*STEP, 2))


def test_a_node_keeps_a_target_with_no_scipy(tmp_path):
    program().save(tmp_path / "model.pte")
    code = f"""
import os, sys
os.environ["FEDET_RUNTIME"] = "lean"
sys.modules.update(scipy=None, dp_accounting=None)
import numpy as np, fedet
from fedet.client.budget import Budget
folder = fedet.Device({str(tmp_path)!r})
private = fedet.RecordDP(clipping_norm=1, target_epsilon=2, rounds=1)
data = np.zeros((40, 4), np.float32), np.zeros(40, np.int64)
trainer = fedet.Trainer(fedet.load(folder.folder / "model.pte"))
Budget(private, None, folder, {{}}, {{}}).fit(trainer, data, {{}})
assert 1.99 < folder.epsilon <= 2
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_a_nodes_flags_are_read_as_people_type_them():
    wanted = fedet.RecordDP(clipping_norm=1, target_epsilon=3, delta=1e-6, rounds=20)
    text = "clipping-norm=1, target_epsilon = 3 delta=1e-6 rounds=20"
    assert read_settings("--record-dp", text, fedet.RecordDP) == wanted
    for text in ("", "clipping-norm=1", "clipping-norm=x", "noise=1", "clipping-norm"):
        with pytest.raises(fedet.ConfigError, match=r"--record-dp.*noise-multiplier"):
            read_settings("--record-dp", text, fedet.RecordDP)
