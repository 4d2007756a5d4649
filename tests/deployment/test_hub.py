"""A fleet's folder and its public port, in this process."""

import asyncio
import datetime
import functools
import json
import stat
import warnings

import httpx
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_ssh_private_key
from cryptography.x509.verification import PolicyBuilder, Store
from flwr.supercore.protobuf.client import ProtobufRequestContext
from typer.testing import CliRunner

import fedet
from fedet.cli import app, main
from fedet.cli import fleet as cli
from fedet.fleet import devices, keys, releases, training
from fedet.fleet.hub import Hub
from fedet.fleet.link import Link
from fedet.fleet.port import Port
from fedet.fleet.runs import Run
from fedet.node import flower, joining
from fedet.node.joining import Invite
from fedet.runtime import bindings
from tests import fleet

link_of = functools.cache(Link)  # Opening one is slow.


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    hub = Hub.create(tmp_path_factory.mktemp("fleet") / "hub", "Link.example.org", 8443, None)
    devices.add(hub, ["a", "b"], hub.folder.parent, None)
    return hub


def command(hub, name, *arguments):
    words = ["fleet", name, hub.folder, *arguments]
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False).output


@pytest.fixture
def train(hub, tmp_path, monkeypatch):
    """`fedet fleet train`, up to where it would follow the run."""
    monkeypatch.setattr(cli, "_follow", lambda _: None)
    monkeypatch.setattr(bindings, "prefer_lean", lambda: None)  # It would change this process.
    monkeypatch.syspath_prepend(".")  # So that the path is put back.
    fleet.program().save(tmp_path / "model.pte")

    def run(*flags, on=hub):
        with on.lock("serve"):
            return command(on, "train", tmp_path / "model.pte", *flags)

    return run


def key_of(hub, name):
    return Invite.read(hub.folder.with_name(f"{name}.invite")).key


async def call(port, path, body=b"", key=None, headers=None):
    """The status of one call to the port. `path` is sent as it is spelt."""
    request = httpx.Request("POST", "https://hub/", content=body, headers=headers)
    if key:
        private = load_ssh_private_key(key.encode(), None)
        signer = flower.NodeAuthHttpInterceptor(private, private.public_key())
        signer.intercept(ProtobufRequestContext("", None, request), lambda _: None)

    def spelt(scope, receive, send):
        return port(scope | {"raw_path": path.encode()}, receive, send)

    return (await httpx.ASGITransport(spelt).handle_async_request(request)).status_code


def post(hub, *arguments, **options):
    return asyncio.run(call(Port(link_of(hub), devices.Reports()), *arguments, **options))


def look(hub, name):
    node = devices.enrolled(link_of(hub))[name].node_id
    return flower.fleet_pb2.PullMessagesRequest(node={"node_id": node}).SerializeToString()


def test_the_certificate_is_for_the_host_and_a_renewed_one_has_the_same_authority(hub):
    store = Store([x509.load_pem_x509_certificate(hub.authority.read_bytes())])
    later = datetime.datetime.now() + datetime.timedelta(days=80)
    policy = PolicyBuilder().store(store).time(later)
    serials = set()
    for _ in range(2):
        certificate = x509.load_pem_x509_certificate(hub.certificate.read_bytes())
        policy.build_server_verifier(x509.DNSName("link.example.org")).verify(certificate, [])
        serials.add(certificate.serial_number)
        hub.renew_certificate()
    assert len(serials) == 2


