"""A base's way from the server to a device, in pieces, and its life there."""

import json
import os
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from flwr.app import Error, Message
from flwr.server import strategy as legacy

import fedet
from fedet.algorithms import FedBuff
from fedet.cli import main
from fedet.runtime import cache
from fedet.server import detour
from fedet.simulation.grid import LocalGrid
from tests.device.based import PIECE, TEXTS, Nodes, expected, program, starts
from tests.device.support import contents, flip_a_bit, with_limits
from tests.fleet import assert_close, assert_same


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(detour, "_PIECE", PIECE)
    cache.clear()


@pytest.fixture
def command(monkeypatch, capsys):
    monkeypatch.setenv("FEDET_RUNTIME", "auto")  # Or doctor sets it for the whole process.

    def call(*args):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["fedet", *map(str, args)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, capsys.readouterr().out

    return call


def base_file(root, suffix=".base", folder="cache"):
    return root / "0" / folder / (program().base.digest + suffix)


def cached(root):
    return {path.stem for path in (root / "0" / "cache").iterdir()}


def reasons(result):
    return [failure.reason for record in result.history for failure in record.failures]


def interrupt(root):
    """Leave three pieces on node 0."""
    nodes = Nodes(root, lambda _, start: start == 3 * PIECE and "The link broke.")
    assert "The link broke." in nodes.failure(program())


@pytest.mark.parametrize(
    "options",
    [
        lambda: {},
        lambda: {"strategy": legacy.FedAvg(fraction_evaluate=0)},
        lambda: {"secagg": fedet.SecAgg(max_examples=4)},
    ],
    ids=["Message", "legacy", "SecAgg+"],
)
def test_each_node_gets_the_base_once(tmp_path, options):
    nodes = Nodes(tmp_path)
    result = nodes.run(program(), 2, rounds=2, **options())
    assert not reasons(result)
    assert_close(result.state_dict, expected(program(), rounds=2))
    assert result.history[0].bytes_down > 2 * program().size > 10 * result.history[1].bytes_down
    nodes.run(program(), 2, **options())
    assert len(starts()) > 4
    assert (nodes.pieces, sorted(nodes.programs)) == ({0: starts(), 1: starts()}, [0, 1])


def test_a_download_goes_on_across_the_rounds_of_fedbuff(tmp_path):
    fedet.Device(tmp_path / "1").install(program())
    nodes = Nodes(tmp_path)
    result = nodes.run(program(), 2, rounds=12, strategy=FedBuff(buffer=1, concurrency=2))
    # In simulated time no step takes any, so the two nodes take turns.
    assert not reasons(result)
    assert [record.participants for record in result.history[:3]] == [(1,)] * 3
    assert (0,) in [record.participants for record in result.history]
    assert nodes.pieces == {0: starts(), 1: []}


def test_another_adapter_and_batch_size_come_without_the_base(tmp_path):
    nodes, other = Nodes(tmp_path), program(4, 4)
    nodes.run(program())
    assert_same(nodes.run(other).state_dict, expected(other, 1))
    assert (nodes.pieces[0], nodes.programs) == (starts(), [0, 0])
    assert cached(tmp_path) == {program().digest, other.digest, other.base.digest}


def test_an_application_loads_the_latest_model(tmp_path):
    state = Nodes(tmp_path).run(program(), evaluate_clients=True).state_dict
    cache.clear()
    trainer = fedet.Trainer(program())
    trainer.load_state_dict(state)
    x = TEXTS[0][0]
    device = fedet.Device(tmp_path / "0")
    np.testing.assert_array_equal(device.latest_model().predict(x), trainer.predict(x))
    flip_a_bit(base_file(tmp_path))
    with pytest.raises(fedet.ProgramError, match="damaged"):
        device.latest_model()


@pytest.mark.parametrize("kept", [0, 2 * PIECE + 5, 3 * PIECE])
def test_a_download_resumes_at_the_byte_where_it_stopped(tmp_path, kept):
    interrupt(tmp_path)
    assert fedet.Device(tmp_path / "0").programs.find(program().digest) is None
    os.truncate(base_file(tmp_path, ".part"), kept)
    nodes = Nodes(tmp_path)
    assert_same(nodes.run(program()).state_dict, expected(program(), 1))
    assert (nodes.pieces[0], nodes.programs) == (starts(kept), [])


def test_a_kill_after_the_last_piece_costs_no_piece(tmp_path):
    Nodes(tmp_path).run(program())
    base_file(tmp_path).rename(base_file(tmp_path, ".part"))
    assert not reasons((nodes := Nodes(tmp_path)).run(program()))
    assert nodes.pieces[0] == []


def test_a_download_with_a_damaged_beginning_starts_again(tmp_path):
    interrupt(tmp_path)
    flip_a_bit(base_file(tmp_path, ".part"))
    nodes = Nodes(tmp_path)
    assert_same(nodes.run(program()).state_dict, expected(program(), 1))
    assert nodes.pieces[0] == starts(3 * PIECE) + starts()


@pytest.mark.parametrize("folder", ["cache", "installed"])
@pytest.mark.parametrize(
    "damage",
    [flip_a_bit, os.remove, lambda path: os.truncate(path, 100)],
    ids=["one bit", "removed", "truncated"],
)
def test_a_damaged_base_is_fetched_again_even_while_it_is_loaded(tmp_path, damage, folder):
    right = expected(program(), 1, rounds=2)
    cache.clear()
    if folder == "installed":
        fedet.Device(tmp_path / "0").install(program())
    nodes, app_run = Nodes(tmp_path), fedet.server_app(program(), rounds=1)
    grid = LocalGrid.serving(nodes, 1)
    cache.clear()  # So that the node loads its own file, and not the server's program.
    app_run.start(grid).finish()
    nodes.pieces[0].clear()
    damage(base_file(tmp_path, folder=folder))
    assert_same(nodes.run(program(), rounds=2).state_dict, right)
    assert nodes.pieces[0] == starts()


def test_a_disk_that_spoils_each_download_ends_it(tmp_path):
    def spoil(_, start):
        if start == PIECE:
            flip_a_bit(base_file(tmp_path, ".part"))

    nodes = Nodes(tmp_path, spoil)
    assert "sent twice" in nodes.failure(program())
    assert len(nodes.pieces[0]) <= 2 * len(starts()) + 2
    assert not base_file(tmp_path).exists()


def test_all_pieces_share_one_timeout_and_later_rounds_go_on(tmp_path, monkeypatch):
    nodes = Nodes(tmp_path)
    clock = SimpleNamespace(monotonic=lambda: 1 + 40 * len(nodes.pieces[0]))
    monkeypatch.setattr("fedet.server.detour.time", clock)
    result = nodes.run(program(), rounds=2, timeout=100)
    (reason,) = reasons(result)
    assert reason.startswith(f"No reply came in time. The device has {3 * PIECE:,} of")
    assert result.history[1].participants == (0,)
    assert nodes.pieces[0] == starts()


@pytest.mark.parametrize("text", ["0", "9" * 18, "9" * 5000, "-4", "many"])
def test_a_client_cannot_keep_the_server_sending(text):
    seen = []

    def app(message, _):
        seen.append(message)
        return Message(Error(206, f"This client has {text} of"), reply_to=message)

    server = fedet.server_app(program(), rounds=1)
    with pytest.raises(fedet.FedetError, match="Nothing was trained"):
        server.start(LocalGrid.serving(app, 1)).finish()
    assert len(seen) <= 2 * len(starts()) + 3


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("max-program-size = {}", "max-program-size"),
        ("max-cache-size = {}", "max-cache-size"),
        ("programs = []", "pinned"),
        ('ready = "false"', "not ready"),
    ],
)
def test_limits_count_the_base_before_anything_is_sent(tmp_path, text, reason):
    with_limits(tmp_path / "0", text.format(program().size - 1))
    before, nodes = contents(tmp_path), Nodes(tmp_path)
    assert reason in nodes.failure(program())
    assert (nodes.pieces[0], nodes.programs, contents(tmp_path)) == ([], [], before)


