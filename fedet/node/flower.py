"""The names that only a node needs from Flower, and that Flower does not make public."""

# ruff: noqa: F401

from flwr.app import message as message_module
from flwr.app.message import array as array_module
from flwr.app.message.arraychunk import ArrayChunk
from flwr.common import config as app_config
from flwr.common import serde
from flwr.proto import fab_pb2, fleet_pb2, heartbeat_pb2, message_pb2, run_pb2
from flwr.proto.node_pb2 import Node
from flwr.supercore import address
from flwr.supercore import error as api_errors
from flwr.supercore import utils as core_utils
from flwr.supercore.inflatable import inflatable_object as inflatable
from flwr.supercore.inflatable import inflatable_protobuf_utils as object_calls
from flwr.supercore.inflatable import inflatable_utils as inflation
from flwr.supercore.interceptors.http.runtime_version import RuntimeVersionHttpInterceptor
from flwr.supercore.primitives import asymmetric
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor
