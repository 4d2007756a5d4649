"""`fedet node` on a real SuperLink, under `flwr run`. All share one fleet."""

import json
import re
import time

import psutil
import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.server import strategy as legacy

import fedet
from fedet.algorithms import FedBuff, Scaffold
from fedet.fleet.hub import Hub
from fedet.node import joining
from tests import fleet
from tests.deployment.conftest import FEDET, PARTS
from tests.deployment.shared import SharedFleet
from tests.fleet import assert_close

pytestmark = pytest.mark.slow

NAMES = list(fleet.mlp().state_dict())


@pytest.fixture(scope="module")
def link(tmp_path_factory):
    with SharedFleet(tmp_path_factory.mktemp("fleet")) as link:
        link.open()
        yield link


def lines(text):
    return re.sub(r"\x1b\[\d+m", "", text).strip().splitlines()


def test_flowers_own_tools_see_the_fleet(link):
    listed = json.loads(link.flwr("supernode", "list", "--format", "json"))["nodes"]
    assert {int(node["node-id"]) for node in listed} == set(link.ids.values())


def test_plain_rounds_give_pytorchs_numbers_and_mods_see_names(link):
    result = link.train(rounds=2, evaluate_clients=True)
    assert_close(result.state_dict, fleet.fedavg(fleet.mlp, PARTS, 2)[0])
    assert set(result.history[-1].client_scores) == set(link.ids.values())
    assert (link.folder / "app1" / "seen").read_text().split() == NAMES
    assert not (link.folder / "app1" / "apps").exists()  # Where Flower installs a server's code.


def test_a_small_request_and_its_reply_take_seven_calls(link):
    link.train(["app1"], rounds=3)
    calls = (link.folder / "app1" / "calls").read_text().split("PullMessages")
    last = next(each.split() for each in reversed(calls) if each.strip())
    assert last == 2 * ["PullObject"] + ["PushMessages"] + 3 * ["PushObject"]


def test_a_node_that_is_quicker_than_the_servers_upload_does_not_spoil_it(link):
    node = link.ids["app1"]

    def job(grid, _):
        calls = grid._runtime_client
        push = calls.PushObject

        def root_last(request):
            time.sleep(4 * request.object_content.startswith(b"Message"))
            return push(request)

        calls.PushObject = root_last
        try:
            (reply,) = grid.send_and_receive([Message(RecordDict(), node, "query")], timeout=100)
        finally:
            del calls.PushObject
        return reply.has_content()

    link.submit(job)
    assert link.outcome()


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({"strategy": legacy.FedAvg(fraction_evaluate=0), "algorithm": Scaffold()}, 1e-5),
        ({"compression": "topk:0.5"}, 1e-5),
        ({"secagg": fedet.SecAgg(), "algorithm": Scaffold()}, 1e-4),
    ],
    ids=["legacy-scaffold", "compression", "secagg-scaffold"],
)
def test_a_fleet_gives_the_simulations_numbers(link, options, tolerance):
    result = link.train(rounds=2, **options)
    assert [record.failures for record in result.history] == [(), ()]
    assert_close(result.state_dict, fleet.simulate(**options).state_dict, tolerance)


def test_central_dp_with_clipping_on_the_nodes(link):
    private = {"clients": 3, "noise_multiplier": 1e-3, "clipping_norm": 0.01}
    result = link.train(strategy=fedet.central_dp(**private, clip_on_clients=True))
    expected = fleet.simulate(rounds=1, strategy=fedet.central_dp(**private))
    assert_close(result.state_dict, expected.state_dict, 5e-5)
    assert result.history[0].epsilon == expected.history[0].epsilon


def test_fedbuff_steps_without_a_slow_node(link):
    link.hold("app2", 8)
    result = link.train(rounds=3, strategy=FedBuff(buffer=2, concurrency=3))
    assert all(record.updated and not record.failures for record in result.history)
    assert link.ids["app2"] not in result.history[0].participants


