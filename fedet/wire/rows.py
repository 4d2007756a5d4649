"""An update's arrays as only those rows that differ from the request's. Nothing is rounded.

A client uses few rows of a large embedding table, and the others come back as they were sent.
Rows are compared by their bits, so the server rebuilds the very array that the client had.
docs/formats.md gives the bytes.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedet.aliases import Tensors
from fedet.errors import StateError
from fedet.wire.protocol import Encoded

VERSION = 1
_FORMAT = f"fedet.rows.v{VERSION}"
_FLOAT, _WORD = np.dtype("<f4"), np.dtype("<u4")
# An array with fewer values takes longer to compare than to send.
FEWEST_VALUES = 4096
# One with fewer rows and bytes than these is a small layer, in which only idle units stand still.
_FEWEST_ROWS, _SMALL_LAYER = 256, 1 << 17
# The rows are sent only if they take at most this share of the array's bytes.
_LARGEST_SHARE = 0.75


def shrunk(before: Tensors, after: Tensors) -> dict[str, Any]:
    """`after`, with the changed rows for each large array that mostly equals its own before."""
    return {
        name: (array.size >= FEWEST_VALUES and _encode(before.get(name), array)) or array
        for name, array in after.items()
    }


def expanded(before: Tensors, after: Mapping[str, Any]) -> Tensors:
    """The arrays of `after`, all whole. Every size comes from `before`, not from the sender."""
    whole = dict(after)
    for name, array in after.items():
        if not isinstance(array, Encoded):
            continue
        if array.stype != _FORMAT:
            raise StateError(
                f"The update's rows are in the format {array.stype!r:.40}, and this fedet reads "
                f"{_FORMAT!r}. Upgrade fedet on the server."
            )
        try:
            whole[name] = _decode(before.get(name), array)
        except ValueError as error:
            raise StateError(
                f"The changed rows of the array {name!r:.200} do not fit the request: {error}."
            ) from error
    return whole


def _encode(before: np.ndarray | None, after: np.ndarray) -> Encoded | None:
    if len(after) < _FEWEST_ROWS and after.nbytes < _SMALL_LAYER:
        return None
    if (
        before is None
        or not _has_rows(before)
        or (after.dtype, after.shape) != (_FLOAT, before.shape)
    ):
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
    return Encoded("float32", after.shape, _FORMAT, data)


def _decode(before: np.ndarray | None, array: Encoded) -> np.ndarray:
    if before is None or not _has_rows(before):
        raise ValueError("it has no such array of float32")
    if (array.dtype, array.shape) != ("float32", before.shape):
        raise ValueError(
            f"they are of {array.dtype:.20} {array.shape!s:.80}, not float32 {before.shape}"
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


def _has_rows(array: np.ndarray) -> bool:
    return array.dtype == _FLOAT and array.ndim > 0 and array.size > 0


def _words(array: np.ndarray) -> np.ndarray:
    """The bits of each row, in which -0.0 differs from 0.0, and a NaN equals itself."""
    return array.view(_WORD).reshape(len(array), -1)


def _checksum(words: np.ndarray) -> bytes:
    """Shows if something between the server and the client has changed the request."""
    return int(words.sum(dtype=_WORD)).to_bytes(_WORD.itemsize, "little")
