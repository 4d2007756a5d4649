import dataclasses

import datasets
import numpy as np
import pandas as pd
import pytest
from flwr_datasets.partitioner import DirichletPartitioner, IidPartitioner, NaturalIdPartitioner

import fedet
from fedet.data import by_user, dirichlet, from_partitioner, iid, table
from tests import fleet
from tests.fleet import assert_close, assert_same

X, Y = fleet.examples(60)
USERS = np.array(["cy", "al", "bo"])[np.arange(60) % 3]
ROWS = np.array([5, 2, 2, 40])
KINDS = pytest.mark.parametrize(
    "make", [pd.DataFrame, datasets.Dataset.from_dict], ids=["pandas", "huggingface"]
)
WIDE = {**dict(zip("abcd", X.T, strict=True)), "label": Y}
DEEP = {"features": list(X), "label": Y}


@KINDS
@pytest.mark.parametrize("columns", [WIDE, DEEP], ids=["wide", "deep"])
def test_a_table_trains_as_its_arrays_do(make, columns):
    data = make(columns)
    ours, theirs = (fleet.simulate(dirichlet(d, 3), test=d) for d in (data, (X, Y)))
    assert_same(ours.state_dict, theirs.state_dict)
    for record, plain in zip(ours.history, theirs.history, strict=True):
        sizes = {"bytes_down": plain.bytes_down, "bytes_up": plain.bytes_up}  # Names travel too.
        assert dataclasses.replace(record, **sizes) == plain


@KINDS
def test_columns_may_be_named_grouped_and_transformed(make):
    data = make(WIDE | DEEP | {"user": USERS})
    x, y = table(data, x={"pair": ["b", "a"], "all": "features"}, y="d").take(ROWS)
    np.testing.assert_array_equal(x["pair"], X[ROWS][:, [1, 0]])
    np.testing.assert_array_equal(x["all"], X[ROWS])
    np.testing.assert_array_equal(y, X[ROWS, 3])
    (doubled,), y = table(data, x=("features",), transform=lambda x: (2 * x[0],)).take(ROWS)
    np.testing.assert_array_equal(doubled, 2 * X[ROWS])
    np.testing.assert_array_equal(y, Y[ROWS])


@KINDS
def test_by_user_keeps_the_id_out_of_the_input(make):
    parts = by_user(make(WIDE | {"user": USERS}), "user")
    for part, user in zip(parts, ["al", "bo", "cy"], strict=True):
        np.testing.assert_array_equal(part.take(np.arange(20))[0], X[user == USERS])


@KINDS
def test_close_float_ids_are_different_users(make):
    assert len(by_user(make(WIDE | {"user": 1e9 + np.arange(60) % 3}), "user")) == 3


def test_columns_may_be_named_by_a_frames_own_index():
    frame = pd.DataFrame(WIDE)
    np.testing.assert_array_equal(table(frame, x=frame.columns[:2]).take(ROWS)[0], X[ROWS, :2])


def test_a_frame_is_read_by_position_whatever_its_index_and_dtypes():
    frame = pd.DataFrame(WIDE).astype({"a": "Float32", "label": "category"}).iloc[::-1]
    x, y = table(frame).take(ROWS)
    np.testing.assert_array_equal(x, X[::-1][ROWS])
    np.testing.assert_array_equal(y, Y[::-1][ROWS])


def test_a_frame_of_one_dtype_is_not_copied():
    x = X.copy()
    part = iid(pd.DataFrame(x, copy=False).assign(label=Y), 2)[0]
    x[part.indices[0]] = 7
    assert (part[0][0] == 7).all()


def test_images_are_decoded_and_a_data_sets_own_transform_is_kept():
    pixels = np.random.default_rng(0).integers(0, 256, (60, 5, 5), np.uint8)
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(num_classes=3))
    data = datasets.Dataset.from_dict({"image": list(pixels), "label": Y}, features=features)
    np.testing.assert_array_equal(table(data).take(ROWS)[0], pixels[ROWS])
    scaled = data.with_transform(
        lambda batch: {"x": [np.array(i) / 255 for i in batch["image"]], "y": batch["label"]}
    )
    np.testing.assert_array_equal(table(scaled).take(ROWS)[0], pixels[ROWS] / 255)


