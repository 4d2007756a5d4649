"""The `Context` of each run that a node takes part in."""

from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from flwr.app import Context, RecordDict

from fedet.node import flower
from fedet.node.connection import CallError, Connection


class Runs:
    """Contexts last as on a SuperNode: for a run, and into the next run of its series."""

    def __init__(self, connection: Connection, node_config: Mapping[str, Any]) -> None:
        self._connection, self._node_config = connection, node_config
        self._contexts: dict[int, Context] = {}

    def context(self, run_id: int, node: int) -> Context:
        if run_id not in self._contexts:
            context = self._new_context(run_id, node)
            going = {old: c for old, c in self._contexts.items() if not self._has_ended(old, node)}
            self._contexts = going | {run_id: context}
        return self._contexts[run_id]

    def _has_ended(self, run_id: int, node: int) -> bool:
        try:
            self._run(run_id, node)
        except CallError as error:
            return error.status == HTTPStatus.FORBIDDEN
        return False

    def _new_context(self, run_id: int, node: int) -> Context:
        run = self._run(run_id, node)
        request = flower.fab_pb2.GetFabRequest(
            node=flower.Node(node_id=node), hash_str=run.fab_hash, run_id=run_id
        )
        bundle = self._connection.call("GetFab", request).fab.content
        # Only the bundle's pyproject.toml is read, in memory, for the config's defaults.
        config = flower.app_config.get_fused_config_from_fab(bundle, run)
        states = (c.state for c in self._contexts.values() if c.series_id == run.series_id)
        state = next(states, RecordDict()) if run.series_id else RecordDict()
        return Context(run_id, node, dict(self._node_config), state, config, run.series_id)

    def _run(self, run_id: int, node: int) -> flower.Run:
        request = flower.run_pb2.GetRunRequest(node=flower.Node(node_id=node), run_id=run_id)
        return flower.serde.run_from_proto(self._connection.call("GetRun", request).run)