def test_keys_and_invites_are_private(hub):
    for path in (hub.folder, hub.folder / "ca.key", hub.folder.with_name("a.invite")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077


@pytest.mark.parametrize("host", ["", "https://a.org", "a.org:8443", "a b", "bücher.de"])
def test_a_host_that_is_none(tmp_path, host):
    with pytest.raises(fedet.ConfigError, match="DNS name"):
        Hub.create(tmp_path, host, 1, None)


def test_a_fleet_is_never_overwritten_and_a_newer_one_is_refused(hub, tmp_path):
    with pytest.raises(fedet.ConfigError, match="not an empty folder"):
        Hub.create(hub.folder, "localhost", 1, None)
    (tmp_path / "fleet.toml").write_text("version = 2")
    with pytest.raises(fedet.ConfigError, match="Upgrade fedet"):
        Hub(tmp_path)


@pytest.mark.parametrize("names", [["c", "a"], ["c", "C"], ["c", "../d"], ["c", ""]])
def test_one_wrong_name_adds_none(hub, tmp_path, names):
    with pytest.raises(fedet.ConfigError, match="name"):
        devices.add(hub, names, tmp_path, None)
    assert "c" not in devices.enrolled(link_of(hub)) and not list(tmp_path.iterdir())


def test_a_revoked_key_is_gone_for_good_and_its_name_is_free(hub, tmp_path):
    key = joining.make_key(tmp_path).decode()
    devices.add(hub, ["own"], tmp_path, keys.public_line(key.encode()))
    assert Invite.read(tmp_path / "own.invite").key is None
    body = look(hub, "own")
    assert post(hub, "/v1/fleet/pull-messages", body, key) == 200
    command(hub, "revoke", "own")
    assert post(hub, "/v1/fleet/pull-messages", body, key) == 410
    with pytest.raises(fedet.ConfigError, match="was revoked"):
        devices.add(hub, ["own"], tmp_path, keys.public_line(key.encode()))
    devices.add(hub, ["own"], tmp_path, None)
    key = Invite.read(tmp_path / "own.invite").key
    assert post(hub, "/v1/fleet/pull-messages", look(hub, "own"), key) == 200


def test_the_port_passes_only_the_devices_calls(hub):
    paths = [
        "/v1/control/start-run", "/v1/runtime/push-messages", "/docs", "/health",
        "/v1/fleet/../control/start-run", "/v1/fleet/%2e%2e/control/start-run",
        "//v1/fleet/pull-messages", "/v1/fleet/pull-messages/", "/v1/fleet/pull%2Dmessages",
    ]  # fmt: skip
    assert {post(hub, path, look(hub, "a"), key_of(hub, "a")) for path in paths} == {404}


def test_a_call_needs_a_known_key_and_speaks_only_for_it(hub):
    path, body = "/v1/fleet/pull-messages", look(hub, "a")
    signers = [key_of(hub, "a"), key_of(hub, "b"), joining.new_key(), None]
    assert [post(hub, path, body, key) for key in signers] == [200, 401, 401, 401]
    assert post(hub, path, b"\xff", signers[0]) == 400
    assert post(hub, path, body, signers[0], {"fedet-report": "{"}) == 400

    a, b = (devices.enrolled(link_of(hub))[name].node_id for name in "ab")
    request = {"metadata": {"src_node_id": 1, "dst_node_id": b, "message_type": "train"}}
    push = flower.fleet_pb2.PushMessagesRequest(node={"node_id": a}, messages_list=[request])
    assert post(hub, "/v1/fleet/push-messages", push.SerializeToString(), signers[0]) == 401


def test_a_calls_size_is_bounded_whether_or_not_it_is_declared(hub):
    async def endless():
        for _ in range(1000):
            yield bytes(10_000)
        raise AssertionError("It was read to the end.")

    declared = {"content-length": str(2**28)}
    assert post(hub, "/v1/fleet/push-object", headers=declared) == 413
    assert post(hub, "/v1/fleet/pull-messages", endless(), key_of(hub, "a")) == 413


def test_a_port_that_closes_refuses_calls_that_are_held_half_read_or_late(hub):
    port, stalled = Port(link_of(hub), reports := devices.Reports()), asyncio.Event()
    said = {"fedet-report": json.dumps({"version": "1", "heartbeat": 1800})}

    def pull(body):
        path = "/v1/fleet/pull-messages"
        return asyncio.create_task(call(port, path, body, key_of(hub, "a"), said))

    async def half():
        yield b"\n"
        stalled.set()
        await asyncio.Future()

    async def close():
        under_way = [pull(look(hub, "a")), pull(half())]
        await stalled.wait()
        assert [report.version for report in reports.nodes.values()] == ["1"]  # It is held.
        await port.watch(None, lambda: True)
        return await asyncio.gather(*under_way, pull(look(hub, "a")), pull(half()))

    assert asyncio.run(asyncio.wait_for(close(), 100)) == [503] * 4


def test_a_devices_text_stays_text(hub):
    text, reports = "\x1b[2J[red]x[/red]\nb  yes", devices.Reports()
    reports.nodes[devices.enrolled(link_of(hub))["a"].node_id].complain(text)
    reports.write(hub.folder / devices.REPORTS)
    assert r"\x1b[2J[red]x[/red]\nb  yes" in command(hub, "status")
    first = json.loads(command(hub, "status", "--json"))["devices"][0]
    assert (first["name"], first["online"], first["problem"]) == ("a", False, text)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--algorithm", "fedmagic"], "must be one of"),
        (["--algorithm", "fedadam speed=1"], "speed"),
        (["--algorithm", "scaffold", "--algorithm", "ditto"], "one algorithm"),
        (["--config", "lr=-1"], "lr"),
        (["--metric", "luck"], "must be one of"),
        (["--metric", "auc"], "no test data"),
        (["--quorum", "half"], "quorum"),
        (["--central-dp", "clients=3"], "clipping_norm"),
        (["--app", "json:loads", "--rounds", 2], "its own --rounds"),
        (["--app", "json:loads"], "what fedet.server_app returns"),
    ],
)
def test_a_run_that_cannot_work_is_refused_before_it_starts(hub, train, flags, message):
    with pytest.raises(fedet.FedetError, match=message):
        train(*flags)
    assert Run.latest(hub) is None


