import signal
import subprocess
import sys

import numpy as np
import pytest
from flwr.common import ndarrays_to_parameters
from flwr.server import strategy as legacy
from flwr.serverapp import strategy as message

import fedet
from fedet.server.run_dir.packing import pack
from tests import fleet
from tests.fleet import assert_same

PARTS = fleet.partitions(10, 19, 36, 12)


def initial():
    return ndarrays_to_parameters(list(fleet.state_of(fleet.mlp()).values()))


class Killed(BaseException):
    pass


class Forgetful(message.FedAvg):
    pass


class Decaying(message.FedAvg):
    """A user's strategy with state of its own."""

    lr = np.array([0.4])

    def configure_train(self, server_round, arrays, config, grid):
        self.lr = self.lr / 2
        config["lr"] = float(self.lr[0])
        return super().configure_train(server_round, arrays, config, grid)

    def state_dict(self):
        return {"lr": self.lr}

    def load_state_dict(self, state):
        self.lr = state["lr"]


RUNS = {
    "sampling": lambda: {"strategy": legacy.FedAvg(fraction_fit=0.5)},
    "momentum": lambda: {"strategy": message.FedAvgM(server_momentum=0.9, fraction_train=0.5)},
    "legacy momentum": lambda: {"strategy": legacy.FedAvgM(server_momentum=0.9)},
    "adam": lambda: {"strategy": message.FedAdam()},
    "legacy yogi": lambda: {"strategy": legacy.FedYogi(initial_parameters=initial())},
    "adaptive clipping": lambda: {
        "strategy": message.DifferentialPrivacyServerSideAdaptiveClipping(message.FedAvg(), 0, 4)
    },
    "client state": lambda: {"personal": "head.*", "compression": "topk:0.2"},
    "own state": lambda: {"strategy": Decaying()},
}


def run(**options):
    return fleet.simulate(PARTS, **{"rounds": 4, "config": {}, "client_tests": PARTS} | options)


def kill_in(number, stage):
    def mod(request, context, call_next):
        config = next(iter(request.content.config_records.values()))
        if (config["server-round"], request.metadata.message_type) == (number, stage):
            call_next(request, context)
            raise Killed
        return call_next(request, context)

    return mod


@pytest.mark.parametrize(("number", "stage"), [(1, "train"), (3, "train"), (3, "evaluate")])
@pytest.mark.parametrize("name", RUNS)
def test_a_killed_run_resumes_to_the_same_result(tmp_path, name, number, stage):
    with pytest.raises(Killed):
        run(run_dir=tmp_path, mods=[kill_in(number, stage)], **RUNS[name]())
    seen = []
    resumed = run(run_dir=tmp_path, resume=True, on_round=seen.append, **RUNS[name]())
    unbroken = run(**RUNS[name]())
    assert [record.round for record in seen] == list(range(number, 5))
    assert_same(resumed.state_dict, unbroken.state_dict)
    assert resumed.history == unbroken.history


KILLED_WHILE_SAVING = """
import os, pathlib, signal, sys
import numpy as np
from flwr.serverapp.strategy import FedAdam
import fedet

def die_while_saving_the_next_round(record):
    if record.round == 2:
        os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)

folder = pathlib.Path(sys.argv[1])
parts = [tuple(np.load(path).values()) for path in sorted(folder.glob("*.npz"))]
fedet.simulate(
    folder / "model.pte", parts, client_tests=parts, strategy=FedAdam(), run_dir=folder,
    on_round=die_while_saving_the_next_round, workers=0,
)
"""


@pytest.mark.slow
def test_a_process_killed_in_the_middle_of_a_write(tmp_path):
    fleet.program().save(tmp_path / "model.pte")
    for index, part in enumerate(PARTS):
        np.savez(tmp_path / f"{index}.npz", *part)
    done = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, tmp_path], timeout=120)
    assert done.returncode == -signal.SIGKILL
    seen = []
    resumed = run(run_dir=tmp_path, resume=True, strategy=message.FedAdam(), on_round=seen.append)
    assert [record.round for record in seen] == [3, 4]
    assert_same(resumed.state_dict, run(strategy=message.FedAdam()).state_dict)


def test_a_model_that_clients_have_seen_is_paid_for(tmp_path):
    def private():
        return fedet.central_dp(clients=4, noise_multiplier=1.0, clipping_norm=0.1)

    with pytest.raises(Killed):
        run(run_dir=tmp_path, mods=[kill_in(3, "evaluate")], strategy=private())
    seen = []
    resumed = run(run_dir=tmp_path, resume=True, on_round=seen.append, strategy=private())
    assert [record.round for record in seen] == [4]
    assert resumed.history[2].client_loss is not None
    assert resumed.epsilon == run(strategy=private()).epsilon
    unaccounted = message.DifferentialPrivacyServerSideFixedClipping(message.FedAvg(), 1, 0.1, 4)
    with pytest.raises(fedet.ConfigError, match="privacy accounting"):
        run(run_dir=tmp_path, resume=True, strategy=unaccounted)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"resume": False}, "holds an earlier run"),
        ({"seed": 1}, "its seed is 0"),
        ({"strategy": message.FedAdam()}, "its strategy is"),
        ({"build": fleet.normed}, "its program digest"),
        ({"personal": "head.*"}, "personal"),
        ({"strategy": Forgetful()}, "Forgetful, because its state cannot be saved"),
        ({"secagg": fedet.SecAgg()}, "its secagg is None"),
        ({"run_dir": None}, "needs the folder"),
    ],
)
def test_another_run_is_refused_and_the_checkpoint_is_kept(tmp_path, options, text):
    run(run_dir=tmp_path, rounds=1)
    saved = (tmp_path / "checkpoint.safetensors").read_bytes()
    with pytest.raises(fedet.ConfigError, match=text):
        run(**{"run_dir": tmp_path, "resume": True} | options)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == saved


@pytest.mark.parametrize(
    "options",
    [
        {"secagg": fedet.SecAgg()},
        {"local_dp": fedet.LocalDP(clipping_norm=1, epsilon=50), "client_tests": None},
    ],
)
def test_a_resumed_run_cannot_lose_its_protection(tmp_path, options):
    run(run_dir=tmp_path, rounds=1, **options)
    with pytest.raises(fedet.ConfigError, match=f"its {next(iter(options))} is"):
        run(run_dir=tmp_path, resume=True, client_tests=None)
    assert len(run(run_dir=tmp_path, rounds=2, resume=True, **options).history) == 2


def test_a_finished_run_resumes_to_itself(tmp_path):
    first = run(run_dir=tmp_path)
    again = run(run_dir=tmp_path, resume=True, mods=[kill_in(4, "train")])
    assert again.history == first.history
    assert_same(again.state_dict, first.state_dict)


def test_state_is_never_pickled():
    with pytest.raises(fedet.ConfigError, match="cannot hold a set"):
        pack({"seen": {1}}, {})
