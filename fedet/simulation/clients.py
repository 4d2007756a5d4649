"""The simulated clients: the deployed ClientApp, with each one's data, speed and reliability."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from flwr.app import Context, Message, MessageType

from fedet.aliases import Config
from fedet.client import ExecuTorchClient, client_app
from fedet.client.client import Metrics
from fedet.data.files import load_arrays
from fedet.data.partitions import classes_of
from fedet.data.source import Source, as_array, as_source, is_table, map_leaves
from fedet.data.tables import from_partitioner, is_partitioner
from fedet.errors import ConfigError, DataError
from fedet.privacy import LocalDP
from fedet.privacy.mods import Mod
from fedet.program import Program
from fedet.simulation.clock import stamp
from fedet.simulation.grid import App
from fedet.simulation.seeding import seeded, with_seed
from fedet.wire import messages
from fedet.wire.config import derive_seed


@dataclass(frozen=True, kw_only=True)
class Clients:
    """All that a worker needs to answer for any client. `simulate` documents the fields."""

    program: Program
    partitions: Sequence[Any]
    tests: Sequence[Any] | None
    personal: tuple[str, ...]
    metrics: Metrics | None
    method: str | None
    require_secagg: bool
    local_dp: LocalDP | None
    mods: tuple[Mod, ...]
    seed: int
    dropout_rates: np.ndarray | None
    speeds: np.ndarray | None

    def build_app(self) -> App:
        meter = _Meter()
        app = client_app(
            lambda context: self._client(int(context.node_config["partition-id"]), meter),
            require_secagg=self.require_secagg,
            local_dp=self.local_dp,
            mods=self.mods,
        )

        def answer(message: Message, context: Context) -> Message:
            if self._drops_out(message, context.node_id):
                return messages.error_reply(message, "The client dropped out.")
            meter.seconds = 0.0
            reply = app(message, context)
            if self.speeds is not None:
                stamp(reply, meter.seconds)
            return reply

        return answer

    def count_labels(self, index: int) -> dict[int, int] | None:
        """A client's examples in each class, or None if its targets are not classes."""
        try:
            data = self._read("partitions", index)
            source = as_source(load_arrays(data) if isinstance(data, str | os.PathLike) else data)
            classes = classes_of(with_seed(source, derive_seed(self.seed, index), repeatable=True))
        except Exception:  # The client has trained, and a count is not worth the run.
            return None
        labels, counts = np.unique(classes, return_counts=True)
        return dict(zip(map(int, labels), map(int, counts), strict=True))

    def _read(self, kind: Literal["partitions", "tests"], index: int) -> Any:
        """A client's data set. A lazy sequence that draws it at random draws the same each time."""
        datasets = getattr(self, kind)
        if isinstance(datasets, list):
            return datasets[index]
        # With one seed for both kinds, a client would be tested on its training examples.
        return seeded(lambda: datasets[index], derive_seed(self.seed, index, kind))

    def _client(self, index: int, meter: "_Meter") -> ExecuTorchClient:
        client = _Client(
            self.program,
            self._read("partitions", index),
            None if self.tests is None else self._read("tests", index),
            personal=self.personal,
            metrics=self.metrics,
            method=self.method,
        )
        if self.speeds is not None:
            client.pace(meter, float(self.speeds[index]))
        return client

    def _drops_out(self, message: Message, index: int) -> bool:
        """Under SecAgg+ the request with the model is the third, after the keys are shared."""
        if self.dropout_rates is None or message.metadata.message_type != MessageType.TRAIN:
            return False
        if not message.content.array_records:
            return False
        number = messages.read_config(message.content).get("server-round")
        return derive_seed(self.seed, number, index, "dropout") / 2**32 < self.dropout_rates[index]


def datasets_of(name: str, given: Any) -> Sequence[Any]:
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
    return list(map(_without_tensors, given))


def central_test(test: Any, seed: int) -> Any:
    """The server's test data, whose random draws are then the same in every round."""
    if test is None or isinstance(test, tuple | list | str | os.PathLike):
        return test
    return with_seed(as_source(test), derive_seed(seed, "test"), repeatable=True)


def per_client(name: str, given: Any, population: int, *, rates: bool) -> np.ndarray | None:
    """A number for each client: from 0 to 1 if they are `rates`, and else above 0."""
    if given is None:
        return None
    try:
        values = np.broadcast_to(given, population)
    except (TypeError, ValueError):
        values = None
    if values is None or values.dtype.kind not in "iuf":
        raise ConfigError(
            f"{name} is {given!r:.80}, but must be a number, or one for each of the {population} "
            "clients."
        )
    good = (values >= 0) & (values <= 1) if rates else values > 0
    if not good.all():
        wanted = "from 0 to 1" if rates else "above 0"
        raise ConfigError(f"{name} holds {values[~good][0]}, but each must be {wanted}.")
    return values.astype(np.float64)


@dataclass
class _Meter:
    seconds: float = 0.0


class _Client(ExecuTorchClient):
    """A client whose data set's own random draws, such as augmentations, follow the run's seed.

    It answers one message. Only its reads are seeded, so no seed ever reaches DP noise.
    """

    _pace: tuple[_Meter, float] | None = None

    def fit(self, parameters: Any, config: Config) -> Any:
        if self._train is not None:
            seed = derive_seed(config.get("seed"), config.get("server-round"), self._node, "train")
            self._train = with_seed(self._source(self._train), seed, repeatable=False)
            if self._pace is not None:
                self._train = _Metered(self._train, *self._pace)
        return super().fit(parameters, config)

    def evaluate(self, parameters: Any, config: Config) -> Any:
        if self._test is not None:
            seed = derive_seed(config.get("seed"), self._node, "evaluate")
            self._test = with_seed(self._source(self._test), seed, repeatable=True)
        return super().evaluate(parameters, config)

    def pace(self, meter: _Meter, speed: float) -> None:
        """Tell the time by the examples trained on, at `speed` of them a second."""
        self._pace, self._clock = (meter, speed), lambda: meter.seconds


class _Metered(Source):
    def __init__(self, source: Source, meter: _Meter, speed: float) -> None:
        self._source, self._meter, self._speed, self._taken = source, meter, speed, 0

    def __len__(self) -> int:
        return len(self._source)

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        self._taken += len(indices)
        self._meter.seconds = self._taken / self._speed
        return self._source.take(indices)


def _may_be_data(value: Any) -> bool:
    is_array = hasattr(value, "shape") and not is_table(value)
    return isinstance(value, os.PathLike) or (hasattr(value, "__getitem__") and not is_array)


def _without_tensors(data: Any) -> Any:
    """A pair of tensors as a pair of arrays, which a worker can read without importing torch."""

    def convert(name: str, leaf: Any) -> Any:
        return as_array(name, leaf) if hasattr(leaf, "detach") else leaf

    try:
        return map_leaves(convert, data, "") if isinstance(data, tuple) else data
    except DataError:
        return data  # That client will fail, and say why.
