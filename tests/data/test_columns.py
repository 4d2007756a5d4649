"""A table's columns go by their names, whatever their order."""

import json
import pickle

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import fedet
from fedet.data import Subset, by_user, iid, table
from fedet.data.batch import InputSpec, conform, source_for
from fedet.data.source import as_source, with_columns
from fedet.program import Manifest

X, Y = np.arange(24, dtype=np.float32).reshape(6, 4), np.arange(6) % 2
ROWS, NAMES = np.arange(6), tuple("abcd")
SPECS = (InputSpec("x", (6, 4), "float32", columns=NAMES), InputSpec("y", (6,), "int64"))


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


def test_a_manifest_holds_columns_only_where_there_are_some():
    manifest = Manifest("forward", 6, SPECS, (), ())
    assert ["columns" in spec for spec in json.loads(manifest.to_json())["inputs"]] == [True, False]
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
