"""Runs the server half of an `Algorithm`, and keeps its state."""

import math
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from fedet.algorithms import BUILT_IN, Algorithm, ServerRound, Weights
from fedet.algorithms.base import call
from fedet.algorithms.weights import flatten, nest, read_only
from fedet.aliases import Stage, Tensors
from fedet.data.seeding import derive_seed, generators_in, seeding
from fedet.errors import ConfigError, NonFiniteError, StateError
from fedet.server.plan import Plan
from fedet.server.rules import NoUpdateError
from fedet.wire.config import sendable
from fedet.wire.npy import frozen
from fedet.wire.protocol import UPLOAD_PREFIX, AlgorithmSpec, Reply
from fedet.wire.sums import total
from fedet.wire.tensors import differences, listing, shapes


class ServerHalf:
    """The plan's algorithm. A call that raises changes nothing.

    Attributes:
        spec: What the next requests say about the algorithm.
        missed: For each client whose last uploads were not used, the first round of that kind.
    """

    def __init__(self, plan: Plan, algorithm: Algorithm) -> None:
        self._plan, self._algorithm, name = plan, algorithm, type(algorithm).__name__
        self._state: Tensors = {}
        self._sent: Tensors = {}
        self._examples: dict[int, float] = {}  # Each client's weight when it last took part.
        self.missed: dict[int, int] = {}
        fields = {key: value for key, value in vars(algorithm).items() if key[0] != "_"}
        self.spec = AlgorithmSpec(
            name=name,
            options=sendable(fields) if BUILT_IN.get(name) is type(algorithm) else None,
            run=secrets.token_hex(8),
            weighs_equally=plan.weighs_equally,
            is_private=plan.is_private,
        )

    def start(self, arrays: Tensors, population: int) -> Tensors:
        """Let the algorithm prepare round 1. Returns the model to begin with."""
        server = self._round(0, arrays, arrays, population)
        self._call(self._algorithm.start, server)
        return self._take(server, arrays)

    def update(
        self,
        number: int,
        before: Tensors,
        after: Tensors,
        uploads: Tensors,
        replies: Sequence[Reply],
        population: int,
    ) -> Tensors:
        """The new model, given the strategy's, the mean of the uploads and the clients' replies."""
        weights = {r.client: 1 if self._plan.weighs_equally else r.weight for r in replies}
        examples = self._examples | weights
        server = self._round(number, before, after, max(population, len(weights)))
        server.mean = nest(
            {
                name: uploads[UPLOAD_PREFIX + name].reshape(shape)
                for name, shape in self.spec.uploads.items()
            }
        )
        if (dp := self._plan.dp) and dp.is_private:  # The true counts have no noise.
            server.clients, server.examples = math.ceil(dp.sample_size), dp.sample_size
            server.population_examples, examples = server.population, {}
        else:
            server.clients, server.examples = len(weights), sum(weights.values())
            server.sums = nest(_totals(replies))
            unseen = max(server.population / len(examples), 1)
            server.population_examples = sum(examples.values()) * unseen
        self._call(self._algorithm.update, server)
        arrays = self._take(server, after)
        self._examples = examples
        self.missed = {node: since for node, since in self.missed.items() if node not in weights}
        return arrays if self._algorithm.trains else before

    def expect(self, number: int, clients: Iterable[int]) -> None:
        """Until `update` has used their uploads, these clients must take back this round's work."""
        if self.spec.uploads and not (self._plan.dp and self._plan.dp.has_secret_sample):
            self.missed = dict.fromkeys(clients, number) | self.missed

    def resume(self, number: int, online: Iterable[int]) -> None:
        """Any real client may have trained in the round that was cut short."""
        self.expect(number, [*self._examples, *online])

    def sent(self, stage: Stage) -> Tensors:
        """What the clients receive. They need it to evaluate only if they do that their own way."""
        evaluates = type(self._algorithm).evaluate is not Algorithm.evaluate
        return self._sent if stage == "train" or evaluates else {}

    def server_state(self) -> dict[str, Any]:
        return nest(_copied(self._state))

    def state_dict(self) -> dict[str, Any]:
        return {
            "run": self.spec.run,
            "uploads": self.spec.uploads,
            "state": self._state,
            "sent": self._sent,
            "clients": np.array(list(self._examples), np.uint64),
            "examples": np.array(list(self._examples.values()), np.float64),
            "missed": self.missed,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.spec = self.spec.model_copy(update={key: saved[key] for key in ("run", "uploads")})
        self._state, self._sent = saved["state"], frozen(saved["sent"])
        self.missed = saved["missed"]
        self._examples = dict(
            zip(saved["clients"].tolist(), saved["examples"].tolist(), strict=True)
        )

    def _call(self, method: Callable[[ServerRound], None], server: ServerRound) -> None:
        seed = derive_seed(self._plan.options.seed, server.round, "server")
        with np.errstate(all="ignore"), seeding(seed, generators_in(self._algorithm)):
            call(method, server)

    def _round(self, number: int, before: Tensors, after: Tensors, population: int) -> ServerRound:
        uploads = self.spec.uploads
        return ServerRound(
            round=number,
            manifest=self._plan.program.manifest,
            clipping_norm=dp.clipping_norm if (dp := self._plan.dp) and dp.is_private else None,
            config=self._plan.round_config(max(number, 1)),
            start=read_only(self._weights(before)),
            weights=self._weights(after).copy(),
            state=nest(_copied(self._state)),
            send=nest(_copied(self._sent)),
            expect=nest({name: np.broadcast_to(0.0, shape) for name, shape in uploads.items()}),
            population=getattr(self._plan.dp, "population", None) or population,
        )

    def _weights(self, arrays: Tensors) -> Weights:
        schema = self._plan.schema
        return Weights(schema.to_state({name: arrays[name] for name in schema.weights}))

    def _take(self, server: ServerRound, arrays: Tensors) -> Tensors:
        """Keep what the algorithm left in `server`, once all of it has been checked."""
        state, sent = flatten(server.state, "server.state"), flatten(server.send, "server.send")
        uploads = dict(sorted(shapes(flatten(server.expect, "server.expect")).items()))
        weights = flatten({"weights": server.weights}, "server")
        weights = {name.removeprefix("weights/"): array for name, array in weights.items()}
        if problems := differences(shapes(server.start), shapes(weights)):
            raise StateError(f"server.weights does not fit the model: {listing(problems)}.")
        with np.errstate(over="ignore"):
            weights = {name: array.astype(np.float32) for name, array in weights.items()}
        if broken := [n for n, a in (weights | sent).items() if not np.isfinite(a).all()]:
            raise NonFiniteError(f"{self.spec.name} made non-finite values in {listing(broken)}.")
        if uploads and (reason := self._plan.why_no_uploads()):
            raise ConfigError(f"{self.spec.name} has the clients send tensors, but {reason}")
        self._state, self._sent = _copied(state), frozen(sent)
        self.spec = self.spec.model_copy(update={"uploads": uploads})
        return arrays | {name: array.reshape(arrays[name].shape) for name, array in weights.items()}


def _totals(replies: Sequence[Reply]) -> Tensors:
    names = sorted({name for reply in replies for name in reply.sums})
    try:
        return {name: total(r.sums[name] for r in replies) for name in names}
    except (KeyError, StateError) as error:
        raise NoUpdateError(f"the clients' sums do not add up ({error!r:.200}).") from error


def _copied(tensors: Tensors) -> Tensors:
    return {name: array.copy() for name, array in tensors.items()}
