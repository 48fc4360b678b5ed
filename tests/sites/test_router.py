"""The router alone, on a grid with one node that the test plays."""

from types import SimpleNamespace

import pytest
from flwr.app import Message

from fedcl.results import RunFolder
from fedcl.sites.protocol import JoinRequest, Packet, refusal
from fedcl.sites.server.link import GridLink
from fedcl.sites.server.monitor import Monitor
from fedcl.sites.server.router import NodeRouter


class OneNode:
    def __init__(self):
        self.names = {5: "east"}
        self.sent = []
        self.replies = []

    def get_node_ids(self):
        return list(self.names)

    def push_messages(self, messages):
        for message in messages:
            message.metadata.__dict__["_message_id"] = str(len(self.sent))
            self.sent.append(message)
        return [message.metadata.message_id for message in messages]

    def pull_messages(self, message_ids):
        return self.replies


@pytest.fixture
def grid():
    return OneNode()


@pytest.fixture
def notes():
    return []


@pytest.fixture
def router(grid, notes, tmp_path):
    policy = SimpleNamespace(greeting=Packet(JoinRequest(run="trial")), names=["west", "east"])
    link = GridLink("test", grid)
    link.certified_name = grid.names.get
    return NodeRouter(link, policy, 60, Monitor(RunFolder(tmp_path), notes.append))


def test_a_refusal_that_is_read_after_its_link_has_closed_stops_that_client(router, grid, notes):
    router.poll()
    grid.replies.append(Message(refusal("its disk is full").records(), reply_to=grid.sent[0]))
    grid.names.clear()
    router.poll()
    assert notes == ["The site of client east cannot take part: its disk is full"]
    assert router.presence.stopped == router.presence.absent == {1}


def test_flower_keeps_a_message_for_a_job_of_a_month(router, grid):
    router.poll()
    assert grid.sent[0].metadata.ttl > 31 * 24 * 3600
