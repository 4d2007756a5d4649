"""An update's arrays as only those rows that differ from the request's. Nothing is rounded.

A client uses few rows of a large embedding table, and the others come back as they were sent.
Rows are compared by their bits, so the server rebuilds the very array that the client had.
docs/formats.md gives the bytes.
"""

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from fedet.aliases import Tensors
from fedet.errors import StateError
from fedet.wire import messages
from fedet.wire.arrays import buffers, from_record, make_array, to_local_record
from fedet.wire.flower import content_of, record_of
from fedet.wire.tensors import Shape

VERSION = 1
_PREFIX = "fedet.rows."
_FORMAT = f"{_PREFIX}v{VERSION}"
_FLOAT, _WORD = np.dtype("<f4"), np.dtype("<u4")
# An array with fewer values takes longer to compare than to send.
_FEWEST_VALUES = 4096
# One with fewer rows and bytes than these is a small layer, in which only idle units stand still.
_FEWEST_ROWS, _SMALL_LAYER = 256, 1 << 17
# The rows are sent only if they take at most this share of the array's bytes.
_LARGEST_SHARE = 0.75


def worth_comparing(request: RecordDict) -> bool:
    """Whether the model has an array that is large enough."""
    arrays = messages.array_record(request).values()
    return any(_is_large(array.shape, len(buffers(array)[-1])) for array in arrays)


def shrink(reply: RecordDict, before: Tensors) -> None:
    """Replace each array of `reply` that mostly equals its own in `before` by its changed rows."""
    record, bases = messages.array_record(reply), _by_key(reply, before)
    changed = {
        key: rows
        for key, after in from_record(record).items()
        if key in bases and (rows := _encode(bases[key], after)) is not None
    }
    if changed:  # A mod may have kept the record, or have answered with the request's.
        reply[messages.array_key(reply)] = record_of(ArrayRecord, dict(record.items()) | changed)


def expanded(reply: RecordDict, before: Tensors) -> RecordDict:
    """The arrays of `reply`, all whole. Every size comes from `before`, not from the sender."""
    record = messages.array_record(reply)
    if not (keys := [key for key, array in record.items() if array.stype.startswith(_PREFIX)]):
        return reply
    bases, whole = _by_key(reply, before), {}
    for key in keys:
        if record[key].stype != _FORMAT:
            raise StateError(
                f"The update's rows are in the format {record[key].stype!r:.40}, and this fedet "
                f"reads {_FORMAT!r}. Upgrade fedet on the server."
            )
        try:
            whole[key] = _decode(bases.get(key), record[key])
        except ValueError as error:
            raise StateError(
                f"The changed rows of the array {key!r:.200} do not fit the request: {error}."
            ) from error
    arrays = record_of(ArrayRecord, dict([*record.items(), *to_local_record(whole).items()]))
    return content_of({messages.array_key(reply): arrays})


def _by_key(reply: RecordDict, before: Tensors) -> Tensors:
    """`before` under the keys that its arrays have in `reply`."""
    if not messages.is_legacy(reply):
        return before
    return dict(zip(messages.array_record(reply), before.values(), strict=False))


def _encode(before: np.ndarray, after: np.ndarray) -> Array | None:
    if not (_has_rows(before) and (after.dtype, after.shape) == (_FLOAT, before.shape)):
        return None
    if not _is_large(before.shape, before.nbytes):
        return None
    old, new = _words(before), _words(after)
    width = old.shape[1]
    most = _LARGEST_SHARE * old.size / (width + 1)
    # One column is enough to show that nearly every row of an ordinary layer has changed.
    if np.count_nonzero(old[:, width // 2] != new[:, width // 2]) > most:
        return None
    indices = np.flatnonzero((old != new).any(axis=1))
    if len(indices) > most:
        return None
    data = b"".join([_checksum(old), indices.astype(_WORD).tobytes(), new[indices].tobytes()])
    return make_array("float32", after.shape, _FORMAT, data)


def _decode(before: np.ndarray | None, array: Array) -> np.ndarray:
    if before is None or not _has_rows(before):
        raise ValueError("it has no such array of float32")
    if (array.dtype, tuple(array.shape)) != ("float32", before.shape):
        raise ValueError(
            f"they are of {array.dtype:.20} {tuple(array.shape)!s:.80}, not float32 {before.shape}"
        )
    old, data = _words(before), array.data
    height, width = old.shape
    count, extra = divmod(len(data) - _WORD.itemsize, _WORD.itemsize * (width + 1))
    if extra:
        raise ValueError(f"{len(data)} bytes are not a whole number of rows of {width} values")
    indices, values = np.split(np.frombuffer(data, _WORD)[1:], [count])
    if (indices[1:] <= indices[:-1]).any():
        raise ValueError("an index is repeated or out of order")
    if count and indices[-1] >= height:
        raise ValueError(f"one has the index {indices[-1]}, and the array has {height} rows")
    if data[: _WORD.itemsize] != _checksum(old):
        raise ValueError("the client compared them with other values than those that were sent")
    new = old.copy()
    new[indices] = values.reshape(count, width)
    return new.view(_FLOAT).reshape(before.shape)


def _is_large(shape: Shape, size: int) -> bool:
    """Whether an array of `size` bytes is worth comparing. A legacy one does not give its shape."""
    may_be_table = not shape or shape[0] >= _FEWEST_ROWS
    return size >= (_FEWEST_VALUES * _FLOAT.itemsize if may_be_table else _SMALL_LAYER)


def _has_rows(array: np.ndarray) -> bool:
    return array.dtype == _FLOAT and array.ndim > 0 and array.size > 0


def _words(array: np.ndarray) -> np.ndarray:
    """The bits of each row, in which -0.0 differs from 0.0, and a NaN equals itself."""
    return array.view(_WORD).reshape(len(array), -1)


def _checksum(words: np.ndarray) -> bytes:
    """Shows if something between the server and the client has changed the request."""
    return int(words.sum(dtype=_WORD)).to_bytes(_WORD.itemsize, "little")
