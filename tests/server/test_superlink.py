"""The server's channel on Flower's own link state and grid, with the test as the nodes."""

import threading
import time

import httpx
import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, MetricRecord, RecordDict
from flwr.common.constant import NOOP_ACCOUNT_NAME, NOOP_FLWR_AID
from flwr.server.superlink.linkstate import LinkStateFactory
from flwr.supercore.constant import FLWR_IN_MEMORY_DB_NAME, NOOP_FEDERATION_ID
from flwr.supercore.object_store import ObjectStoreFactory
from flwr.superlink.federation import NoOpFederationManager
from flwr.superlink.grid import InMemoryGrid

from fedet.server import superlink
from fedet.wire import messages, packing
from fedet.wire.arrays import to_record
from fedet.wire.codes import LOST
from fedet.wire.flower import TaskIdentity
from fedet.wire.link import PING
from fedet.wire.protocol import Reply, Request
from tests.real import set_message_id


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
        self.channel = superlink.SuperLinkFleet(self.grid).open()

    def ask(self, nodes, timeout=60):
        self.channel.send(dict.fromkeys(nodes, Request(arrays={"w": np.ones(3)})), timeout)

    def take(self, node):
        for _ in range(3000):
            for request in self.state.get_message_ins(node, 1):
                return request
            time.sleep(0.01)
        raise AssertionError("No request came.")

    def answer(self, node, request=None, **records):
        """Returns the request."""
        request = request or self.take(node)
        reply = Message(RecordDict(records), reply_to=request)
        set_message_id(reply)
        self.state.store_message_res(reply)
        return request

    def rejoin(self, node):
        self.state.deactivate_node(node)
        self.state.activate_node(node, 1000)


@pytest.fixture
def link(monkeypatch):
    return Link(monkeypatch)


def test_a_request_expires_when_the_server_gives_up(link):
    link.ask(link.nodes[:1], timeout=0.3)
    assert link.channel.receive().reply == LOST
    assert link.channel.receive() is None
    time.sleep(0.2)
    assert not link.state.get_message_ins(link.nodes[0], 1)


def test_a_node_that_stays_offline_fails(link, monkeypatch):
    monkeypatch.setattr(superlink, "_TIME_TO_REJOIN", 0.1)
    link.ask(link.nodes[:2])
    link.answer(link.nodes[0])
    link.state.deactivate_node(link.nodes[1])
    replies = dict(iter(link.channel.receive, None))
    assert replies[link.nodes[0]] == Reply()
    assert "went offline" in replies[link.nodes[1]].reason


@pytest.mark.parametrize("call", ["push_messages", "pull_messages"])
def test_the_timeout_bounds_a_call_that_hangs(link, call):
    released = threading.Event()
    setattr(link.grid, call, lambda _: released.wait(60) and [])
    link.ask(link.nodes[:2], timeout=0.3)
    assert [reply for _, reply in iter(link.channel.receive, None)] == [LOST, LOST]
    released.set()


@pytest.mark.parametrize("call", ["push_messages", "pull_messages", "get_node_ids"])
def test_a_call_that_fails_is_made_again(link, call):
    stock, errors = getattr(link.grid, call), [httpx.HTTPError("500")] * 2

    def fails_twice(*arguments):
        if errors:
            raise errors.pop()
        return stock(*arguments)

    setattr(link.grid, call, fails_twice)
    assert set(superlink.SuperLinkFleet(link.grid).grid.get_node_ids()) == set(link.nodes)
    link.ask(link.nodes[:1])
    link.answer(link.nodes[0])
    assert link.channel.receive().reply == Reply() and not errors


def test_a_node_that_rejoins_is_asked_again_only_if_it_lost_its_request(link):
    loser, keeper = link.nodes[:2]
    link.ask([loser, keeper])
    link.take(loser)
    kept = link.take(keeper)
    link.rejoin(loser)
    link.rejoin(keeper)
    ping = link.take(keeper)
    link.answer(keeper, kept)
    link.answer(keeper, ping)
    kinds = [link.answer(loser).metadata.message_type for _ in range(2)]
    assert [ping.metadata.message_type, *kinds] == [PING, PING, "train"]
    assert [a.reply for a in iter(link.channel.receive, None)] == [Reply(), Reply()]
    assert not link.state.get_message_ins(keeper, 1)


def test_a_request_that_crashes_its_node_is_given_up(link, monkeypatch):
    monkeypatch.setattr(superlink, "_MOST_ASKS", 1)
    link.ask(link.nodes[:1])
    link.take(link.nodes[0])
    link.rejoin(link.nodes[0])
    link.answer(link.nodes[0])
    assert "Does it crash?" in link.channel.receive().reply.reason


def test_a_hurried_channel_keeps_what_has_come(link):
    link.ask(link.nodes[:2])
    link.answer(link.nodes[0])
    link.channel.hurry(0.2)
    assert [a.reply == LOST for a in iter(link.channel.receive, None)] == [False, True]


def test_replies_that_came_in_time_wait_for_a_busy_server(link):
    link.ask(link.nodes, timeout=2)
    for index, node in enumerate(link.nodes):
        arrays, metrics = to_record({"w": np.full(10**5, index)}), MetricRecord({"num-examples": 1})
        link.answer(node, arrays=arrays, metrics=metrics)
    time.sleep(2.2)
    values = {node: reply.arrays["w"][0] for node, reply in iter(link.channel.receive, None)}
    assert values == {node: index for index, node in enumerate(link.nodes)}


def test_only_a_node_that_says_it_can_gets_packed_requests(link):
    new, other, stock = nodes = link.nodes[:3]
    said = {
        new: {messages.DETAILS: ConfigRecord({"version": "1"})},
        other: {"other": ConfigRecord({"fedet-program": "0" * 64})},
        stock: {},
    }
    for expected in ([False, False, False], [True, False, False]):
        link.ask(nodes)
        requests = [link.answer(node, **said[node]) for node in nodes]
        assert [packing.is_packed(request.content) for request in requests] == expected
        assert len(list(iter(link.channel.receive, None))) == 3
    assert list(messages.read_arrays(packing.unpack(requests[0].content))) == ["w"]


def test_a_malformed_packed_reply_is_one_failure(link):
    link.ask(link.nodes[:1])
    link.answer(link.nodes[0], **{"fedet-packed.v1": ConfigRecord({"data": b"nonsense"})})
    assert "malformed" in link.channel.receive().reply.reason
