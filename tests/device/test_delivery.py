"""A program's way from the server to a node that has only data."""

import os

import numpy as np
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from flwr.app import ConfigRecord, RecordDict
from flwr.server import strategy as legacy
from flwr.serverapp.strategy import FedAvg
from torch import nn
from torch.export.experimental import _export_forward_backward

import fedet
from fedet.server.detour import ProgramSender
from fedet.simulation.grid import LocalGrid
from fedet.wire.arrays import from_record, to_record
from tests import fleet
from tests.device.support import PARTS, contents, flip_a_bit, nodes, run, with_limits
from tests.fleet import IN_ORDER, assert_close, mlp, normed


def third():
    torch.manual_seed(1)
    return nn.Linear(4, 3)


def size(build=mlp):
    return len(fleet.program(build).to_bytes())


def cached(folder):
    return {path.stem for path in (folder / "cache").glob("*")}


def deliveries(app):
    """`app`, and the list of the nodes to which a program came, in order."""
    seen = []

    def watched(message, context):
        seen.extend(context.node_id for key in message.content if key.startswith("fedet-program"))
        return app(message, context)

    return watched, seen


def request(*, attach=None, record="fedet-program.v1", **config):
    program = fleet.program()
    config = ConfigRecord(ProgramSender(program).terms.as_config() | config)
    content = RecordDict({"arrays": fedet.initial_arrays(program), "config": config})
    if attach is not None:
        content[record] = to_record({"pte": np.frombuffer(attach, np.uint8)})
    return content


@pytest.mark.parametrize(
    "options",
    [
        lambda: {},
        lambda: {"strategy": legacy.FedAvg(), "evaluate_clients": True},
        lambda: {"secagg": fedet.SecAgg()},
    ],
    ids=["Message", "legacy", "SecAgg+"],
)
def test_each_node_gets_the_program_once(tmp_path, options):
    app, seen = deliveries(nodes(tmp_path))
    result = run(app, rounds=2, **options())
    assert not any(record.failures for record in result.history)
    masked = "secagg" in options()  # SecAgg+ rounds to a grid.
    assert_close(result.state_dict, fleet.fedavg(mlp, PARTS, 2)[0], 1e-3 if masked else 1e-5)
    run(app, **options())
    assert sorted(seen) == [0, 1]


def test_later_rounds_carry_only_what_training_changes(tmp_path):
    app, names = nodes(tmp_path), []

    def watched(message, context):
        names.append([name for r in message.content.array_records.values() for name in r])
        return app(message, context)

    first, second = run(watched, normed, rounds=2, count=1, deliver=False).history
    assert first.bytes_down > size(normed) > second.bytes_down
    assert names[-1] == list(fedet.initial_arrays(fleet.program(normed)))
    assert not [name for name in names[-1] if name.startswith("frozen")]


def test_a_stock_program_comes_with_its_ptd_file(tmp_path):
    class WithLoss(nn.Sequential):
        def forward(self, x, y):
            return nn.functional.cross_entropy(super().forward(x), y)

    rows = {0: torch.export.Dim("rows", min=1, max=8)}
    example = tuple(map(torch.tensor, fleet.examples(8)))
    graph = torch.export.export(WithLoss(*mlp()), example, dynamic_shapes=(rows, rows))
    config = ExecutorchBackendConfig(external_mutable_weights=True)
    manager = to_edge(_export_forward_backward(graph)).to_executorch(config)
    manager.write_tensor_data_to_file(str(tmp_path))
    program = fedet.load(manager.buffer, data=next(tmp_path.glob("*.ptd")))

    app, seen = deliveries(nodes(tmp_path))
    server = fedet.server_app(program, rounds=2, config=IN_ORDER)
    result = server.start(LocalGrid.serving(app, 2)).finish()
    expected = fleet.fedavg(lambda: nn.Sequential(*mlp()), PARTS, 2)[0]
    assert_close(result.state_dict, expected)
    assert seen == [0, 1]


def test_a_late_joiner(tmp_path):
    app, seen = deliveries(nodes(tmp_path))
    grid = LocalGrid.serving(app, 1)

    def join(_):
        grid.population = 2

    server = fedet.server_app(fleet.program(), rounds=2, on_round=join)
    history = server.start(grid).finish().history
    assert [list(record.participants) for record in history] == [[0], [0, 1]]
    assert seen == [0, 1]


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        os.remove,
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(fleet.program(normed).to_bytes()),
        lambda path: path.with_suffix(".ptd").write_bytes(b"stray"),
    ],
    ids=["one bit", "removed", "empty", "another program", "a stray .ptd"],
)
def test_a_damaged_cache_is_filled_again(tmp_path, damage):
    app, seen = deliveries(nodes(tmp_path))
    run(app)
    damage(next((tmp_path / "1" / "cache").iterdir()))
    assert_close(run(app, rounds=2).state_dict, fleet.fedavg(mlp, PARTS, 2)[0])
    assert seen == [0, 1, 1]


