"""The Flower NumPyClient around a training program."""

import contextlib
import logging
import os
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from flwr.app import Context
from flwr.client import Client, NumPyClient
from flwr.common import NDArrays, Scalar

from fedet._version import __version__
from fedet.algorithms import is_custom
from fedet.algorithms.base import Algorithm, check_algorithm
from fedet.aliases import Config, Stage, Tensors
from fedet.client import programs
from fedet.client.algorithm import ClientHalf
from fedet.client.context import NodeContext, current_protection, find_node
from fedet.client.device import allowed_threads, keep_model, limits_if_ready, logged
from fedet.client.legacy import LegacyClient
from fedet.client.store import ClientState, Store
from fedet.client.work import Work
from fedet.data.batch import source_for
from fedet.data.files import load_arrays
from fedet.data.source import Source, with_columns
from fedet.device import Device
from fedet.errors import ConfigError, DataError
from fedet.runtime.cache import LoadedProgram, ProgramLike
from fedet.runtime.metrics import Metric, check_metrics
from fedet.wire import columns
from fedet.wire.arrays import as_float
from fedet.wire.config import PROGRAM_KEY, RoundConfig, derive_seed
from fedet.wire.details import Details
from fedet.wire.messages import TRAIN_LOSS
from fedet.wire.schema import schema_of

_log = logging.getLogger("flwr")
_NO_DATA = {
    "train": "This client has no examples to train on. Give it some with train=.",
    "evaluate": "This client has no examples to score. Give it some with test=.",
}