def wide(rank):
    """A program whose base takes three pieces."""
    torch.manual_seed(0)
    frozen = torch.nn.Sequential(torch.nn.Linear(4, 3000), torch.nn.Linear(3000, 3000))
    head = torch.nn.Linear(3000, rank), torch.nn.Linear(rank, 3)
    model = torch.nn.Sequential(frozen.requires_grad_(False), *head)
    return fedet.export(model, torch.nn.CrossEntropyLoss(), fleet.examples(8), quantize="int8")


def test_beside_a_stock_supernode_a_base_comes_once_in_pieces_and_outlasts_a_kill(link):
    first, second = map(wide, (2, 4))
    size, nodes = first.base.size, ["reader", "stock-reader"]
    for node, part in zip(nodes, PARTS, strict=False):
        link.give(node, part)
    link.ids = link.add("reader")
    link.start_own("reader")

    # The owner's check comes after each piece is written, and holds the node there.
    (device := link.folder / "reader" / "device").mkdir(exist_ok=True)
    part = device / "cache" / f"{first.base.digest}.part"
    (device / "device.toml").write_text(f"ready = 'if [ -s {part} ]; then sleep 25; fi'")
    link.begin(["reader"], first)
    link.wait_until(lambda: part.exists() and part.stat().st_size == 2**22)
    link.kill("reader")
    (device / "device.toml").unlink()
    link.start_own("reader")
    link.start_supernode("stock-reader")
    link.ids = {device["name"]: int(device["id"]) for device in link.status()["devices"]}
    assert link.outcome().history[0].bytes_down < size + 2**22 + 2**20

    for program, pieces in ((first, size), (second, 0)):
        result = link.train(nodes, program)
        alone = fedet.simulate(program, PARTS[:2], rounds=1, config=fleet.IN_ORDER, workers=0)
        assert_close(result.state_dict, alone.state_dict)
        assert 0 < result.history[0].bytes_down - pieces < 2**20
    for node in nodes:
        link.kill(node)


def test_a_stock_server(link):
    node, arrays = link.ids["files"], fedet.initial_arrays(fleet.program())
    config = fleet.IN_ORDER | {"fedet-program": fleet.program().digest}
    link.train(["files"])

    def job(grid, context):
        content = RecordDict({"arrays": arrays, "config": ConfigRecord(config)})
        (reply,) = grid.send_and_receive([Message(content, node, "train")], timeout=100)
        return {name: array.numpy() for name, array in reply.content["arrays"].items()}

    link.submit(job)
    assert_close(link.outcome(), fleet.train(fleet.mlp(), PARTS[0]))


def test_a_failed_request_costs_that_request_alone(link):
    (link.folder / "app1" / "fail").write_text("raise")
    (link.folder / "app2" / "fail").write_text("exit")
    first, second = link.train(rounds=2).history
    reasons = dict.fromkeys(
        ["app1", "app2"], "The client failed. The cause is in the device's log."
    )
    assert "ZeroDivisionError" in link.log("app1") and "SystemExit: 3" in link.log("app2")
    assert (link.failures(first), link.failures(second)) == (reasons, {})


def test_the_timeout_bounds_the_round_and_a_late_reply_is_dropped(link):
    link.hold("app1", 7)
    (record,) = link.train(["files", "app1"], timeout=4).history
    assert link.failures(record) == {"app1": "No reply came in time."}
    link.wait_until(lambda: "no longer waits" in link.log("app1"), 60)


def test_a_network_that_is_lost_mid_round(link):
    begun = link.hold("app1", 2), link.hold("app2", 0)
    link.begin(["app1", "app2"])
    link.wait_until(lambda: all(check() for check in begun))
    link.kill("serve")
    link.wait_until(lambda: "Cannot reach" in link.log("app1"))
    time.sleep(2)
    link.serve()
    result = link.outcome()
    assert_close(result.state_dict, fleet.fedavg(fleet.mlp, PARTS[1:], 1)[0])
    assert link.log("app1").count("Cannot reach") == 1


@pytest.mark.parametrize("call", ["PushMessages", "PushObject"])
def test_a_reply_counts_though_an_answer_to_its_upload_is_lost(link, call):
    link.train(["app2"])  # So that it has the program, and its next reply is an update.
    (link.folder / "app2" / "lose").write_text(call)
    before = link.log("app2").count("The answer was lost")
    result = link.train(["app2"], timeout=60)
    link.wait_until(lambda: link.log("app2").count("The answer was lost") > before, 60)
    assert_close(result.state_dict, fleet.train(fleet.mlp(), PARTS[2]))


