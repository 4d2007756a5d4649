"""The one home of the names that fedet needs from Flower but Flower does not make public."""

import importlib
from collections.abc import Mapping
from typing import Any, TypeVar

from flwr.common import serde
from flwr.common.constant import ErrorCode, MessageTypeLegacy
from flwr.common.secure_aggregation import secaggplus_constants
from flwr.common.secure_aggregation.crypto.shamir import combine_shares
from flwr.common.secure_aggregation.crypto.symmetric_encryption import generate_shared_key
from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen
from flwr.compat.common import recorddict_compat
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.supercore.primitives.asymmetric import bytes_to_private_key, bytes_to_public_key
from flwr.supercore.run import Run, RunNotRunningException
from flwr.supercore.task_identity import TaskIdentity

__all__ = [
    "ErrorCode",
    "GridClientProxy",
    "MessageProto",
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

# Only `fedet node` needs these modules, and they take 20 MB, so they load on first use.
_NODE_MODULES = {
    "address": "flwr.supercore.address",
    "api_errors": "flwr.supercore.error",
    "app_config": "flwr.common.config",
    "asymmetric": "flwr.supercore.primitives.asymmetric",
    "core_utils": "flwr.supercore.utils",
    "fab_pb2": "flwr.proto.fab_pb2",
    "fleet_client": "flwr.supernode.fleet_http_client",
    "fleet_pb2": "flwr.proto.fleet_pb2",
    "heartbeat_pb2": "flwr.proto.heartbeat_pb2",
    "inflatable": "flwr.supercore.inflatable.inflatable_object",
    "inflation": "flwr.supercore.inflatable.inflatable_utils",
    "message_module": "flwr.app.message",
    "message_pb2": "flwr.proto.message_pb2",
    "node_auth": "flwr.supernode.node_auth_http_interceptor",
    "node_pb2": "flwr.proto.node_pb2",
    "object_calls": "flwr.supercore.inflatable.inflatable_protobuf_utils",
    "run_pb2": "flwr.proto.run_pb2",
    "runtime_version": "flwr.supercore.interceptors.http.runtime_version",
}


def __getattr__(name: str) -> Any:
    if name not in _NODE_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(_NODE_MODULES[name])


def filled(record: _Record, values: Mapping[str, Any]) -> _Record:
    """`record` with `values`, which must be valid, since Flower's slow checks are skipped."""
    vars(record)["_data"].update(values)
    return record


def shared_secrets(private_key: bytes, public_keys: Mapping[int, bytes]) -> dict[int, bytes]:
    """The secret that a client of SecAgg+ shares with each of its neighbours."""
    own = bytes_to_private_key(private_key)
    return {n: generate_shared_key(own, bytes_to_public_key(k)) for n, k in public_keys.items()}


def set_message_id(message: Any, message_id: str) -> None:
    """A message's id is the hash of its content, which Flower's own nodes also set by hand."""
    vars(message.metadata)["_message_id"] = message_id
