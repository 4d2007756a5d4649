import tempfile

import numpy as np
import pytest
import torch

from fedet.data import iid, load_arrays
from fedet.simulation.workers.shared_data import SharedData


def through_a_file(content, *, same_machine=True):
    """What a worker gets, and the bytes that it took."""
    with tempfile.TemporaryFile() as file:
        spans = SharedData.pack(content, same_machine=same_machine).write(file)
        return SharedData.read(file.fileno(), spans).unpack(), file.tell()


def test_partitions_share_one_copy_of_their_data():
    x, y = np.random.default_rng(0).random((1000, 500)), np.arange(1000)
    parts = iid((x, y), 100)
    received, size = through_a_file(parts)
    assert size < 1.05 * x.nbytes
    np.testing.assert_array_equal(received[7][3][0], parts[7][3][0])


def test_slices_of_a_tensor_do_not_each_carry_the_whole():
    x = torch.rand(1000, 500)
    received, size = through_a_file([*x.split(10), x[:10], torch.ones(2, dtype=torch.bfloat16)])
    assert size < 1.05 * x.nbytes
    assert torch.equal(torch.cat(received[:100]), x)
    assert received[-1].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("mode", "same_machine", "copied"), [("r", True, False), ("c", True, True), ("r", False, True)]
)
def test_a_mapped_file_travels_by_name_where_that_is_safe(tmp_path, mode, same_machine, copied):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).random((1000, 50)))
    x = np.load(tmp_path / "x.npy", mmap_mode=mode)
    views = [x, np.asarray(x)[100:200], x[::-3, 5:9], x.T, x[[1, 5]], x[:0]]
    received, size = through_a_file(views, same_machine=same_machine)
    assert (size > x.nbytes / 10) == copied
    for theirs, ours in zip(received, views, strict=True):
        np.testing.assert_array_equal(theirs, ours)


@pytest.mark.parametrize("name", ["", "both.npz"])
def test_the_files_of_load_arrays_are_not_copied(tmp_path, name):
    x, y = np.asfortranarray(np.random.default_rng(0).random((1000, 50))), np.arange(1000)
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    np.savez(tmp_path / "both.npz", x=x, y=y)
    received, size = through_a_file(load_arrays(tmp_path / name))
    assert size < y.nbytes
    np.testing.assert_equal(received, (x, y))
