"""Runs that fedet takes for real ones: Flower's own link state, and a thread for the nodes."""

import threading
import uuid

import pytest
from flwr.app import Context, RecordDict
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import InMemoryGrid

import fedet
from fedet.wire.flower import TaskIdentity, serde
from tests import fleet


def set_message_id(message):
    vars(message.metadata)["_message_id"] = str(uuid.uuid4())


def serve(app, folders, program=None, **options):
    """Run a server with a node for each folder. Returns the result, and the bytes of each reply.

    A node whose folder is None has its default one.
    """
    factory = LinkStateFactory(
        FLWR_IN_MEMORY_DB_NAME, NoOpFederationManager(), ObjectStoreFactory()
    )
    state, done, replies, contexts = factory.state(), threading.Event(), [], {}
    run_id = state.create_run(
        "", "", "", {}, NOOP_FEDERATION_ID, None, NOOP_FLWR_AID, "flwr-serverapp"
    )
    (run,) = state.get_run_info(run_ids=[run_id])
    for index, folder in enumerate(folders):
        node = state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, bytes([index]), 1000)
        state.activate_node(node, 1000)
        config = {"partition-id": index} | ({"fedet-device": str(folder)} if folder else {})
        contexts[node] = Context(run_id, node, config, RecordDict(), {})

    def answer():
        while not done.wait(0.005):
            for node, context in contexts.items():
                for request in state.get_message_ins(node, 1):
                    reply = app(serde.message_from_proto(serde.message_to_proto(request)), context)
                    if reply is not None:
                        set_message_id(reply)
                        replies.append((proto := serde.message_to_proto(reply)).SerializeToString())
                        state.store_message_res(serde.message_from_proto(proto))

    options = {"rounds": 1, "config": fleet.IN_ORDER, "timeout": 60} | options
    server = fedet.server_app(program or fleet.program(), **options)
    (grid := InMemoryGrid(factory)).set_run(run)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"run": run_id, "node": 1, "task": run.primary_task_id}.items():
            patch.setattr(TaskIdentity, f"_{name}_id", value)
        (nodes := threading.Thread(target=answer)).start()
        try:
            server(grid, Context(run_id, 1, {}, RecordDict(), {}))
        finally:
            done.set()
            nodes.join()
    return server.result, replies
