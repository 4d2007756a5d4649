"""The Ray engine: on a cluster of its own, and on one of two nodes on loopback."""

import ipaddress
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from flwr.serverapp.strategy import FedAdam

import fedet
from tests import fleet
from tests.fleet import assert_close, mlp, normed

ray = pytest.importorskip("ray")

PARTS = fleet.partitions(10, 19, 36, 12, 25)


def test_the_private_names_are_where_they_were():
    from fedet.simulation.workers.actors import ClientAppActor, ray_constants

    assert callable(ClientAppActor.__ray_call__)
    assert os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] == "0"
    assert ray_constants.ENABLE_RAY_CLUSTER is False


@pytest.fixture(scope="module")
def cluster():
    from ray.cluster_utils import Cluster

    nodes = Cluster(
        initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False}
    )
    try:
        nodes.add_node(num_cpus=1)
        yield nodes
    finally:
        nodes.shutdown()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The short last batch")
def test_two_nodes_agree_with_the_embedded_engine(cluster, monkeypatch, tmp_path):
    def note_the_node(message, context, call_next):
        (tmp_path / ray.get_runtime_context().get_node_id()).touch()
        deadline = time.monotonic() + 240  # Hold this node until the other has a job too.
        while len(list(tmp_path.iterdir())) < 2 and time.monotonic() < deadline:
            time.sleep(0.05)
        return call_next(message, context)

    def run(**options):
        return fleet.simulate(
            [*PARTS, "not data"],
            normed,
            rounds=3,
            strategy=FedAdam(),
            algorithm=fedet.algorithms.Scaffold(),
            config={"lr": 0.05, "momentum": 0.9},
            client_tests=[*PARTS, None],
            personal="head.*",
            dropout_rates=0.2,
            speeds=10,
            **options,
        )

    monkeypatch.setenv("RAY_ADDRESS", cluster.address)
    on_ray, here = run(engine="ray", workers=None, mods=[note_the_node]), run(workers=2)
    assert len(list(tmp_path.iterdir())) == 2
    assert not ray.is_initialized()
    assert_close(on_ray.state_dict, here.state_dict, 1e-6)
    for client, tensors in here.personal.items():
        assert_close(on_ray.personal[client], tensors, 1e-6)
    for theirs, ours in zip(on_ray.history, here.history, strict=True):
        assert (theirs.failures, theirs.bytes_up) == (ours.failures, ours.bytes_up)
        assert theirs.simulated_seconds == ours.simulated_seconds


@pytest.mark.slow
def test_a_crashed_actor_is_one_failed_client(cluster):
    def misbehave(message, context, call_next):
        if context.node_id == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        if context.node_id == 4:
            raise KeyError("oops")
        return call_next(message, context)

    with ray.init(cluster.address):
        result = fleet.simulate(PARTS, engine="ray", workers=None, mods=[misbehave])
        assert ray.is_initialized()
    for record in result.history:
        crashed, raised = record.failures
        assert "actor was lost" in crashed.reason
        assert raised.reason == "KeyError: 'oops'"
    assert_close(result.state_dict, fleet.fedavg(mlp, PARTS[:3], 2)[0])


# Ray is imported first, and with none of the switches that the other tests set.
SCRIPT = """
import time
import numpy as np
import ray
import fedet

def hold(record):
    print("trained", len(record.participants), flush=True)
    time.sleep(600)

x = np.random.default_rng(0).normal(size=(20, 4)).astype(np.float32)
parts = [(x, x[:, :3].argmax(axis=1))] * 2
fedet.simulate("model.pte", parts, engine="ray", run_dir="run", on_round=hold, progress=False)
"""


@pytest.mark.slow
def test_a_cluster_of_its_own_is_private_and_ends_with_ctrl_c(tmp_path):
    fleet.program().save(tmp_path / "model.pte")
    with subprocess.Popen(
        ["timeout", "--foreground", "400", sys.executable, "-c", SCRIPT],
        cwd=tmp_path,
        env={name: value for name, value in os.environ.items() if not name.startswith("RAY_")},
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as script:
        try:
            assert "trained 2\n" in script.stdout
            (driver,) = psutil.Process(script.pid).children()
            started = driver.children(recursive=True)
            sockets = [socket for each in [driver, *started] for socket in sockets_of(each)]
            (server,) = (each for each in started if each.name() == "gcs_server")
            settings = server.environ()
        finally:
            for each in psutil.Process(script.pid).children():
                each.send_signal(signal.SIGINT)
            script.wait(120)
    assert sockets
    assert [socket for socket in sockets if not is_loopback(socket.laddr.ip)] == []
    assert settings["RAY_USAGE_STATS_ENABLED"] == "0"
    assert settings["HOME"] != os.environ["HOME"]
    _, alive = psutil.wait_procs(started, timeout=60)
    assert [each for each in alive if each.status() != psutil.STATUS_ZOMBIE] == []
    assert len(fedet.load_run(tmp_path / "run").history) == 1


def sockets_of(process):
    try:
        return [(socket) for socket in process.net_connections() if socket.laddr]
    except psutil.NoSuchProcess:
        return []


def is_loopback(address):
    parsed = ipaddress.ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback
