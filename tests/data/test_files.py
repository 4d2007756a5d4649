"""Examples in .npy and .npz files."""

import io
import os
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch

import fedet
from fedet.data import load_arrays
from tests import fleet
from tests.device.support import fit, sparse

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


@pytest.mark.parametrize("write", [npz, compressed], ids=["npz", "compressed"])
def test_a_changed_byte_never_changes_the_examples(tmp_path, write):
    write(path := tmp_path / "data", x=X, y=Y)
    whole = path.read_bytes()
    for at in range(len(whole)):
        changed = tmp_path / str(at)
        changed.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            np.testing.assert_equal(load_arrays(changed), (X, Y))
        except fedet.DataError as error:
            assert str(changed) in str(error)


def test_damage_far_into_a_file_that_was_read_before(tmp_path):
    npz(path := tmp_path / "data", x=np.ones((10**6, 1)), y=np.ones(10**6, bool))
    load_arrays(path)
    with path.open("r+b") as file:
        file.seek(7 * 10**6)
        file.write(bytes(4096))
    with pytest.raises(fedet.DataError, match="CRC"):
        load_arrays(path)


def saved(*arrays):
    stream = io.BytesIO()
    for array in arrays:
        np.save(stream, array)
    return stream.getvalue()


def test_an_npy_that_was_appended_to(tmp_path):
    (tmp_path / "x.npy").write_bytes(saved(X, X))
    (tmp_path / "y.npy").write_bytes(saved(Y, Y))
    with pytest.raises(fedet.DataError, match=r"x\.npy holds more than its one array"):
        load_arrays(tmp_path)


@pytest.mark.filterwarnings("ignore:Duplicate name")
@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize(
    ("members", "message"),
    [([saved(X, X)], "more than its one array"), ([saved(X), saved(X)], "'x.npy' 2 times")],
    ids=["two arrays in a member", "two members"],
)
def test_an_npz_that_holds_x_twice(tmp_path, method, members, message):
    with zipfile.ZipFile(tmp_path / "data", "w", method) as archive:
        archive.writestr("y.npy", saved(Y))
        for member in members:
            archive.writestr("x.npy", member)
    with pytest.raises(fedet.DataError, match=message):
        load_arrays(tmp_path / "data")


@pytest.mark.parametrize(("kept", "message"), [(None, "several archives"), (99, "99 bytes after")])
def test_an_npz_that_was_appended_to(tmp_path, kept, message):
    npz(path := tmp_path / "data", x=X, y=Y)
    path.write_bytes(path.read_bytes() + path.read_bytes()[:kept])
    with pytest.raises(fedet.DataError, match=message):
        load_arrays(path)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["x", "x.mask"], "not clear which"),
        (["x.0", "x.2"], "skip or repeat"),
        (["x" + ".a" * 17], "16 deep"),
        ([f"x.{index}" for index in range(1001)], "up to 1000"),
    ],
)
def test_names_that_make_no_input(tmp_path, names, message):
    npz(tmp_path / "data", y=Y, **dict.fromkeys(names, X))
    with pytest.raises(fedet.DataError, match=message):
        load_arrays(tmp_path / "data")


def test_names_in_another_case(tmp_path):
    (tmp_path / "X.ids.NPY").write_bytes(saved(X))
    (tmp_path / "Labels.npy").write_bytes(saved(Y))
    np.testing.assert_equal(load_arrays(tmp_path, y="labels"), ({"ids": X}, Y))


@pytest.mark.parametrize(
    ("name", "head"),
    [
        ("data.npz", b"age,label\n"),
        ("data.npz", b"PK\3\4"),
        ("x.npy", b""),
        ("x.npy", b"\x93NUMPY\2\0\xff\xff\xff\xff"),
    ],
)
def test_a_huge_wrong_file_is_refused_unread(tmp_path, name, head):
    with sparse(tmp_path / name, 2**33).open("r+b") as file:
        file.write(head)
    tracemalloc.start()
    try:
        with pytest.raises(fedet.DataError, match=name):
            load_arrays(tmp_path if name == "x.npy" else tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
