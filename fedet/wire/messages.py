"""One way to read and write the messages of both of Flower's APIs.

A legacy message holds its arrays by position, in records with fixed names such as
`fitins.parameters`. A Message-API one holds them by name, in records that its author names.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, Error, Message, MetricRecord, RecordDict
from flwr.common import Code, EvaluateRes, FitRes, Parameters, Status

from fedet.errors import FedetError, StateError
from fedet.wire.arrays import Tensors, from_record, to_record
from fedet.wire.flower import (
    ErrorCode,
    RecordDictProto,
    recorddict_compat,
    secaggplus_constants,
    serde,
)

COUNT = "num-examples"
TRAIN_LOSS = "train_loss"
EVAL_LOSS = "eval_loss"
# A reply's record for what is not a metric. Stock strategies never look at it.
DETAILS = "fedet"
STOP_REASON = "stop_reason"
PERSONAL = "personal"

_LEGACY_RECORDS = (
    "fitins.parameters",
    "evaluateins.parameters",
    "fitres.parameters",
    "evaluateres.loss",
)
_OK = Status(Code.OK, "Success")


def is_legacy(content: RecordDict) -> bool:
    return any(key in content for key in _LEGACY_RECORDS)


def array_key(content: RecordDict) -> str:
    """The name of a message's one `ArrayRecord`."""
    keys = [key for key, record in content.items() if isinstance(record, ArrayRecord)]
    if len(keys) != 1:
        raise StateError(f"The message must hold exactly one ArrayRecord, but holds {keys}.")
    return keys[0]


def read_arrays(content: RecordDict, names: Sequence[str] | None = None) -> Tensors:
    """A message's arrays. Those of a legacy message are called `names`, or "0", "1" and so on."""
    tensors = from_record(content.array_records[array_key(content)])
    if names is None or not is_legacy(content):
        return tensors
    if len(tensors) != len(names):
        raise StateError(f"The message holds {len(tensors)} arrays, not {len(names)}.")
    return dict(zip(names, tensors.values(), strict=True))


def write_arrays(content: RecordDict, tensors: Tensors) -> None:
    """Replace a message's arrays."""
    if is_legacy(content):
        tensors = {str(index): array for index, array in enumerate(tensors.values())}
    content[array_key(content)] = to_record(tensors)


def read_config(content: RecordDict) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key in _config_keys(content):
        config.update(content[key])
    return config


def write_config(content: RecordDict, config: Mapping[str, Any]) -> None:
    content[next(iter(_config_keys(content)), "config")] = ConfigRecord(dict(config))


def make_reply(
    request: RecordDict,
    tensors: Tensors | None,
    count: int,
    metrics: Mapping[str, Any],
    kind: type[Array] = Array,
) -> RecordDict:
    """The content that answers `request` in its own API. A score has no `tensors`."""
    if not is_legacy(request):
        numeric = {
            key: int(value) if isinstance(value, bool) else value
            for key, value in metrics.items()
            if not isinstance(value, str | bytes)
        }
        content = RecordDict({"metrics": MetricRecord({**numeric, COUNT: count})})
        if tensors is not None:
            content[array_key(request)] = to_record(tensors, kind)
        return content
    if tensors is None:
        others = {key: value for key, value in metrics.items() if key != EVAL_LOSS}
        score = EvaluateRes(_OK, metrics[EVAL_LOSS], count, others)
        return recorddict_compat.evaluateres_to_recorddict(score)
    fit = FitRes(_OK, Parameters([], ""), count, dict(metrics))
    content = recorddict_compat.fitres_to_recorddict(fit, keep_input=False)
    write_arrays(content, tensors)
    return content


def read_metrics(content: RecordDict) -> dict[str, Any]:
    """A reply's metrics, with its count under `COUNT` and a legacy loss under `EVAL_LOSS`."""
    if not is_legacy(content):
        records = list(content.metric_records.values())
        if len(records) != 1:
            raise FedetError(f"The reply must hold one MetricRecord, but holds {len(records)}.")
        return dict(records[0])
    result: FitRes | EvaluateRes
    try:
        if "fitres.parameters" in content:
            result, loss = recorddict_compat.recorddict_to_fitres(content, keep_input=True), {}
        else:
            result = recorddict_compat.recorddict_to_evaluateres(content)
            loss = {EVAL_LOSS: result.loss}
    except (KeyError, TypeError, ValueError) as error:
        raise FedetError(f"The reply's metrics or status are malformed: {error}") from error
    if result.status.code != Code.OK:
        raise FedetError(f"The client answered {result.status.code.name}: {result.status.message}")
    return {**result.metrics, **loss, COUNT: result.num_examples}


def metric_record(content: RecordDict) -> ConfigRecord | MetricRecord:
    """The record that holds a training reply's metrics, to be changed in place."""
    if is_legacy(content):
        return content.config_records["fitres.metrics"]
    return next(iter(content.metric_records.values()))


def write_count(content: RecordDict, count: int) -> None:
    """Replace the number of examples that a training reply reports."""
    if is_legacy(content):
        content["fitres.num_examples"] = MetricRecord({"num_examples": count})
    else:
        metric_record(content)[COUNT] = count


def error_reply(request: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=request)


def size(content: RecordDict) -> int:
    """The bytes of a message's serialised content."""
    proto = RecordDictProto()
    fill_proto(proto, content)
    return int(proto.ByteSize())


def fill_proto(proto: RecordDictProto, content: RecordDict) -> None:
    """Serialise `content` in place. Flower copies the arrays once for each level of the proto."""
    for key, record in content.items():
        if not isinstance(record, ArrayRecord):
            proto.MergeFrom(serde.recorddict_to_proto(RecordDict({key: record})))
            continue
        target = proto.items.add(key=key).array_record
        target.SetInParent()
        for name, array in record.items():
            value = target.items.add(key=name).value
            value.dtype, value.stype, value.data = array.dtype, array.stype, array.data
            value.shape.extend(array.shape)


def _config_keys(content: RecordDict) -> list[str]:
    return [
        key
        for key, record in content.items()
        if isinstance(record, ConfigRecord) and key != secaggplus_constants.RECORD_KEY_CONFIGS
    ]
