"""The owner's limits: how they are written, and that no config overrides them."""

import functools
import itertools
from pathlib import Path

import numpy as np
import pytest
from flwr.clientapp import ClientApp
from flwr.common import Code, FitIns, ndarrays_to_parameters
from flwr.server import strategy as legacy

import fedet
from fedet.client.clock import SimulatedClock
from fedet.client.node import Node
from fedet.runtime import bindings
from tests import fleet
from tests.device.support import PARTS, fit, nodes, run, sparse, with_limits
from tests.fleet import assert_close, mlp

SAMPLE = (Path(__file__).parents[2] / "deploy" / "device.toml").read_text(encoding="utf-8")
DATA = fleet.examples(40)


def client_of(folder, text="version = 1", **options):
    return fedet.ExecuTorchClient(
        fleet.program(), DATA, DATA, device=with_limits(folder, text), **options
    )


@pytest.mark.parametrize(
    "data",
    [
        SAMPLE.encode(),
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("max-", "MAX_").encode(),
        SAMPLE.replace('"200 MB"', "200_000_000").replace('"1 GB"', '"1000mb"').encode(),
        ("# Gerät im Flur\n" + SAMPLE).encode("cp1252"),
        SAMPLE.replace("\n", "\r").encode(),
        SAMPLE.replace("= ", "=\xa0").encode(),
    ],
    ids=["plain", "Notepad", "UTF-16", "keys", "sizes", "Windows-1252", "CR", "no-break spaces"],
)
def test_the_sample_file(tmp_path, data):
    (tmp_path / "device.toml").write_bytes(data)
    assert fedet.Device(tmp_path).limits == fedet.Limits(
        threads=2, max_seconds=300, max_epochs=5, max_program_size=200_000_000,
        max_memory=512_000_000, max_cache_size=10**9, min_battery=40, max_temperature=75,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-second = 3", "Did you mean 'max-seconds'"),
        ("[limits]\nthreads = 1", r"Remove the table \[limits\]"),
        ("max-epochs = 1\nmax_epochs = 2", "set twice"),
        ("max-epochs = true", "max-epochs must be a valid integer"),
        ("max-epochs = 0", "max-epochs must be greater than or equal to 1, not 0"),
        ("max-seconds = nan", "max-seconds must be a finite number"),
        ('max-memory = "1,5 GB"', "'1,5 GB'"),
        ('max-memory = "512M"', "such as"),
        ("max-memory = 512 MB", "line 1"),
        ("min-battery = 0.4", "looks like a fraction"),
        ('require-mains = "no"', "require-mains must be"),
        ('programs = ["3fa1"]', "64 hexadecimal"),
        ("ready = true", "shell command"),
        ("version = 2\nnew-limit = 1", "Upgrade fedet"),
    ],
)
def test_a_mistake_is_never_read_as_no_limit(tmp_path, text, message):
    with pytest.raises(fedet.ConfigError, match=rf"device\.toml.*{message}"):
        with_limits(tmp_path, text)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "sets nothing"),
        (b" \r\n\n", "sets nothing"),
        ("".encode("utf-8-sig"), "sets nothing"),
        (SAMPLE.encode()[:60], "sets nothing"),
        (bytes(4096), "NUL bytes"),
        (b"threads = 1\n# " + bytes(4096), "NUL bytes"),
        (b"threads = 1" + b"\n" * 2**18, "longer than 256 KiB"),
        (b"programs = " + b"[" * 9000, "Cannot read"),
    ],
    ids=["empty", "blank", "a mark", "a comment", "zeros", "then zeros", "long", "deep"],
)
def test_a_failed_write_does_not_lift_the_limits(tmp_path, data, message):
    client = client_of(tmp_path, "max-epochs = 1")
    (tmp_path / "device.toml").write_bytes(data)
    with pytest.raises(fedet.ConfigError, match=message):
        fit(client)


