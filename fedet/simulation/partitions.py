"""The data sets that `simulate` is given, and the client that trains on each."""

import contextlib
import os
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from flwr.app import Context

from fedet.algorithms import Algorithm
from fedet.client.client import ExecuTorchClient
from fedet.client.node import Node
from fedet.data.batch import InputSpec, source_for
from fedet.data.files import load_arrays
from fedet.data.names import Names
from fedet.data.partitions import classes_of
from fedet.data.seeding import derive_seed, seeded, with_seed
from fedet.data.source import Source, as_source, is_table
from fedet.data.tables import from_partitioner, is_partitioner
from fedet.errors import DataError
from fedet.program import Program
from fedet.runtime.metrics import Metric
from fedet.server.tables import most_agreed


@dataclass(frozen=True, kw_only=True)
class Partitioned:
    """A `client_fn` that gives each client its data set. `simulate` documents the fields.

    The data's own random draws, such as augmentations, follow the run's seed, except under
    record-level DP. Only its reads are seeded, so no seed ever reaches DP noise.
    """

    program: Program
    partitions: Sequence[Any]
    tests: Sequence[Any] | None
    personal: tuple[str, ...]
    metrics: Mapping[str, Metric]
    algorithm: Algorithm | None
    method: str | None
    seed: int

    def __call__(self, context: Context) -> ExecuTorchClient:
        index = int(context.node_config["partition-id"])
        node = Node.answering() or Node()
        train, test = self._source("partitions", index), self._source("tests", index)
        if train is not None and train.may_draw:
            asked = node.request.settings
            seed = derive_seed(asked.seed, asked.server_round, index, "train")
            if node.gate.required.record_dp:
                # Known draws would pass to other examples when one joins, and move the whole sum.
                seed = secrets.randbits(128)
            train = with_seed(train, seed, repeatable=False)
        if test is not None and test.may_draw:
            seed = derive_seed(node.request.settings.seed, index, "evaluate")
            test = with_seed(test, seed, repeatable=True)
        return ExecuTorchClient(
            self.program,
            train,
            test,
            personal=self.personal,
            metrics=self.metrics,
            algorithm=self.algorithm,
            context=context,
            method=self.method,
        )

    def table_names(self) -> Names:
        """The names that most of the tables at hand have. All of them must fit those."""
        tables = {}
        for kind, name in (("partitions", "partitions"), ("tests", "client_tests")):
            datasets = getattr(self, kind)  # A lazy sequence is read only where it is sampled.
            for index in range(len(datasets) if isinstance(datasets, list) else 0):
                with contextlib.suppress(Exception):  # That client will fail, and say why.
                    if names := self._source(kind, index).names:  # type: ignore[arg-type, union-attr]
                        tables[f"{name}[{index}]"] = names
        agreed = most_agreed(Names(), list(tables.values()), strict=False)
        for place, names in tables.items():
            try:
                names.arranged(agreed)
            except DataError as error:
                raise DataError(f"{place} is unlike the other tables. {error}") from error
        return agreed

    def count_labels(self, index: int) -> dict[int, int] | None:
        """A client's examples in each class, or None if its targets are not classes."""
        try:
            source: Any = self._source("partitions", index)
            classes = classes_of(with_seed(source, derive_seed(self.seed, index), repeatable=True))
        except Exception:  # The client has trained, and a count is not worth the run.
            return None
        labels, counts = np.unique(classes, return_counts=True)
        return dict(zip(map(int, labels), map(int, counts), strict=True))

    def _source(self, kind: Literal["partitions", "tests"], index: int) -> Source | None:
        """A client's data set. A lazy sequence that draws it at random draws the same each time."""
        if (datasets := getattr(self, kind)) is None:
            return None
        if isinstance(datasets, list):
            data = datasets[index]
        else:  # With one seed for both kinds, a client would be tested on its training examples.
            data = seeded(lambda: datasets[index], derive_seed(self.seed, index, kind))
        manifest = self.program.manifest_of(self.method)
        if isinstance(data, str | os.PathLike):
            data = load_arrays(data, y=manifest.target_name)
        return None if data is None else source_for(data, manifest.inputs)


def datasets_of(name: str, given: Any, inputs: Sequence[InputSpec]) -> Sequence[Any]:
    """One data set for each client, from the argument called `name`."""
    if is_partitioner(given):
        return from_partitioner(given)
    indexable = hasattr(given, "__len__") and hasattr(given, "__getitem__")
    is_pair = isinstance(given, tuple) and any(hasattr(item, "dtype") for item in given)
    is_other = isinstance(given, str | bytes | Source) or hasattr(given, "shape") or is_table(given)
    if isinstance(given, Mapping) and set(given) != set(range(len(given))):
        raise DataError(
            f"{name} has the keys {list(given)!s:.80}, but clients are numbered from 0. "
            f"Pass list({name}.values())."
        )
    if not indexable or is_pair or is_other:
        raise DataError(
            f"{name} must be a sequence with one data set for each client, such as "
            f"[(X0, Y0), (X1, Y1)], not this {type(given).__name__}. To split one data set, "
            "use fedet.data.iid, dirichlet, by_label or by_user."
        )
    if not len(given):
        raise DataError(f"{name} is empty. Give a data set for at least one client.")
    if type(given) not in (list, tuple):
        return given
    if not any(map(_may_be_data, given)):
        raise DataError(
            f"{name} holds no data set; its first item is a {type(given[0]).__name__}. Give each "
            "client a pair (X, Y) or a map-style data set, as in [(X0, Y0), (X1, Y1)]."
        )
    return [_prepared(data, inputs) for data in given]


def central_test(test: Any, seed: int) -> Any:
    """The server's test data, whose random draws are then the same in every round."""
    if test is None or isinstance(test, tuple | list | str | os.PathLike):
        return test
    return with_seed(as_source(test), derive_seed(seed, "test"), repeatable=True)


def _may_be_data(value: Any) -> bool:
    is_array = hasattr(value, "shape") and not is_table(value)
    return isinstance(value, os.PathLike) or (hasattr(value, "__getitem__") and not is_array)


def _prepared(data: Any, inputs: Sequence[InputSpec]) -> Any:
    """A pair is read once, into arrays that a worker can use without importing torch."""
    try:
        return source_for(data, inputs) if isinstance(data, tuple) else data
    except DataError:
        return data  # That client will fail, and say why.
