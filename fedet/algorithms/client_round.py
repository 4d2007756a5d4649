"""What an algorithm's client half works with."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from fedet.algorithms.weights import Weights, read_only
from fedet.aliases import Config
from fedet.data.seeding import mapped
from fedet.data.source import Source, Wrapper
from fedet.program import Manifest
from fedet.runtime import EvalResult, FitResult, Trainer

Arrays = Mapping[str, np.ndarray]


class Examples(Wrapper):
    """A client's data, in a form that `fit`, `evaluate` and `gradients` take."""

    def __init__(self, source: Source, seeds: Iterator[int]) -> None:
        super().__init__(source)
        self._seeds = seeds

    def arrays(self) -> tuple[Any, Any]:
        """All of it, as `(x, y)`."""
        return self.take(np.arange(len(self)))

    def map(self, function: Callable[[Any, Any], tuple[Any, Any]]) -> "Examples":
        """The same examples, with `function(x, y)` in place of each batch as it is read.

        Its random draws follow the run's seed.
        """
        return Examples(mapped(self, function, next(self._seeds)), self._seeds)


class LocalWork(Protocol):
    """The trainer, under the round's config and the device's limits."""

    trainer: Trainer

    def fit(self, data: Any, options: Mapping[str, Any], *, reported: bool) -> FitResult: ...

    def gradients(self, data: Any, weights: Arrays | None) -> Arrays: ...

    def evaluate(self, data: Any, weights: Arrays | None) -> EvalResult: ...


class ClientRound:
    """One round on one client, as `Algorithm.train` and `Algorithm.evaluate` see it.

    A value in `received`, `state` or `send` is a number, an array, or a dict of arrays. A dict
    comes back as `Weights`.

    Attributes:
        id: The client's `client_id`, or else its node's `partition-id` or node id. A number is
            an int.
        config: The round config, with any keys of your own.
        options: The keywords of `Trainer.fit` that it comes to, such as `options["lr"]`.
        round: The round's number, if the server gives it.
        data: The examples to train on or, in `evaluate`, those to score.
        start: The shared trainable weights that the server sent. They are read-only.
        received: What the server half put in `server.send`.
        state: What this client keeps. It is empty in the client's first round of a run, but for
            `"personal"`, which lasts from run to run. It is saved when the method has succeeded.
        send: What goes to the server with the update. It must match `server.expect`.
        sums: What the server gets only the total of, in float64 and with no rounding by SecAgg+
            or compression. Every client must give the same shapes. No noise covers it, so under
            DP it is refused.
        weight: Set it to a number above 0 to replace the update's weight in the mean, which is
            otherwise its number of examples.
    """

    # So that a mistyped assignment is an error.
    __slots__ = (
        "_names", "_rng", "_seed", "_train_data", "_work", "config", "data", "id", "options",
        "received", "round", "send", "start", "state", "sums", "weight",
    )  # fmt: skip

    def __init__(
        self,
        work: LocalWork,
        *,
        id: int | str,
        seed: int,
        config: Config,
        options: Mapping[str, Any],
        round: int | None,
        data: Examples,
        train_data: Callable[[], Examples],
        start: Arrays,
        received: dict[str, Any],
        state: dict[str, Any],
    ) -> None:
        self._work, self._train_data = work, train_data
        self._names: Sequence[str] = list(start)
        self.config, self.options, self.round, self.data = config, options, round, data
        self.start = read_only(start)
        self.received, self.state = received, state
        self.id, self._seed = id, seed
        self.send: dict[str, Any] = {}
        self.sums: dict[str, Any] = {}
        self.weight: float | None = None
        self._rng: np.random.Generator | None = None

    @property
    def rng(self) -> np.random.Generator:
        """A generator that follows from the run's seed, the round and the client."""
        self._rng = self._rng or np.random.default_rng(self._seed)
        return self._rng

    @property
    def manifest(self) -> Manifest:
        """The program's, with the shapes of its inputs."""
        return self._work.trainer.manifest

    @property
    def train_data(self) -> Examples:
        """The examples to train on, also in `evaluate`."""
        return self._train_data()

    @property
    def weights(self) -> Weights:
        """A read-only copy of the shared trainable weights. Assign to it to change them."""
        live = self._work.trainer.weights
        return read_only({name: live[name].copy() for name in self._names})

    @weights.setter
    def weights(self, weights: Arrays) -> None:
        self.load_state_dict(weights)

    def state_dict(self) -> Weights:
        """A copy of the whole model, with its buffers and personal tensors."""
        return Weights(self._work.trainer.state_dict())

    def load_state_dict(self, state: Arrays) -> None:
        """Replace some or all of the model's tensors."""
        trainer = self._work.trainer
        kept = {name: array.copy() for name, array in trainer.weights.items() if name not in state}
        trainer.load_state_dict({**kept, **state})

    def fit(self, data: Any = None, **options: Any) -> FitResult:
        """Train the model as the round config says, within the device's limits.

        Args:
            data: In place of `self.train_data`.
            **options: Those of `Trainer.fit`, such as `transform`. They win over the config.
        """
        return self._work.fit(self._or_train_data(data), options, reported=True)

    def fit_copy(self, weights: Arrays, data: Any = None, **options: Any) -> Weights:
        """Train another model, and return its whole state. The update is left as it was.

        Args:
            weights: Where that model starts, for some or all of the tensors.
            data, **options: As for `fit`.
        """
        own = self._work.trainer.state_dict()
        try:
            self.load_state_dict(weights)
            self._work.fit(self._or_train_data(data), options, reported=False)
            return self.state_dict()
        finally:
            self._work.trainer.load_state_dict(own)

    def gradients(self, data: Any = None, *, weights: Arrays | None = None) -> Weights:
        """The shared weights' mean gradient over the training data, at `weights` if given."""
        gradients = self._work.gradients(self._or_train_data(data), weights)
        return Weights({name: gradients[name] for name in self._names})

    def predict(
        self, x: Any, *, weights: Arrays | None = None, output: str | int | None = None
    ) -> np.ndarray:
        """As `Trainer.predict`. It may be called for each batch, while `fit` is at work."""
        return self._work.trainer.predict(x, output=output, weights=weights)

    def evaluate(self, data: Any = None, *, weights: Arrays | None = None) -> EvalResult:
        """Score the model, or `weights`, with the client's metrics."""
        return self._work.evaluate(self.data if data is None else data, weights)

    def _or_train_data(self, data: Any) -> Any:
        return self.train_data if data is None else data
