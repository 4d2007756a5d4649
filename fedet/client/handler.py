"""One request's way to the client, and its reply's way back.

An update passes outwards through the client, the user's mods, the gate, and then one of SecAgg+,
compression, or the leaving out of unchanged rows. Nothing can answer ahead of the gate.
Only where nothing is to be protected, and the server is not fedet's, does `app.py` put the mods
around `Handler.ask` itself, so that they may give the messages any form.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
from flwr.app import Context

from fedet._version import __version__
from fedet.client import masking
from fedet.client.budget import Budget
from fedet.client.client import ExecuTorchClient
from fedet.client.gate import Protections
from fedet.client.mods import Mod, through_mods
from fedet.client.node import Node
from fedet.client.state import rewound
from fedet.device.readiness import require_ready
from fedet.errors import ConfigError
from fedet.wire import rows
from fedet.wire.compression import Compression
from fedet.wire.protocol import (
    EVAL_LOSS,
    GIVE_MODEL,
    UPLOAD_PREFIX,
    Details,
    Encoded,
    Reply,
    Request,
)
from fedet.wire.tensors import checked_update

ClientFn = Callable[[Context], ExecuTorchClient]


@dataclass(frozen=True)
class AppOptions:
    """The arguments of `client_app`, which documents them."""

    client_fn: ClientFn
    protections: Protections
    mods: tuple[Mod, ...] = ()
    metric_names: dict[str, str] = field(default_factory=dict)


class Handler:
    """Answers one request from an `ExecuTorchClient`."""

    def __init__(self, options: AppOptions, node: Node, context: Context) -> None:
        self._options, self._node, self._context, self._gate = options, node, context, node.gate
        self._client: ExecuTorchClient | None = None

    def answer(self, request: Request) -> Reply:
        if request.piece:
            self.client()  # It takes the piece for its device, and raises what it wants next.
            raise ConfigError("A piece of a base came, but this client has a program of its own.")
        if request.kind == GIVE_MODEL:
            local = self.client().local
            name = getattr(request.terms.algorithm, "name", "")
            local.keep_model(local.named(request), self._node, name)
            return Reply(details=local.details(request.terms, self._node))
        if request.secagg is not None:
            return self._masked(request)
        request, reply = self._released(request)
        if request.terms.compression:
            reply.arrays = self._compressed(request, reply)
        elif request.terms.rows >= rows.VERSION and not self._gate.changes_updates(request.config):
            reply.arrays = rows.shrunk(request.before, reply.arrays)
        return reply

    def client(self) -> ExecuTorchClient:
        """Built on first use: three of SecAgg+'s four steps need no program and no data."""
        if self._client is None:
            client = self._options.client_fn(self._context)
            client = getattr(client, "numpy_client", client)  # Undoes .to_client().
            if not isinstance(client, ExecuTorchClient):
                raise ConfigError(
                    f"client_fn returned a {type(client).__name__}, but must return a "
                    "fedet.ExecuTorchClient."
                )
            self._node.choose(client.local.device)  # It may be older than the request.
            self._client = client
        return self._client

    def ask(self, request: Request) -> Reply:
        """The client's own answer, before any mod and before the gate."""
        client, method = self.client(), "fit" if request.stage == "train" else "evaluate"
        request = client.local.named(request)
        if getattr(getattr(client, method), "__func__", None) is getattr(ExecuTorchClient, method):
            reply = client.local.answer(request, self._node)
        else:
            reply = self._ask_subclass(client, request)
        if names := self._options.metric_names:
            is_kept = request.envelope.is_legacy and EVAL_LOSS in reply.metrics
            kept = {EVAL_LOSS: reply.metrics[EVAL_LOSS]} if is_kept else {}
            reply.metrics = {names.get(k, k): value for k, value in reply.metrics.items()} | kept
        return reply

    def admit(self, request: Request) -> Details:
        """Raise unless the client's own answer could have left."""
        local = self.client().local
        local.admit(request.stage, request.terms, self._node)
        return local.details(request.terms, self._node)

    def _ask_subclass(self, client: ExecuTorchClient, request: Request) -> Reply:
        """Its method takes arrays by position, may write to them, and may work in its own way."""
        node, local = self._node, client.local
        if self._gate.required.record_dp and request.stage == "train":
            raise ConfigError(
                f"{type(client).__name__} has its own fit, so fedet cannot see to it that all of "
                "the update is under record_dp. Put that code in a fedet.Algorithm."
            )
        local.admit(request.stage, request.terms, node)
        self._gate.has_used_data = True
        ordered, before = local.schema.ordered(request.arrays), request.before
        parameters, update = [array.copy() for array in ordered.values()], {}
        config = {**copy.deepcopy(request.config), **request.terms.as_config()}
        local.last_details, local.has_own_code = None, True
        if request.stage == "train":
            arrays, count, metrics = client.fit(parameters, config)
            update = dict(zip(ordered | before, arrays, strict=True))
            update = {name: np.array(update[name]) for name in before}
        else:
            loss, count, metrics = client.evaluate(parameters, config)
            metrics = {EVAL_LOSS: loss, **metrics}
        # With no details, it has not run an algorithm.
        details = local.last_details or local.details(request.terms, node, algorithm="")
        reply = Reply(arrays=update, count=count, details=details)
        reply.take_legacy_metrics(metrics)
        return reply

    def _released(self, request: Request) -> tuple[Request, Reply]:
        """The request with its arrays' names, and its reply as the gate lets it out."""
        node, gate, mods = self._node, self._gate, self._options.mods
        try:
            # A mod may have to come before `client_fn`, as it does under Flower's own app.
            if not mods or request.terms.compression or gate.changes_updates(request.config):
                request = self.client().local.named(request)
                self._open_budget(request)
            if mods:
                reply = through_mods(mods, request, node, self._context, self.ask)
            else:
                reply = self.ask(request)
            if reply.details is None:  # A mod has answered without asking the client.
                reply.details = self.admit(request)
            return request, gate.release(request, reply, self.client().local.schema)
        except Exception as error:
            if request.stage != "train" or not gate.hides(error):
                raise
            node.log_failure(request.stage, error)
            return request, self._update_of_zero(request, error)

    def _update_of_zero(self, request: Request, error: Exception) -> Reply:
        """Under local DP, what stands in for the update of a round that failed on the data."""
        if self._client is not None:
            details = self._client.local.details(request.terms, self._node)
        else:
            details = Details(
                version=__version__,
                program=request.terms.program or "",
                algorithm=getattr(request.terms.algorithm, "name", ""),
                device=self._node.device is not None,
            )
        self._open_budget(request)
        details.problem = str(error)
        reply = Reply(arrays=request.before, count=1, details=details)
        return self._gate.release(request, reply, None)

    def _open_budget(self, request: Request) -> None:
        node, gate = self._node, self._gate
        if gate.has_dp and gate.budget is None:
            rounds, number = request.terms.rounds, request.settings.server_round
            record_dp, local_dp = gate.required.record_dp, gate.required.local_dp
            budget = Budget(record_dp, local_dp, node.device, node.store, rounds, number)
            budget.require_room_for_local_dp()
            gate.budget = budget

    def _masked(self, request: Request) -> Reply:
        device, step = self._node.device, request.secagg or {}
        self._gate.masks = masking.masks_of(step)
        if masking.is_first(step):
            self._gate.require_masks(device.limits if device else None)
            if device is not None:
                require_ready(device.limits)  # Leaving later costs the others a share.
        return masking.answer_step(request, self._context, self._to_be_summed)

    def _to_be_summed(self, request: Request) -> tuple[Request, Reply]:
        """Counters would outgrow SecAgg+'s range, and fedet's server restores frozen entries."""
        request, reply = self._released(request)
        if self._client is None or request.stage != "train":
            return request, reply
        schema, names = self._client.local.schema, request.arrays.keys()
        left_out = names - {*schema.floats} if request.terms.version else names & {*schema.counters}
        zeros = {name: np.zeros_like(reply.arrays[name]) for name in left_out}
        reply.arrays = reply.arrays | zeros
        return replace(request, arrays=request.arrays | zeros), reply

    def _compressed(self, request: Request, reply: Reply) -> dict[str, Encoded]:
        method, spec = Compression.parse(request.terms.compression), request.terms.algorithm
        before, update = request.before, checked_update(request.before, reply.arrays)
        if self._client is None:
            return method.encode(before, update, set(before), {})[0]
        local, uploads = self._client.local, spec.uploads if spec else {}
        # A single number that an algorithm sends must be neither rounded nor put off.
        lossy = local.schema.trainable | {UPLOAD_PREFIX + name for name in uploads if uploads[name]}
        # What an update with no noise left over must not join one that has some.
        run = request.terms.run if request.terms.version else self._node.run
        state, run = local.state(self._node), run + "+noise" * bool(self._gate.required.local_dp)
        carried, earlier = rewound(state.residual(run) if method.fraction < 1 else {}, request)
        arrays, residual = method.encode(before, update, lossy, carried)
        if residual:
            state.keep_residual(run, residual | earlier)
        return arrays
