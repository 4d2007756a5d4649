import numpy as np
import pytest

from fedet import FedetError
from fedet.data import by_label, by_user, dirichlet, iid
from tests import fleet

X, Y = np.arange(2000.0)[:, None], np.arange(2000) % 10


def rows(parts):
    return [part.indices.tolist() for part in parts]


@pytest.mark.parametrize("split", [iid, dirichlet, by_label])
def test_a_split_is_a_seeded_view_of_each_example_once(split):
    x = X.copy()
    parts = split((x, Y), 7, seed=1)
    assert sorted(np.concatenate(rows(parts))) == list(range(2000))
    assert rows(parts) == rows(split((X, Y), 7, seed=1)) != rows(split((X, Y), 7, seed=2))
    x[parts[3].indices[0]] = -1
    assert parts[3][0][0] == -1


def test_iid_parts_are_equal():
    assert {len(part) for part in iid((X, Y), 7)} == {285, 286}


@pytest.mark.parametrize(("alpha", "low", "high"), [(0.05, 0.5, 1), (1000, 0.1, 0.12)])
def test_alpha_sets_the_skew(alpha, low, high):
    parts = dirichlet((X, Y), 10, alpha=alpha, min_size=20)
    assert min(map(len, parts)) >= 20
    assert low < np.mean([np.bincount(Y[part.indices]).max() / len(part) for part in parts]) < high


def test_a_balanced_split_stops_giving_to_a_client_with_its_share():
    def beyond_a_share_before_its_last_class(**options):
        held = [Y[part.indices] for part in dirichlet((X, Y), 10, **options)]
        return any((labels < labels.max()).sum() >= 200 for labels in held)

    assert beyond_a_share_before_its_last_class()
    assert not beyond_a_share_before_its_last_class(balanced=True)


@pytest.mark.parametrize(("clients", "count"), [(10, 1), (7, 3), (100, 2), (3, 10)])
def test_by_label_gives_each_client_that_many_classes(clients, count):
    parts = by_label((X, Y), clients, labels_per_client=count)
    held = np.array([np.bincount(Y[part.indices], minlength=10) for part in parts])
    assert ((held > 0).sum(axis=1) == count).all()
    assert np.ptp((held > 0).sum(axis=0)) <= 1
    assert all(np.ptp(shares[shares > 0]) <= 1 for shares in held.T)


def test_by_user_gives_each_user_their_own_rows():
    assert rows(by_user((X[:5], Y[:5]), [30, 4, 30, 7, 4])) == [[1, 4], [3], [0, 2]]


def test_a_user_is_never_scored_on_the_test_data_of_another():
    def split(users):
        return by_user(fleet.examples(3), list(users))

    with pytest.raises(FedetError, match=r"Client 1 would train on the data of 'b'.*that of 'c'"):
        fleet.simulate(split("abc"), client_tests=split("acd"))
    a, c = split("acc")
    for tests, scored in (([a, None, c], {0, 2}), (split("xyz"), {0, 1, 2})):
        result = fleet.simulate(split("abc"), client_tests=tests, rounds=1)
        assert set(result.history[0].client_scores) == scored


def test_labels_may_come_from_a_data_set_or_be_given():
    expected = rows(dirichlet((X, Y), 4))
    assert rows(dirichlet(list(zip(X, Y, strict=True)), 4)) == expected
    assert rows(dirichlet((X, X), 4, labels=Y.astype(str))) == expected


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: iid((X, Y), 0), "clients must be a whole number of at least 1, not 0"),
        (lambda: iid((X, Y), 2001), "fewer clients"),
        (lambda: dirichlet((X, Y), 3, alpha=0), "alpha is 0"),
        (lambda: dirichlet((X, X / 7), 3), "labels="),
        (lambda: dirichlet((X, Y), 100, alpha=0.01, min_size=20), "Raise alpha"),
        (lambda: by_label((X, Y), 3, labels_per_client=2), "from 4 to 10, not 2"),
        (lambda: by_label((X, Y), 3, labels_per_client=11), "from 4 to 10, not 11"),
        (lambda: by_label((X, X[:, 0] > 0), 3), "1 example"),
        (lambda: dirichlet((X[:1025], (Y[:1025], Y[:1025])), 3), "needs one target"),
        (lambda: dirichlet((X, Y), 3, labels=["a", None] * 1000), "labels are missing"),
        (lambda: by_label((X, Y), 3, labels=np.array([1, np.nan] * 1000, object)), "missing"),
        (lambda: by_user((X, Y), [1, 2]), "one id for each"),
        (lambda: by_user((X, Y), np.where(Y, Y, np.nan)), "missing"),
    ],
)
def test_an_impossible_split_is_refused(call, message):
    with pytest.raises(FedetError, match=message):
        call()