def test_a_device_that_stops_being_ready_stops_its_download(tmp_path):
    def unplug(_, start):
        if start == PIECE:
            with_limits(tmp_path / "0", 'ready = "false"')

    nodes = Nodes(tmp_path, unplug)
    assert "not ready" in nodes.failure(program(), rounds=2)
    assert nodes.pieces[0] == [0, PIECE]


def test_a_disk_with_no_room_gets_no_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=PIECE))
    nodes = Nodes(tmp_path)
    assert "Free some space" in nodes.failure(program())
    assert nodes.pieces[0] == []


def test_a_base_stays_with_its_programs_and_goes_with_the_last(tmp_path):
    first, second, unrelated = program(), program(4, 4), program(vocabulary=4600)
    with_limits(tmp_path / "0", f"max-cache-size = {max(second.size, unrelated.size)}")
    nodes = Nodes(tmp_path)
    for each in (first, second, unrelated):
        assert not reasons(nodes.run(each))
        assert cached(tmp_path) == {each.digest, each.base.digest}
    assert nodes.pieces[0].count(0) == 2


def test_an_installed_base_serves_other_programs_and_takes_no_cache(tmp_path, command):
    nodes, other = Nodes(tmp_path), program(4, 4)
    nodes.run(other)
    program().save(tmp_path / "model.pte")
    assert command("install", tmp_path / "model.pte", "--device", tmp_path / "0")[0] == 0
    shutil.rmtree(tmp_path / "0" / "state")
    assert cached(tmp_path) == {other.digest}
    (tmp_path / "0" / "cache" / f"{other.digest}.pte").unlink()
    with_limits(tmp_path / "0", f"max-cache-size = {other.size - other.base.size}")
    for each in (program(), other):
        assert_same(nodes.run(each).state_dict, expected(each, 1))
    assert (nodes.pieces[0], nodes.programs) == (starts(), [0, 0])
    installed = base_file(tmp_path, folder="installed").with_name(f"{program().digest}.pte")
    assert fedet.load(installed).to_bytes() == program().to_bytes()


