"""Requests and replies as the messages of both of Flower's APIs. docs/formats.md has the records.

A legacy message holds its arrays by position, in records with fixed names such as
`fitins.parameters`. A Message-API one holds them by name, in records that its author names.
"""

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Error, Message, Metadata, MetricRecord, RecordDict
from flwr.common import Code, EvaluateRes, FitRes, Parameters, Status
from pydantic import ValidationError

from fedet.aliases import Stage, Tensors
from fedet.errors import FedetError, ProgramError, StateError
from fedet.wire.arrays import NUMPY, content_of, copied, from_record, record_of, to_record
from fedet.wire.codes import CODES, Refusal, code_of
from fedet.wire.flower import recorddict_compat, secaggplus_constants
from fedet.wire.npy import to_npy
from fedet.wire.protocol import (
    COUNT,
    DELTA,
    EVAL_LOSS,
    Details,
    Encoded,
    Envelope,
    Reply,
    Request,
    Terms,
)

DETAILS = "fedet"
SECAGG = secaggplus_constants.RECORD_KEY_CONFIGS
RECEIVED, PROGRAM = "fedet-algorithm.v1", "fedet-program.v1"
# The fields of a request that each travel as an `ArrayRecord` of fedet's own.
_ATTACHED = {"received": RECEIVED, "program": PROGRAM, "piece": "fedet-base.v1"}
_OURS = tuple(key.removesuffix("v1") for key in _ATTACHED.values())
_LEGACY = ("fitins.parameters", "evaluateins.parameters", "fitres.parameters", "evaluateres.loss")
_OK = Status(Code.OK, "Success")
_Record = TypeVar("_Record", ArrayRecord, ConfigRecord, MetricRecord)
_numbers = itertools.count(1)


def read_head(message: Message) -> Request:
    """All of a request but for its model and its envelope, which a mod may have to decode."""
    content, kind = message.content, message.metadata.message_type
    if newer := [key for key in content if key.startswith(_OURS) and not key.endswith(".v1")]:
        raise ProgramError(
            f"This fedet cannot read the record {newer[0]!r:.40}. Upgrade fedet on the device.",
            code="old-device",
        )
    config, terms = Terms.split(read_config(content))
    arrays, step = records(content, ArrayRecord), content.get(SECAGG)
    attached: Any = {name: from_record(arrays[k]) for name, k in _ATTACHED.items() if k in arrays}
    return Request(
        stage="train" if kind == "train" else "evaluate",
        kind=kind,
        config=config,
        terms=terms,
        secagg=None if step is None else dict(step.items()),
        **attached,
    )


def read_request(message: Message, head: Request | None = None) -> Request:
    content, head = without_attached(message.content), head or read_head(message)
    arrays, config = array_key(content), next(iter(_config_keys(content)), "config")
    others = {key: record for key, record in content.items() if key not in (arrays, config, SECAGG)}
    is_old, metadata = is_legacy(content), message.metadata
    return replace(
        head,
        arrays=read_arrays(content),
        by_position=is_old,
        envelope=Envelope(is_old, arrays, config, others, metadata.group_id, metadata),
    )


def without_attached(content: RecordDict) -> RecordDict:
    """What the strategy sent."""
    return content_of({key: each for key, each in content.items() if not key.startswith(_OURS)})


def write_request(request: Request) -> RecordDict:
    envelope, config = request.envelope, {**request.config, **request.terms.as_config()}
    content = {key: copied(record) for key, record in envelope.records.items()}
    if request.arrays:
        arrays: Mapping[str, Any] = request.arrays
        if envelope.is_legacy:
            arrays = _numbered({n: Encoded("", (), NUMPY, to_npy(a)) for n, a in arrays.items()})
        content[envelope.array_key] = to_record(arrays)
    for key, values in ((envelope.config_key, config), (SECAGG, request.secagg)):
        if values:
            content[key] = copied(record_of(ConfigRecord, dict(values)))
    for name, key in _ATTACHED.items():
        if tensors := getattr(request, name):
            content[key] = to_record(tensors)
    return content_of(content)


def as_message(request: Request, node: int) -> Message:
    """`request` as `node` receives it. Unless it came in a message, its metadata are made up."""
    if (metadata := request.envelope.metadata) is None:
        number, group = str(next(_numbers)), request.envelope.group
        metadata = Metadata(1, number, 1, node, "", group, time.time(), 43200, request.kind)
    return Message(metadata=metadata, content=write_request(request))  # type: ignore[call-overload]


def write_answer(answer: Reply | Refusal, request: Request, to: Message) -> Message:
    if isinstance(answer, Refusal):
        return error_reply(to, *answer)
    return Message(write_reply(answer, request), reply_to=to)


def error_reply(request: Message, reason: str, code: str = "lost") -> Message:
    return Message(Error(CODES[code].number, reason), reply_to=request)


def write_reply(reply: Reply, request: Request) -> RecordDict:
    """The content that answers `request` in its own API."""
    content = dict(reply.records)
    if reply.count is not None or reply.metrics:
        content |= _result_records(reply, request)
    if reply.details is not None:
        fields = reply.details.model_dump(by_alias=True, exclude_defaults=True, round_trip=True)
        content[DETAILS] = record_of(ConfigRecord, fields)
    if reply.secagg is not None:
        content[SECAGG] = record_of(ConfigRecord, dict(reply.secagg))
    return content_of(content)


