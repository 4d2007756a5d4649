"""What a node keeps in its folder, and the systemd unit that starts it from there."""

import os
import shutil
import subprocess

import pytest
from typer.testing import CliRunner

import fedet
from fedet.cli import app
from fedet.node import apps, joining, pacing, systemd
from fedet.runtime import bindings


@pytest.fixture
def node(tmp_path, monkeypatch):
    """Runs `fedet node --systemd`, as root, with units going to `tmp_path`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(systemd, "SYSTEM_UNITS", tmp_path)
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    # These would change the process that runs the tests.
    monkeypatch.setattr(pacing.Shutdown, "listen", lambda _: None)
    monkeypatch.setattr(bindings, "prefer_lean", lambda: None)
    (tmp_path / "data").mkdir()
    joining.Invite(name="a", address="hub:1", ca="CA", key="KEY").write(tmp_path / "a.invite")
    return lambda *flags: CliRunner().invoke(
        app, ["node", "--systemd", *flags], catch_exceptions=False
    )


def test_a_new_invite_keeps_the_other_flags_and_the_folder_may_move(node, tmp_path):
    private = "--local-dp", "clipping-norm=1 epsilon=8", "--personal", "head.*"
    node("--join", "a.invite", "--device", "old", "--train", "data", *private)
    (tmp_path / "old").rename(folder := tmp_path / "new")
    joining.Invite(name="a", address="hub:2", ca="CA", key="KEY2").write(tmp_path / "a.invite")
    node("--join", "a.invite", "--device", "new")
    assert joining.saved_flags(folder) == {
        "superlink": "hub:2",
        "root_certificates": folder / "ca.crt",
        "auth_supernode_private_key": folder / "node.key",
        "train": tmp_path / "data",
        "local_dp": private[1],
        "personal": ["head.*"],
    }
    assert (folder / "node.key").read_text() == "KEY2"
    assert not (folder / "node.key").stat().st_mode & 0o077


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "address: Field required"),
        ("SECRET", "no valid invite file"),
        ('version = 2\nkey = "SECRET"', "Upgrade fedet"),
        ('name = "a"\naddress = "a:1"\nca = ""', "made on the device"),
    ],
)
def test_a_wrong_invite(node, tmp_path, text, message):
    (tmp_path / "a.invite").write_text(text)
    with pytest.raises(fedet.ConfigError, match=message) as caught:
        node("--join", "a.invite", "--device", "box", "--train", "data")
    assert "SECRET" not in str(caught.value)


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
@pytest.mark.parametrize("user", [0, 1000])
def test_systemd_accepts_the_unit(node, tmp_path, monkeypatch, user):
    monkeypatch.setattr(os, "geteuid", lambda: user)
    node("--join", "a.invite", "--device", 'a "b" 5% $HOME', "--train", "data")
    (unit,) = tmp_path.rglob("fedet-node.service")
    assert rf'"--device" "{tmp_path}/a \"b\" 5%% $$HOME"' in unit.read_text()
    assert ("ProtectSystem=strict" in unit.read_text()) == (user == 0)
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and unit.name not in done.stderr, done.stderr


def test_pairs_are_typed():
    text = "lr = 1e-2, local-epochs=2 shuffle=False optimizer=adam betas=[0.9, 0.99] mu=.5"
    assert apps.read_pairs("--config", text) == {
        "lr": 0.01, "local-epochs": 2, "shuffle": False, "optimizer": "adam",
        "betas": [0.9, 0.99], "mu": 0.5,
    }  # fmt: skip
    for text in ("lr", "lr=1 lr=2"):
        with pytest.raises(fedet.ConfigError, match="name=value"):
            apps.read_pairs("--config", text)
