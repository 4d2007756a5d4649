"""Many records as one, between fedet's server and fedet's clients. docs/formats.md has the bytes.

Flower makes a call to the SuperLink for each record, and two for each array, on every leg of a
message's way. It also sends only arrays in chunks, so a large record of another kind, such as a
masked update, would be one request of any size.
"""

import json
from collections.abc import Iterator
from typing import Any

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict
from google.protobuf.message import DecodeError

from fedet.errors import StateError
from fedet.wire import messages
from fedet.wire.arrays import content_of, make_array
from fedet.wire.flower import RecordDictProto, serde

_PREFIX = "fedet-packed."
_RECORD = _PREFIX + "v1"
_KEY = "data"
_ALIGNMENT = 64
# A ConfigRecord takes two calls fewer than an array. That matters in a reply, because Flower
# sleeps for a second whenever the server finds one half sent.
_LARGEST_INLINE = 256 * 1024
_MALFORMED = (
    AttributeError, DecodeError, KeyError, OverflowError, RecursionError, TypeError, ValueError
)  # fmt: skip


def is_packed(content: RecordDict) -> bool:
    return any(key.startswith(_PREFIX) for key in content)


class RequestPacker:
    """Packs the arrays of requests, and only once for all the requests that share them.

    A config stays apart because it may differ between nodes, and a program because the SuperLink
    keeps one copy of it for all the requests that hold it.
    """

    def __init__(self) -> None:
        # The arrays are kept too, so that the ids in a key stay theirs.
        self._done: dict[object, tuple[RecordDict, ArrayRecord]] = {}

    def pack(self, content: RecordDict) -> RecordDict:
        records = messages.records(content, ArrayRecord)
        records.pop(messages.PROGRAM, None)
        if not records:
            return content
        identity = tuple(
            (key, tuple((name, id(array.data)) for name, array in record.items()))
            for key, record in records.items()
        )
        if identity not in self._done:
            arrays = content_of({**records})
            self._done[identity] = arrays, _as_array(_to_bytes(arrays))
        rest = {key: record for key, record in content.items() if key not in records}
        return content_of({_RECORD: self._done[identity][1], **rest})


def pack(content: RecordDict) -> RecordDict:
    """All of a message as one record."""
    data = _to_bytes(content)
    small = len(data) <= _LARGEST_INLINE
    return content_of({_RECORD: ConfigRecord({_KEY: data}) if small else _as_array(data)})


def unpack(content: RecordDict) -> RecordDict:
    """The records that were packed, and the others. The arrays' data are views, not `bytes`."""
    records: dict[str, Any] = {}
    for key, record in content.items():
        if not key.startswith(_PREFIX):
            records[key] = record
            continue
        if key != _RECORD:
            raise StateError(
                f"The message is packed as {key!r:.40}, and this fedet reads {_RECORD!r}. "
                "Upgrade fedet."
            )
        data = record.get(_KEY)
        records.update(_from_bytes(data.data if isinstance(data, Array) else data))
    return content_of(records)


def _to_bytes(content: RecordDict) -> bytes:
    records = messages.records(content, ArrayRecord)
    index = {
        key: [(name, array.dtype, array.shape, array.stype) for name, array in record.items()]
        for key, record in records.items()
    }
    emptied = dict.fromkeys(records, ArrayRecord())
    fields = [
        json.dumps(index, default=int).encode(),
        serde.recorddict_to_proto(content_of({**content, **emptied})).SerializeToString(),
        *(array.data for record in records.values() for array in record.values()),
    ]
    pieces = []
    for field in fields:
        size = len(field)
        pieces += [size.to_bytes(_ALIGNMENT, "little"), field, bytes(-size % _ALIGNMENT)]
    return b"".join(pieces)


def _from_bytes(data: Any) -> RecordDict:
    try:
        index, outline, *values = _fields(memoryview(data))
        parsed = serde.recorddict_from_proto(RecordDictProto.FromString(outline))
        records = {key: ArrayRecord() for key in messages.records(parsed, ArrayRecord)}
        entries = [(k, entry) for k, group in json.loads(bytes(index)).items() for entry in group]
        for (key, (name, dtype, shape, stype)), value in zip(entries, values, strict=True):
            records[key][name] = make_array(str(dtype), tuple(map(int, shape)), str(stype), value)
    except _MALFORMED as error:
        raise StateError(f"The packed message is malformed ({error!r:.120}).") from error
    return content_of({**parsed, **records})


def _fields(data: memoryview) -> Iterator[memoryview]:
    end = 0
    while end < len(data):
        start = end + _ALIGNMENT
        size = int.from_bytes(data[end:start], "little")
        if (end := start + size + -size % _ALIGNMENT) > len(data):
            raise ValueError("it ends inside a field")
        yield data[start : start + size]


def _as_array(data: bytes) -> ArrayRecord:
    return ArrayRecord({_KEY: make_array("uint8", (len(data),), "fedet.packed", data)})
