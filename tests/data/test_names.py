"""A table's columns, targets and classes go by their names, whatever their order."""

import pickle

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sklearn
import torch
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler
from torch import nn

import fedet
from fedet.data import Names, Subset, by_user, iid, table
from fedet.data.batch import InputSpec, conform, source_for
from fedet.data.source import arrange, as_source
from fedet.program import Manifest

X, Y = np.arange(24, dtype=np.float32).reshape(6, 4), np.arange(6) % 2
ROWS, NAMES = np.arange(6), tuple("abcd")
SPECS = (InputSpec("x", (6, 4), "float32", columns=NAMES), InputSpec("y", (6,), "int64"))


def with_columns(data, names):
    return arrange(data, Names(tuple(names)))


def features(order):
    return {name: X[:, "abcd".index(name.strip().lower())] for name in order}


def structured(columns):
    return np.asarray(np.rec.fromarrays(list(columns.values()), [(n, "f4") for n in columns]))


def labelled(make):
    return lambda columns: make({"label": Y, **columns})


FORMS = {
    "pandas": labelled(pd.DataFrame),
    "Hugging Face": labelled(datasets.Dataset.from_dict),
    "Arrow": labelled(pa.table),
    "Arrow batch": labelled(pa.record_batch),
    "structured": labelled(structured),
    "records": labelled(lambda columns: structured(columns).view(np.recarray)),
    "frame in a pair": lambda columns: (pd.DataFrame(columns), pd.Series(Y)),
    "Arrow in a pair": lambda columns: (pa.table(columns), Y),
    "structured in a pair": lambda columns: (structured(columns), Y),
    "named": lambda columns: table(pd.DataFrame(columns).assign(z=Y), x=list(columns), y=" Z"),
    "partition": lambda columns: iid(FORMS["pandas"](columns), 1)[0],
    "pickled": lambda columns: pickle.loads(pickle.dumps(FORMS["named"](columns))),
}
each_form = pytest.mark.parametrize("make", FORMS.values(), ids=FORMS)


@each_form
@pytest.mark.parametrize("order", ["abcd", "cadb", ["D", " b", "C ", "a"]], ids="".join)
def test_any_order_gives_the_same_examples(make, order):
    source = as_source(make(features(order)))
    assert source.columns == tuple(order)
    twice = with_columns(with_columns(source, "badc"), NAMES)
    for ordered in (with_columns(source, NAMES), source_for(source, SPECS), twice):
        assert ordered.columns == NAMES
        np.testing.assert_equal(ordered.take(ROWS), (X, Y))
    assert source.columns == tuple(order)


@each_form
def test_each_missing_and_extra_column_is_named(make):
    data = make(features("ac") | {"e": X[:, 0], "f": X[:, 0]})
    with pytest.raises(fedet.DataError, match=r"lacks .* 'b', 'd', and has the extra .* 'e', 'f'"):
        with_columns(data, NAMES)


def test_data_with_no_names_goes_by_position():
    source = source_for((X, Y), SPECS)
    assert source.columns is Subset(source, [0]).columns is None
    np.testing.assert_equal(source.take(ROWS), (X, Y))


def test_case_counts_where_it_tells_columns_apart():
    frame = pd.DataFrame(X[:, :2], columns=["t", "T"]).assign(label=Y)
    np.testing.assert_equal(with_columns(frame, ["T", "t"]).take(ROWS)[0], X[:, [1, 0]])
    with pytest.raises(fedet.DataError, match="lacks"):
        with_columns(frame, [" T", " t"])


def test_a_repeated_name_is_refused():
    frame = pd.DataFrame(X, columns=list("abac"))
    with pytest.raises(fedet.DataError, match="More than one column is called 'a'"):
        with_columns((frame, Y), "aabc")
    with pytest.raises(fedet.DataError, match="More than one column is called 'a'"):
        table(frame.assign(label=Y))


def test_a_transform_sees_the_agreed_order():
    source = table(FORMS["pandas"](features("dcba")), transform=lambda x: x[:, :1])
    np.testing.assert_equal(with_columns(source, NAMES).take(ROWS)[0], X[:, :1])


def test_several_inputs_are_ordered_each_within_itself():
    frame = FORMS["pandas"](features("abcd"))
    source = table(frame, x={"q": ["d", "c"], "p": ["b", "a"]})
    np.testing.assert_equal(
        with_columns(source, NAMES).take(ROWS)[0], {"p": X[:, :2], "q": X[:, 2:]}
    )
    for x in ((["c", "d"], ["a", "b"]), {"p": ["a", "c"], "q": ["b", "d"]}):
        with pytest.raises(fedet.DataError, match="same x="):
            with_columns(table(frame, x=x), NAMES)


