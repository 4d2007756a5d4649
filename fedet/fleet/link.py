"""The SuperLink's database, through Flower's own state and handlers."""

import hashlib
import re
import time
from collections.abc import Callable
from typing import Any, cast

import httpx
from flwr.serverapp import Grid
from sqlalchemy.exc import OperationalError

from fedet.fleet import flower
from fedet.fleet.hub import Hub

# A SuperNode runs this app. `fedet node` reads only its empty config.
_PROJECT = b"""[project]
name = "%s"
version = "1.0.0"
[tool.flwr.app]
publisher = "fedet"
components = { serverapp = "app:client", clientapp = "app:client" }
"""
_APP = b"from fedet.node.apps import app_on_node_config\nclient = app_on_node_config()\n"
# Without these, each message costs a scan of all the others.
_INDEXES = {"message_ins": "dst_node_id", "object_children": "child_id", "run_objects": "object_id"}


def _migrations_config(*args: Any, build: Any = flower.migrations.build_alembic_config) -> Any:
    """Flower names their folder in a list that Alembic splits at each space of fedet's path."""
    config = build(*args)
    config.remove_main_option("version_locations")  # The default is the same folder.
    return config


flower.migrations.build_alembic_config = _migrations_config  # type: ignore[assignment]


class Link:
    """Any number of processes may open it.

    Attributes:
        state: Flower's `SqlLinkState`.
    """

    def __init__(self, hub: Hub) -> None:
        manager = flower.NoOpFederationManager()
        _, self.factory = flower.get_objectstore_linkstate_factories(str(hub.database), manager)
        with hub.lock("database"):  # Flower migrates it on opening.
            self.state = cast(Any, self.factory.state())
            for table, column in _INDEXES.items():
                self.state.query(f"CREATE INDEX IF NOT EXISTS fedet_{table} ON {table} ({column})")

    def online(self) -> dict[int, str]:
        """When each node that is online joined. Flower's own way is too slow to ask often."""
        query = "SELECT node_id, last_activated_at AS since FROM node WHERE online_until > :now"
        rows = self.state.query(query, {"now": time.time()})
        return {row["node_id"] % 2**64: row["since"] for row in rows}

    def start_run(self, purpose: str) -> Grid:
        """The grid of a new Flower run, which ends any other of that purpose. One to a process."""
        self.end_runs(purpose)
        state, files = self.state, {"pyproject.toml": _PROJECT % purpose.encode(), "app.py": _APP}
        bundle, _ = flower.build_fab_from_files(files)
        digest = state.store_fab(flower.Fab(hashlib.sha256(bundle).hexdigest(), bundle, {}))
        owner = flower.NOOP_FEDERATION_ID, None, flower.constant.NOOP_FLWR_AID
        with state.session():  # So that no SuperLink on this database sees a run to start.
            run_id = state.create_run(
                f"fedet/{purpose}", "1.0.0", digest, {}, *owner, "flwr-serverapp"
            )
            (run,) = state.get_run_info(run_ids=[run_id])
            state.claim_task(task := run.primary_task_id)
            state.activate_task(task)
            # Only a task with a token needs heartbeats. This one is ended by `end_runs`.
            state.query("UPDATE task SET token = NULL WHERE task_id = :id", {"id": _signed(task)})
        flower.TaskIdentity.run_id, flower.TaskIdentity.task_id = run_id, task
        flower.TaskIdentity.node_id = flower.constant.SUPERLINK_NODE_ID
        grid: Any = flower.HttpGrid(token="unused")
        grid.set_run(run)
        grid._client = _Calls(state, flower.Task(task_id=task, run_id=run_id))
        return grid

    def end_runs(self, purpose: str) -> None:
        for run in self.state.get_run_info(statuses=["running"]):
            if run.fab_id == f"fedet/{purpose}":
                self.state.stop_run(run.run_id)


class _Calls:
    """In place of a grid's HTTP client: the SuperLink's handlers, called in this process."""

    def __init__(self, state: Any, task: flower.Task) -> None:
        self._state, self._task = state, task

    def __getattr__(self, method: str) -> Callable[[Any], Any]:
        handler = getattr(flower.runtime_handlers, re.sub(r"\B(?=[A-Z])", "_", method).lower())

        def call(request: Any) -> Any:
            state, run_id = self._state, self._task.run_id
            try:
                if method == "GetNodes" and state.get_run_status({run_id})[run_id].sub_status:
                    raise flower.RunNotRunningException
                with state.session():
                    if method == "ConfirmMessageReceived":  # A withdrawn request takes no reply.
                        state.delete_messages({request.message_object_id})
                    answer = handler(request, state, self._task)
            except OperationalError as error:
                raise httpx.TransportError(f"The database failed: {error.orig}") from error
            if method == "PushObject" and not answer.stored:  # Flower hides the database's error.
                raise httpx.TransportError("The database did not store an object.")
            return answer

        return call


def _signed(number: int) -> int:
    """An id as the database holds it."""
    return number - 2**64 if number >= 2**63 else number
