"""Runs the client half of the `Algorithm` that a request calls for, and keeps its state."""

import contextlib
import copy
import inspect
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

import numpy as np

from fedet.algorithms import BUILT_IN, Algorithm, Statistics, is_custom
from fedet.algorithms.base import call
from fedet.algorithms.client_round import ClientRound
from fedet.algorithms.weights import flatten, nest
from fedet.aliases import Tensors
from fedet.checks import require_positive
from fedet.client.node import Node
from fedet.client.state import LASTING, ClientState, rewound
from fedet.client.work import Work
from fedet.data.seeding import derive_seed, generators_in, seeding
from fedet.errors import ConfigError, FedetError, StateError
from fedet.runtime import EvalResult
from fedet.runtime.state import require_finite
from fedet.wire.protocol import UPLOAD_PREFIX, AlgorithmSpec, Request
from fedet.wire.sums import Packed, Sum
from fedet.wire.tensors import as_float, differences, listing, shapes


class ClientHalf:
    """The algorithm of one request: the server's, or else the client's own.

    Attributes:
        name: The name of its class.
        weight: What it has set as the weight of the update, if anything.
        sums: What it has put in `client.sums`.
    """

    def __init__(
        self,
        own: Algorithm | None,
        request: Request,
        node: Node,
        state: ClientState,
        client_id: int | str,
    ) -> None:
        self._spec = spec = request.terms.algorithm
        self._algorithm = _choose(own, spec, node)
        self._request, self._state = request, state
        self._run = node.run if spec is None else spec.run
        self._id = int(client_id) if str(client_id).isdecimal() else client_id
        self.name = type(self._algorithm).__name__
        self._earlier: Tensors = {}
        self.weight: float | None = None
        self.sums: dict[str, Sum] = {}
        gate = node.gate
        is_private = gate.has_dp or bool(spec and spec.is_private)
        self._may_sum = spec and node.is_own_app and gate.masks != "flower" and not is_private
        if isinstance(self._algorithm, Statistics) and gate.has_dp:
            raise _cannot_run("Statistics does not work under local or record-level DP.")

    def train(self, work: Work) -> Tensors:
        """Train, and keep the algorithm's state. Returns what it sends beside the model."""
        with self._running(self._algorithm.train, work) as client:
            call(self._algorithm.train, client)
            uploads = _checked_uploads(client.send, self._spec)
            require_finite({**work.trainer.weights, **uploads}, f"After {self.name},")
            if client.weight is not None:
                require_positive("client.weight", client.weight)
                self.weight = float(client.weight)
                if self._spec and self._spec.weighs_equally:
                    raise _cannot_run(
                        "Under central DP or weighting='uniform' all clients weigh the same. Leave "
                        "out client.weight."
                    )
            if client.sums and not self._may_sum:
                raise _cannot_run(
                    f"{self.name} sends client.sums, which needs fedet's apps on both sides, and "
                    "works neither under DP nor under Flower's masks."
                )
            sums = flatten(client.sums, "client.sums")
            self.sums = {name: Sum(values=Packed.of(a, "<f8")) for name, a in sums.items()}
        self._keep(client.state)
        return uploads

    def evaluate(self, work: Work) -> EvalResult:
        with self._running(self._algorithm.evaluate, work) as client:
            score = self._algorithm.evaluate(client)
        if not isinstance(score, EvalResult):
            raise ConfigError(
                f"{self.name}.evaluate returned {score!r:.80}, but must return what "
                "client.evaluate() does."
            )
        if client.send or client.sums or client.weight is not None:
            raise ConfigError(
                f"{self.name}.evaluate sets client.send, sums or weight, which go only with an "
                "update. Add a number to the metrics of the result that it returns."
            )
        if type(self._algorithm).evaluate is not Algorithm.evaluate:
            self._keep(client.state)
        return score

    def _load(self) -> dict[str, Any]:
        state = self._state.of_algorithm(self.name, self._run)
        lasting = {LASTING: state.pop(LASTING)} if LASTING in state else {}
        start, self._earlier = rewound(flatten(state, "client.state"), self._request)
        return nest(start) | lasting

    def _keep(self, state: dict[str, Any]) -> None:
        has_any = state or len(self._earlier) > 1  # One entry is only the round's number.
        earlier = nest(self._earlier) if has_any else {}
        self._state.keep_for_algorithm(self.name, self._run, {**state, **earlier})

    @contextlib.contextmanager
    def _running(self, method: Callable[..., Any], work: Work) -> Iterator[ClientRound]:
        seed = derive_seed(work.seed, "algorithm")
        client = ClientRound(
            work,
            id=self._id,
            seed=seed,
            config=copy.deepcopy(self._request.config),
            options=MappingProxyType(work.settings.fit_options),
            round=work.settings.server_round,
            data=work.examples(work.data),
            train_data=lambda: work.examples(work.train_data()),
            start=work.start,
            received=nest(self._request.received),
            state=self._load(),
        )
        with np.errstate(all="ignore"), contextlib.ExitStack() as stack:
            if is_custom(self._algorithm):
                stack.enter_context(seeding(seed, generators_in(self._algorithm)))
                stack.enter_context(_naming_the_line(method))
            yield client