def test_a_run_waits_for_the_server_with_all_that_it_was_told(tmp_path, train):
    hub = Hub.create(tmp_path / "hub", "localhost", 1, None)
    private = "--central-dp", "clients=9 clipping-norm=1 target-epsilon=2"
    train("--rounds", 7, "--algorithm", "FedAvgM server-momentum=0.5", *private, on=hub)
    plan = training._server(run := Run.latest(hub), run.training, None).plan
    assert (plan.rounds, plan.is_private, plan.options.quorum) == (7, True, 0.5)
    assert plan.strategy.layers[-1].server_momentum == 0.5
    command(hub, "stop")
    assert json.loads(command(hub, "status", "--json"))["run"]["state"] == "stopped"
    with pytest.raises(fedet.ConfigError, match="no release yet"):
        command(hub, "release", 1)
    train("--algorithm", "fedbuff buffer=2 concurrency=3", on=hub)
    plan = training._server(run := Run.latest(hub), run.training, None).plan
    assert (run.number, plan.fedbuff.buffer, plan.options.quorum) == (2, 2, None)


def test_a_revoked_device_cannot_return_during_a_run_that_limits_participation(tmp_path, train):
    hub = Hub.create(tmp_path / "hub", "localhost", 1, None)
    devices.add(hub, ["a"], tmp_path, None)
    limits = "clients-per-round=1 max-participations=2 clipping-norm=1 target-epsilon=2"
    train("--rounds", 7, "--central-dp", limits, on=hub)
    assert "need 4 clients" in Run.latest(hub).log.read_text()
    devices.revoke(hub, ["a"])
    devices.add(hub, ["b"], tmp_path, None)
    with pytest.raises(fedet.ConfigError, match="would count as a new one"):
        devices.add(hub, ["A"], tmp_path, None)
    command(hub, "stop")
    devices.add(hub, ["a"], tmp_path, None)


def test_a_run_says_when_it_waits_for_devices_and_keeps_no_noise_once_stopped(tmp_path, train):
    def message():
        with hub.lock("serve"):
            return json.loads(command(hub, "status", "--json"))["run"]["message"]

    hub = Hub.create(tmp_path / "hub", "localhost", 1, None)
    devices.add(hub, ["a", "b"], tmp_path, None)
    limits = "clients-per-round=1 max-participations=1 clipping-norm=1 target-epsilon=2"
    train("--rounds", 2, "--central-dp", limits, on=hub)
    run, link = Run.latest(hub), link_of(hub)
    a, b = (node.node_id for _, node in sorted(devices.enrolled(link).items()))
    assert message() == "It waits for devices: it needs 1, and 0 are online."
    link.state.activate_node(a, 1000)
    assert message() is None

    plan = training._server(run, run.training, link).plan
    plan.dp.draw([a])
    plan.options.on_round(fedet.RoundRecord(round=1, updated=True))
    assert message().endswith("0 are online. Its limits on participation bar 1 more.")
    link.state.activate_node(b, 1000)
    assert message() is None

    (noise := run.folder / "noise-1.safetensors").touch()
    run.remove_spent_noise()
    assert noise.exists()
    command(hub, "stop")
    assert not noise.exists()


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ([], "It is release 2."),
        (["--keep-best", "auc"], "It is not released: its auc is 0.5, and that of release 1 is 1."),
    ],
)
def test_the_score_that_keeps_the_best_round_decides_the_release(tmp_path, train, flags, said):
    def finish(head):
        """A run whose model gives `head @ x`, on inputs that are positive."""
        train("--test", tmp_path / "test.npz", "--metric", "auc", *flags, on=hub)
        plan = training._server(run := Run.latest(hub), run.training, None).plan
        state = {name: np.zeros_like(array) for name, array in fleet.state_of(fleet.mlp()).items()}
        state["body.weight"][:4], state["head.weight"][:, :4] = np.eye(4), head
        options = {"initial": state, "config": {"lr": 1e-9}, "test": plan.options.test}
        fleet.simulate(rounds=1, run_dir=run.folder, **options)
        releases.conclude(run, plan)
        return run.outcome.message

    hub = Hub.create(tmp_path / "hub", "localhost", 1, None)
    y = np.array([0, 0, 0, 0, 1, 2])
    np.savez(tmp_path / "test.npz", x=np.c_[np.eye(3)[y], np.ones(6)].astype("float32"), y=y)
    # The first ranks every class right, but always says 2. The second always says 0, and no more.
    assert finish(np.c_[np.eye(3), [0, 0, 3]]) == "It is release 1."
    assert finish(np.c_[np.zeros((3, 3)), [1, 0, 0]]) == said


def test_a_command_shows_a_warning_as_a_plain_line(monkeypatch):
    monkeypatch.setattr(warnings, "formatwarning", warnings.formatwarning)  # So it is put back.
    monkeypatch.setattr("sys.argv", ["fedet", "--version"])
    with pytest.raises(SystemExit):
        main()
    ours, other = (
        warnings.formatwarning(kind("Careful."), kind, "file.py", 1, None)
        for kind in (fedet.FedetWarning, RuntimeWarning)
    )
    assert (ours, other) == ("warning: Careful.\n", "file.py:1: RuntimeWarning: Careful.\n")
