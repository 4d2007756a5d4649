"""Examples in .npy and .npz files."""

import os
import tracemalloc

import numpy as np
import pytest
import torch

import fedet
from fedet.data import load_arrays
from tests import fleet
from tests.device.support import fit

X, Y = fleet.examples(21)


def folder_of(path, **arrays):
    path.mkdir()
    for name, array in arrays.items():
        np.save(path / f"{name}.npy", array)


def archive_of(save):
    def write(path, *unnamed, **arrays):
        with path.open("wb") as file:
            save(file, *unnamed, **arrays)

    return write


npz, compressed = archive_of(np.savez), archive_of(np.savez_compressed)
each_form = pytest.mark.parametrize(
    "write", [folder_of, npz, compressed], ids=["npy", "npz", "compressed"]
)


@each_form
@pytest.mark.parametrize(
    "arrays",
    [
        {"x": X, "y": Y},
        {"X": X.astype(">f8"), "y": Y.astype("uint8"), "notes": np.array(["unread"])},
        {"x": np.asfortranarray(X), "y": Y},
    ],
    ids=["plain", "other names and types", "Fortran order"],
)
def test_a_client_trains_from_a_path(tmp_path, write, arrays):
    write(tmp_path / "data", **arrays)
    state, count, _ = fit(fedet.ExecuTorchClient(fleet.program(), tmp_path / "data"))
    assert count == 21
    fleet.assert_close(state, fleet.train(fleet.mlp(), (X, Y)))


@each_form
def test_several_inputs_and_other_names(tmp_path, write):
    numbered = {f"pair.{index}": Y + index for index in range(11)}
    write(tmp_path / "data", **{"x.ids": Y, "x.mask": X, "labels": Y}, **numbered)
    np.testing.assert_equal(load_arrays(tmp_path / "data", y="labels"), ({"ids": Y, "mask": X}, Y))
    pair = load_arrays(tmp_path / "data", x="pair", y=None)
    np.testing.assert_equal(pair, (tuple(numbered.values()), None))


def test_inputs_in_another_order_than_the_models(tmp_path):
    class Shifted(torch.nn.Linear):
        def forward(self, rows, offset):
            return super().forward(rows) + offset

    model, x = Shifted(4, 3), {"rows": X, "offset": np.float32([1, 0, -1])}
    example = {"rows": torch.tensor(X[:8]), "offset": torch.tensor(x["offset"])}
    loss = torch.nn.CrossEntropyLoss()
    program = fedet.export(model, loss, (example, torch.tensor(Y[:8])))
    npz(tmp_path / "data", y=Y, **{f"x.{name}": array for name, array in x.items()})
    client = fedet.ExecuTorchClient(program, test=tmp_path / "data")
    expected = loss(model(torch.tensor(X), example["offset"]), torch.tensor(Y)).item()
    assert client.evaluate(client.get_parameters(), {})[:2] == (pytest.approx(expected), 21)


def test_a_program_that_takes_no_targets(tmp_path):
    model = fleet.mlp()
    program = fedet.export(model, lambda out, _: out.square().mean(), (torch.tensor(X[:8]), None))
    npz(tmp_path / "data", x=X)
    client = fedet.ExecuTorchClient(program, test=tmp_path / "data")
    expected = model(torch.tensor(X)).square().mean().item()
    assert client.evaluate(client.get_parameters(), {})[:2] == (pytest.approx(expected), 21)


@pytest.mark.parametrize("path", [None, (X, Y), "~no-such-user/data"])
def test_what_is_no_path(path):
    with pytest.raises(fedet.DataError, match="folder"):
        load_arrays(path)


def test_two_unnamed_arrays_are_x_and_y(tmp_path):
    npz(tmp_path / "data", X, Y)
    np.testing.assert_equal(load_arrays(tmp_path / "data"), (X, Y))


def test_data_larger_than_memory_is_read_a_batch_at_a_time(tmp_path):
    rows, width = 500_000, 65_536  # 131 GB, in a sparse file.
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (rows, width))
    np.save(tmp_path / "y.npy", np.zeros(rows, np.uint8))
    example = torch.randn(4, width), torch.tensor([0, 1, 0, 1])
    program = fedet.export(torch.nn.Linear(width, 2), torch.nn.CrossEntropyLoss(), example)
    trainer = fedet.Trainer(program)
    tracemalloc.start()
    try:
        result = trainer.fit(load_arrays(tmp_path), max_steps=50)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        (tmp_path / "x.npy").unlink()
    assert result.num_examples == 200
    assert peak < 16e6  # The 200 rows together have 52 MB.


def test_a_plain_npz_is_mapped_too(tmp_path):
    npz(tmp_path / "data", x=X, y=Y)
    assert not any(array.flags.writeable for array in load_arrays(tmp_path / "data"))


class Marker:
    """Makes a folder if it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@each_form
def test_nothing_is_unpickled(tmp_path, write):
    write(tmp_path / "data", x=np.array([Marker(tmp_path / "unpickled")]), y=Y)
    with pytest.raises(fedet.DataError, match="never unpickles"):
        load_arrays(tmp_path / "data")
    assert not (tmp_path / "unpickled").exists()


@each_form
@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_file_that_is_cut_short(tmp_path, write, kept):
    write(tmp_path / "data", x=X, y=Y)
    path = tmp_path / "data" / "x.npy" if write is folder_of else tmp_path / "data"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(fedet.DataError, match=str(path)):
        load_arrays(tmp_path / "data")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent", "No such file"),
        ("train/x.npy", "Name the folder"),
        ("train", r"no array named 'y', only \['labels', 'x'\]"),
        (".", r"no \.npy files, only \['train'\]"),
    ],
)
def test_a_wrong_path_says_what_is_there(tmp_path, name, message):
    folder_of(tmp_path / "train", x=X, labels=Y)
    with pytest.raises(fedet.DataError, match=message):
        load_arrays(tmp_path / name)