class ExecuTorchClient(NumPyClient):
    """Trains a program on one client's data, as a round's config says.

    Clients of one program share one loaded copy of it, so they are cheap to build.

    Args:
        program: A `Program`, or the path of a .pte. Leave it out to run the program that the
            server names, or else the one installed on the device.
        train: The examples to train on: a pair of arrays, a map-style data set, or a path that
            `fedet.data.load_arrays` reads.
        test: The examples that `evaluate` scores.
        personal: Patterns such as `"head.*"` for the tensors that never leave this client.
        metrics: Extra scores for `evaluate`, as `{name: fn(outputs, targets)}`.
        algorithm: What the client does in a round. A server can name a built-in one, so only an
            algorithm of your own must be given here.
        context: The node's Flower `Context`, for its identity, its state and its device. The
            default is that of the `ClientApp` which is answering a message.
        client_id: Tells this client's shuffling and dropout from that of the others.
            The default is the node's `partition-id`, or else its node id.
        device: The `Device` whose limits this client obeys, and whose folder keeps its state.
            Under any `ClientApp`, the one that the node config names as `fedet-device` wins.
        store: Keeps personal tensors and all other state between rounds. By default the
            device does, or else the node's `context.state`, or else this object.
            `Device.latest_model` sees only the device's.
        method: The program's joint method, if it has several.
        threads: The number of threads for the process's runtime.

    Attributes:
        parameter_names: The name of each array of `get_parameters`.

    Example:
        >>> client = fedet.ExecuTorchClient(program, train=(x, y))
        >>> weights, examples, metrics = client.fit(client.get_parameters(), {"lr": 0.1})
        >>> examples == len(x)
        True
    """

    def __init__(
        self,
        program: ProgramLike | None = None,
        train: Any = None,
        test: Any = None,
        *,
        personal: str | Iterable[str] = (),
        metrics: Mapping[str, Metric] | None = None,
        algorithm: Algorithm | None = None,
        context: Context | None = None,
        client_id: int | str | None = None,
        device: Device | None = None,
        store: Store | None = None,
        method: str | None = None,
        threads: int | None = None,
    ) -> None:
        if device is not None and not isinstance(device, Device):
            raise ConfigError(f"device is {device!r:.80}, but must be a fedet.Device(folder).")
        if store is not None and not isinstance(store, Store):
            raise ConfigError(f"store is {store!r:.80}, but must have a dict's get and [key] =.")
        if context is not None and not isinstance(context, Context):
            raise ConfigError(f"context is {context!r:.80}, but must be the one client_fn gets.")
        self._context, self._own_device, self._own_store = context, device, store
        self._id, self._threads, self._algorithm = client_id, threads, check_algorithm(algorithm)
        self._node = find_node(context) or NodeContext()
        self._has_own_program = program is not None
        found = programs.find(program, self._node, self._device)
        threads = allowed_threads(self._device, threads)
        self._program = LoadedProgram.of(found, method=method, threads=threads)
        self._schema = schema_of(self._program, personal)
        self._metrics = check_metrics(metrics, has_accuracy=self._program.manifest.accuracy)
        self._data = {"train": self._source(train), "evaluate": self._source(test)}
        self._latest: Tensors = {}
        self._details = self._new_details()
        self.parameter_names = list(self._schema.shared)

    def to_client(self) -> Client:
        """This client for Flower's `start_client`. It outlives the rounds that it declines."""
        return LegacyClient(self)

    def get_properties(self, config: Config | None = None) -> dict[str, Scalar]:
        """The version of fedet, the program's digest and batch size, and the example counts."""
        return {
            "fedet-version": __version__,
            "program-digest": self._program.digest,
            "batch-size": self._program.manifest.batch_size,
            "train-examples": len(self._data["train"] or ()),
            "test-examples": len(self._data["evaluate"] or ()),
        }

    def get_parameters(self, config: Config | None = None) -> NDArrays:
        """The shared float tensors, as float32 and at least 1-D."""
        state = self._program.initial | self._latest
        return [as_float(state[name]).copy() for name in self._schema.shared]

    def state_dict(self) -> Tensors:
        """A copy of this client's whole state: its latest weights and its personal tensors."""
        state = self._program.initial | self._latest | self._personal()
        return {name: array.copy() for name, array in state.items()}

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Train from `parameters`. The arrays returned mirror them in order and shape.

        Whatever the algorithm sends comes after them.
        """
        arrays, count, metrics = self._fit(parameters, config)
        return [array.copy() for array in arrays], count, metrics

    def evaluate(
        self, parameters: NDArrays, config: Config
    ) -> tuple[float, int, dict[str, Scalar]]:
        """Score `parameters`, with this client's personal tensors, on its test examples."""
        with self._working(self._schema.named(parameters), config, "evaluate") as (half, work, log):
            score = half.evaluate(work)
            log |= {"examples": score.num_examples, "loss": score.loss}
        self._details.undefined = [f"{name}: {why}" for name, why in work.undefined.items()]
        metrics: dict[str, Scalar] = {name: float(value) for name, value in score.metrics.items()}
        weight = score.num_tokens or score.num_examples
        return float(score.loss), int(weight), metrics | half.metrics

    def _fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """`fit`, with arrays that must not be written to."""
        request = self._schema.named(parameters)
        with self._working(request, config, "train") as (half, work, log):
            uploads, state = half.train(work), work.trainer.state_dict()
            if personal := self._schema.personal:
                self._state.keep_personal({n: array for n, array in state.items() if n in personal})
            count, metrics = work.summary()
            log |= {"examples": count, "loss": metrics.get(TRAIN_LOSS), "steps": metrics["steps"]}
            if work.stop_reason:
                log |= {"outcome": "stopped", "reason": work.stop_reason}
        self._latest, self._details.stop_reason = state, work.stop_reason
        if work.limits and work.stop_reason:
            _log.info("Training stopped after %d steps: %s.", metrics["steps"], work.stop_reason)
        update = self._schema.mirror(request, state) | uploads
        return list(update.values()), count, metrics | half.metrics

    @contextlib.contextmanager
    def _working(
        self, request: Tensors, config: Config, stage: Stage
    ) -> Iterator[tuple[ClientHalf, Work, dict[str, Any]]]:
        """The algorithm, the trainer with the request's model in it, and the device's log entry."""
        self._node = find_node(self._context) or self._node  # One client may serve many messages.
        program, schema, device = self._program, self._schema, self._device
        config = self._node.with_run_config(config, program.manifest, stage)
        settings = RoundConfig.parse(config)
        programs.require_same(program.digest, config)
        half = ClientHalf(self._algorithm, config, self._node, self._state)
        self._details = self._new_details()
        self._note_unread(settings, config)
        with logged(device, stage) as log:
            limits = limits_if_ready(device, program.source)
            protection = current_protection()
            protection.check(stage, device, None if self._has_own_program else program.digest)
            sent, threads = schema.to_state(request), allowed_threads(device, self._threads)
            # A request's personal entries are only where a client starts from.
            with program.use(sent | self._personal(), threads=threads) as trainer:
                log |= {"program": program.digest, "server_round": settings.server_round}
                if device is not None:
                    keep_model(device, program, sent, schema.personal, half.name)
                work = Work(
                    trainer=trainer,
                    data=self._examples(stage, config),
                    train_data=lambda: self._examples("train", config),
                    start={name: sent[name] for name in schema.weights},
                    personal=sorted(schema.personal & schema.trainable),
                    settings=settings,
                    limits=limits,
                    metrics=self._metrics,
                    seed=self._seed(settings, request),
                    budget=protection.budget if protection.record_dp else None,
                )
                yield half, work, log

    @property
    def _device(self) -> Device | None:
        return self._node.device_or(self._own_device)

    @property
    def _store(self) -> Store:
        store, device = self._own_store, self._device
        if store is None:
            store = self._node.store if device is None else device.state
        return store

    @property
    def _state(self) -> ClientState:
        under_dp = current_protection().record_dp
        return ClientState(self._store, self._program.digest, under_dp=under_dp)

    def _source(self, data: Any) -> Source | None:
        manifest = self._program.manifest
        if isinstance(data, str | os.PathLike):
            data = load_arrays(data, y=manifest.target_name)
        return None if data is None else source_for(data, manifest.inputs)

    def _examples(self, stage: Stage, config: Config) -> Source:
        """The data, with a table's columns in the server's order, or else the training data's."""
        if not self._data[stage]:
            raise DataError(_NO_DATA[stage])
        train = self._data["train"]
        data = with_columns(
            self._data[stage], columns.read(config) or (train.columns if train else None)
        )
        self._details.columns = list(data.columns or ())
        return data

    def _personal(self) -> Tensors:
        stored = self._state.personal() if self._schema.personal else {}
        return {name: array for name, array in stored.items() if name in self._schema.personal}

    def _new_details(self) -> Details:
        return Details(program=self._program.digest, personal=sorted(self._schema.personal))

    def _note_unread(self, settings: RoundConfig, config: Config) -> None:
        """Warn of the config's idle keys, or leave that to fedet's server if it sent them."""
        own = is_custom(self._algorithm)
        elsewhere = own or self._node.has_mods or type(self) is not ExecuTorchClient
        if PROGRAM_KEY not in config:
            settings.warn_of_unread(elsewhere)
        elif not elsewhere:
            self._details.unread = list(settings.others)

    def _seed(self, settings: RoundConfig, request: Tensors) -> int:
        moment = settings.server_round
        if moment is None:
            # A stock legacy server does not say which round it is, but its weights differ.
            moment = zlib.crc32(np.ascontiguousarray(request[self._schema.shared[0]]).data)
        return derive_seed(settings.seed, moment, self._node.id if self._id is None else self._id)
