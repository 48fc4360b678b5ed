"""Packets as Flower's messages, and envelopes that no fedcl wrote."""

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, Message
from flwr.common.serde import message_from_proto, message_to_proto

from fedcl.core.tensors import Sparse
from fedcl.network import Encoded, pack
from fedcl.network.records import ensure_identity, from_record, to_record
from fedcl.sites.protocol import Packet, Shutdown

HEADER = Shutdown(start=None, begun=2)


def sent(packet):
    ensure_identity()
    return message_from_proto(message_to_proto(Message(packet.records(), 2, packet.message_type)))


@pytest.mark.parametrize(
    "parts",
    [{}, {"weights": to_record({"w": torch.ones(2)}), "config": to_record({"w": torch.ones(1)})}],
)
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
        ({"parts": ["weights"]}, "'arrays' is missing"),
    ],
)
def test_a_wrong_envelope_is_refused(change, reason):
    message = sent(Packet(HEADER))
    message.content["config"].update({f"fedcl-{key}": value for key, value in change.items()})
    with pytest.raises(ValueError, match=reason):
        Packet.read(message)


def test_every_array_is_one_that_flower_can_read():
    sparse = Sparse((9,), torch.tensor([2, 7]), torch.tensor([0.5, -1.0]))
    part = {"w": torch.eye(2), "n": torch.tensor(3), "half": torch.ones(2).bfloat16(), "a": sparse}
    record = to_record(Encoded(part))
    assert list(record) == ["w", "n", "half#packed", "a#packed"]
    assert [array.dtype.name for array in record.to_numpy_ndarrays()] == [
        "float32",
        "int64",
        "uint8",
        "uint8",
    ]
    assert pack(from_record(record)) == pack(Encoded(part))


def test_a_transposed_tensor_keeps_its_values():
    tensor = torch.arange(6).view(2, 3).T
    assert from_record(to_record({"w": tensor})).entries["w"].tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(
    "change", [{"shape": (1 << 40,)}, {"dtype": "object"}, {"dtype": ">f4"}, {"data": b""}]
)
def test_an_array_that_is_not_what_it_claims_is_refused(change):
    sound = Array(np.ones(1, np.float32))
    fields = {name: getattr(sound, name) for name in ("dtype", "shape", "stype", "data")}
    with pytest.raises(ValueError, match="the array 'w' cannot be read"):
        from_record(ArrayRecord({"w": Array(**fields | change)}))
