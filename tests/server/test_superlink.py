"""The server's channel on Flower's own link state and grid, with the test as the nodes."""

import threading
import time
import uuid

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import InMemoryGrid

from fedet.server.superlink import SuperLinkFleet
from fedet.wire import messages, packing
from fedet.wire.arrays import from_record, to_record
from fedet.wire.flower import TaskIdentity, set_message_id


class Link:
    def __init__(self, patch, count=6):
        stores = NoOpFederationManager(), ObjectStoreFactory()
        factory = LinkStateFactory(FLWR_IN_MEMORY_DB_NAME, *stores)
        self.state = state = factory.state()
        owner = NOOP_FEDERATION_ID, None, NOOP_FLWR_AID
        (run,) = state.get_run_info(
            run_ids=[state.create_run("", "", "", {}, *owner, "flwr-serverapp")]
        )
        for name, value in {"run": run.run_id, "node": 1, "task": run.primary_task_id}.items():
            patch.setattr(TaskIdentity, f"_{name}_id", value)
        self.nodes = [
            state.create_node(NOOP_FLWR_AID, NOOP_ACCOUNT_NAME, bytes([index]), 1000)
            for index in range(count)
        ]
        for node in self.nodes:
            state.activate_node(node, 1000)
        self.grid = InMemoryGrid(factory)
        self.grid.set_run(run)
        self.channel = SuperLinkFleet(self.grid).open()

    def ask(self, nodes, timeout=60):
        content = RecordDict({"arrays": to_record({"w": np.ones(3)})})
        self.channel.send([Message(content, node, "train") for node in nodes], timeout)

    def answer(self, node, **records):
        """Returns the request."""
        for _ in range(3000):
            for request in self.state.get_message_ins(node, 1):
                reply = Message(RecordDict(records), reply_to=request)
                set_message_id(reply, str(uuid.uuid4()))
                self.state.store_message_res(reply)
                return request
            time.sleep(0.01)
        raise AssertionError("No request came.")


@pytest.fixture
def link(monkeypatch):
    return Link(monkeypatch)


def test_a_request_expires_when_the_server_gives_up(link):
    link.ask(link.nodes[:1], timeout=0.3)
    assert link.channel.receive().reply is None
    assert link.channel.receive() is None
    time.sleep(0.05)
    assert not link.state.get_message_ins(link.nodes[0], 1)


def test_the_superlinks_own_reason_is_the_failure(link):
    link.ask(link.nodes[:2])
    link.answer(link.nodes[0])
    link.state.deactivate_node(link.nodes[1])
    replies = {r.metadata.dst_node_id: reply for r, reply in iter(link.channel.receive, None)}
    assert replies[link.nodes[0]].has_content()
    assert "SuperLink says: Error: Node Unavailable" in replies[link.nodes[1]].error.reason


@pytest.mark.parametrize("call", ["push_messages", "pull_messages"])
def test_the_timeout_bounds_a_call_that_hangs(link, call):
    released = threading.Event()
    setattr(link.grid, call, lambda _: released.wait(60) and [])
    link.ask(link.nodes[:2], timeout=0.3)
    assert [reply for _, reply in iter(link.channel.receive, None)] == [None, None]
    released.set()


def test_a_half_sent_reply_holds_up_no_other(link):
    released, pull, stuck = threading.Event(), link.grid.pull_messages, []

    def pull_messages(ids):
        stuck.append(ids)
        return released.wait(60) and [] if ids == stuck[0] else pull(ids)

    link.grid.pull_messages = pull_messages
    link.ask(link.nodes)
    for node in link.nodes:
        link.answer(node)
    assert all(link.channel.receive().reply.has_content() for _ in link.nodes[1:])
    released.set()


def test_replies_that_came_in_time_wait_for_a_busy_server(link):
    link.ask(link.nodes, timeout=2)
    for index, node in enumerate(link.nodes):
        link.answer(node, arrays=to_record({"w": np.full(5, index)}))
    time.sleep(2.2)
    values = {
        request.metadata.dst_node_id: from_record(reply.content["arrays"])["w"][0]
        for request, reply in iter(link.channel.receive, None)
    }
    assert values == {node: index for index, node in enumerate(link.nodes)}


def test_only_a_node_that_says_it_can_gets_packed_requests(link):
    new, released, stock = nodes = link.nodes[:3]
    said = {
        new: {messages.DETAILS: ConfigRecord({"version": "0.2.0"})},
        released: {"other": ConfigRecord({"fedet-program": "0" * 64})},
        stock: {},
    }
    for expected in ([False, False, False], [True, False, False]):
        link.ask(nodes)
        requests = [link.answer(node, **said[node]) for node in nodes]
        assert [packing.is_packed(request.content) for request in requests] == expected
        assert len(list(iter(link.channel.receive, None))) == 3
    assert list(messages.read_arrays(packing.unpack(requests[0].content, copy=True))) == ["w"]


def test_a_malformed_packed_reply_is_one_failure(link):
    link.ask(link.nodes[:1])
    link.answer(link.nodes[0], **{"fedet-packed.v1": ConfigRecord({"data": b"nonsense"})})
    assert "malformed" in link.channel.receive().reply.error.reason
