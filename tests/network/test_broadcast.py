import pytest
import torch

from fedcl.core.tensors import nbytes
from fedcl.network import Compression, pack, unpack
from fedcl.network.broadcast import NOTHING, Broadcast, Start, receive

SETTINGS = [{"bits": 2}, {"down": [{"kind": "lowrank", "rank": 2}, "int8"]}]


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


FIRST = {"w": noise(20, 60), "bias": noise(20)}


def published(settings, merges, rounds_per_anchor=1):
    """A broadcast after so many random merges, its channel, each anchor and the global model."""
    channel = Compression(**settings).channel("down", keeps_residual=True)
    broadcast = Broadcast.at(FIRST, clients=2)
    anchors = [FIRST]
    model = FIRST
    for version in range(1, merges + 1):
        merged = {name: t + noise(*t.shape, seed=version) for name, t in model.items()}
        keep = version % rounds_per_anchor == 0
        model = broadcast.publish(channel, merged, key=version, budget=None, keep=keep)
        anchors.append(broadcast.anchor)
    return broadcast, channel, anchors, model


def delivered(broadcast, channel, way, held):
    return receive(channel, unpack(pack(broadcast.message(way, None))), held, FIRST)


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    ("rounds_per_anchor", "version", "missed"),
    [(1, NOTHING, 5), (1, 1, 4), (1, 5, 0), (2, NOTHING, 2), (2, 1, 2), (2, 3, 1), (2, 4, 0)],
)
def test_a_client_catches_up_bit_for_bit(settings, rounds_per_anchor, version, missed):
    broadcast, channel, anchors, model = published(settings, 5, rounds_per_anchor)
    way = broadcast.catch_up(version, FIRST)
    assert (len(way.steps), way.whole) == (missed, {})
    got = delivered(broadcast, channel, way, None if version == NOTHING else anchors[version])
    torch.testing.assert_close([got.model, got.anchor], [model, anchors[-1]], rtol=0, atol=0)


def test_a_client_whose_first_weights_differ_is_sent_the_whole_anchor():
    broadcast, channel, _, model = published({"bits": 2}, 3, rounds_per_anchor=2)
    way = broadcast.catch_up(NOTHING, first={})
    assert way.start is Start.SCRATCH
    torch.testing.assert_close(
        delivered(broadcast, channel, way, None).model, model, rtol=0, atol=0
    )


def test_the_server_keeps_no_more_steps_than_a_model_takes_however_long_a_client_is_away():
    broadcast, *_ = published({"bits": 2}, 40)
    assert nbytes(FIRST) / 2 < nbytes(broadcast.steps) <= nbytes(FIRST)
    assert broadcast.origin is None
    assert broadcast.catch_up(1, FIRST).start is Start.SCRATCH
    assert broadcast.catch_up(39, FIRST).start is Start.HELD


def test_clients_keep_nothing_while_the_anchor_is_the_first_weights_even_if_outputs_are_added():
    broadcast, channel, _, model = published({"bits": 8}, 5, rounds_per_anchor=100)
    assert delivered(broadcast, channel, broadcast.catch_up(NOTHING, FIRST), None).anchor is None
    wider = model | {"bias": noise(25)}
    model = broadcast.restart(channel, wider, version=5)
    torch.testing.assert_close(model, wider, rtol=0, atol=0.2)
    way = broadcast.catch_up(NOTHING, FIRST)
    assert (way.start, list(way.whole)) == (Start.SEED, ["bias"])
    torch.testing.assert_close(
        delivered(broadcast, channel, way, None).model, model, rtol=0, atol=0
    )


@pytest.mark.parametrize("version", [0, 1])
def test_a_client_that_holds_another_model_notices(version):
    broadcast, channel, anchors, _ = published({"bits": 2}, 3)
    with pytest.raises(ValueError, match="does not lead to the server's model"):
        delivered(broadcast, channel, broadcast.catch_up(2, FIRST), anchors[version])
