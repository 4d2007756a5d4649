"""One way to read and write the messages of both of Flower's APIs.

A legacy message holds its arrays by position, in records with fixed names such as
`fitins.parameters`. A Message-API one holds them by name, in records that its author names.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from flwr.app import (
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.common import Code, EvaluateRes, FitRes, Parameters, Status

from fedet.aliases import Tensors
from fedet.errors import FedetError, StateError
from fedet.wire.arrays import Shape, from_record, to_record
from fedet.wire.flower import (
    ErrorCode,
    RecordDictProto,
    filled,
    recorddict_compat,
    secaggplus_constants,
    serde,
)

COUNT = "num-examples"
TRAIN_LOSS = "train_loss"
EVAL_LOSS = "eval_loss"

Pack = Callable[[Tensors], ArrayRecord]

_LEGACY_RECORDS = (
    "fitins.parameters",
    "evaluateins.parameters",
    "fitres.parameters",
    "evaluateres.loss",
)
_MODEL_RECORDS = ("arrays", *_LEGACY_RECORDS)
_OK = Status(Code.OK, "Success")
_Record = TypeVar("_Record", ArrayRecord, ConfigRecord, MetricRecord)


def records(content: RecordDict, kind: type[_Record]) -> dict[str, _Record]:
    """As `content.array_records` and its like, which take ten times as long."""
    items: Any = content.items()  # Flower's records are abstract, which slows `isinstance`.
    return {key: record for key, record in items if kind in type(record).__mro__}


def is_legacy(content: RecordDict) -> bool:
    return not content.keys().isdisjoint(_LEGACY_RECORDS)


def asks_to_train(request: Message) -> bool:
    """Under SecAgg+ only the third request of a round does, which brings the model."""
    is_train = request.metadata.message_type == MessageType.TRAIN
    return is_train and bool(request.content.array_records)


def array_key(content: RecordDict) -> str:
    """The name of the `ArrayRecord` that holds the model."""
    return _main_key(content, ArrayRecord, _MODEL_RECORDS)


def array_record(content: RecordDict) -> ArrayRecord:
    return records(content, ArrayRecord)[array_key(content)]


def read_arrays(content: RecordDict, names: Sequence[str] | None = None) -> Tensors:
    """A message's arrays. Those of a legacy message are called `names`, or "0", "1" and so on."""
    tensors = from_record(array_record(content))
    if names is None or not is_legacy(content):
        return tensors
    if len(tensors) != len(names):
        raise StateError(f"The message holds {len(tensors)} arrays, not {len(names)}.")
    return dict(zip(names, tensors.values(), strict=True))


def write_arrays(content: RecordDict, tensors: Tensors, pack: Pack = to_record) -> None:
    """Replace a message's arrays."""
    if is_legacy(content):
        tensors = {str(index): array for index, array in enumerate(tensors.values())}
    content[array_key(content)] = pack(tensors)


def other_records(reply: RecordDict) -> dict[str, Any]:
    """What a reply holds beside the model, its metrics, and the steps of SecAgg+."""
    if is_legacy(reply):
        main = {key for key in reply if key.startswith(("fitres.", "evaluateres."))}
    else:
        main = {metric_key(reply), *([array_key(reply)] if records(reply, ArrayRecord) else [])}
    main.add(secaggplus_constants.RECORD_KEY_CONFIGS)
    return {key: record for key, record in reply.items() if key not in main}


def read_config(content: RecordDict) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key in _config_keys(content):
        config.update(content[key].items())
    return config


def write_config(content: RecordDict, config: Mapping[str, Any]) -> None:
    content[next(iter(_config_keys(content)), "config")] = ConfigRecord(dict(config))


def make_reply(
    request: RecordDict,
    tensors: Tensors | None,
    count: int,
    metrics: Mapping[str, Any],
    pack: Pack = to_record,
) -> RecordDict:
    """The content that answers `request` in its own API. A score has no `tensors`."""
    if not is_legacy(request):
        numeric = {
            key: int(value) if isinstance(value, bool) else value
            for key, value in metrics.items()
            if not isinstance(value, str | bytes)
        }
        arrays = {} if tensors is None else {array_key(request): pack(tensors)}
        return filled(RecordDict(), {"metrics": MetricRecord({**numeric, COUNT: count}), **arrays})
    if tensors is None:
        others = {key: value for key, value in metrics.items() if key != EVAL_LOSS}
        score = EvaluateRes(_OK, metrics[EVAL_LOSS], count, others)
        return recorddict_compat.evaluateres_to_recorddict(score)
    fit = FitRes(_OK, Parameters([], ""), count, dict(metrics))
    content = recorddict_compat.fitres_to_recorddict(fit, keep_input=False)
    write_arrays(content, tensors, pack)
    return content


