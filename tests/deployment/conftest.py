"""Real SuperLinks and nodes on loopback, started by the example's own harness."""

import functools
import importlib
import sysconfig
from pathlib import Path

import psutil
import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "fleet"
APP = Path(__file__).parent / "app"
FEDET = Path(sysconfig.get_path("scripts")) / "fedet"


@pytest.fixture
def new_fleet(tmp_path, monkeypatch):
    """Builds a `Fleet` on the example's model and data, and sees that none of it is left."""
    monkeypatch.syspath_prepend(EXAMPLE)
    importlib.import_module("prepare").prepare(tmp_path)
    return functools.partial(importlib.import_module("loopback").Fleet, tmp_path)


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
