"""The one home of the names that fedet needs from Flower but Flower does not make public."""

import functools
from collections.abc import Mapping
from typing import Any, TypeVar

from flwr.app import RecordDict
from flwr.common import serde
from flwr.common.constant import ErrorCode, MessageTypeLegacy
from flwr.common.secure_aggregation import secaggplus_constants
from flwr.common.secure_aggregation.crypto.shamir import combine_shares
from flwr.common.secure_aggregation.crypto.symmetric_encryption import generate_shared_key
from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen
from flwr.compat.common import recorddict_compat
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.supercore.primitives.asymmetric import bytes_to_private_key, bytes_to_public_key
from flwr.supercore.run import Run, RunNotRunningException
from flwr.supercore.task_identity import TaskIdentity

__all__ = [
    "ErrorCode",
    "GridClientProxy",
    "MessageTypeLegacy",
    "RecordDictProto",
    "Run",
    "RunNotRunningException",
    "TaskIdentity",
    "combine_shares",
    "pseudo_rand_gen",
    "recorddict_compat",
    "secaggplus_constants",
    "serde",
]

_Record = TypeVar("_Record")


def record_of(kind: type[_Record], values: dict[str, Any]) -> _Record:
    """`kind(values)`, which must be valid, since Flower's slow checks are skipped."""
    record = object.__new__(kind)
    vars(record).update(_empty(kind), _data=values)  # type: ignore[arg-type]
    return record


def content_of(records: Mapping[str, Any]) -> RecordDict:
    """`RecordDict(records)` refers to itself, so its arrays would wait for the collector."""
    return record_of(RecordDict, dict(records.items()))


@functools.cache
def _empty(kind: type) -> dict[str, Any]:
    return vars(kind())


def shared_secrets(private_key: bytes, public_keys: Mapping[int, bytes]) -> dict[int, bytes]:
    """The secret that a client of SecAgg+ shares with each of its neighbours."""
    own = bytes_to_private_key(private_key)
    return {n: generate_shared_key(own, bytes_to_public_key(k)) for n, k in public_keys.items()}


def set_message_id(message: Any, message_id: str) -> None:
    """A message's id is the hash of its content, which Flower's own nodes also set by hand."""
    vars(message.metadata)["_message_id"] = message_id
