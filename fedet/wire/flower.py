"""The one home of the names that fedet needs from Flower but Flower does not make public."""

from collections.abc import Mapping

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


def shared_secrets(private_key: bytes, public_keys: Mapping[int, bytes]) -> dict[int, bytes]:
    """The secret that a client of SecAgg+ shares with each of its neighbours."""
    own = bytes_to_private_key(private_key)
    return {n: generate_shared_key(own, bytes_to_public_key(k)) for n, k in public_keys.items()}
