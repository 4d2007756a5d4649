"""Real fleets on loopback, started by the example's own harness."""

import contextlib
import importlib
import sys
import sysconfig
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests import fleet

EXAMPLE = Path(__file__).parents[2] / "examples" / "fleet"
APP = Path(__file__).parent / "app"
FEDET = Path(sysconfig.get_path("scripts")) / "fedet"
PARTS = fleet.partitions()
IN_ORDER = "--config", "lr=0.1 shuffle=false"

sys.path.append(str(EXAMPLE))
loopback = importlib.import_module("loopback")


@contextlib.contextmanager
def served(folder, device_env=None):
    """A fleet that is being served, with the tests' program as model.pte."""
    fleet.program().save(folder / "model.pte")
    with loopback.Fleet(folder, device_env) as running:
        running.serve()
        yield running


def save(path, examples):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savez(path, x=examples[0], y=examples[1])
    return path


@pytest.fixture(autouse=True)
def nothing_is_left_running(tmp_path):
    yield
    ours = [
        process
        for process in psutil.process_iter(["cwd"])
        if Path(process.info["cwd"] or "/").is_relative_to(tmp_path)
    ]
    _, alive = psutil.wait_procs(ours, timeout=30)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
