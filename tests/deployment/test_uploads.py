"""The server's channel on a SuperLink's database, where a reply comes an object at a time."""

import time

import numpy as np
import pytest

from fedet.fleet import devices
from fedet.fleet.hub import Hub
from fedet.fleet.link import Link
from fedet.node import flower
from fedet.server import superlink
from fedet.wire.codes import LOST
from fedet.wire.messages import write_answer
from fedet.wire.protocol import Reply, Request


class Nodes:
    def __init__(self, folder):
        hub = Hub.create(folder / "hub", "localhost", 1, None)
        devices.add(hub, ["a", "b"], folder, None)
        self.state = (link := Link(hub)).state
        self.ids = [node.node_id for node in devices.enrolled(link).values()]
        for node in self.ids:
            self.state.activate_node(node, 1000)
        self.channel = superlink.SuperLinkFleet(link.start_run("training")).open()
        self.channel.send(dict.fromkeys(self.ids, Request(arrays={"w": np.ones(3)})), 3600)

    def begin_reply(self, node):
        """Announce a reply. Returns a function that uploads it."""
        (request,) = until(lambda: self.state.get_message_ins(node, 1))
        reply = write_answer(Reply(arrays={"w": np.full(3, node % 7)}, count=1), Request(), request)
        vars(reply.metadata)["_message_id"] = reply.object_id
        session = self.state.start_session(run := request.metadata.run_id)
        header = flower.message_module.remove_content_from_message(reply)
        self.state.store_message_and_object_tree(
            header, flower.inflatable.get_object_tree(reply), session
        )
        parts = flower.inflatable.get_all_nested_objects(reply).items()
        return lambda: [
            self.state.store_object(run, session, k, part.deflate()) for k, part in parts
        ]


def until(condition):
    for _ in range(3000):
        if found := condition():
            return found
        time.sleep(0.01)
    raise AssertionError("It did not happen.")


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    for name in ("run", "node", "task"):  # So that they are put back.
        monkeypatch.setattr(flower.TaskIdentity, f"_{name}_id", None)
    monkeypatch.setattr(superlink, "_TIME_TO_REJOIN", 0.1)
    return Nodes(tmp_path)


def test_an_upload_outlasts_a_hurry_and_a_request_that_is_given_up_leaves_nothing(nodes):
    slow, silent = nodes.ids
    upload = nodes.begin_reply(slow)
    nodes.channel.hurry(0)
    assert nodes.channel.receive() == (silent, LOST)
    upload()
    assert nodes.channel.receive().reply.arrays["w"][0] == slow % 7
    until(lambda: not len(nodes.state.object_store) and not nodes.state.num_message_ins())


def test_a_node_that_dies_mid_upload_holds_up_no_other_and_then_fails(nodes):
    dying, sound = nodes.ids
    nodes.begin_reply(dying)
    nodes.begin_reply(sound)()
    assert nodes.channel.receive().node == sound
    nodes.state.deactivate_node(dying)
    assert "went offline" in nodes.channel.receive().reply.reason
