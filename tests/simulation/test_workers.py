"""The embedded engine, with real worker processes."""

import importlib.metadata
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import warnings

import numpy as np
import psutil
import pytest
import torch
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAdam

import fedet
from fedet.simulation.clients import Clients
from fedet.simulation.engines import Engine
from fedet.simulation.workers.processes import usable_cores
from fedet.wire.protocol import Request
from tests import fleet
from tests.fleet import assert_close, assert_same, mlp, normed

PARTS = fleet.partitions(10, 19, 36, 12, 26)


@pytest.fixture(autouse=True)
def no_process_is_left():
    before = psutil.Process().children(recursive=True)
    yield
    assert set(psutil.Process().children(recursive=True)) <= set(before)


@pytest.fixture
def lean(monkeypatch):
    """Scripts that a test starts then import no torch, which is most of their time."""
    if not importlib.metadata.version("executorch").startswith("1.5"):
        monkeypatch.setenv("FEDET_RUNTIME", "lean")


def test_the_number_of_workers_does_not_change_a_bit():
    def run(workers):
        return fleet.simulate(
            PARTS,
            normed,
            rounds=3,
            strategy=FedAdam(fraction_train=0.8),
            config={"lr": 0.05, "momentum": 0.9},
            client_tests=PARTS,
            personal="head.*",
            compression="topk:0.5",
            dropout_rates=0.2,
            workers=workers,
        )

    one, three = run(1), run(3)
    assert_same(three.state_dict, one.state_dict)
    assert three.history == one.history
    for client, tensors in one.personal.items():
        assert_same(three.personal[client], tensors)


def test_by_default_each_core_loads_the_program_once_and_matches_pytorch(tmp_path):
    def note(message, context, call_next):
        from fedet.runtime import cache as loaded

        reply = call_next(message, context)
        (program,) = loaded._cache.values()
        program.uses = getattr(program, "uses", 0) + 1
        (tmp_path / str(os.getpid())).write_text(f"{program.uses} {'torch' in sys.modules}")
        deadline = time.monotonic() + 120  # Hold this worker until each of the others has a job.
        while len(list(tmp_path.iterdir())) < expected and time.monotonic() < deadline:
            time.sleep(0.01)
        return reply

    expected = min(usable_cores(), len(PARTS))
    tensors = [tuple(map(torch.from_numpy, part)) for part in PARTS]
    result = fleet.simulate(tensors, normed, mods=[note], workers=None)
    assert_close(result.state_dict, fleet.fedavg(normed, PARTS, 2)[0], 1e-4)
    notes = [path.read_text().split() for path in tmp_path.iterdir()]
    assert len(notes) == expected
    assert sum(int(uses) for uses, _ in notes) == 2 * len(PARTS)
    if not importlib.metadata.version("executorch").startswith("1.5"):
        assert {has_torch for _, has_torch in notes} == {"False"}


def test_a_crash_or_a_hang_is_one_failed_client():
    def misbehave(message, context, call_next):
        if context.node_id == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        if context.node_id == 4:
            os._exit(7)
        if context.node_id == 5:
            time.sleep(600)
        return call_next(message, context)

    parts = [*PARTS[:3], *PARTS[:3]]
    result = fleet.simulate(parts, rounds=1, mods=[misbehave], timeout=10, workers=2)
    killed, exited, hung = (failure.reason for failure in result.history[0].failures)
    assert "was killed" in killed
    assert "code 7" in exited
    assert "No reply came in 10 s" in hung
    assert_close(result.state_dict, fleet.fedavg(mlp, PARTS[:3], 1)[0])


def test_a_crash_among_many_short_jobs_costs_only_its_own_client(tmp_path):
    def crash(message, context, call_next):
        number = message.content["config"]["server-round"]
        (tmp_path / f"{number}-{context.node_id}").touch(exist_ok=False)
        if number == 2 and context.node_id in (7, 41):
            os._exit(3)
        return call_next(message, context)

    result = fleet.simulate(PARTS * 12, mods=[crash], workers=2)
    assert [failure.client for failure in result.history[1].failures] == [7, 41]
    assert [len(record.participants) for record in result.history] == [60, 58]
    assert result.history[1].participants == tuple(sorted(result.history[1].participants))


def test_a_worker_that_dies_while_idle_costs_no_client():
    def kill_the_workers(record):
        for worker in set(psutil.Process().children()) - others:
            worker.kill()
            os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)

    others = set(psutil.Process().children())
    result = fleet.simulate(PARTS, on_round=kill_the_workers, workers=1)
    assert [len(record.participants) for record in result.history] == [5, 5]


def test_a_warning_in_a_worker_reaches_the_caller():
    with pytest.warns(fedet.FedetWarning, match="last batch was skipped"):
        fleet.simulate(fleet.partitions(9), normed, rounds=1, workers=1)


def test_a_warning_keeps_its_category():
    def warn(message, context, call_next):
        warnings.warn("hello", type("Own", (RuntimeWarning,), {}), stacklevel=1)
        return call_next(message, context)

    with pytest.warns(RuntimeWarning, match="hello"):
        fleet.simulate(rounds=1, mods=[warn], workers=1)


def test_a_default_timeout_for_sockets_does_not_reach_the_workers():
    socket.setdefaulttimeout(30)
    try:
        result = fleet.simulate(PARTS, on_round=lambda _: time.sleep(0.1), workers=1)
    finally:
        socket.setdefaulttimeout(None)
    assert [record.failures for record in result.history] == [(), ()]