def legacy_result(reply: Reply, stage: Stage) -> FitRes | EvaluateRes:
    """`reply` as a legacy strategy gets it, with no arrays."""
    metrics = reply.legacy_metrics()
    if stage == "train":
        return FitRes(_OK, Parameters([], ""), reply.count, metrics)
    return EvaluateRes(_OK, metrics.pop(EVAL_LOSS, 0.0), reply.count, metrics)


def read_reply(message: Message, request: Request) -> Reply:
    """Nothing is screened yet. A message that is an error, or cannot be read, raises."""
    content = require_content(message)
    reply, main = Reply(details=read_details(content)), {DETAILS, SECAGG}
    if isinstance(step := content.get(SECAGG), ConfigRecord):
        reply.secagg = dict(step.items())
    if is_legacy(content):
        main |= {key for key in content if key.startswith(("fitres.", "evaluateres."))}
        reply.metrics = _legacy_metrics(content)
    elif records(content, MetricRecord):
        main |= {key := _metric_key(content), array_key(content)}
        reply.metrics = dict(content[key].items())
    if reply.metrics and is_legacy(content) != request.envelope.is_legacy:
        raise FedetError("The reply is in the other of Flower's two APIs than the request.")
    if reply.metrics and request.stage == "train" and reply.secagg is None:
        reply.arrays = read_arrays(content, list(request.before))
    reply.count = reply.metrics.pop(COUNT, None)
    reply.records = {key: copied(record) for key, record in content.items() if key not in main}
    return reply


def require_content(reply: Message) -> RecordDict:
    if reply.has_error():
        code = code_of(reply.error.code)
        raise FedetError(reply.error.reason or CODES[code].words, code=code)
    return reply.content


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


def records(content: RecordDict, kind: type[_Record]) -> dict[str, _Record]:
    """As `content.array_records` and its like, which take ten times as long."""
    items: Any = content.items()  # Flower's records are abstract, which slows `isinstance`.
    return {key: record for key, record in items if kind in type(record).__mro__}


def is_legacy(content: RecordDict) -> bool:
    return not content.keys().isdisjoint(_LEGACY)


def array_key(content: RecordDict) -> str:
    """The name of the `ArrayRecord` that holds the model, or would."""
    keys = [key for key in records(content, ArrayRecord) if not key.startswith(_OURS)]
    return _main_key(keys or ["arrays"], ArrayRecord, ("arrays", *_LEGACY))


def read_arrays(content: RecordDict, names: Sequence[str] | None = None) -> Tensors:
    """A message's arrays. Those of a legacy message are called `names`, or "0", "1" and so on."""
    record = content.get(array_key(content))
    tensors = from_record(record) if isinstance(record, ArrayRecord) else {}
    if names is None or not is_legacy(content) or DELTA in tensors:
        return tensors
    if len(tensors) != len(names):
        raise StateError(f"The message holds {len(tensors)} arrays, not {len(names)}.")
    return dict(zip(names, tensors.values(), strict=True))


def write_arrays(content: RecordDict, tensors: Mapping[str, np.ndarray]) -> None:
    """Replace a message's arrays."""
    content[array_key(content)] = to_record(_numbered(tensors) if is_legacy(content) else tensors)


def read_config(content: RecordDict) -> dict[str, Any]:
    return {name: value for key in _config_keys(content) for name, value in content[key].items()}


def _result_records(reply: Reply, request: Request) -> dict[str, Any]:
    if not request.envelope.is_legacy:
        given = reply.metrics | ({} if reply.count is None else {COUNT: reply.count})
        numbers = {key: v for key, v in given.items() if not isinstance(v, str | bytes)}
        metrics = MetricRecord({k: int(v) if type(v) is bool else v for k, v in numbers.items()})
        arrays = {request.envelope.array_key: to_record(reply.arrays)} if reply.arrays else {}
        return {"metrics": metrics, **arrays}
    result = legacy_result(reply, request.stage)
    if isinstance(result, EvaluateRes):
        return dict(recorddict_compat.evaluateres_to_recorddict(result))
    content = recorddict_compat.fitres_to_recorddict(result, keep_input=False)
    return {**content, "fitres.parameters": to_record(_numbered(reply.arrays))}


def _numbered(tensors: Mapping[str, Any]) -> Mapping[str, Any]:
    return tensors if DELTA in tensors else {str(n): a for n, a in enumerate(tensors.values())}


def _main_key(keys: list[str], kind: type, usual: Sequence[str]) -> str:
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
    found = records(content, MetricRecord)
    counted = [key for key, record in found.items() if COUNT in record]
    return _main_key(counted if len(counted) == 1 else list(found), MetricRecord, ["metrics"])


def _legacy_metrics(content: RecordDict) -> dict[str, Any]:
    result: FitRes | EvaluateRes
    try:
        if "fitres.parameters" in content:
            # Flower leaves what it reads in a cycle of references, so it must not see the arrays.
            bare = content_of({**content, "fitres.parameters": ArrayRecord()})
            result, loss = recorddict_compat.recorddict_to_fitres(bare, keep_input=True), {}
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


def _config_keys(content: RecordDict) -> list[str]:
    return [key for key in records(content, ConfigRecord) if key != SECAGG]