def test_a_partitioner_is_passed_as_it_is():
    partitioner = DirichletPartitioner(3, "label", alpha=1, min_partition_size=2, seed=None)
    partitioner.dataset = datasets.Dataset.from_dict(DEEP)
    result = fleet.simulate(partitioner, client_tests=partitioner, workers=2)
    loaded = [partitioner.load_partition(i).with_format("numpy")[:] for i in range(3)]
    parts = [(part["features"], part["label"]) for part in loaded]
    assert_close(result.state_dict, fleet.fedavg(fleet.mlp, parts, 2)[0])


def test_a_partitioner_with_named_columns():
    partitioner = NaturalIdPartitioner("user")
    partitioner.dataset = datasets.Dataset.from_dict(DEEP | {"user": USERS})
    parts = from_partitioner(partitioner, x="features")
    assert [len(part) for part in parts] == [20, 20, 20]
    user = partitioner.partition_id_to_natural_id[2]
    np.testing.assert_array_equal(parts[-1].take(np.arange(20))[0], X[user == USERS])


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: table(pd.DataFrame(X)), "is the target"),
        (lambda: table(pd.DataFrame(WIDE), x="e"), "no column 'e'"),
        (lambda: table(pd.DataFrame({"label": Y})), "no column for the input"),
        (lambda: table(pd.DataFrame(WIDE | {"user": USERS})), "column 'user' has dtype"),
        (lambda: table(pd.DataFrame(WIDE | DEEP)), "'features' holds arrays"),
        (lambda: table(datasets.DatasetDict()), "one split"),
        (lambda: by_user((X, Y), "user"), "Pass the values"),
        (lambda: by_user(pd.DataFrame(WIDE | {"user": [None, "a"] * 30}), "user"), "missing"),
        (lambda: from_partitioner(IidPartitioner(3)), "has no data"),
        (lambda: fleet.simulate(pd.DataFrame(WIDE)), "by_user"),
    ],
)
def test_what_is_unclear_is_refused(call, text):
    with pytest.raises(fedet.DataError, match=text):
        call()


def test_a_data_set_is_read_beside_torchvision_whatever_its_format():
    pytest.importorskip("torchvision")
    cube = datasets.Array2D((2, 2), "float32")
    kinds = datasets.Features(x=cube, label=datasets.ClassLabel(num_classes=3))
    data = datasets.Dataset.from_dict({"x": X.reshape(-1, 2, 2), "label": Y}, features=kinds)
    for form in (None, "numpy", "torch", "pandas"):
        x, y = table(data.select(range(59, -1, -1)).with_format(form)).take(ROWS)
        np.testing.assert_array_equal(x, X[::-1][ROWS].reshape(-1, 2, 2), strict=True)
        np.testing.assert_array_equal(y, Y[::-1][ROWS])


RAGGED = {"ids": [[1, 2, 3], [1]], "label": [0, 1]}


@pytest.mark.parametrize(
    "make",
    [
        pd.DataFrame,
        datasets.Dataset.from_dict,
        lambda columns: tuple(columns.values()),
        lambda columns: (np.array(columns["ids"], object), columns["label"]),
        lambda columns: list(zip(*columns.values(), strict=True)),
    ],
)
def test_sequences_of_different_lengths_get_the_advice_to_pad(make):
    with pytest.raises(fedet.DataError, match=r"Pad sequences.*lengths="):
        fedet.Trainer(fleet.program()).fit(iid(make(RAGGED), 1)[0])


@pytest.mark.parametrize("cells", [[1, None], [[1], None], [[1], [None]]])
def test_a_missing_value_names_its_column(cells):
    with pytest.raises(fedet.DataError, match="'ids' has missing values"):
        table(datasets.Dataset.from_dict(RAGGED | {"ids": cells})).take(np.arange(2))
