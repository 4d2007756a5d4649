"""Seeded ways to split one data set between clients. A partition is a view, not a copy."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from fedet.data.source import Source, Subset, as_array, as_source
from fedet.errors import ConfigError, DataError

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
        data: A pair of arrays, or a map-style data set.
        clients: The number of partitions.
        alpha: The distribution's concentration.
        seed: Decides the split.
        min_size: The proportions are drawn again until each client has this many examples.
        balanced: Give no further class to a client that holds an average share of the examples,
            as in Li et al., "Federated Learning on Non-IID Data Silos", 2022.
        labels: One class for each example. By default they are read from `data`.
    """
    if not isinstance(alpha, Real) or not 0 < float(alpha) < math.inf:
        raise ConfigError(f"alpha is {alpha!r}, but must be a number above 0.")
    source = as_source(data)
    rng = _generator(source, clients, min_size, seed)
    classes = _classes(source, labels)
    members = [rng.permutation(np.flatnonzero(classes == label)) for label in np.unique(classes)]
    owners = np.empty(len(source), np.int64)
    for _ in range(_ATTEMPTS):
        sizes = np.zeros(clients, np.int64)
        for rows in members:
            takers = np.flatnonzero(sizes < (len(source) / clients if balanced else math.inf))
            ends = np.rint(np.cumsum(rng.dirichlet(np.full(len(takers), alpha))) * len(rows))
            owners[rows] = takers[np.searchsorted(ends, np.arange(len(rows)), side="right")]
            sizes += np.bincount(owners[rows], minlength=clients)
        if sizes.min() >= min_size:
            parts = np.split(np.argsort(owners, kind="stable"), np.cumsum(sizes)[:-1])
            return [Subset(source, part) for part in parts]
    raise DataError(
        f"In {_ATTEMPTS} draws with alpha={alpha}, none gave each of {clients} clients {min_size} "
        "or more examples. Raise alpha, or lower clients or min_size."
    )


def _generator(source: Source, clients: int, min_size: int, seed: int) -> np.random.Generator:
    for name, value, low in (("clients", clients, 1), ("min_size", min_size, 0), ("seed", seed, 0)):
        if isinstance(value, bool) or not isinstance(value, Integral) or value < low:
            raise ConfigError(f"{name} is {value!r}, but must be a whole number of {low} or more.")
    if max(clients * min_size, 1) > len(source):
        raise DataError(
            f"{len(source)} examples cannot give {clients} clients {min_size} or more each. "
            "Use fewer clients."
        )
    return np.random.default_rng(seed)


def _classes(source: Source, labels: Any) -> np.ndarray:
    if labels is None:
        chunks = np.array_split(np.arange(len(source)), math.ceil(len(source) / _CHUNK))
        labels = np.concatenate([as_array("y", source.take(rows)[1]) for rows in chunks])
    classes = np.asarray(labels)
    if classes.shape[1:] == (1,):
        classes = classes[:, 0]
    if classes.shape != (len(source),) or (classes.dtype.kind == "f" and (classes % 1).any()):
        raise DataError(
            f"A split by label needs one class for each of the {len(source)} examples, but the "
            f"labels are {classes.dtype} of shape {classes.shape}. Pass classes as labels=."
        )
    return classes
