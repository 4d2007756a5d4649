import os
import tracemalloc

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
        lambda data: data + b"\0",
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


def test_the_umask_decides_who_may_read(path):
    before = os.umask(0o027)
    try:
        write_tensors(path, TENSORS, kind="thing", version=2)
    finally:
        os.umask(before)
    assert path.stat().st_mode & 0o777 == 0o640


def test_a_file_that_cannot_be_opened_is_not_called_absent(tmp_path):
    (loop := tmp_path / "loop").symlink_to(loop)
    with pytest.raises(FedetError, match="symbolic links") as caught:
        read_tensors(loop, kind="thing", version=2)
    assert not isinstance(caught.value.__cause__, FileNotFoundError)


def peak_of(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_writing_copies_nothing_and_reading_allocates_only_the_tensors(path):
    tensors = {"w": np.ones(2**22, np.uint8)}
    assert peak_of(lambda: write_tensors(path, tensors, kind="thing", version=2)) < 2**17
    assert peak_of(lambda: read_tensors(path, kind="thing", version=2)) < 2**22 + 2**17


@pytest.mark.parametrize("kept", [0, 9, None], ids=["zeros", "a beginning", "a long tail"])
def test_a_huge_wrong_file_is_refused_unread(path, kept):
    path.write_bytes(path.read_bytes()[:kept])
    os.truncate(path, 2**33)

    def refuse():
        with pytest.raises(FedetError, match="damaged"):
            read_tensors(path, kind="thing", version=2)

    assert peak_of(refuse) < 2**17


def test_files_agree_with_the_safetensors_library_both_ways(path):
    dtypes = ["?", "u1", "i2", "f2", "f4", ">f4", "u4", "f8", "i8"]
    shapes = [(), (0, 2), (3,)]
    tensors = {f"é{dtype}{shape}": np.ones(shape, dtype) for dtype in dtypes for shape in shapes}
    write_tensors(path, tensors, kind="thing", version=2)
    theirs = safetensors.numpy.load_file(path)
    np.testing.assert_equal(theirs, tensors)
    with safetensors.safe_open(path, "numpy") as file:
        metadata = file.metadata()
    path.write_bytes(safetensors.numpy.save(theirs, metadata=metadata))
    np.testing.assert_equal(read_tensors(path, kind="thing", version=2)[0], tensors)


def test_any_changed_byte_is_refused(path):
    whole = path.read_bytes()
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        with pytest.raises(FedetError):
            read_tensors(path, kind="thing", version=2)


def test_a_file_that_would_not_change_is_left_alone(path):
    def rewritten(tensors):
        before = path.stat().st_ino
        options = {"kind": "thing", "version": 2, "info": {"round": 3}, "only_if_changed": True}
        write_tensors(path, tensors, **options)
        return path.stat().st_ino != before

    assert not rewritten(TENSORS)
    os.truncate(path, path.stat().st_size - 1)
    assert rewritten(TENSORS)
    path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    assert rewritten(TENSORS)
    assert rewritten(TENSORS | {"a": np.array(8)})
