"""Packets as Flower's messages, and envelopes that no fedcl wrote."""

import pytest
from flwr.app import Message
from flwr.common.serde import message_from_proto, message_to_proto

from fedcl.flower.records import ensure_identity
from fedcl.runtimes.remote.protocol import Packet, Shutdown

HEADER = Shutdown(start=None, begun=2)


def sent(packet):
    ensure_identity()
    return message_from_proto(message_to_proto(Message(packet.records(), 2, packet.message_type)))


@pytest.mark.parametrize("parts", [{}, {"weights": b"12", "fisher": b"3"}])
def test_a_packet_arrives_with_its_parts_in_order(parts):
    arrived = Packet.read(sent(Packet(HEADER, parts)))
    assert arrived.header == HEADER
    assert list(arrived.parts.items()) == list(parts.items())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"kind": "reboot"}, "'reboot' is missing or unknown"),
        ({"kind": "receipt"}, "Extra inputs"),
        ({"header": 7}, "header: Input should be a valid string"),
        ({"header": "{"}, "header: Invalid JSON"),
        ({"header": '{"start": null, "begun": "2"}'}, "begun: Input should be a valid integer"),
        ({"parts": ["weights"]}, "'0' is missing"),
    ],
)
def test_a_wrong_envelope_is_refused(change, reason):
    message = sent(Packet(HEADER))
    message.content["envelope"].update(change)
    with pytest.raises(ValueError, match=reason):
        Packet.read(message)