def test_one_batch_is_ordered_too():
    (x, _), _ = conform({"x": pd.DataFrame(features("dbca")), "y": Y}, SPECS)
    np.testing.assert_equal(x, X)


def test_a_manifest_keeps_its_columns():
    manifest = Manifest("forward", 6, SPECS, (), ())
    assert Manifest.from_json(manifest.to_json()) == manifest


@pytest.mark.parametrize("name", ["Label", " target ", "y "])
def test_the_target_may_be_spelled_otherwise(name):
    source = table(pd.DataFrame({name: Y, **features("abcd")}))
    np.testing.assert_equal(source.take(ROWS), (X, Y))


@pytest.mark.parametrize("names", [["x", "y", "z", "Label"], ["X", "Y", "Z", "kind"]])
def test_a_coordinate_is_not_taken_for_the_target(names):
    with pytest.raises(fedet.DataError, match="is the target"):
        table(pd.DataFrame(X, columns=names))


@pytest.mark.parametrize("make", [pd.DataFrame, datasets.Dataset.from_dict, pa.table])
@pytest.mark.parametrize("x", [None, list("abcd")])
def test_by_user_reads_a_column_of_what_table_returns(make, x):
    data = make(features("abcd") | {"Site": [7, 3] * 3, "died": Y})
    parts = by_user(table(data, x=x, y="died", transform=lambda x: -x), "site")
    assert [part.columns for part in parts] == [NAMES] * 2
    np.testing.assert_equal(parts[0].take(ROWS[:3]), (-X[1::2], Y[1::2]))


FRAME = pd.DataFrame(features("abcd")).assign(kind=np.array(["ill", "well"])[Y], number=Y + 1)


@pytest.mark.parametrize("make", [pd.DataFrame, datasets.Dataset.from_pandas])
@pytest.mark.parametrize("transform", [None, np.negative, StandardScaler().fit(FRAME[["a"]])])
def test_classes_are_numbered_as_the_model_has_them(make, transform):
    source = table(make(FRAME), x=["a"], y="kind", classes=["well", "ill"], transform=transform)
    wanted = Names(classes=("Ill", "dead", "well"))
    for each in (source, Subset(source, ROWS), arrange(source, Names(classes=("ill", "well")))):
        arranged = arrange(each, wanted)
        np.testing.assert_equal([arranged.take(ROWS)[1], arranged.targets(ROWS)], [2 * Y] * 2)
        assert arrange(arranged, wanted) is arranged
    with pytest.raises(fedet.DataError, match=r"class\(es\) 'well'"):
        arrange(source, Names(classes=("ill", "healthy")))


def test_a_table_that_lists_no_classes_is_numbered_by_its_cells_or_its_class_label():
    source = table(FRAME, x="a", y="number")
    np.testing.assert_equal(arrange(source, Names(classes=(2, 1))).targets(ROWS), 1 - Y)
    with pytest.raises(fedet.DataError, match="'number' has 2"):
        arrange(source, Names(classes=(0, 1))).take(ROWS)
    rows = datasets.Dataset.from_dict({"a": [0.0] * 3, "label": [0, 1, -1]})
    rows = rows.cast_column("label", datasets.ClassLabel(names=["ill", "well"]))
    assert arrange(rows, Names(classes=("well", "ill"))).targets(ROWS[:3]).tolist() == [1, 0, -1]


def test_targets_go_by_name():
    wanted = table(FRAME, x="a", y=["c", "d"]).names
    for data in (table(FRAME, x="a", y=["d", "c"]), (FRAME[["a"]], FRAME[["d", "c"]])):
        np.testing.assert_equal(arrange(data, wanted).take(ROWS)[1], X[:, 2:])
    with pytest.raises(fedet.DataError, match=r"lacks target\(s\) 'd'"):
        arrange(table(FRAME, x="a", y=["b", "c"]), wanted)
    arrange(FORMS["pandas"](features("a")), Names(targets=("Target",)))