def test_new_versions_push_out_the_least_recently_used(tmp_path):
    builds = mlp, normed, third
    digests = {build: fleet.program(build).digest for build in builds}
    device = with_limits(tmp_path / "0", f"max-cache-size = {sum(map(size, builds)) - 1}")
    for build in (mlp, normed, mlp, third):
        state = run(nodes(tmp_path), build, count=1).state_dict
        assert_close(state, fleet.train(build(), PARTS[0]))
    assert cached(device.folder) == {digests[mlp], digests[third]}
    assert {path.name for path in (device.folder / "state").glob("*/")} == cached(device.folder)


def test_what_a_killed_download_left_is_cleared(tmp_path):
    left = tmp_path / "0" / "cache" / f".{'0' * 64}.pte.1-0123abcd.tmp"
    left.parent.mkdir(parents=True)
    left.touch()
    os.utime(left, (0, 0))
    run(nodes(tmp_path), count=1)
    assert cached(tmp_path / "0") == {fleet.program().digest}


def test_an_installed_program_is_never_sent_and_never_pushed_out(tmp_path):
    device = with_limits(tmp_path / "0", f"max-cache-size = {size(third)}")
    device.install(fleet.program())
    app, seen = deliveries(nodes(tmp_path))
    for build in (mlp, third, mlp):
        assert_close(run(app, build, count=1).state_dict, fleet.train(build(), PARTS[0]))
    assert seen == [0]


def test_a_stock_server_runs_the_one_installed_program(tmp_path):
    for node in "01":
        fedet.Device(tmp_path / node).install(fleet.program())
    grid, arrays = LocalGrid.serving(nodes(tmp_path), 2), fedet.initial_arrays(fleet.program())
    result = FedAvg().start(grid, arrays, num_rounds=1, train_config=ConfigRecord(IN_ORDER))
    assert_close(from_record(result.arrays), fleet.fedavg(mlp, PARTS, 1)[0])

    fedet.Device(tmp_path / "0").install(fleet.program(third))
    content = RecordDict({"arrays": arrays})
    assert "Leave exactly one" in fleet.ask(nodes(tmp_path), content).error.reason


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f'programs = ["{"0" * 64}"]', "pinned"),
        ('max-program-size = "1 kB"', "max-program-size is 1,000"),
        ("max-memory = 100", "max-memory is 100"),
        ('max-cache-size = "1 KiB"', "max-cache-size is 1,024"),
    ],
)
def test_a_program_that_is_not_allowed_is_not_sent_and_not_taken(tmp_path, text, reason):
    with_limits(tmp_path / "0", text)
    before = contents(tmp_path)
    app, seen = deliveries(nodes(tmp_path))
    assert reason in run(app).history[0].failures[0].reason
    assert seen == [1]

    understated = {"fedet-program-size": 0, "fedet-program-memory": 0}
    pushed = request(attach=fleet.program().to_bytes(), **understated)
    assert reason in fleet.ask(app, pushed).error.reason
    assert contents(tmp_path / "0") == before


def test_a_pin_holds_for_programs_that_are_already_there(tmp_path):
    with_limits(tmp_path / "0", f'programs = ["{fleet.program().digest.upper()}"]')
    assert not run(nodes(tmp_path)).history[0].failures
    with_limits(tmp_path / "0", "programs = []")
    for app in (nodes(tmp_path), nodes(tmp_path, program=fleet.program())):
        assert "pinned" in run(app).history[0].failures[0].reason


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (lambda: request(attach=fleet.program(third).to_bytes()), "should have the digest"),
        (lambda: request(attach=fleet.program().to_bytes()[:-1]), "should have the digest"),
        (lambda: request(attach=b"1", record="fedet-program.v2"), "Upgrade fedet"),
        (lambda: request(**{"fedet-program-size": 10**12}), "max-program-size"),
        (lambda: request(**{"fedet-program-memory": 10**12}), "max-memory"),
        (lambda: request(**{"fedet-program-size": "big"}), "valid integer"),
        *(
            (
                lambda name=name: request(attach=b"1", **{"fedet-program": name}),
                "request's fedet-program:",
            )
            for name in ("../escaped", "../" * 21 + "x", "0" * 64 + "\n", "", 7)
        ),
    ],
)
def test_a_bad_offer_leaves_no_file(tmp_path, content, reason):
    assert reason in fleet.ask(nodes(tmp_path / "devices"), content()).error.reason
    assert not contents(tmp_path)
