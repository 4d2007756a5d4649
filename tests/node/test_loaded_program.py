"""A process that stays warm reads its program once, and again only if it must."""

import gc
import weakref

import pytest

import fedet
from fedet.node import memory
from fedet.runtime.cache import LoadedProgram
from tests import fleet
from tests.device import support


@pytest.fixture
def parsed(monkeypatch):
    """An entry for each time that a program's bytes are hashed and parsed."""
    fleet.program(fleet.mlp)
    calls, init = [], fedet.Program.__init__
    monkeypatch.setattr(
        fedet.Program, "__init__", lambda *args, **more: calls.append(1) or init(*args, **more)
    )
    return calls


@pytest.mark.parametrize("where", ["device", "file"])
def test_more_rounds_read_no_more(tmp_path, parsed, where):
    fleet.program(fleet.mlp).save(path := tmp_path / "model.pte")
    if where == "device":
        app = support.nodes(tmp_path)
    else:
        app = fedet.client_app(lambda _: fedet.ExecuTorchClient(path, *support.PARTS))
    support.run(app, count=1, rounds=6, evaluate_clients=True)
    assert len(parsed) == 1


def test_a_file_that_is_replaced_is_read_again(tmp_path):
    for build in (fleet.mlp, fleet.normed):
        fleet.program(build).save(path := tmp_path / "model.pte")
        digest = fedet.ExecuTorchClient(path).get_properties()["program-digest"]
        assert digest == fleet.program(build).digest


def test_unloading_frees_the_program():
    client = fedet.ExecuTorchClient(fleet.program(), support.PARTS[0])
    support.fit(client)
    loaded = weakref.ref(LoadedProgram.of(fleet.program()))
    del client
    gc.collect()
    assert loaded() is not None
    memory.unload_programs()
    assert loaded() is None