def test_a_clients_own_program_is_kept_with_its_base(tmp_path):
    device = fedet.Device(tmp_path / "0")
    client = fedet.ExecuTorchClient(program(), TEXTS[0], device=device)
    client.fit(client.fit(client.get_parameters(), {"lr": 0.1})[0], {"lr": 0.1})
    cache.clear()
    assert device.latest_model().predict(TEXTS[0][0]).shape[:2] == (4, 8)


def test_status_and_prune_count_a_base_once(tmp_path, command):
    nodes, folder = Nodes(tmp_path), tmp_path / "0"
    first, second, unrelated = program(), program(4, 4), program(vocabulary=4600)
    for each in (first, second, unrelated):
        nodes.run(each)
    bases = json.loads(command("device", "status", folder, "--json")[1])["bases"]
    assert {base["digest"]: (base["size"], base["programs"]) for base in bases} == {
        first.base.digest: (first.base.size, [first.digest, second.digest]),
        unrelated.base.digest: (unrelated.base.size, [unrelated.digest]),
    }
    assert f"{first.base.digest[:12]}  cached" in command("device", "status", folder)[1]
    for each, goes in ((first, False), (second, True)):
        _, text = command("device", "prune", folder, "--yes", "--program", each.digest)
        assert ("would go too" in text) == goes != base_file(tmp_path).exists()
    assert cached(tmp_path) == {unrelated.digest, unrelated.base.digest}


def test_the_doctor_sees_a_download_and_damage(tmp_path, command):
    program().save(tmp_path / "model.pte")
    doctor = "doctor", tmp_path / "model.pte", "--device", tmp_path / "0"
    interrupt(tmp_path)
    code, text = command(*doctor)
    assert (code, "98.3 kB of the base" in text) == (0, True)
    Nodes(tmp_path).run(program())
    before = contents(tmp_path)
    assert (command(*doctor)[0], contents(tmp_path)) == (0, before)
    flip_a_bit(base_file(tmp_path))
    code, text = command(*doctor)
    assert (code, f"{base_file(tmp_path)} is damaged" in text) == (1, True)
    fedet.Device(tmp_path / "0").install(program())
    assert command(*doctor)[0] == 0
