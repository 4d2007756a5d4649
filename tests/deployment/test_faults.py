"""Real processes, ended by SIGKILL."""

import math
import shlex

import pytest

import fedet
from fedet.data import load_arrays
from tests.deployment.conftest import FEDET

pytestmark = pytest.mark.slow

NODES = ("node0", "node1")


def start_node(fleet, node):
    data = fleet.folder / node / "data"
    flags = "--train", data / "train", "--test", data / "test", "--personal", "norm.*"
    fleet.start_node(node, *flags, "--heartbeat", 10)


def start(fleet):
    fleet.start_link()
    ids = [fleet.register(node) for node in NODES]
    for node in NODES:
        start_node(fleet, node)
    return ids


def rounds_in_personal_state(fleet, node):
    """The personal normalisation layer counts the steps that it has seen, 2 epochs a round."""
    state = fedet.Device(fleet.folder / node / "device").latest_model().state_dict()
    rows = len(load_arrays(fleet.folder / node / "data" / "train")[1])
    return state["norm.num_batches_tracked"] / (2 * math.ceil(rows / 32))


def test_a_node_killed_mid_round_rejoins_with_its_personal_state(new_fleet):
    with new_fleet() as fleet:
        # The owner's check holds node1 inside its first message after round 1.
        device, busy = fleet.folder / "node1" / "device", fleet.folder / "busy"
        history = shlex.quote(str(fleet.folder / "run" / "history.jsonl"))
        hold = f"touch {shlex.quote(str(busy))}; sleep 25; false"
        hold = f"! grep -qs participants {history} || {{ {hold}; }}"
        device.mkdir()
        (device / "device.toml").write_text(f"ready = '''{hold}'''")

        survivor, victim = start(fleet)
        fleet.start_run({"rounds": 1000})
        fleet.wait_until(busy.exists)
        fleet.kill("node1")
        fleet.wait_until(lambda: len(fleet.rounds()) >= 2)
        second = fleet.rounds()[1]
        assert (second["updated"], second["participants"]) == (True, [survivor])
        assert {failure["client"] for failure in second["failures"]} == {victim}
        assert rounds_in_personal_state(fleet, "node1") == 1

        (device / "device.toml").unlink()
        start_node(fleet, "node1")
        fleet.wait_until(lambda: victim in fleet.rounds()[-1]["participants"])
    assert rounds_in_personal_state(fleet, "node1") in (2, 3)  # The next round may have begun.


def test_after_the_superlink_is_killed_a_new_run_resumes(new_fleet):
    with new_fleet() as fleet:
        ids = sorted(start(fleet))
        fleet.start_run({"rounds": 30})
        fleet.wait_until(fleet.rounds)
        fleet.kill("link")
        before = fleet.rounds()

        fleet.start_link()
        fleet.start_run({"rounds": len(before) + 1, "resume": True})
        fleet.wait_for_run()
        *old, new = fleet.rounds()
        assert old == before, fleet.log("flwr")
    assert (new["round"], new["participants"]) == (len(before) + 1, ids)
    assert new["train_loss"] < before[0]["train_loss"] / 2
    assert new["bytes_down"] < before[0]["bytes_down"]
    saved = fedet.load_run(fleet.folder / "run")
    assert (saved.round, saved.history[-1].participants) == (new["round"], tuple(ids))


def test_a_node_with_no_key_waits_for_its_superlink_and_joins_one_that_has_forgotten_it(new_fleet):
    with new_fleet() as fleet:
        address = f"127.0.0.1:{fleet.port}"
        fleet.start("node", FEDET, "node", "--insecure", "--superlink", address, "--train", ".")
        fleet.wait_until(lambda: "Cannot reach" in fleet.log("node"), needs="node")
        for joins in (1, 2):
            flags = "--insecure", "--host", "127.0.0.1", "--port", fleet.port
            fleet.start("link", FEDET.with_name("flower-superlink"), *flags)
            fleet.wait_until(lambda n=joins: fleet.log("node").count("Joined") == n, needs="node")
        fleet.processes["node"].terminate()
        assert fleet.processes["node"].wait(15) == 0
    assert "Traceback" not in fleet.log("node")