def test_arrays_under_each_others_keys_are_refused():
    wanted = table(FRAME, x={"p": "a", "q": "b"}, y="c").names
    with pytest.raises(fedet.DataError, match=r"'a' in x\.q, but it belongs in x\.p"):
        arrange(table(FRAME, x={"p": "b", "q": "a"}, y="c"), wanted)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (StandardScaler().fit(FRAME[["a", "b"]]), StandardScaler().fit(FRAME[["a", "b"]][:3])),
        tuple(
            OrdinalEncoder(categories=[order]).fit(FRAME[["kind"]])
            for order in (["ill", "well"], ["well", "ill"])
        ),
    ],
)
def test_a_transformer_that_gives_other_numbers_is_refused(ours, theirs):
    wanted = table(FRAME, y="c", transform=ours).names
    again = sklearn.clone(ours).fit(FRAME[ours.feature_names_in_[::-1]][::-1])
    assert arrange(table(FRAME, y="c", transform=again), wanted).names == wanted
    with pytest.raises(fedet.DataError, match="other numbers"):
        arrange(table(FRAME, y="c", transform=theirs), wanted)


@pytest.mark.parametrize("cells", [[True, None, False], [2, None, 1], ["u", None, "v"]])
@pytest.mark.parametrize("blank", [None, np.nan])
@pytest.mark.parametrize("backend", ["numpy_nullable", "pyarrow"])
def test_nullable_types_are_encoded_as_plain_ones(cells, blank, backend):
    plain = pd.DataFrame({"c": [cells[0], blank, cells[2]]})
    encoder = OneHotEncoder(sparse_output=False).fit(plain)
    source = table(plain.convert_dtypes(dtype_backend=backend), y=(), transform=encoder)
    np.testing.assert_equal(source.take(ROWS[:3])[0], encoder.transform(plain))


def test_names_travel_as_json():
    names = table(FRAME, x=("a", ["b", "c"]), y="number", classes=np.array([2, 1])).names
    assert {Names.from_json(names.to_json())} == {names}
    with pytest.raises(fedet.DataError):
        Names.from_json('{"columns": 1}')


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.line, self.rows = nn.Linear(2, 2), nn.Embedding(3, 2)

    def forward(self, numbers, ids):
        return self.line(numbers) + self.rows(ids.long())


def test_a_program_keeps_its_names_and_takes_whole_numbers_as_its_model_does():
    whole = FRAME.convert_dtypes().assign(b=Y == 1)
    model, x = Mixed(), (["a", "b"], "number")
    example = table(whole, x=x, y=["c", "d"])
    program = fedet.export(model, nn.MSELoss(), example, progress=False)
    assert [spec.dtype for spec in program.manifest.inputs] == ["float32", "int64", "float32"]
    assert Manifest.from_json(program.manifest.to_json()).names == example.names
    site = FRAME.assign(a=X[:, 0] / 7, c=X[:, 2] / 7)
    a, b, c, d = torch.tensor(site[list("abcd")].to_numpy()).T
    wanted = nn.MSELoss()(
        model(torch.stack([a, b], 1), torch.tensor(Y + 1)), torch.stack([c, d], 1)
    )
    score = fedet.Trainer(program).evaluate(table(site, x=(["b", "a"], "number"), y=["d", "c"]))
    assert score.loss == pytest.approx(wanted.item(), 1e-5)
    assert fedet.export_inference(model, example).names == example.names
    assert fedet.export_inference(model.line, whole[["b", "a"]]).names.columns == ("b", "a")


def test_a_bare_table_gets_its_target_and_classes_from_the_program():
    example = table(FRAME, x=list("abcd"), y="kind", classes=["well", "ill"])
    trainer = fedet.Trainer(fedet.export(nn.Linear(4, 2), nn.CrossEntropyLoss(), example))
    bare = FRAME[["kind", *"dcba"]].rename(columns=str.title)
    assert trainer.evaluate(bare) == trainer.evaluate((X, 1 - Y))


def test_a_trainer_arranges_tables_to_the_names_that_it_is_given():
    model, loss = nn.Linear(4, 2), nn.CrossEntropyLoss()
    program = fedet.export(model, loss, (X, Y), progress=False)
    trainer = fedet.Trainer(program, names=Names(NAMES, classes=("ill", "well")))
    data = table(FRAME, x=list("dbca"), y="kind", classes=["well", "ill"])
    wanted = loss(model(torch.tensor(X)), torch.tensor(Y)).item()
    assert trainer.evaluate(data).loss == pytest.approx(wanted, 1e-5)
    assert trainer.names == Names(NAMES, ("kind",), ("ill", "well"))
    flags = FORMS["pandas"](features("abcd")).astype({"label": bool})
    assert fedet.export(model, loss, flags, progress=False).manifest.accuracy
