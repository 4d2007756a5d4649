"""Mistakes that `fedet node` finds before it connects."""

import pytest

import fedet
from fedet.node import apps, pacing
from fedet.node.connection import Connection, Settings


def connect(address="127.0.0.1:1", **settings):
    """Building a connection makes no call."""
    return Connection(Settings(address=address, **settings), pacing.Shutdown())


@pytest.mark.parametrize("address", ["", "host", "https://host:1", "host:99999", ":1", "a/b:1"])
def test_an_address_that_is_none(address):
    with pytest.raises(fedet.ConfigError, match="must be HOST:PORT"):
        connect(address)


@pytest.mark.parametrize(
    ("flag", "text", "message"),
    [
        ("private_key", None, "No such file"),
        ("private_key", "ecdsa-sha2-nistp384 AAAA", "not a private ECDSA key"),
        ("root_certificates", None, "No such file"),
        ("root_certificates", "hello", "no PEM certificate"),
    ],
)
def test_a_wrong_file(tmp_path, flag, text, message):
    if text:
        (tmp_path / "file").write_text(text)
    with pytest.raises(fedet.ConfigError, match=message):
        connect(**{flag: tmp_path / "file"})


def test_a_key_needs_tls(tmp_path):
    with pytest.raises(fedet.ConfigError, match="--insecure"):
        connect(insecure=True, private_key=tmp_path)


@pytest.mark.parametrize(
    ("reference", "message"),
    [("json", "must be like"), ("absent_app:app", "No module"), ("json:loads", "not a ClientApp")],
)
def test_a_wrong_app(monkeypatch, reference, message):
    monkeypatch.syspath_prepend(".")  # So that the path is put back.
    with pytest.raises(fedet.ConfigError, match=message):
        apps.installed_app(reference)


def test_the_node_config(tmp_path):
    config = apps.read_node_config('a=1 b="x y"', tmp_path)
    assert config == {"a": 1, "b": "x y", "fedet-device": str(tmp_path)}
    for text in ("a=b", "words", "absent.toml", 'fedet-devise="x"'):
        with pytest.raises(fedet.ConfigError, match=r"node.config"):
            apps.read_node_config(text, None)
    (tmp_path / "device.toml").write_text("thread = 2")
    with pytest.raises(fedet.ConfigError, match="threads"):
        apps.read_node_config(None, tmp_path)


def test_pauses_grow_to_a_limit_and_differ():
    assert pacing.retry_pause(1) <= 0.5 < pacing.retry_pause(3) < pacing.retry_pause(10**6) <= 20
    assert pacing.poll_pause(0, 0) < pacing.poll_pause(0, 0.1) < pacing.poll_pause(1e9, 0) <= 20
    assert len({pacing.retry_pause(5) for _ in range(10)}) == 10
