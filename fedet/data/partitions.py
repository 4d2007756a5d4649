"""Seeded ways to split one data set between clients. A partition is a view, not a copy."""

import contextlib
import math
from typing import Any

import numpy as np

from fedet.checks import require_positive, whole
from fedet.data.arrays import as_rows
from fedet.data.source import Source, Subset, as_source, leaves
from fedet.data.tables import split_off, without
from fedet.errors import DataError

_ATTEMPTS = 100
_CHUNK = 1024


def iid(data: Any, clients: int, *, seed: int = 0) -> list[Subset]:
    """Deal the examples out at random, in parts whose sizes differ by at most one."""
    source = as_source(data)
    order = _generator(source, clients, 1, seed).permutation(len(source))
    return [Subset(source, np.sort(part)) for part in np.array_split(order, clients)]


def dirichlet(
    data: Any,
    clients: int,
    *,
    alpha: float = 0.5,
    seed: int = 0,
    min_size: int = 1,
    balanced: bool = False,
    labels: Any = None,
) -> list[Subset]:
    """Share out each class in proportions drawn from a symmetric Dirichlet distribution.

    The smaller `alpha` is, the more the clients differ, both in labels and in size.

    Args:
        data: A pair of arrays, a map-style data set, or a table.
        clients: The number of partitions.
        alpha: The distribution's concentration.
        seed: Decides the split.
        min_size: The proportions are drawn again until each client has this many examples.
        balanced: Give no further class to a client that holds an average share of the examples,
            as in Li et al., "Federated Learning on Non-IID Data Silos", 2022.
        labels: One class for each example. By default they are read from `data`.
    """
    require_positive("alpha", alpha)
    source = as_source(data)
    rng = _generator(source, clients, min_size, seed)
    members = _shuffled_classes(source, labels, rng)
    owners = np.empty(len(source), np.int64)
    for _ in range(_ATTEMPTS):
        sizes = np.zeros(clients, np.int64)
        for rows in members:
            takers = np.flatnonzero(sizes < (len(source) / clients if balanced else math.inf))
            ends = np.rint(np.cumsum(rng.dirichlet(np.full(len(takers), alpha))) * len(rows))
            owners[rows] = takers[np.searchsorted(ends, np.arange(len(rows)), side="right")]
            sizes += np.bincount(owners[rows], minlength=clients)
        if sizes.min() >= min_size:
            return _split(source, owners, clients)
    raise DataError(
        f"In {_ATTEMPTS} draws with alpha={alpha}, none gave each of {clients} clients {min_size} "
        "or more examples. Raise alpha, or lower clients or min_size."
    )


def by_label(
    data: Any, clients: int, *, labels_per_client: int = 2, seed: int = 0, labels: Any = None
) -> list[Subset]:
    """Give each client exactly `labels_per_client` classes, and leave no example out.

    The classes have equally many holders, give or take one, who share their examples equally.
    The other arguments are those of `dirichlet`.
    """
    whole("labels_per_client", labels_per_client, 1)
    source = as_source(data)
    rng = _generator(source, clients, labels_per_client, seed)
    members = _shuffled_classes(source, labels, rng)
    if not labels_per_client <= len(members) <= clients * labels_per_client:
        raise DataError(
            f"The data has {len(members)} classes, so with {clients} clients labels_per_client "
            f"must be from {math.ceil(len(members) / clients)} to {len(members)}, not "
            f"{labels_per_client}."
        )
    holders: list[list[int]] = [[] for _ in members]
    counts = np.zeros(len(members))
    for client in range(clients):
        rarest = np.argsort(counts + rng.random(len(members)))[:labels_per_client]
        counts[rarest] += 1
        for label in rarest:
            holders[label].append(client)
    owners = np.empty(len(source), np.int64)
    for rows, takers in zip(members, holders, strict=True):
        if len(rows) < len(takers):
            raise DataError(
                f"A class has {len(rows)} example(s) for {len(takers)} clients. Lower clients or "
                "labels_per_client."
            )
        owners[rows] = np.resize(takers, len(rows))
    return _split(source, owners, clients)


class UserSubset(Subset):
    """The examples of one user.

    Attributes:
        name: The user's id, as text.
    """

    def __init__(self, source: Source, indices: np.ndarray, user: object) -> None:
        super().__init__(source, indices)
        self.name = user.decode(errors="replace") if isinstance(user, bytes) else str(user)


