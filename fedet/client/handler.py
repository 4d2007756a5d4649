"""Answers one message of either API from an `ExecuTorchClient`.

An update passes outwards through: the client, the user's mods, clipping and local DP, and then
either SecAgg+ or compression. Nothing can answer ahead of the steps that protect it. An update
that needs none of those but the mods leaves without its unchanged rows.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from flwr.app import ArrayRecord, Context, Message, MessageType, RecordDict
from flwr.client.mod import make_ffn
from flwr.common import GetParametersIns, GetPropertiesIns

from fedet.aliases import Tensors
from fedet.client import programs
from fedet.client.budget import Budget
from fedet.client.client import ExecuTorchClient
from fedet.client.context import NodeContext, current_protection
from fedet.client.protection import Protection, withholding_errors
from fedet.client.store import ClientState
from fedet.device import Device
from fedet.device.readiness import require_ready
from fedet.errors import ConfigError, FedetError, StateError
from fedet.privacy.dp import LocalDP, clip
from fedet.privacy.masking import answer_masked, is_first_step, is_secure, is_strong
from fedet.privacy.mods import Mod
from fedet.runtime import RecordDP
from fedet.wire import messages, rows
from fedet.wire.algorithm import ALGORITHM_KEY, UPLOAD_PREFIX, AlgorithmSpec
from fedet.wire.arrays import checked_update, to_local_record, to_record
from fedet.wire.compression import Compression
from fedet.wire.config import COMPRESSION_KEY, PROGRAM_KEY, RoundConfig
from fedet.wire.details import Details, announce
from fedet.wire.flower import MessageTypeLegacy, differential_privacy, recorddict_compat

ClientFn = Callable[[Context], ExecuTorchClient]

# Message strategies fail unless all clients report the same metrics, and Flower's PyTorch
# clients do not report these. They go into these fields of the reply's details.
_NOT_METRICS = {key: key for key in ("steps", "skipped", "stopped_early")}
_NOT_METRICS[ALGORITHM_KEY] = "algorithm"


@dataclass(frozen=True, kw_only=True)
class AppOptions:
    """The arguments of `client_app`, which documents them."""

    client_fn: ClientFn
    require_secagg: bool
    require_strong_masks: bool
    local_dp: LocalDP | None
    record_dp: RecordDP | None
    metric_names: dict[str, str]
    mods: tuple[Mod, ...]


class Handler:
    """One message's way to the client and back."""

    def __init__(self, options: AppOptions, node: NodeContext, context: Context) -> None:
        self._options, self._node, self._context = options, node, context
        self._details: Details | None = None

    def answer(self, message: Message) -> Message:
        self._node.protection = Protection(
            masked=is_secure(message),
            strongly_masked=is_strong(message),
            record_dp=self._options.record_dp is not None,
            local_dp=self._options.local_dp is not None,
        )
        with withholding_errors(self._hides_figures):
            return self._answer(message)

    def _answer(self, message: Message) -> Message:
        if self._node.piece is not None:
            _ = self._client  # It takes the piece for its device, and raises what it wants next.
            raise ConfigError("A piece of a base came, but this client has a program of its own.")
        if message.metadata.message_type != MessageType.TRAIN:
            reply = self._through_mods(message)
        elif is_secure(message):
            reply = self._answer_masked(message)
        elif self._options.require_secagg:
            raise ConfigError(
                "This client requires SecAgg+, and the request does not use it. "
                "Start the server with secagg=fedet.SecAgg()."
            )
        else:
            reply = self._answer_plainly(message)
        if self._details is not None and reply.has_content():
            self._details.write(reply.content)
        return reply

    @functools.cached_property
    def _client(self) -> ExecuTorchClient:
        """Built on first use: three of SecAgg+'s four steps need no program and no data."""
        client = self._options.client_fn(self._context)
        client = getattr(client, "numpy_client", client)  # Undoes .to_client().
        if not isinstance(client, ExecuTorchClient):
            raise ConfigError(
                f"client_fn returned a {type(client).__name__}, but must return a "
                "fedet.ExecuTorchClient."
            )
        return client

    def _answer_plainly(self, message: Message) -> Message:
        config = self._node.config
        method = Compression.parse(config[COMPRESSION_KEY]) if COMPRESSION_KEY in config else None
        if method is None and not self._protects():
            return self._answer_exactly(message)
        before, content, update = self._protected_update(message)
        if method is None:
            messages.write_arrays(
                content, {k: v.reshape(before[k].shape) for k, v in update.items()}
            )
            return Message(content, reply_to=message)
        client, spec = self._client, AlgorithmSpec.read(config)
        under_dp = bool(self._options.local_dp or self._options.record_dp)
        state = ClientState(client._store, client._program.digest, under_dp=under_dp)
        # What a device still has in a first round belongs to another run's model.
        carries_over = method.fraction < 1 and RoundConfig.parse(config).server_round != 1
        content[messages.array_key(content)], residual = method.encode(
            before,
            update,
            lossy=client._schema.trainable | (spec.compressible() if spec else set()),
            residual=state.residual() if carries_over else {},
        )
        if residual:
            state.keep_residual(residual)
        return Message(content, reply_to=message)

    def _answer_exactly(self, message: Message) -> Message:
        if not rows.worth_comparing(message.content, self._node.config):
            return self._through_mods(message)
        # Read first, because a mod may replace the request's arrays.
        before = messages.read_arrays(message.content) | self._upload_zeros()
        if (reply := self._through_mods(message)).has_content():
            rows.shrink(reply.content, before)
        return reply

    def _answer_masked(self, message: Message) -> Message:
        is_first = is_first_step(message)
        if is_first:
            self._check_masks()
        if message.content.array_records:
            _ = self._client  # A step that comes again, with the program, must find no trace.
        elif self._node.device is not None and is_first:
            require_ready(self._node.device.limits)  # Leaving later costs the others a share.

        def train(request: Message) -> tuple[Tensors, RecordDict, Tensors]:
            self._check_masks()
            before, content, update = self._protected_update(request, masked=True)
            # Counters would outgrow SecAgg+'s range. fedet's server also puts back the frozen and
            # tied entries, so those need no sum either.
            schema = self._client._schema
            unsummed = set(schema.counters)
            if PROGRAM_KEY in self._node.config:
                unsummed = {n for n in update if not n.startswith(UPLOAD_PREFIX)} - {*schema.floats}
            zeros = {name: np.zeros_like(update[name]) for name in unsummed if name in update}
            return before | zeros, content, update | zeros

        reply = answer_masked(message, self._context, train)
        if is_first:
            announce(reply.content)  # So that even a first round's masked update is packed.
        return reply

    def _check_masks(self) -> None:
        protection = self._node.protection
        if self._options.require_strong_masks and not protection.strongly_masked:
            raise ConfigError(
                "This client requires strong masks, and the round has Flower's. They need "
                "fedet.server_app, and a current fedet.client_app on every client of the round."
            )
        if self._node.device is not None:
            protection.check_masks(self._node.device.limits)

    @property
    def device(self) -> Device | None:
        """The node's device or, once the client is built, any that only the client names."""
        return self._client._device if "_client" in vars(self) else self._node.device

    def _hides_figures(self) -> bool:
        return self._node.protection.hides_figures(self.device)

    def _open_budget(self) -> Budget | None:
        options, client, node = self._options, self._client, self._node
        if options.record_dp is None and options.local_dp is None:
            return None
        if options.record_dp and getattr(client.fit, "__func__", None) is not ExecuTorchClient.fit:
            raise ConfigError(
                f"{type(client).__name__} has its own fit, so fedet cannot see to it that all of "
                "the update is under record_dp. Put that code in a fedet.Algorithm."
            )
        node.protection.budget = budget = Budget(
            options.record_dp, options.local_dp, client._device, node.store, node.config
        )
        budget.require_room_for_local_dp()
        return budget

    def _protects(self) -> bool:
        clips = differential_privacy.KEY_CLIPPING_NORM in self._node.config
        return clips or bool(self._options.local_dp or self._options.record_dp)

    def _protected_update(
        self, message: Message, *, masked: bool = False
    ) -> tuple[Tensors, RecordDict, Tensors]:
        """The request's arrays, the reply, and its arrays, screened, noised and clipped."""
        before = self._request(message.content) | self._upload_zeros()
        budget = self._open_budget()
        reply = self._through_mods(message)
        if reply.has_error():
            raise FedetError(reply.error.reason)
        content = reply.content
        update = checked_update(before, messages.read_arrays(content, list(before)))
        others = [
            k for k, r in messages.other_records(content).items() if isinstance(r, ArrayRecord)
        ]
        if others and (masked or self._protects()):
            raise StateError(
                f"The reply has the arrays {others} beside the update, which would leave with no "
                "mask, clipping or noise. Send them from a fedet.Algorithm."
            )
        if not self._protects():
            return before, content, update
        schema = self._client._schema
        update = schema.without_counts(before, update)
        if budget is not None:
            if (local_dp := self._options.local_dp) is not None:
                budget.charge_local_dp()
                update = schema.floored(local_dp.apply(before, update))
            if self._details is not None:
                self._details.epsilon = budget.epsilon()
        if (norm := self._node.config.get(differential_privacy.KEY_CLIPPING_NORM)) is not None:
            update, clipped = clip(before, update, norm)
            metrics = messages.metric_record(content)
            metrics.setdefault(differential_privacy.KEY_NORM_BIT, int(clipped))
        return before, content, update

    def _through_mods(self, message: Message) -> Message:
        return make_ffn(self._ask_client, list(self._options.mods))(message, self._context)

    def _ask_client(self, message: Message, _: Context) -> Message:
        client, kind = self._client, message.metadata.message_type
        config = messages.read_config(message.content)
        self._details = client._new_details()
        if kind == MessageTypeLegacy.GET_PARAMETERS:
            parameters = client.to_client().get_parameters(GetParametersIns(config))
            content = recorddict_compat.getparametersres_to_recorddict(parameters, keep_input=False)
        elif kind == MessageTypeLegacy.GET_PROPERTIES:
            properties = client.to_client().get_properties(GetPropertiesIns(config))
            content = recorddict_compat.getpropertiesres_to_recorddict(properties)
        else:
            content = self._run(message.content, config, training=kind == MessageType.TRAIN)
        return Message(content, reply_to=message)

    def _run(self, request: RecordDict, config: dict[str, Any], *, training: bool) -> RecordDict:
        client, tensors = self._client, self._request(request)
        ordered = client._schema.ordered(tensors)
        # A subclass may write to the arrays that it gets and returns. This class never does.
        is_subclass = type(client) is not ExecuTorchClient or "fit" in vars(client)
        parameters = [array.copy() if is_subclass else array for array in ordered.values()]
        update = None
        if (
            self._options.record_dp is not None
            and current_protection() is not self._node.protection
        ):
            raise ConfigError("Under record_dp a mod must call the client in its own thread.")
        if training:
            arrays, count, metrics = (client.fit if is_subclass else client._fit)(
                parameters, config
            )
            if self._hides_figures():
                metrics = {key: value for key, value in metrics.items() if key in _NOT_METRICS}
            uploads = self._upload_zeros()
            trained = dict(zip([*ordered, *uploads], arrays, strict=True))
            update = {name: trained[name] for name in [*tensors, *uploads]}
        else:
            if is_subclass:  # It may score in its own way.
                self._node.protection.check("evaluate", client._device, None)
            loss, count, metrics = client.evaluate(parameters, config)
            metrics = {messages.EVAL_LOSS: loss, **metrics}
        others: Any = {field: metrics[key] for key, field in _NOT_METRICS.items() if key in metrics}
        self._details = replace(client._details, **others)
        names = self._options.metric_names
        renamed = {names.get(key, key): value for key, value in metrics.items()}
        if not messages.is_legacy(request):
            renamed = {key: value for key, value in renamed.items() if key not in _NOT_METRICS}
        elif not training:
            renamed[messages.EVAL_LOSS] = loss
        pack = to_record if self._options.mods else to_local_record
        return messages.make_reply(request, update, count, renamed, pack)

    def _request(self, content: RecordDict) -> Tensors:
        """A request's arrays under the program's names, in the order sent."""
        client, tensors = self._client, messages.read_arrays(content)
        programs.require_same(client._program.digest, messages.read_config(content))
        if messages.is_legacy(content):
            return client._schema.named(list(tensors.values()))
        return tensors

    def _upload_zeros(self) -> Tensors:
        spec = AlgorithmSpec.read(self._node.config)
        return {} if spec is None else spec.zeros()
