"""One message's way to the client and back.

An update passes outwards through the client, the user's mods, the gate, and then one of SecAgg+,
compression, or the leaving out of unchanged rows. Nothing can answer ahead of the gate.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MessageType, RecordDict
from flwr.client.mod import make_ffn
from flwr.common import GetParametersIns, GetPropertiesIns

from fedet._version import __version__
from fedet.aliases import Stage
from fedet.client import masking
from fedet.client.budget import Budget
from fedet.client.client import ExecuTorchClient
from fedet.client.gate import Protections
from fedet.client.mods import Mod
from fedet.client.node import Node
from fedet.device.readiness import require_ready
from fedet.errors import ConfigError, FedetError, StateError
from fedet.wire import messages, rows
from fedet.wire.arrays import to_local_record, to_record
from fedet.wire.codes import code_of
from fedet.wire.compression import Compression
from fedet.wire.config import RoundConfig
from fedet.wire.flower import MessageTypeLegacy, content_of, recorddict_compat
from fedet.wire.protocol import EVAL_LOSS, UPLOAD_PREFIX, Details, Reply, Request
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
    """Answers one message of either API from an `ExecuTorchClient`."""

    def __init__(self, options: AppOptions, node: Node, context: Context) -> None:
        self._options, self._node, self._context, self._gate = options, node, context, node.gate

    @property
    def _has_client(self) -> bool:
        """Under local DP a reply is sent even if `client_fn` has failed."""
        return "_client" in vars(self)

    def answer(self, message: Message) -> Message:
        node, kind = self._node, message.metadata.message_type
        if node.piece is not None:
            _ = self._client  # It takes the piece for its device, and raises what it wants next.
            raise ConfigError("A piece of a base came, but this client has a program of its own.")
        if kind == messages.GIVE_MODEL:
            return self._keep_model(message)
        if kind not in (MessageType.TRAIN, MessageType.EVALUATE):
            return self._with_mods(self._answer_query, message)
        if messages.SECAGG in message.content:
            return self._answer_masked(message)
        if not (node.terms.compression or self._gate.changes_updates(node.config)):
            return self._answer_plainly(message)
        request, reply = self._protected(message)
        content = messages.write_reply(reply, request, to_local_record)
        if request.terms.compression:
            content[messages.array_key(content)] = self._compressed(request, reply)
        return Message(content, reply_to=message)

    @functools.cached_property
    def _client(self) -> ExecuTorchClient:
        """Built on first use: three of SecAgg+'s four steps need no program and no data."""
        with self._node.at_work():  # A mod may call from another thread.
            client = self._options.client_fn(self._context)
        client = getattr(client, "numpy_client", client)  # Undoes .to_client().
        if not isinstance(client, ExecuTorchClient):
            raise ConfigError(
                f"client_fn returned a {type(client).__name__}, but must return a "
                "fedet.ExecuTorchClient."
            )
        self._node.choose(client.local.device)  # It may have been built before the message came.
        return client

    def _read(self, message: Message) -> Request:
        request = messages.read_request(message.content, cast(Stage, message.metadata.message_type))
        request.received = self._node.received
        return self._client.local.named(request)

    def _ask(self, request: Request) -> Reply:
        """The client's own answer, before any mod and before the gate."""
        client, method = self._client, "fit" if request.stage == "train" else "evaluate"
        if getattr(getattr(client, method), "__func__", None) is getattr(ExecuTorchClient, method):
            reply = client.local.answer(request, self._node)
        else:
            reply = self._ask_subclass(request)
        if names := self._options.metric_names:
            is_kept = messages.is_legacy(request.content) and EVAL_LOSS in reply.metrics
            kept = {EVAL_LOSS: reply.metrics[EVAL_LOSS]} if is_kept else {}
            reply.metrics = {names.get(k, k): value for k, value in reply.metrics.items()} | kept
        return reply

    def _ask_subclass(self, request: Request) -> Reply:
        """Its method takes arrays by position, may write to them, and may work in its own way."""
        client, node, local = self._client, self._node, self._client.local
        if self._gate.required.record_dp and request.stage == "train":
            raise ConfigError(
                f"{type(client).__name__} has its own fit, so fedet cannot see to it that all of "
                "the update is under record_dp. Put that code in a fedet.Algorithm."
            )
        local.admit(request.stage, request.terms, node)
        self._gate.has_used_data = True
        ordered, before = local.schema.ordered(request.arrays), request.before
        parameters, update = [array.copy() for array in ordered.values()], {}
        local.last_details, local.has_own_code = None, True
        with node.at_work():
            if request.stage == "train":
                arrays, count, metrics = client.fit(parameters, request.config)
                update = dict(zip(ordered | before, arrays, strict=True))
                update = {name: update[name] for name in before}
            else:
                loss, count, metrics = client.evaluate(parameters, request.config)
                metrics = {EVAL_LOSS: loss, **metrics}
        reply = Reply(arrays=update, count=count, details=local.last_details)
        reply.details = reply.details or local.details(request.terms, node).model_copy(
            update={"algorithm": ""}  # It has not run one.
        )
        reply.take_legacy_metrics(metrics)
        return reply

    def _with_mods(self, answer: Callable[[Message], Message], message: Message) -> Message:
        if not self._options.mods:
            return answer(message)
        chain = make_ffn(lambda inner, _: answer(inner), list(self._options.mods))
        return chain(message, self._context)

    def _answer_plainly(self, message: Message) -> Message:
        """With nothing to protect, mods may change a message's form as they like."""
        pack = to_record if self._options.mods else to_local_record

        def answer(inner: Message) -> Message:
            reply = self._gate.select(self._ask(request := self._read(inner)))
            return Message(messages.write_reply(reply, request, pack), reply_to=inner)

        self._gate.require_masks(None)  # A mod may answer without asking the client.
        if self._node.terms.rows < rows.VERSION or not rows.worth_comparing(message.content):
            return self._with_mods(answer, message)
        before = self._read(message).before  # First, because a mod may replace the arrays.
        if (reply := self._with_mods(answer, message)).has_content():
            rows.shrink(reply.content, before)
        return reply

    def _protected(self, message: Message) -> tuple[Request, Reply]:
        """The request, and its reply as the gate lets it out."""
        gate, stage = self._gate, cast(Stage, message.metadata.message_type)
        try:
            request = self._read(message)
            self._open_budget()
            reply = self._through_mods(message, request) if self._options.mods else None
            reply = reply or self._ask(request)
            return request, gate.release(request, reply, self._client.local.schema)
        except Exception as error:
            if stage != "train" or not gate.hides(error):
                raise
            self._node.log_failure(stage, error)
            return self._update_of_zero(message, error)

    def _through_mods(self, message: Message, request: Request) -> Reply:
        local, stage, node = self._client.local, request.stage, self._node
        local.admit(stage, request.terms, node)
        details = [local.details(request.terms, node)]

        def answer(inner: Message) -> Message:
            reply = self._ask(asked := self._read(inner))
            details.append(cast(Details, reply.details))
            return Message(messages.write_reply(reply, asked), reply_to=inner)

        request.content = content_of({**message.content})  # A mod may change the message.
        if (answered := self._with_mods(answer, message)).has_error():
            raise FedetError(answered.error.reason, code=code_of(answered.error.code))
        reply = messages.read_reply(answered.content, details[-1])
        reply.take_legacy_metrics(reply.metrics)
        if stage == "train":
            reply.arrays = messages.read_arrays(answered.content, list(request.before))
        others = list(messages.records(content_of(reply.records), ArrayRecord))
        if others and self._gate.changes_updates(request.config):
            raise StateError(
                f"The reply has the arrays {others} beside the update, which would leave with no "
                "mask, clipping or noise. Send them from a fedet.Algorithm.",
                code="private",
            )
        return reply

    def _update_of_zero(self, message: Message, error: Exception) -> tuple[Request, Reply]:
        """Under local DP, what stands in for the update of a round that failed on the data."""
        request, node = messages.read_request(message.content, "train"), self._node
        if self._has_client:
            request = self._client.local.named(request)
            details = self._client.local.details(request.terms, node)
        else:
            details = Details(
                version=__version__,
                program=request.terms.program or "",
                algorithm=getattr(request.terms.algorithm, "name", ""),
                device=node.device is not None,
            )
        self._open_budget()
        details.problem = str(error)
        reply = Reply(arrays=request.before, count=1, details=details)
        return request, self._gate.release(request, reply, None)

    def _open_budget(self) -> None:
        node, gate = self._node, self._gate
        if gate.has_dp and gate.budget is None:
            number = RoundConfig.parse(node.config).server_round
            record_dp, local_dp = gate.required.record_dp, gate.required.local_dp
            budget = Budget(record_dp, local_dp, node.device, node.store, node.terms.rounds, number)
            budget.require_room_for_local_dp()
            gate.budget = budget

    def _answer_masked(self, message: Message) -> Message:
        step, device = message.content[messages.SECAGG], self._node.device
        self._gate.masks = masking.masks_of(step)
        if masking.is_first(step):
            self._gate.require_masks(device.limits if device else None)
            if device is not None:
                require_ready(device.limits)  # Leaving later costs the others a share.

        def work(inner: Message) -> tuple[Request, Reply]:
            request, reply = self._protected(inner)
            if self._has_client and request.stage == "train":
                self._leave_out_unsummed(request, reply)
            return request, reply

        return masking.answer_step(message, self._context, work)

    def _leave_out_unsummed(self, request: Request, reply: Reply) -> None:
        """Counters would outgrow SecAgg+'s range, and fedet's server restores frozen entries."""
        schema = self._client.local.schema
        summed = (
            {*schema.floats} if request.terms.version else request.arrays.keys() - schema.counters
        )
        zeros = {
            name: np.zeros_like(reply.arrays[name])
            for name in request.arrays
            if name not in summed and not name.startswith(UPLOAD_PREFIX)
        }
        request.arrays, reply.arrays = request.arrays | zeros, reply.arrays | zeros

    def _compressed(self, request: Request, reply: Reply) -> ArrayRecord:
        method, spec = Compression.parse(request.terms.compression), request.terms.algorithm
        # A single number that an algorithm sends must be neither rounded nor put off.
        lossy = (
            {UPLOAD_PREFIX + name for name, shape in spec.uploads.items() if shape}
            if spec
            else set()
        )
        before, update = request.before, checked_update(request.before, reply.arrays)
        if not self._has_client:
            return method.encode(before, update, set(before), {})[0]
        local = self._client.local
        # What an update with no noise left over must not join one that has some.
        run = request.terms.run if request.terms.version else self._node.run
        state, run = local.state(self._node), run + "+noise" * bool(self._gate.required.local_dp)
        record, residual = method.encode(
            before,
            update,
            lossy | local.schema.trainable,
            state.residual(run) if method.fraction < 1 else {},
        )
        if residual:
            state.keep_residual(run, residual)
        return record

    def _keep_model(self, message: Message) -> Message:
        request, local = self._read(message), self._client.local
        local.keep_model(request, self._node, getattr(request.terms.algorithm, "name", ""))
        messages.write_details(content := RecordDict(), local.details(request.terms, self._node))
        return Message(content, reply_to=message)

    def _answer_query(self, message: Message) -> Message:
        client, config = self._client.to_client(), messages.read_config(message.content)
        if message.metadata.message_type == MessageTypeLegacy.GET_PARAMETERS:
            parameters = client.get_parameters(GetParametersIns(config))
            content = recorddict_compat.getparametersres_to_recorddict(parameters, keep_input=False)
        else:
            properties = client.get_properties(GetPropertiesIns(config))
            content = recorddict_compat.getpropertiesres_to_recorddict(properties)
        return Message(content, reply_to=message)