def test_a_command_in_an_unknown_encoding_is_not_guessed_at(tmp_path):
    (tmp_path / "device.toml").write_bytes('ready = "test ! -e /run/Tür"'.encode("cp1252"))
    with pytest.raises(fedet.ConfigError, match="UTF-8"):
        fedet.Device(tmp_path)


def test_a_link_to_a_missing_file_is_not_read_as_no_limit(tmp_path):
    (tmp_path / "device.toml").symlink_to(tmp_path / "unmounted")
    with pytest.raises(fedet.ConfigError, match="Cannot read the limits"):
        fedet.Device(tmp_path)


def test_the_file_wins_over_code_and_an_edit_holds_at_once(tmp_path):
    device = fedet.Device(tmp_path, limits=fedet.Limits(threads=4, max_epochs=9))
    with_limits(tmp_path, "max-epochs = 1")
    assert device.limits == fedet.Limits(threads=4, max_epochs=1)


def test_limits_in_code_take_numpy_numbers_and_name_a_mistake():
    given = fedet.Limits(threads=np.int64(2), max_seconds=np.float32(3), require_dp=np.True_)
    assert given == fedet.Limits(threads=2, max_seconds=3, require_dp=True)
    with pytest.raises(fedet.ConfigError, match=r"max_memory must be .*, not None"):
        fedet.Limits(max_memory=None)


def test_epochs(tmp_path):
    state, count, metrics = fit(client_of(tmp_path, "max-epochs = 2"), epochs=1000)
    assert (count, metrics["steps"], metrics["stopped_early"]) == (40, 10, True)
    assert_close(state, fleet.train(mlp(), DATA, epochs=2))


@pytest.mark.parametrize(
    ("text", "deadline"),
    [("max-seconds = 25", 1e6), ("max-seconds = 1e6", 25), ("version = 1", 25)],
)
def test_the_shorter_time_holds_and_the_partial_work_is_counted(tmp_path, text, deadline):
    client = fedet.ExecuTorchClient(fleet.program(), DATA, device=with_limits(tmp_path, text))
    with Node(clock=SimulatedClock(speed=1)).at_work():  # Each example takes a second.
        state, count, metrics = fit(client, epochs=3, deadline_seconds=deadline)
    assert (count, metrics["steps"], metrics["stopped_early"]) == (32, 4, True)
    assert_close(state, fleet.train(mlp(), tuple(array[:32] for array in DATA)))


def test_an_evaluation_that_runs_out_of_time_gives_no_score(tmp_path):
    device, data = with_limits(tmp_path, "max-seconds = 1e-9"), fleet.examples(5000)
    client = fedet.ExecuTorchClient(fleet.program(), test=data, device=device)
    with pytest.raises(fedet.DeclinedError, match=r"of 5000 examples.*max-seconds"):
        client.evaluate(client.get_parameters(), {})


@pytest.mark.parametrize("asked", [None, 8])
def test_threads(tmp_path, asked):
    bindings.set_thread_count(2)
    state, *_ = fit(client_of(tmp_path, "threads = 1", threads=asked))
    assert bindings.thread_count() == 1
    assert_close(state, fleet.train(mlp(), DATA))


@pytest.mark.parametrize("limit", ["max-memory", "max-program-size"])
def test_sizes_are_checked_before_the_runtime_sees_the_program(tmp_path, monkeypatch, limit):
    program = fleet.program()
    needed = program.working_memory if limit == "max-memory" else len(program.to_bytes())
    assert fit(client_of(tmp_path, f"{limit} = {needed}"))[1] == 40
    monkeypatch.delattr(bindings, "load")
    with pytest.raises(fedet.DeclinedError, match=f"{needed:,} bytes.*{limit}"):
        client_of(tmp_path, f"{limit} = {needed - 1}", threads=3)


def test_a_huge_file_is_refused_unread(tmp_path):
    huge, device = sparse(tmp_path / "huge.pte", 10**12), fedet.Device(tmp_path)
    for use in (device.install, functools.partial(fedet.ExecuTorchClient, device=device)):
        with pytest.raises(fedet.DeclinedError, match="max-program-size is 1,000,000,000"):
            use(huge)


