"""Requests and replies as the messages of both of Flower's APIs.

A legacy message holds its arrays by position, in records with fixed names such as
`fitins.parameters`. A Message-API one holds them by name, in records that its author names.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from flwr.app import (
    Array,
    ArrayRecord,
    ConfigRecord,
    Error,
    Message,
    MessageType,
    MetricRecord,
    RecordDict,
)
from flwr.common import Code, EvaluateRes, FitIns, FitRes, Parameters, Status
from pydantic import ValidationError

from fedet.aliases import Stage, Tensors
from fedet.errors import FedetError, StateError
from fedet.wire.arrays import buffers, from_record, make_array, to_record
from fedet.wire.codes import CODES
from fedet.wire.flower import (
    content_of,
    record_of,
    recorddict_compat,
    secaggplus_constants,
    serde,
)
from fedet.wire.protocol import COUNT, EVAL_LOSS, Details, Reply, Request, Terms

DETAILS = "fedet"
RECEIVED = "fedet-algorithm.v1"
SECAGG = secaggplus_constants.RECORD_KEY_CONFIGS
GIVE_MODEL = "query.fedet"
"""The type of the message that gives a device a model to serve."""

Pack = Callable[[Tensors], ArrayRecord]

_LEGACY_RECORDS = (
    "fitins.parameters",
    "evaluateins.parameters",
    "fitres.parameters",
    "evaluateres.loss",
)
_MODEL_RECORDS = ("arrays", *_LEGACY_RECORDS)
_OK = Status(Code.OK, "Success")
_MOST_SIZES = 1024
_sizes: dict[tuple[Any, ...], int] = {}
_Record = TypeVar("_Record", ArrayRecord, ConfigRecord, MetricRecord)


def read_request(content: RecordDict, stage: Stage) -> Request:
    config = read_config(content)
    return Request(
        stage=stage,
        arrays=from_record(array_record(content)),
        config=config,
        terms=Terms.read(config),
        received=received_in(content),
        by_position=is_legacy(content),
        content=content,
    )


def received_in(request: RecordDict) -> Tensors:
    """The tensors that the server half of an algorithm sent."""
    record = request.get(RECEIVED)
    return from_record(record) if isinstance(record, ArrayRecord) else {}


def with_config(content: RecordDict, config: Mapping[str, Any]) -> RecordDict:
    """A request with the same records as `content`, but for its config."""
    key = next(iter(_config_keys(content)), "config")
    return content_of({**content, key: ConfigRecord(dict(config))})


def as_legacy(request: Request) -> Request:
    """A request to train, in the legacy API."""
    if is_legacy(request.content):
        return request
    model = recorddict_compat.arrayrecord_to_parameters(array_record(request.content), True)
    ins = FitIns(model, read_config(request.content))
    return dataclasses.replace(request, content=recorddict_compat.fitins_to_recorddict(ins, True))


def write_reply(reply: Reply, request: Request, pack: Pack = to_record) -> RecordDict:
    """The content that answers `request` in its own API."""
    if not is_legacy(request.content):
        metrics = {
            key: int(value) if isinstance(value, bool) else value
            for key, value in reply.metrics.items()
            if not isinstance(value, str | bytes)
        }
        own: dict[str, Any] = {"metrics": MetricRecord({**metrics, COUNT: reply.count})}
        if reply.arrays:
            own[array_key(request.content)] = pack(reply.arrays)
        if reply.details is not None:
            own[DETAILS] = _details_record(reply.details)
        return content_of(reply.records | own)
    result = legacy_result(reply, request.stage)
    if isinstance(result, FitRes):
        content = content_of(recorddict_compat.fitres_to_recorddict(result, keep_input=False))
        write_arrays(content, reply.arrays, pack)
    else:
        content = recorddict_compat.evaluateres_to_recorddict(result)
    content.update(reply.records)
    if reply.details is not None:
        write_details(content, reply.details)
    return content


def legacy_result(reply: Reply, stage: Stage) -> FitRes | EvaluateRes:
    """`reply` as a legacy strategy gets it, with no arrays."""
    metrics = reply.legacy_metrics()
    if stage == "train":
        return FitRes(_OK, Parameters([], ""), reply.count, metrics)
    return EvaluateRes(_OK, metrics.pop(EVAL_LOSS, 0.0), reply.count, metrics)


def read_reply(content: RecordDict, details: Details | None) -> Reply:
    """A reply without its arrays, which only their request can name. Nothing is screened yet."""
    if is_legacy(content):
        main = {key for key in content if key.startswith(("fitres.", "evaluateres."))}
        metrics = _legacy_metrics(content)
    else:
        main = {key := _metric_key(content)}
        main.update([array_key(content)] if records(content, ArrayRecord) else [])
        metrics = dict(content[key].items())
    main.update((DETAILS, SECAGG))
    return Reply(
        count=metrics.pop(COUNT, None),
        metrics=metrics,
        details=details,
        records={key: record for key, record in content.items() if key not in main},
    )


def write_details(content: RecordDict, details: Details) -> None:
    content[DETAILS] = _details_record(details)


def read_details(content: RecordDict) -> Details | None:
    """None for a client that is not fedet's."""
    if (record := content.get(DETAILS)) is None:
        return None
    try:
        return Details.model_validate(dict(record.items()))
    except ValidationError as error:
        field = error.errors()[0]["loc"][0]
        raise FedetError(
            f"The reply's record {DETAILS!r} has a {field} that this fedet cannot read. Upgrade "
            "fedet on the server.",
            code="old-server",
        ) from None


