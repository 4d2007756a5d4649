"""The simulated clients: the deployed ClientApp, with each one's data, speed and reliability."""

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flwr.app import Context, Message, MessageType

from fedet.client import ExecuTorchClient, client_app
from fedet.client.app import Mod
from fedet.client.client import Metrics
from fedet.data.partitions import classes_of
from fedet.data.source import Source, as_array, as_source, is_table, map_leaves
from fedet.data.tables import from_partitioner, is_partitioner
from fedet.errors import ConfigError, DataError
from fedet.privacy import LocalDP
from fedet.program import Program
from fedet.simulation.clock import stamp
from fedet.simulation.grid import App
from fedet.wire import Config, messages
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
            with _seeded_globals(derive_seed(self.seed, index, "labels")):
                classes = classes_of(as_source(self._read(self.partitions, index)))
        except DataError:
            return None
        labels, counts = np.unique(classes, return_counts=True)
        return dict(zip(map(int, labels), map(int, counts), strict=True))

    def _read(self, datasets: Sequence[Any], index: int) -> Any:
        """A client's data set. A lazy sequence that draws it at random draws the same each time."""
        if isinstance(datasets, list):
            return datasets[index]
        with _seeded_globals(derive_seed(self.seed, index, "data")):
            return datasets[index]

    def _client(self, index: int, meter: "_Meter") -> ExecuTorchClient:
        client = _Client(
            self.program,
            self._read(self.partitions, index),
            None if self.tests is None else self._read(self.tests, index),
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
    if not indexable or is_pair or is_table(given) or isinstance(given, str | Source | np.ndarray):
        raise DataError(
            f"{name} must be a sequence with one data set for each client, such as "
            f"[(X0, Y0), (X1, Y1)], not this {type(given).__name__}. To split one data set, "
            "use fedet.data.iid, dirichlet, by_label or by_user."
        )
    if not len(given):
        raise DataError(f"{name} is empty. Give a data set for at least one client.")
    return list(map(_without_tensors, given)) if type(given) in (list, tuple) else given


def per_client(name: str, given: Any, population: int, *, rates: bool) -> np.ndarray | None:
    """A number for each client: from 0 to 1 if they are `rates`, and else above 0."""
    if given is None:
        return None
    try:
        values = np.broadcast_to(np.asarray(given, dtype=np.float64), population)
    except (TypeError, ValueError):
        raise ConfigError(
            f"{name} is {given!r:.80}, but must be a number, or one for each of the {population} "
            "clients."
        ) from None
    good = (values >= 0) & (values <= 1) if rates else values > 0
    if not good.all():
        wanted = "from 0 to 1" if rates else "above 0"
        raise ConfigError(f"{name} holds {values[~good][0]}, but each must be {wanted}.")
    return values


@dataclass
class _Meter:
    seconds: float = 0.0


class _Client(ExecuTorchClient):
    """A client whose data set's own random draws, such as augmentations, follow the run's seed.

    Mods and DP noise lie outside `fit`, so this seed never reaches them.
    """

    def fit(self, parameters: Any, config: Config) -> Any:
        with self._seeded(config, "train"):
            return super().fit(parameters, config)

    def evaluate(self, parameters: Any, config: Config) -> Any:
        with self._seeded(config, "evaluate"):
            return super().evaluate(parameters, config)

    def pace(self, meter: _Meter, speed: float) -> None:
        """Tell the time by the examples trained on, at `speed` of them a second."""
        if self._train is not None:
            self._train = _Metered(self._source(self._train), meter, speed)
        self._clock = lambda: meter.seconds

    def _seeded(self, config: Config, stage: str) -> contextlib.AbstractContextManager[None]:
        moment = (config.get("seed"), config.get("server-round"))
        return _seeded_globals(derive_seed(*moment, self._node, stage))


class _Metered(Source):
    def __init__(self, source: Source, meter: _Meter, speed: float) -> None:
        self._source, self._meter, self._speed, self._taken = source, meter, speed, 0

    def __len__(self) -> int:
        return len(self._source)

    def take(self, indices: np.ndarray) -> tuple[Any, Any]:
        self._taken += len(indices)
        self._meter.seconds = self._taken / self._speed
        return self._source.take(indices)


@contextlib.contextmanager
def _seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and any loaded torch, and then put them back."""
    generators: list[tuple[Any, Any, Any]] = [
        (random.getstate, random.seed, random.setstate),
        (np.random.get_state, np.random.seed, np.random.set_state),
    ]
    if (torch := sys.modules.get("torch")) is not None:
        default = torch.default_generator
        generators.append((default.get_state, default.manual_seed, default.set_state))
    with contextlib.ExitStack() as stack:
        for get_state, set_seed, set_state in generators:
            stack.callback(set_state, get_state())
            set_seed(seed)
        yield


def _without_tensors(data: Any) -> Any:
    """A pair of tensors as a pair of arrays, which a worker can read without importing torch."""

    def convert(name: str, leaf: Any) -> Any:
        return as_array(name, leaf) if hasattr(leaf, "detach") else leaf

    try:
        return map_leaves(convert, data, "") if isinstance(data, tuple) else data
    except DataError:
        return data  # That client will fail, and say why.
