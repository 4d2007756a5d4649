"""Limits on participation, on a real fleet."""

import pytest

import fedet
from tests.deployment.conftest import PARTS, save, served


@pytest.mark.slow
def test_a_run_waits_for_a_device_that_it_may_ask(tmp_path):
    limits = "clients-per-round=1 max-participations=1 clipping-norm=1 target-epsilon=2"
    with served(tmp_path) as running:
        running.add("a", "b")
        data, folder = save(tmp_path / "data.npz", PARTS[0]), tmp_path / "hub" / "runs" / "1"
        running.start_node("a", "--train", data)
        running.start_training("--rounds", 2, "--central-dp", limits)
        running.wait_until(lambda: (running.status()["run"] or {}).get("round") == 1)
        assert (folder / "noise-1.safetensors").exists()
        assert "limits on participation bar 1" in running.command("status")
        running.start_node("b", "--train", data)
        assert "It is release 1." in running.command("watch")
        assert 1.99 < running.status()["releases"][0]["epsilon"] <= 2
        ids = {device["name"]: int(device["id"]) for device in running.status()["devices"]}
        flags = "--central-dp", "clients=2 clipping-norm=1 target-epsilon=0.1"
        said = running.command(
            "train", "model.pte", "--algorithm", "statistics low=0 high=1", *flags
        )
        assert "FedetWarning" not in said
    history = fedet.load_run(folder).history
    assert [record.participants for record in history] == [(ids["a"],), (ids["b"],)]
    assert 1.99 < history[-1].epsilon <= 2
    assert not list(folder.glob("noise*"))
