import os

import numpy as np
import pytest
import safetensors.numpy

from fedet import FedetError
from fedet.storage import read_tensors, write_atomic, write_tensors

TENSORS = {"z": np.arange(6, dtype=np.float32).reshape(2, 3).T, "a": np.array(7)}


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "new" / "state.safetensors"
    write_tensors(path, TENSORS, kind="thing", version=2, info={"round": 3})
    return path


def test_tensors_come_back_in_order_and_the_file_is_plain_safetensors(path):
    tensors, info = read_tensors(path, kind="thing", version=2)
    assert (list(tensors), info) == (["z", "a"], {"round": 3})
    for name, array in TENSORS.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)
    assert set(safetensors.numpy.load_file(path)) == set(TENSORS)


def test_a_newer_version_and_another_kind_are_refused(path):
    with pytest.raises(FedetError, match=r"version 2.*Upgrade"):
        read_tensors(path, kind="thing", version=1)
    with pytest.raises(FedetError, match="is a thing, not a checkpoint"):
        read_tensors(path, kind="checkpoint", version=2)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-3],
        lambda data: data[:-1] + b"\x01",
        lambda data: data.replace(b": 3", b": 4"),
    ],
)
def test_damage_is_noticed(path, damage):
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(FedetError, match="damaged"):
        read_tensors(path, kind="thing", version=2)


def test_a_failed_write_leaves_the_old_file_and_no_litter(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(FedetError, match="No space left"):
        write_atomic(path, b"new")
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]
