"""The one home of the names that fedet needs from Flower but Flower does not make public."""

from flwr.common import serde
from flwr.common.constant import ErrorCode, MessageTypeLegacy
from flwr.common.secure_aggregation import secaggplus_constants
from flwr.compat.common import recorddict_compat
from flwr.proto.message_pb2 import Message as MessageProto
from flwr.proto.recorddict_pb2 import RecordDict as RecordDictProto
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.workflow import constant as workflow_constants
from flwr.supercore import differential_privacy
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

__all__ = [
    "ErrorCode",
    "GridClientProxy",
    "MessageProto",
    "MessageTypeLegacy",
    "RecordDictProto",
    "Run",
    "TaskIdentity",
    "differential_privacy",
    "recorddict_compat",
    "secaggplus_constants",
    "serde",
    "workflow_constants",
]