def read_metrics(content: RecordDict) -> dict[str, Any]:
    """A reply's metrics, with its count under `COUNT` and a legacy loss under `EVAL_LOSS`."""
    if not is_legacy(content):
        return dict(metric_record(content).items())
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
    return records(content, MetricRecord)[metric_key(content)]


def metric_key(content: RecordDict) -> str:
    """The name of the `MetricRecord` that holds a Message reply's count."""
    counted = [key for key, record in records(content, MetricRecord).items() if COUNT in record]
    return _main_key(content, MetricRecord, counted if len(counted) == 1 else ["metrics"])


def write_count(content: RecordDict, count: int) -> None:
    """Replace the number of examples that a training reply reports."""
    if is_legacy(content):
        content["fitres.num_examples"] = MetricRecord({"num_examples": count})
    else:
        metric_record(content)[COUNT] = count


def readdressed(request: Message, content: RecordDict, ttl: float | None = None) -> Message:
    """A new message like `request`, with `content`."""
    metadata = request.metadata
    return Message(
        content, metadata.dst_node_id, metadata.message_type, ttl=ttl, group_id=metadata.group_id
    )


def error_reply(request: Message, reason: str) -> Message:
    return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, reason), reply_to=request)


def size(content: RecordDict) -> int:
    """The bytes of a message's serialised content, counted without copying its arrays."""
    total = 0
    for key, record in content.items():
        length = _field_size(_record_size(record)) + (_field_size(len(key.encode())) if key else 0)
        total += _field_size(length)
    return total


def without_arrays(content: RecordDict) -> RecordDictProto:
    """The protobuf of `content`, in which each `ArrayRecord` is empty."""
    proto = RecordDictProto()
    for key, record in content.items():
        item = proto.items.add(key=key)
        if isinstance(record, ArrayRecord):
            item.array_record.SetInParent()
        elif isinstance(record, MetricRecord):
            item.metric_record.CopyFrom(serde.metric_record_to_proto(record))
        else:
            item.config_record.CopyFrom(serde.config_record_to_proto(record))
    return proto


def _main_key(content: RecordDict, kind: type[_Record], usual: Sequence[str]) -> str:
    keys = list(records(content, kind))
    main = keys if len(keys) == 1 else [key for key in keys if key in usual]
    if len(main) != 1:
        raise StateError(
            f"The message must hold one {kind.__name__}, or several of which one is called "
            f"{usual[0]!r}, but it holds {keys}."
        )
    return main[0]


def _record_size(record: Any) -> int:
    if isinstance(record, ArrayRecord):
        return sum(
            _entry_size(name, array.dtype, tuple(array.shape), array.stype, len(array.data))
            for name, array in record.items()
        )
    is_metric, total = isinstance(record, MetricRecord), 0
    for name, value in record.items():
        is_small = type(value) in (bool, int, float) or (type(value) is str and len(value) < 100)
        measure = _small_value_size if is_small else _value_size
        total += measure(is_metric, name, 1.0 if type(value) is float else value)
    return total


def _value_size(is_metric: bool, name: str, value: Any) -> int:
    """What a value adds to its record's protobuf. All floats add the same."""
    if is_metric:
        return int(serde.metric_record_to_proto(filled(MetricRecord(), {name: value})).ByteSize())
    return int(serde.config_record_to_proto(filled(ConfigRecord(), {name: value})).ByteSize())


_small_value_size = functools.lru_cache(maxsize=1024, typed=True)(_value_size)


@functools.lru_cache(maxsize=1024)
def _entry_size(name: str, dtype: str, shape: Shape, stype: str, size: int) -> int:
    """What an array adds to its record's protobuf, in which an empty field takes no room."""
    lengths = len(dtype.encode()), sum(map(_number_size, shape)), len(stype.encode()), size
    value = _field_size(sum(map(_field_size, filter(None, lengths))))
    return _field_size(value + (_field_size(len(name.encode())) if name else 0))


def _field_size(length: int) -> int:
    """A protobuf field is a tag, its length, and its bytes."""
    return 1 + _number_size(length) + length


def _number_size(number: int) -> int:
    """Seven bits go in a byte, and a negative number has 64."""
    return 10 if number < 0 else (int(number).bit_length() + 6) // 7 or 1


def _config_keys(content: RecordDict) -> list[str]:
    return [
        key
        for key, record in content.items()
        if isinstance(record, ConfigRecord) and key != secaggplus_constants.RECORD_KEY_CONFIGS
    ]
