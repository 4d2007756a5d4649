"""A folder to which a device adds files."""

import os

import numpy as np
import pytest

import fedet
from fedet.data import Newest
from fedet.data.parts import examples_at
from fedet.data.source import as_source

X, Y = np.arange(60.0).reshape(20, 3), np.arange(20)


@pytest.fixture
def days(tmp_path):
    for day, rows in {10: slice(12, 20), 1: slice(5), 2: slice(0), 9: slice(5, 12)}.items():
        np.savez(tmp_path / f"day-{day}.npz", **{"x.a": X[rows], "y": Y[rows]})
    return tmp_path


@pytest.mark.parametrize("rows", [1, 8, 9, 20, 1000, None])
def test_the_files_are_one_data_set_in_order_of_name(days, rows):
    source = examples_at(Newest(days, rows) if rows else days, "y")
    kept = Y[-(rows or 20) :]
    indices = np.random.default_rng(0).integers(len(kept), size=30)
    x, y = source.take(indices)
    assert len(source) == len(kept)
    np.testing.assert_array_equal(y, kept[indices])
    np.testing.assert_array_equal(x["a"], X[kept[indices]])


def test_the_newest_rows_of_one_file(days):
    assert list(as_source(examples_at(Newest(days / "day-1.npz", 2), "y")).targets(Y[:2])) == [3, 4]


def test_a_file_that_is_being_written_waits_and_one_that_stays_damaged_is_named(days):
    (days / "day-11.npz").write_bytes(b"PK")
    assert len(examples_at(days, "y")) == 20
    os.utime(days / "day-11.npz", (0, 0))
    with pytest.raises(fedet.DataError, match=r"day-11\.npz"):
        examples_at(days, "y")


def test_a_file_of_another_shape_is_named_unless_it_is_too_old_to_be_read(days):
    np.savez(days / "day-0.npz", **{"x.a": X[:, :2], "y": Y})
    with pytest.raises(fedet.DataError, match=r"day-0\.npz have the shapes"):
        examples_at(days, "y")
    assert len(examples_at(Newest(days, 20), "y")) == 20


def test_an_empty_folder_has_no_examples_yet_and_a_wrong_path_is_an_error(tmp_path):
    assert examples_at(tmp_path, "y") is None
    with pytest.raises(fedet.DataError, match="No such file"):
        examples_at(tmp_path / "absent", "y")