def is_from_fedet(reply: Message) -> bool:
    """Whether a reply has fedet's mark, so that its node reads packed requests."""
    if reply.has_error():
        return reply.error.code == CODES["no-program"].number
    return DETAILS in reply.content


def error_reply(request: Message, reason: str, code: str = "lost") -> Message:
    number = CODES.get(code, CODES["failed"]).number
    return Message(Error(number, reason), reply_to=request)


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
    return content[array_key(content)]  # type: ignore[return-value]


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


def read_config(content: RecordDict) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for key in _config_keys(content):
        config.update(content[key].items())
    return config


def readdressed(request: Message, content: RecordDict, ttl: float | None = None) -> Message:
    """A new message like `request`, with `content`."""
    metadata = request.metadata
    return Message(
        content, metadata.dst_node_id, metadata.message_type, ttl=ttl, group_id=metadata.group_id
    )


def size(content: RecordDict) -> int:
    """The bytes of a message's content, as Flower serialises it.

    Protobuf is slow and copies the arrays, so each outline of a record is measured once.
    """
    total = 0
    for key, record in content.items():
        outline = key, type(record), *record, *map(_outline, record.values())
        if (known := _sizes.get(outline)) is None:
            if len(_sizes) > _MOST_SIZES:
                _sizes.clear()
            known = _sizes[outline] = _measured(key, record)
        total += known
    return total


def _main_key(content: RecordDict, kind: type[_Record], usual: Sequence[str]) -> str:
    keys = [key for key in records(content, kind) if key != RECEIVED]
    main = keys if len(keys) == 1 else [key for key in keys if key in usual]
    if len(main) != 1:
        raise StateError(
            f"The message must hold one {kind.__name__}, or several of which one is called "
            f"{usual[0]!r}, but it holds {keys}.",
            code="arrays",
        )
    return main[0]


def _metric_key(content: RecordDict) -> str:
    """The name of the `MetricRecord` that holds a Message reply's count."""
    counted = [key for key, record in records(content, MetricRecord).items() if COUNT in record]
    if len(counted) == 1:
        return counted[0]
    return _main_key(content, MetricRecord, ["metrics"])


def _legacy_metrics(content: RecordDict) -> dict[str, Any]:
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
        # A status has no room for a code, so fedet's clients put theirs among the metrics.
        code = str(result.metrics.get(DETAILS, "failed"))
        raise FedetError(result.status.message or result.status.code.name, code=code)
    return {**result.metrics, **loss, COUNT: result.num_examples}


def _details_record(details: Details) -> ConfigRecord:
    fields = details.model_dump(by_alias=True, exclude_defaults=True, round_trip=True)
    return record_of(ConfigRecord, fields)


def _outline(value: Any) -> Any:
    """All of a value that its size depends on."""
    if type(value) in (int, str, bool):
        return value
    if isinstance(value, float | bytes):
        return float if isinstance(value, float) else (bytes, len(value))
    if isinstance(value, list):
        return list, *map(_outline, value)
    if isinstance(value, Array):
        return value.dtype, tuple(value.shape), value.stype, sum(map(len, buffers(value)))
    return repr(value)


def _measured(key: str, record: Any) -> int:
    if isinstance(record, ArrayRecord):  # So that a local array does not keep its bytes.
        forms = {name: _outline(array) for name, array in record.items()}
        record = ArrayRecord({n: make_array(*f[:3], bytes(f[3])) for n, f in forms.items()})  # type: ignore[call-arg]
    try:
        return int(serde.recorddict_to_proto(content_of({key: record})).ByteSize())
    except (TypeError, ValueError) as error:
        raise StateError(f"Flower cannot send the record {key!r:.80}: {error}") from error


def _config_keys(content: RecordDict) -> list[str]:
    return [key for key in records(content, ConfigRecord) if key != SECAGG]