@pytest.mark.parametrize("name", ["stock.ptd", "_default_external_constant.ptd"])
def test_huge_weights_beside_a_stock_program_are_refused_unread(tmp_path, name):
    device = fedet.Device(tmp_path / "device")
    sparse(tmp_path / name, 10**12)
    with pytest.raises(fedet.DeclinedError, match="max-program-size is 1,000,000,000"):
        device.install(sparse(tmp_path / "stock.pte", 1000))
    # An exported program holds its weights, so a stray .ptd does not count against it.
    fleet.program().save(tmp_path / "stock.pte")
    assert device.install(tmp_path / "stock.pte").digest == fleet.program().digest


def test_the_server_learns_why_a_node_stopped(tmp_path):
    with_limits(tmp_path / "1", "max-epochs = 1")
    (record,) = run(nodes(tmp_path), config={"epochs": 3}).history
    assert list(record.participants) == [0, 1]
    assert "1 client(s) stopped early: the device's max-epochs is 1." in record.notes


def test_the_nodes_folder_wins_over_the_apps(tmp_path):
    with_limits(tmp_path / "1", "programs = []")
    result = run(nodes(tmp_path, device=fedet.Device(tmp_path / "lax")))
    assert "pinned" in result.history[0].failures[0].reason
    assert_close(result.state_dict, fleet.train(mlp(), PARTS[0]))


@pytest.mark.parametrize("prebuilt", [False, True])
def test_the_nodes_folder_holds_under_a_stock_client_app(tmp_path, prebuilt):
    def build(node):
        return fedet.ExecuTorchClient(fleet.program(), PARTS[node], PARTS[node]).to_client()

    def client_fn(context):
        return clients[context.node_id] if prebuilt else build(context.node_id)

    def serve(message, context):
        context.node_config["fedet-device"] = str(tmp_path / str(context.node_id))
        return ClientApp(client_fn)(message, context)

    clients = [build(0), build(1)]
    with_limits(tmp_path / "1", "programs = []")
    result = run(serve, strategy=legacy.FedAvg(), evaluate_clients=True)
    assert ["pinned" in failure.reason for failure in result.history[0].failures] == [True] * 2
    assert_close(result.state_dict, fleet.train(mlp(), PARTS[0]))
    assert_close(fedet.Device(tmp_path / "0").latest_model().state_dict(), result.state_dict)


@pytest.mark.parametrize("folder", ["~no-such-user/device", "a\0b"])
def test_a_path_that_leads_nowhere(folder):
    with pytest.raises(fedet.ConfigError, match="Check the path"):
        fedet.Device(folder)


def test_a_mistyped_node_config_is_not_read_as_no_device(tmp_path):
    with_limits(tmp_path / "0", "programs = []")
    for key, message in (("FEDET_DEVICE", "pinned"), ("fedet-devcie", "'fedet-device'")):
        with pytest.raises(fedet.FedetError, match=message):
            run(nodes(tmp_path, key=key), count=1)


def test_a_warm_client_answers_every_refusal_with_a_status(tmp_path):
    answers = itertools.chain([False], itertools.repeat(True))
    device = fedet.Device(tmp_path, limits=fedet.Limits(ready=lambda: next(answers)))
    client = fedet.ExecuTorchClient(fleet.program(), DATA, device=device)
    parameters = ndarrays_to_parameters(client.get_parameters())
    declined, failed, trained = (
        client.to_client().fit(FitIns(parameters, {"lr": lr})) for lr in (0.1, -1, 0.1)
    )
    assert "ready check" in declined.status.message
    assert "these settings" in failed.status.message
    assert [reply.status.code == Code.OK for reply in (declined, failed, trained)] == [0, 0, 1]


@pytest.mark.parametrize("option", ["method", "threads"])
def test_a_list_for_an_option_of_the_runtime_is_named(option):
    with pytest.raises(fedet.ConfigError, match=option):
        fedet.ExecuTorchClient(fleet.program(), DATA, **{option: [1]})
