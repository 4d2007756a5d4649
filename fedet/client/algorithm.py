"""Runs the client half of the `Algorithm` that a request calls for, and keeps its state."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from fedet.algorithms import BUILT_IN, Algorithm, is_custom
from fedet.algorithms.base import call
from fedet.algorithms.client_round import ClientRound
from fedet.algorithms.weights import flatten, nest
from fedet.aliases import Config, Tensors
from fedet.client.context import NodeContext
from fedet.client.store import ClientState
from fedet.client.work import Work
from fedet.errors import ConfigError, FedetError, StateError
from fedet.runtime import EvalResult
from fedet.runtime.state import require_finite
from fedet.wire.algorithm import ALGORITHM_KEY, UPLOAD_PREFIX, AlgorithmSpec
from fedet.wire.arrays import as_float, differences, listing, shapes


class ClientHalf:
    """The algorithm of one message: the server's, or else the client's own, or plain training.

    Attributes:
        name: The name of its class. Plain training has none.
        metrics: What the reply must report, for the server to see that its algorithm ran.
    """

    def __init__(
        self, own: Algorithm | None, config: Config, node: NodeContext, state: ClientState
    ) -> None:
        self._spec = spec = AlgorithmSpec.read(config)
        self._algorithm = _choose(own, spec, node)
        self._config, self._node, self._state = config, node, state
        self.name = "" if type(self._algorithm) is Algorithm else type(self._algorithm).__name__
        self._run = "" if spec is None else spec.run
        self.metrics = {} if spec is None else {ALGORITHM_KEY: spec.name}

    def train(self, work: Work) -> Tensors:
        """Train, and keep the algorithm's state. Returns what it sends beside the model."""
        client = self._round(work)
        with np.errstate(all="ignore"), _naming_the_line(self._algorithm.train):
            call(self._algorithm.train, client)
        uploads = _checked_uploads(client.send, self._spec)
        if self.name:
            require_finite({**work.trainer.weights, **uploads}, f"After {self.name},")
            self._state.keep_for_algorithm(self.name, self._run, client.state)
        return uploads

    def evaluate(self, work: Work) -> EvalResult:
        with _naming_the_line(self._algorithm.evaluate):
            score = self._algorithm.evaluate(self._round(work))
        if not isinstance(score, EvalResult):
            raise ConfigError(
                f"{self.name}.evaluate returned {score!r:.80}, but must return what "
                "client.evaluate() does."
            )
        return score

    def _round(self, work: Work) -> ClientRound:
        return ClientRound(
            work,
            config=self._config,
            options=MappingProxyType(work.settings.fit_options()),
            round=work.settings.server_round,
            data=work.examples(work.data),
            train_data=lambda: work.examples(work.train_data()),
            start=work.start,
            received=nest(self._node.received),
            state=self._state.of_algorithm(self.name, self._run) if self.name else {},
        )


@contextlib.contextmanager
def _naming_the_line(method: Callable[..., Any]) -> Iterator[None]:
    """Only the text of an error reaches the server, so it must say where a user's code failed."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FedetError) or str(method.__module__).startswith("fedet."):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        file = inspect.getfile(inspect.unwrap(method))
        line = next((frame.lineno for frame in reversed(frames) if frame.filename == file), "?")
        raise FedetError(
            f"{type(error).__name__}: {error} (in {Path(file).name}, line {line})"
        ) from error


def _choose(own: Algorithm | None, spec: AlgorithmSpec | None, node: NodeContext) -> Algorithm:
    """The algorithm to run, given the client's own and the one that the server names."""
    if spec is None:
        if own is not None and type(own).update is not Algorithm.update:
            raise ConfigError(
                f"This client's {type(own).__name__} has a server half, and the server runs none. "
                "Give fedet.server_app the same algorithm=."
            )
        return own or Algorithm()
    if spec.uploads and not node.is_own_app:
        raise ConfigError(
            f"{spec.name:.80} sends more than the model, which only fedet.client_app can protect. "
            "Use it in place of Flower's ClientApp."
        )
    if own is not None and type(own).__name__ != spec.name:
        raise ConfigError(
            f"The server runs {spec.name:.80}, but this client has {type(own).__name__}. Give "
            "both the same algorithm=."
        )
    if own is not None and is_custom(own):
        return own
    if spec.options is None or spec.name not in BUILT_IN:
        raise ConfigError(
            f"This client cannot run {spec.name:.80}, which is not built into its fedet. Give "
            "its ExecuTorchClient that algorithm=, or upgrade fedet on the device."
        )
    try:
        return BUILT_IN[spec.name](**spec.options)
    except TypeError as error:
        raise ConfigError(
            f"This client cannot run {spec.name} as the server sets it ({error}). Upgrade fedet "
            "on the device."
        ) from error


def _checked_uploads(send: Mapping[str, Any], spec: AlgorithmSpec | None) -> Tensors:
    """`client.send` as the arrays that follow the model's in a reply, if the server expects it."""
    sent, expected = flatten(send, "client.send"), {} if spec is None else spec.uploads
    if problems := differences(expected, shapes(sent)):
        raise StateError(
            f"client.send is not what the server expects: {listing(problems)}. Put an example of "
            "each value in server.expect, in the algorithm's start()."
        )
    return {UPLOAD_PREFIX + name: as_float(sent[name]) for name in expected}
