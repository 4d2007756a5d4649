"""The Flower NumPyClient around a training program."""

import contextlib
import logging
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.client import Client, NumPyClient
from flwr.common import NDArrays, Scalar

from fedet._version import __version__
from fedet.aliases import Config, Tensors
from fedet.checks import whole
from fedet.client.declining import DecliningClient, Interruptible
from fedet.client.loaded import LoadedProgram, ProgramLike, as_program, layout_of
from fedet.client.store import ContextStore, Store, personal_key, serving_context
from fedet.client.visit import Visit, serving_device
from fedet.data.batch import source_for
from fedet.data.files import load_arrays
from fedet.data.source import Source
from fedet.device import Device, Limits
from fedet.device.readiness import StopCondition, cap_threads, require_ready
from fedet.errors import ConfigError, DataError, ProgramError
from fedet.program import Program
from fedet.runtime import Trainer
from fedet.runtime.metrics import check_metrics
from fedet.wire import RoundConfig
from fedet.wire.arrays import as_float
from fedet.wire.config import PROGRAM_KEY, derive_seed
from fedet.wire.layout import patterns_of
from fedet.wire.messages import TRAIN_LOSS

Metrics = Mapping[str, Callable[[Any, Any], float]]

_log = logging.getLogger("flwr")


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
        client_id: Tells this client's shuffling and dropout from that of the others.
            `client_app` fills it in with the node's `partition-id`, or else its node id.
        device: The `Device` whose limits this client obeys, and whose folder keeps its state.
            Under any `ClientApp`, the one that the node config names as `fedet-device` wins.
        store: Keeps personal tensors and compression residuals between rounds. By default the
            device does, or else the node's `context.state`, or else this object.
            `Device.latest_model` sees only the device's.
        method: The program's joint method, if it has several.
        threads: The number of threads for the process's runtime.

    Attributes:
        parameter_names: The name of each array of `get_parameters`.
    """

    def __init__(
        self,
        program: ProgramLike | None = None,
        train: Any = None,
        test: Any = None,
        *,
        personal: str | Iterable[str] = (),
        metrics: Metrics | None = None,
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
        visit = Visit.current()
        self._device = serving_device(device) if visit is None else visit.choose_device(device)
        self._brings_program = program is not None
        source = (
            self._wanted_program(visit) if program is None else as_program(program, self._device)
        )
        self._program = self._load(source, method, threads)
        self._layout = layout_of(self._program, patterns_of(personal))
        targets = self._program.manifest._target_name
        train, test = (
            load_arrays(data, y=targets) if isinstance(data, str | os.PathLike) else data
            for data in (train, test)
        )
        self._train, self._test = train, test
        self._sizes = {"train-examples": self._count(train), "test-examples": self._count(test)}
        self._metrics = check_metrics(metrics)
        self._id = client_id
        self._node: int | str = 0
        self._own_store = store
        self._node_store: Store = {}
        self._clock: Callable[[], float] = time.monotonic  # A simulation has its own time.
        self._stop_reason: str | None = None
        self._latest: Tensors = {}
        self.parameter_names = list(self._layout.shared)

    def to_client(self) -> Client:
        """This client for Flower's `start_client`. It outlives the rounds that it declines."""
        return DecliningClient(self)

    def get_properties(self, config: Config | None = None) -> dict[str, Scalar]:
        return {
            "fedet-version": __version__,
            "program-digest": self._program.digest,
            "batch-size": self._program.manifest.batch_size,
            **self._sizes,
        }

    def get_parameters(self, config: Config | None = None) -> NDArrays:
        """The shared float tensors, as float32 and at least 1-D."""
        state = self._program.initial | self._latest
        return [as_float(state[name]).copy() for name in self._layout.shared]

    def state_dict(self) -> Tensors:
        """A copy of this client's whole state: its latest weights and its personal tensors."""
        state = self._program.initial | self._latest | self._personal()
        return {name: array.copy() for name, array in state.items()}

    def fit(self, parameters: NDArrays, config: Config) -> tuple[NDArrays, int, dict[str, Scalar]]:
        """Train from `parameters`. The arrays returned mirror them in order and shape."""
        request, settings = self._read(parameters, config)
        limits, options = self._limits(), settings.fit_options()
        watch = StopCondition(limits, settings.deadline_seconds, self._clock)
        if limits and limits.max_epochs:
            options["epochs"] = min(settings.local_epochs, limits.max_epochs)
        with self._holding(request) as trainer:
            if not self._sizes["train-examples"]:
                raise DataError(
                    "This client has no examples to train on. Give it some with train=."
                )
            result = trainer.fit(
                self._train,
                **options,
                seed=self._seed(settings, request),
                proximal_exclude=sorted(self._layout.personal & self._layout.trainable),
                should_stop=watch if limits or settings.deadline_seconds else None,
            )
            state = trainer.state_dict()
        if self._layout.personal:
            kept = {name: array for name, array in state.items() if name in self._layout.personal}
            # What another run's patterns made personal stays, for when they are used again.
            key = personal_key(self._program.digest)
            self._store[key] = (self._store.get(key) or {}) | kept
        self._latest, self._stop_reason = state, watch.reason
        if options["epochs"] < settings.local_epochs and result.steps != settings.max_steps:
            self._stop_reason = watch.reason or f"the device's max-epochs is {options['epochs']}"
        if limits and self._stop_reason:
            _log.info("Training stopped after %d steps: %s.", result.steps, self._stop_reason)
        metrics: dict[str, Scalar] = {
            TRAIN_LOSS: float(result.loss),
            "steps": int(result.steps),
            "skipped": int(result.skipped),
            "stopped_early": self._stop_reason is not None,
        }
        return list(self._layout.mirror(request, state).values()), int(result.num_examples), metrics

    def evaluate(
        self, parameters: NDArrays, config: Config
    ) -> tuple[float, int, dict[str, Scalar]]:
        """Score `parameters`, with this client's personal tensors, on its test examples."""
        request, _ = self._read(parameters, config)
        limits, test = self._limits(), self._test
        with self._holding(request) as trainer:
            if not self._sizes["test-examples"]:
                raise DataError("This client has no examples to score. Give it some with test=.")
            if limits:
                test = Interruptible(self._source(test), StopCondition(limits, None))
            score = trainer.evaluate(test, metrics=self._metrics)
        metrics: dict[str, Scalar] = {name: float(value) for name, value in score.metrics.items()}
        return float(score.loss), int(score.num_examples), metrics

    @property
    def _store(self) -> Store:
        if self._own_store is not None:
            return self._own_store
        return self._node_store if self._device is None else self._device.state

    def _attach(self, visit: Visit) -> None:
        """Join a node. A client that was built before the message came needs this too."""
        self._node, self._node_store = visit.node, visit.store
        self._device = visit.choose_device(self._device)

    def _wanted_program(self, visit: Visit | None) -> Program:
        if visit is not None and (program := visit.program(self._device)) is not None:
            return program
        if self._device is None:
            raise ProgramError(
                "This client has no program. Give it one, or build it inside the client_fn of "
                "fedet.client_app and run fedet.server_app, which sends its own."
            )
        return self._device.programs.only_installed()

    def _load(self, program: Program, method: str | None, threads: int | None) -> LoadedProgram:
        if self._device is not None:
            self._device.programs.admit(program)
            limits = self._device.limits
            cap_threads(limits)
            if threads is not None and limits.threads is not None:
                threads = min(whole("threads", threads, 1), limits.threads)
        self._threads = threads
        return LoadedProgram.of(program, method=method, threads=threads)

    def _limits(self) -> Limits | None:
        """The device's limits, if it has agreed to work now."""
        if self._device is None:
            return None
        limits = self._device.limits
        self._device.programs.admit(self._program.source)
        require_ready(limits)
        cap_threads(limits)
        return limits

    @contextlib.contextmanager
    def _holding(self, request: Tensors) -> Iterator[Trainer]:
        """The trainer with a request's model in it. The device keeps one that the trainer takes."""
        sent, device = self._layout.to_state(request), self._device
        # A request's personal entries are only where a client starts from.
        with self._program.use(sent | self._personal(), threads=self._threads) as trainer:
            if device is not None:
                if self._brings_program and device.programs.find(self._program.digest) is None:
                    device.programs.cache(self._program.source)
                method, personal = trainer.manifest.method, self._layout.personal
                device.programs.save_global(self._program.digest, sent, method, personal)
            yield trainer

    def _source(self, data: Any) -> Source:
        return source_for(data, self._program.manifest.inputs)

    def _count(self, data: Any) -> int:
        return 0 if data is None else len(self._source(data))

    def _read(self, parameters: Sequence[Any], config: Config) -> tuple[Tensors, RoundConfig]:
        settings = RoundConfig.parse(config)
        settings.warn_of_unread(read_elsewhere=True)
        self._check_program(config)
        self._device = serving_device(self._device)
        if self._layout.personal and (context := serving_context()) is not None:
            self._node_store = ContextStore(context)
        return self._layout.named(parameters), settings

    def _check_program(self, config: Config) -> None:
        wanted = config.get(PROGRAM_KEY, self._program.digest)
        if wanted != self._program.digest:
            raise ProgramError(
                f"The server trains the program with digest {str(wanted)[:12]}, but this client "
                f"has {self._program.digest[:12]}. Give both the same .pte file."
            )

    def _personal(self) -> Tensors:
        if not self._layout.personal:
            return {}
        stored = self._store.get(personal_key(self._program.digest)) or {}
        return {name: array for name, array in stored.items() if name in self._layout.personal}

    def _seed(self, settings: RoundConfig, request: Tensors) -> int:
        moment = settings.server_round
        if moment is None:
            # A stock legacy server does not say which round it is, but its weights differ.
            moment = zlib.crc32(np.ascontiguousarray(request[self._layout.shared[0]]).data)
        return derive_seed(settings.seed, moment, self._node if self._id is None else self._id)
