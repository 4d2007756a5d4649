"""Flower's arrays and records, built without the checks that take longer than a small step."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, RecordDict

from fedet.wire.npy import from_npy, to_npy
from fedet.wire.protocol import Encoded
from fedet.wire.tensors import Shape

NUMPY = "numpy.ndarray"

_Record = TypeVar("_Record")
_name_of = functools.cache(str)  # NumPy takes microseconds to name a dtype.


def from_record(record: ArrayRecord) -> dict[str, Any]:
    """Read-only views of a record's arrays. Flower's marker for "no arrays" is left out."""
    return {
        name: Encoded(a.dtype, tuple(a.shape), a.stype, bytes(a.data))
        if a.stype.startswith("fedet.")
        else from_npy(a.data)
        for name, a in record.items()
        if name != "_empty"
    }


def to_record(tensors: Mapping[str, np.ndarray | Encoded]) -> ArrayRecord:
    """The record that `Array(ndarray)` would build."""
    arrays = {
        name: make_array(*a)
        if isinstance(a, Encoded)
        else make_array(_name_of(a.dtype), a.shape, NUMPY, to_npy(a))
        for name, a in tensors.items()
    }
    return record_of(ArrayRecord, arrays)


def make_array(dtype: str, shape: Shape, stype: str, data: bytes | memoryview) -> Array:
    array = object.__new__(Array)
    vars(array).update(dtype=dtype, shape=shape, stype=stype, data=data)
    return array


def record_of(kind: type[_Record], values: dict[str, Any]) -> _Record:
    """`kind(values)`, which must be valid."""
    record = object.__new__(kind)
    vars(record).update(_empty(kind), _data=values)  # type: ignore[arg-type]
    return record


def content_of(records: Mapping[str, Any]) -> RecordDict:
    """`RecordDict(records)` refers to itself, so its arrays would wait for the collector."""
    return record_of(RecordDict, dict(records.items()))


def copied(record: Any) -> Any:
    """One of Flower's three kinds of record, which shares only what is immutable with `record`."""
    kind = next(each for each in type(record).__mro__ if each.__module__.startswith("flwr."))
    if kind is ArrayRecord:
        arrays = {
            n: make_array(a.dtype, a.shape, a.stype, bytes(a.data)) for n, a in record.items()
        }
        return record_of(kind, arrays)
    return record_of(kind, {n: v.copy() if type(v) is list else v for n, v in record.items()})


@functools.cache
def _empty(kind: type) -> dict[str, Any]:
    return vars(kind())
