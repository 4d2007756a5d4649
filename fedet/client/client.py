"""The Flower NumPyClient around a training program."""

import time
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from flwr.client import NumPyClient
from flwr.common import NDArrays, Scalar

from fedet._version import __version__
from fedet.client.loaded import LoadedProgram, ProgramLike
from fedet.client.store import Store, personal_key
from fedet.data.source import as_source
from fedet.errors import DataError, ProgramError
from fedet.wire import Config, RoundConfig, Tensors
from fedet.wire.arrays import as_float
from fedet.wire.config import PROGRAM_KEY, derive_seed
from fedet.wire.messages import TRAIN_LOSS

Metrics = Mapping[str, Callable[[Any, Any], float]]


class ExecuTorchClient(NumPyClient):
    """Trains a program on one client's data, as a round's config says.

    Clients of one program share one loaded copy of it, so they are cheap to build.

    Args:
        program: A `Program`, or the path of a .pte.
        train: The examples to train on: a pair of arrays, or a map-style data set.
        test: The examples that `evaluate` scores.
        personal: Patterns such as `"head.*"` for the tensors that never leave this client.
        metrics: Extra scores for `evaluate`, as `{name: fn(outputs, targets)}`.
        client_id: Tells this client's shuffling and dropout from that of the others.
            `client_app` fills it in with the node's `partition-id`, or else its node id.
        store: Keeps personal tensors and compression residuals between rounds. By default
            this object does, and under `client_app` the node's `context.state`.
        method: The program's joint method, if it has several.
        threads: The number of threads for the process's runtime.

    Attributes:
        parameter_names: The name of each array of `get_parameters`.
    """

    def __init__(
        self,
        program: ProgramLike,
        train: Any = None,
        test: Any = None,
        *,
        personal: str | Iterable[str] = (),
        metrics: Metrics | None = None,
        client_id: int | str | None = None,
        store: Store | None = None,
        method: str | None = None,
        threads: int | None = None,
    ) -> None:
        self._program = LoadedProgram.of(program, method=method, threads=threads)
        self._layout = self._program.layout(personal)
        self._train, self._test = train, test
        self._sizes = {"train-examples": self._count(train), "test-examples": self._count(test)}
        self._metrics = metrics
        self._id = client_id
        self._node: int | str = 0
        self._store: Store = {} if store is None else store
        self._has_own_store = store is not None
        self._latest: Tensors = {}
        self.parameter_names = list(self._layout.shared)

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
        started = time.monotonic()
        if not self._sizes["train-examples"]:
            raise DataError("This client has no examples to train on. Give it some with train=.")
        request, settings = self._read(parameters, config)
        deadline = settings.deadline_seconds
        with self._program.holding(self._layout.to_state(request) | self._personal()) as trainer:
            result = trainer.fit(
                self._train,
                **settings.fit_options(),
                seed=self._seed(settings, request),
                proximal_exclude=sorted(self._layout.personal & self._layout.trainable),
                should_stop=(lambda: time.monotonic() - started >= deadline) if deadline else None,
            )
            state = trainer.state_dict()
        if self._layout.personal:
            kept = {name: array for name, array in state.items() if name in self._layout.personal}
            self._store[personal_key(self._program.digest)] = kept
        self._latest = state
        metrics: dict[str, Scalar] = {
            TRAIN_LOSS: float(result.loss),
            "steps": int(result.steps),
            "skipped": int(result.skipped),
            "stopped_early": bool(result.stopped_early),
        }
        return list(self._layout.mirror(request, state).values()), int(result.num_examples), metrics

    def evaluate(
        self, parameters: NDArrays, config: Config
    ) -> tuple[float, int, dict[str, Scalar]]:
        """Score `parameters`, with this client's personal tensors, on its test examples."""
        if not self._sizes["test-examples"]:
            raise DataError("This client has no examples to score. Give it some with test=.")
        request, _ = self._read(parameters, config)
        with self._program.holding(self._layout.to_state(request) | self._personal()) as trainer:
            score = trainer.evaluate(self._test, metrics=self._metrics)
        metrics: dict[str, Scalar] = {name: float(value) for name, value in score.metrics.items()}
        return float(score.loss), int(score.num_examples), metrics

    def _attach(self, client_id: int | str, store: Store) -> None:
        """Take a node's identity and store, unless this client was given its own."""
        self._node = client_id
        if not self._has_own_store:
            self._store = store

    def _count(self, data: Any) -> int:
        whole = {i for i, spec in enumerate(self._program.manifest.inputs) if not spec.batched}
        return 0 if data is None else len(as_source(data, lambda index, _: index in whole))

    def _read(self, parameters: Sequence[Any], config: Config) -> tuple[Tensors, RoundConfig]:
        self._check_program(config)
        return self._layout.named(parameters), RoundConfig.parse(config)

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
