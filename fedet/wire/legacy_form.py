"""Any request in the legacy form that SecAgg+ carries, and back.

Flower's protocol knows only `FitIns` and `FitRes`. A request therefore travels as one, with a
description of itself in the config, from which fedet's client rebuilds the strategy's message.
"""

from typing import Any

from flwr.app import Array, ArrayRecord, MetricRecord, RecordDict
from flwr.common import Code, FitIns, FitRes, Parameters, Status
from google.protobuf.message import DecodeError

from fedet.errors import StateError
from fedet.wire import messages
from fedet.wire.flower import RecordDictProto, recorddict_compat, secaggplus_constants, serde

_KEY = "fedet-request"
_FITINS = ("fitins.parameters", "fitins.config")


def to_fitins(request: RecordDict) -> FitIns:
    """The model and the config of `request`. Its `other_arrays` must be sent beside them."""
    key, config = messages.array_key(request), messages.read_config(request)
    model = messages.array_record(request)
    if not messages.is_legacy(request):
        outline = {k: r for k, r in request.items() if not isinstance(r, ArrayRecord)}
        names = ArrayRecord(
            {name: Array(a.dtype, a.shape, a.stype, b"") for name, a in model.items()}
        )
        proto = serde.recorddict_to_proto(RecordDict({key: names, **outline}))
        config[_KEY] = proto.SerializeToString()
    return FitIns(recorddict_compat.arrayrecord_to_parameters(model, keep_input=True), config)


def other_arrays(request: RecordDict) -> dict[str, ArrayRecord]:
    key = messages.array_key(request)
    return {k: r for k, r in messages.records(request, ArrayRecord).items() if k != key}


def original_request(step: RecordDict) -> RecordDict:
    """The content that the strategy made, from the SecAgg+ step that carries it."""
    rest = {k: r for k, r in step.items() if k != secaggplus_constants.RECORD_KEY_CONFIGS}
    if (outline := messages.read_config(step).get(_KEY)) is None:
        return RecordDict(rest)
    arrays = messages.array_record(step).values()
    try:
        request = serde.recorddict_from_proto(RecordDictProto.FromString(outline))
        for empty, array in zip(messages.array_record(request).values(), arrays, strict=True):
            empty.data = array.data
    except (DecodeError, TypeError, ValueError) as error:
        raise StateError(f"The config's {_KEY} does not describe this request.") from error
    request.update({key: record for key, record in rest.items() if key not in _FITINS})
    return request


def as_fitres(reply: RecordDict) -> RecordDict:
    """A legacy reply with the count of `reply`, which keeps its other records. It has no arrays."""
    if messages.is_legacy(reply):
        return reply
    metrics = messages.read_metrics(reply)
    count = metrics.pop(messages.COUNT, 0)
    scalars = {key: value for key, value in metrics.items() if not isinstance(value, list)}
    fit = FitRes(Status(Code.OK, "Success"), Parameters([], ""), count, scalars)
    content = recorddict_compat.fitres_to_recorddict(fit, keep_input=False)
    content.update({k: r for k, r in reply.items() if not isinstance(r, ArrayRecord)})
    return content


def original_reply(request: RecordDict, step: RecordDict) -> RecordDict:
    """The reply to `request`, less its arrays, from the SecAgg+ step that carries it."""
    others: dict[str, Any] = messages.other_records(step)
    if messages.is_legacy(request):
        return step
    metrics = messages.read_metrics(step)
    own = [r for r in others.values() if isinstance(r, MetricRecord) and messages.COUNT in r]
    if not own:  # The client answered the legacy form as it came.
        count = metrics.pop(messages.COUNT)
        return RecordDict({**messages.make_reply(request, None, count, metrics), **others})
    own[0][messages.COUNT] = metrics[messages.COUNT]  # It is the one that weighs the masked sum.
    return RecordDict(others)