@contextlib.contextmanager
def _naming_the_line(method: Callable[..., Any]) -> Iterator[None]:
    """A simulation shows only the text of an error, so it must say where a user's code failed."""
    try:
        yield
    except Exception as error:
        if isinstance(error, FedetError):
            raise
        frames = traceback.extract_tb(error.__traceback__)
        file = inspect.getfile(inspect.unwrap(method))
        line = next((frame.lineno for frame in reversed(frames) if frame.filename == file), "?")
        raise FedetError(
            f"{type(error).__name__}: {error} (in {Path(file).name}, line {line})"
        ) from error


def _choose(own: Algorithm | None, spec: AlgorithmSpec | None, node: Node) -> Algorithm:
    """The algorithm to run, given the client's own and the one that the server names."""
    if spec is None:
        assert own is not None
        if type(own).update is not Algorithm.update:
            raise _cannot_run(
                f"This client's {type(own).__name__} has a server half, and the server runs none. "
                "Give fedet.server_app the same algorithm=."
            )
        return own
    if spec.uploads and not node.is_own_app:
        raise _cannot_run(
            f"{spec.name:.80} sends more than the model, which only fedet.client_app can protect. "
            "Use it in place of Flower's ClientApp."
        )
    if own is not None and type(own).__name__ != spec.name:
        raise _cannot_run(
            f"The server runs {spec.name:.80}, but this client has {type(own).__name__}. Give "
            "both the same algorithm=."
        )
    if own is not None and is_custom(own):
        return own
    if spec.options is None or spec.name not in BUILT_IN:
        raise _cannot_run(
            f"This client cannot run {spec.name:.80}, which is not built into its fedet. Give "
            "its ExecuTorchClient that algorithm=, or upgrade fedet on the device."
        )
    try:
        return BUILT_IN[spec.name](**spec.options)
    except TypeError as error:
        raise _cannot_run(
            f"This client cannot run {spec.name} as the server sets it ({error}). Upgrade fedet "
            "on the device."
        ) from error


def _cannot_run(text: str) -> ConfigError:
    return ConfigError(text, code="algorithm")


def _checked_uploads(send: Mapping[str, Any], spec: AlgorithmSpec | None) -> Tensors:
    """`client.send` as the arrays that follow the model's in a reply, if the server expects it."""
    sent, expected = flatten(send, "client.send"), {} if spec is None else spec.uploads
    if problems := differences(expected, shapes(sent)):
        raise StateError(
            f"client.send is not what the server expects: {listing(problems)}. Put an example of "
            "each value in server.expect, in the algorithm's start().",
            code="update",
        )
    return {UPLOAD_PREFIX + name: as_float(sent[name]) for name in expected}