def by_user(data: Any, users: Any) -> list[UserSubset]:
    """One partition for each user, in the sorted order of their ids.

    Each has its user's id as its `name`, which a simulation's results and its report show.

    Args:
        data: A pair of arrays, a map-style data set, a table, or what `table` returns.
        users: An id for each example, or the name of the table's column that holds them. That
            column is then no part of the input, unless `table` was told to use it.
    """
    if isinstance(users, str):
        ids, source = split_off(data, users)
    else:
        ids, source = np.asarray(users), as_source(without(data, getattr(users, "name", None)))
    if ids.shape != (len(source),) or not len(source):
        raise DataError(
            f"by_user needs one id for each of the {len(source)} examples, but the ids have shape "
            f"{ids.shape}."
        )
    parts = _split(source, *_numbered(ids, "user ids"))
    return [UserSubset(source, part.indices, ids[part.indices[0]]) for part in parts]


def user_names(partitions: Any) -> dict[int, str]:
    """The name of each partition in a list that is, or was taken from, one of `by_user`'s."""
    names = {}
    for index, part in enumerate(partitions if isinstance(partitions, list) else ()):
        inner = part
        while isinstance(inner, Subset) and not isinstance(inner, UserSubset):
            inner = inner.source
        if isinstance(inner, UserSubset):
            names[index] = inner.name
    return names


def require_same_users(partitions: Any, tests: Any) -> None:
    """Refuse lists that would pass one user's score off as another's.

    Lists with no user in common are test users who were held out, and may pair up in any way.
    """
    ours, theirs = user_names(partitions), user_names(tests)
    if set(ours.values()).isdisjoint(theirs.values()):
        return
    for client, name in ours.items():
        if theirs.get(client, name) != name:
            raise DataError(
                f"Client {client} would train on the data of {name!r:.80}, but be scored on that "
                f"of {theirs[client]!r:.80}. Give client_tests the same users in the same order, "
                "with None for one that has no test data."
            )


def classes_of(source: Source, labels: Any = None) -> np.ndarray:
    """The class of each example: `labels` if given, or else the targets."""
    if labels is None:
        chunks = np.array_split(np.arange(len(source)), math.ceil(len(source) / _CHUNK) or 1)
        labels = np.concatenate([_one_target(source.targets(rows)) for rows in chunks])
    classes = np.asarray(labels)
    if classes.shape[1:] == (1,):
        classes = classes[:, 0]
    if classes.shape != (len(source),) or (classes.dtype.kind == "f" and (classes % 1).any()):
        raise DataError(
            f"A split by label needs one class for each of the {len(source)} examples, but the "
            f"labels are {classes.dtype} of shape {classes.shape}. Pass classes as labels=."
        )
    return classes


def _one_target(y: Any) -> np.ndarray:
    targets = leaves(y, "y")
    if len(targets) != 1:
        raise DataError(
            f"A split by label needs one target, but the data has {list(targets) or 'none'}. "
            "Pass classes as labels=."
        )
    if (target := as_rows(*targets.popitem())).dtype == object:
        raise DataError(
            "A split by label needs one class for each example, but the targets are sequences. "
            "Pass classes as labels=."
        )
    return target


def _numbered(values: np.ndarray, what: str) -> tuple[np.ndarray, int]:
    """The rank of each value among the distinct ones, and how many of those there are."""
    with contextlib.suppress(TypeError):
        distinct, ranks = np.unique(values, return_inverse=True)
        if (distinct == distinct).all():
            return ranks, len(distinct)
    raise DataError(
        f"Some {what} are missing, or they mix text and numbers. Drop or fill those rows."
    )


def _shuffled_classes(source: Source, labels: Any, rng: np.random.Generator) -> list[np.ndarray]:
    classes, count = _numbered(classes_of(source, labels), "labels")
    return [rng.permutation(np.flatnonzero(classes == label)) for label in range(count)]


def _split(source: Source, owners: np.ndarray, clients: int) -> list[Subset]:
    ends = np.cumsum(np.bincount(owners, minlength=clients))[:-1]
    return [Subset(source, part) for part in np.split(np.argsort(owners, kind="stable"), ends)]


def _generator(source: Source, clients: int, min_size: int, seed: int) -> np.random.Generator:
    for name, value, low in (("clients", clients, 1), ("min_size", min_size, 0), ("seed", seed, 0)):
        whole(name, value, low)
    if max(clients * min_size, 1) > len(source):
        raise DataError(
            f"{len(source)} examples cannot give {clients} clients {min_size} or more each. "
            "Use fewer clients."
        )
    return np.random.default_rng(seed)