def test_sigterm_ends_a_fit_and_frees_the_key_at_once(link):
    begun = link.hold("app1", 100)
    link.begin(["files", "app1"])
    link.wait_until(begun)
    link.processes["app1"].terminate()
    assert link.processes["app1"].wait(15) == 0
    assert lines(link.log("app1"))[-1].endswith("Stopped.")
    link.start_own("app1")
    (reason,) = link.failures(link.outcome().history[0]).values()
    assert reason == "The node was stopped." or "went offline" in reason
    assert link.train(["app1"]).history[0].updated
    assert "refuses" not in link.log("app1")


def test_a_long_fit_stays_online_while_a_killed_node_rejoins_and_mistakes_are_refused(link):
    """They share the 20 s in which a node that sends no heartbeat goes offline."""
    begun = link.hold("app1", 0, steps=[4] * 6), link.hold("app2", 100)
    link.begin()
    link.wait_until(lambda: all(check() for check in begun))
    link.kill("app2")
    link.start_own("app2")

    Hub.create(other := link.folder / "other", "127.0.0.1", 1, None)
    trusting = "--root-certificates", link.hub / "ca.crt", "--auth-supernode-private-key"
    twin = link.folder / "app1" / "device" / "node.key"
    joining.make_key(other)
    mistakes = {
        "certificate is not trusted": ["--root-certificates", other / "ca.crt"],
        "wants a key": trusting[:2],
        "Cannot reach": ["--insecure", "--max-retries", 0],
        "it is not registered": [*trusting, other / "node.key"],
        "another node with that key": [*trusting, twin],
        "on this machine": [*trusting, twin, "--node-config", f"fedet-device='{twin.parent}'"],
    }
    for text, flags in mistakes.items():
        address = f"127.0.0.1:{link.port}"
        link.start(text, FEDET, "node", "--train", ".", "--superlink", address, *flags)
        assert link.processes[text].wait(100) == 1
        (line,) = lines(link.log(text))
        assert line.startswith("error: ") and text in line

    (record,) = link.outcome().history
    assert (len(record.participants), record.failures) == (3, ())
    assert "refuses" not in link.log("app2")


def test_the_app_gets_each_runs_config_and_state(link):
    node = link.ids["app1"]

    def job(grid, context):
        (reply,) = grid.send_and_receive([Message(RecordDict(), node, "query")], timeout=100)
        return {key: reply.content["context"][key] for key in ("colour", "shape", "count")}

    for count in (1, 2):
        link.submit(job)
        assert link.outcome() == {"colour": "blue", "shape": "round", "count": count}
    (link.jobs / "end").touch()
    link.processes["flwr"].wait(100)
    link.start_run("shape='square'")
    link.submit(job)
    assert link.outcome() == {"colour": "red", "shape": "square", "count": 1}


def test_secagg_at_the_size_of_resnet18_and_the_memory_comes_back(link):
    def wide():
        torch.manual_seed(0)
        sizes = (4, 3420), (3420, 3420), (3420, 3)
        return torch.nn.Sequential(*(torch.nn.Linear(*size) for size in sizes))

    assert sum(weight.numel() for weight in wide().parameters()) > 11_689_512
    node = psutil.Process(link.processes["files"].pid)
    before = node.memory_info().rss
    x, y = map(torch.tensor, fleet.examples(fleet.BATCH))
    program = fedet.export(wide(), torch.nn.CrossEntropyLoss(), (x, y))
    config = fleet.IN_ORDER | {"lr": 1e-3}
    result = link.train(program=program, config=config, secagg=fedet.SecAgg(max_examples=64))
    assert not result.history[0].failures
    assert_close(result.state_dict, fleet.fedavg(wide, PARTS, 1, lr=1e-3)[0])
    link.wait_until(lambda: node.memory_info().rss < before + 25 * 2**20, 60)