def test_a_forked_helper_does_not_hide_a_crash():
    def crash(message, context, call_next):
        if context.node_id == 1:
            if not os.fork():
                os.read(0, 1)  # It ends when the worker's standard input is closed.
            os._exit(7)
        return call_next(message, context)

    result = fleet.simulate(rounds=1, mods=[crash], timeout=60, workers=1)
    assert [failure.reason for failure in result.history[0].failures] == [
        "The worker process exited with code 7."
    ]


def test_replies_that_nobody_read_do_not_answer_later_requests():
    def echo(message, _):
        return Message(message.content, reply_to=message)

    content = RecordDict({"config": ConfigRecord({"number": 2})})
    with Engine("local", 1, 60).grid(Clients(app=echo), 4) as grid:
        channel = grid.open()
        channel.send(dict.fromkeys(range(4), Request(config={"number": 1})), 60)
        channel.receive()
        replies = grid.send_and_receive([Message(content, node, "query") for node in range(4)])
    assert [reply.content["config"]["number"] for reply in replies] == [2] * 4


class Unpicklable(list):
    def __init__(self, parts):
        super().__init__(parts)
        self.lock = threading.Lock()


class Unloadable(list):
    def __reduce__(self):
        return importlib.import_module, ("a_module_that_only_the_parent_has",)


@pytest.mark.parametrize(
    ("kind", "text"), [(Unpicklable, "cannot be sent"), (Unloadable, "only_the_parent_has")]
)
def test_data_that_cannot_reach_a_worker(kind, text):
    with pytest.warns(fedet.FedetWarning, match=f"{text}.*in this process instead"):
        result = fleet.simulate(kind(PARTS), workers=None)
    assert_close(result.state_dict, fleet.fedavg(mlp, PARTS, 2)[0])
    with pytest.raises(fedet.ConfigError, match=f"{text}.*workers=0"):
        fleet.simulate(kind(PARTS), workers=1)


# It has no main guard, and its class and lambda exist nowhere but in __main__.
SCRIPT = """
import os, sys, time
import numpy as np
import fedet

print("started", flush=True)

class Lazy:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        if os.path.exists("hold"):
            open(f"held-{index}", "w").close()
            time.sleep(600)
        x = np.random.default_rng(index).normal(size=(20, 4)).astype(np.float32)
        return x, x[:, :3].argmax(axis=1)

result = fedet.simulate(
    "model.pte", Lazy(), rounds=3, run_dir=sys.argv[1], resume=True, workers=2,
    on_round=lambda record: "--hold" in sys.argv and open("hold", "w").close(),
)
np.savez(sys.argv[1], **result.state_dict)
"""


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_a_script_stopped_in_mid_round_leaves_a_checkpoint_and_no_process(tmp_path, stop, lean):
    fleet.program().save(tmp_path / "model.pte")
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "script.py"]
    with subprocess.Popen(
        [*command, "run", "--hold"],
        cwd=tmp_path,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        process_group=0,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as script:
        try:
            wait_until(lambda: len(list(tmp_path.glob("held-*"))) == 2)
            workers = psutil.Process(script.pid).children(recursive=True)
            # Ctrl-C goes to the whole group; the out-of-memory killer picks one process.
            (os.killpg if stop == signal.SIGINT else os.kill)(script.pid, stop)
            out, err = script.communicate(timeout=120)
        finally:
            script.kill()
    assert len(workers) == 2
    wait_until(lambda: not any(map(is_running, workers)))
    assert out.count("started") == 1
    assert err.count("Traceback") == (stop == signal.SIGINT)
    assert len(fedet.load_run(tmp_path / "run").history) == 1

    (tmp_path / "hold").unlink()
    for folder in ("run", "unbroken"):
        subprocess.run([*command, folder], cwd=tmp_path, check=True, timeout=300)
    assert_same(dict(np.load(tmp_path / "run.npz")), dict(np.load(tmp_path / "unbroken.npz")))


@pytest.mark.slow
def test_a_notebook(tmp_path):
    from jupyter_client.manager import run_kernel

    fleet.program().save(tmp_path / "model.pte")
    cell = SCRIPT.replace("sys.argv[1]", "'run'")
    strict = "import warnings as w; w.filterwarnings('error', module='fedet|rich')"
    with run_kernel(cwd=str(tmp_path), startup_timeout=300) as kernel:
        for code in (strict, cell):
            reply = kernel.execute_interactive(code, timeout=300)["content"]
            assert reply["status"] == "ok", reply
    assert [len(r.participants) for r in fedet.load_run(tmp_path / "run").history] == [2, 2, 2]


def wait_until(condition):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_crash_that_takes_other_outcomes_with_it_costs_only_its_own_client():
    class Lazy:
        def __len__(self):
            return 60

        def __getitem__(self, index):
            is_fatal = index == 41 and os.getpid() != parent
            return os._exit(3) if is_fatal else PARTS[index % len(PARTS)]

    parent, parts = os.getpid(), PARTS * 12
    result = fleet.simulate(Lazy(), rounds=1, workers=1)
    assert [failure.client for failure in result.history[0].failures] == [41]
    rest = fleet.simulate(parts[:41] + parts[42:], rounds=1)
    fleet.assert_close(result.state_dict, rest.state_dict)
