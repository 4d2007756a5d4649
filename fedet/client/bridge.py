"""Answers one message of either API from an `ExecuTorchClient`."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flwr.app import Context, Message, MessageType, RecordDict
from flwr.common import GetParametersIns, GetPropertiesIns

from fedet.aliases import Tensors
from fedet.client.client import ExecuTorchClient
from fedet.client.store import residual_key
from fedet.privacy.dp import LocalDP, clip
from fedet.privacy.masking import Handler
from fedet.wire import messages
from fedet.wire.arrays import checked_update
from fedet.wire.compression import Compression
from fedet.wire.config import COMPRESSION_KEY, PROGRAM_KEY
from fedet.wire.flower import MessageTypeLegacy, differential_privacy, recorddict_compat

# Message strategies fail unless all clients report the same metrics, and Flower's PyTorch
# clients do not report these.
_NOT_METRICS = ("steps", "skipped", "stopped_early")


class Bridge:
    """The handler, and the mods that need the client's layout or store.

    Attributes:
        details: What the reply says beside its metrics, once `answer` has run.
    """

    def __init__(
        self, client: Callable[[], ExecuTorchClient], metric_names: Mapping[str, str]
    ) -> None:
        self._client = client
        self._metric_names = metric_names
        self.details: dict[str, Any] = {}

    def answer(self, message: Message, _: Context) -> Message:
        client, kind = self._client(), message.metadata.message_type
        self.details[PROGRAM_KEY] = client._program.digest
        if client._layout.personal:
            self.details[messages.PERSONAL] = sorted(client._layout.personal)
        config = messages.read_config(message.content)
        if kind == MessageTypeLegacy.GET_PARAMETERS:
            parameters = client.to_client().get_parameters(GetParametersIns(config))
            content = recorddict_compat.getparametersres_to_recorddict(parameters, keep_input=False)
        elif kind == MessageTypeLegacy.GET_PROPERTIES:
            properties = client.to_client().get_properties(GetPropertiesIns(config))
            content = recorddict_compat.getpropertiesres_to_recorddict(properties)
        else:
            content = self._run(message.content, config, training=kind == MessageType.TRAIN)
        return Message(content, reply_to=message)

    def protect(
        self, message: Message, context: Context, call_next: Handler, *, local_dp: LocalDP | None
    ) -> Message:
        """Clip the update if the server's DP wrapper counts on that, and apply local DP."""
        norm = messages.read_config(message.content).get(differential_privacy.KEY_CLIPPING_NORM)
        if norm is None and local_dp is None:
            return call_next(message, context)
        before = self._request(message.content)
        reply = call_next(message, context)
        if reply.has_error():
            return reply
        layout = self._client()._layout
        after = layout.without_counts(before, self._update(before, reply))
        if local_dp is not None:
            after = layout.floored(local_dp.apply(before, after))
        if norm is not None:
            after, clipped = clip(before, after, norm)
            metrics = messages.metric_record(reply.content)
            metrics.setdefault(differential_privacy.KEY_NORM_BIT, int(clipped))
        messages.write_arrays(
            reply.content, {k: v.reshape(before[k].shape) for k, v in after.items()}
        )
        return reply

    def blank(self, message: Message, context: Context, call_next: Handler) -> Message:
        """Send 0 for the entries that would outgrow SecAgg+'s range, and that need no sum.

        Those are the counters. fedet's server also puts back the frozen and tied entries.
        """
        layout, before = self._client()._layout, self._request(message.content)
        blanks = set(layout.counters)
        if PROGRAM_KEY in messages.read_config(message.content):
            blanks = before.keys() - set(layout.floats)
        reply = call_next(message, context)
        if reply.has_content() and not blanks.isdisjoint(before):
            after = self._update(before, reply)
            after |= {name: np.zeros_like(after[name]) for name in after if name in blanks}
            messages.write_arrays(reply.content, after)
        return reply

    def compress(self, message: Message, context: Context, call_next: Handler) -> Message:
        """Shrink the update if the server says that it can decode it."""
        config = messages.read_config(message.content)
        if (spec := config.get(COMPRESSION_KEY)) is None:
            return call_next(message, context)
        compression, before = Compression.parse(spec), self._request(message.content)
        reply = call_next(message, context)
        if reply.has_error():
            return reply
        client = self._client()
        key = residual_key(client._program.digest)
        # What a device still has in a first round belongs to another run's model.
        carries_over = compression.fraction < 1 and config.get("server-round") != 1
        record, residual = compression.encode(
            before,
            self._update(before, reply),
            lossy=client._layout.trainable,
            residual=(client._store.get(key) if carries_over else None) or {},
        )
        if residual:
            client._store[key] = residual
        reply.content[messages.array_key(reply.content)] = record
        return reply

    def _run(self, request: RecordDict, config: dict[str, Any], *, training: bool) -> RecordDict:
        client = self._client()
        tensors = self._request(request)
        ordered = client._layout.ordered(tensors)
        parameters = [array.copy() for array in ordered.values()]
        update = None
        if training:
            arrays, count, metrics = client.fit(parameters, config)
            if client._stop_reason is not None:
                self.details[messages.STOP_REASON] = client._stop_reason
            trained = dict(zip(ordered, arrays, strict=True))
            update = {name: trained[name] for name in tensors}
        else:
            loss, count, metrics = client.evaluate(parameters, config)
            metrics = {messages.EVAL_LOSS: loss, **metrics}
        self.details |= {key: metrics[key] for key in _NOT_METRICS if key in metrics}
        renamed = {self._metric_names.get(key, key): value for key, value in metrics.items()}
        if not messages.is_legacy(request):
            renamed = {key: value for key, value in renamed.items() if key not in _NOT_METRICS}
        elif not training:
            renamed[messages.EVAL_LOSS] = loss
        return messages.make_reply(request, update, count, renamed)

    def _request(self, content: RecordDict) -> Tensors:
        """A request's arrays under the program's names, in the order sent."""
        client, tensors = self._client(), messages.read_arrays(content)
        client._check_program(messages.read_config(content))
        if messages.is_legacy(content):
            return client._layout.named(list(tensors.values()))
        return tensors

    @staticmethod
    def _update(before: Tensors, reply: Message) -> Tensors:
        return checked_update(before, messages.read_arrays(reply.content, list(before)))
