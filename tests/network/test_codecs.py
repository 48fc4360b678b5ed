import json
import math

import pytest
import torch
from pydantic import ValidationError

from fedcl.core.tensors import Sparse, map_tensors, tensors_in
from fedcl.network import CODECS, STORED, WEIGHTS, Compression, Encoded, Levels, pack, unpack
from fedcl.network.codecs.topk import STRIDE, TopK

ONE_BIT = {"kind": "quantize", "bits": 1}
HALF = {"kind": "topk", "fraction": 0.5}
ROUNDING = ["float16", "bfloat16", "int8", "int4", "int2", ONE_BIT]
LOSSY = [*ROUNDING, HALF, [HALF, "int8"], [HALF, "float16"]]
RANK_TWO = {"kind": "lowrank", "rank": 2}
LOSSY += [RANK_TWO, [RANK_TWO, "int4"], ["difference", "int4"]]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


def up(codec):
    return Compression(up=codec).channel("up")


def send(channel, tensors, reference=None, part=WEIGHTS, key=0):
    """What arrives after a trip through real bytes."""
    encoded, _ = channel.encode(part, tensors, reference=reference, key=key)
    data = pack(encoded)
    assert len(data) == encoded.size
    return channel.decode(part, unpack(data), reference)


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def zeros_like(tensors):
    return {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}


def test_no_codec_passes_the_same_objects_and_reads_no_data():
    tensors = {"w": torch.empty(1000, 100, device="meta")}
    channel = Compression().channel("up")
    encoded, residual = channel.encode(WEIGHTS, tensors, reference=tensors)
    assert channel.decode(WEIGHTS, encoded, tensors) is tensors
    assert residual is None
    assert encoded.size == 8 + (5 + 1 + 2 * 4) + 4 * 100_000


@pytest.mark.parametrize(
    ("codec", "exact", "sparsifies"),
    [("none", True, False), ("int8", False, False), ([HALF, "int8"], False, True)],
)
def test_a_channel_describes_its_own_direction(codec, exact, sparsifies):
    compression = Compression(down=codec, parts={"fisher": HALF})
    down, other = compression.channel("down"), compression.channel("up")
    assert (down.exact, down.sparsifies) == (exact, sparsifies)
    assert (other.exact, other.sparsifies) == (True, False)


@pytest.mark.parametrize(
    ("codec", "body"),
    [
        ("none", 4000),
        ("float16", 1 + 5 + 2000),
        ("int8", 1 + 5 + 1000 + 5 + 4 * 4),
        ("int2", 1 + 5 + 250 + 5 + 4 * 4),
        ({"kind": "quantize", "bits": 3, "block": 100}, 1 + 5 + 375 + 5 + 10 * 4),
        ({"kind": "topk", "fraction": 0.01}, 4 + 10 * 2 + 1 + 5 + 10 * 4),
        ([HALF, "int4"], 4 + 125 + 1 + 5 + 250 + 5 + 2 * 4),
    ],
)
def test_a_thousand_values_take_at_most_their_plain_size(codec, body):
    tensors = {"w": noise(1000)}
    encoded, _ = up(codec).encode(WEIGHTS, tensors, reference=zeros_like(tensors))
    assert encoded.size == len(pack(encoded))
    assert 0.5 * body < encoded.size - (8 + 5 + 1 + 4) <= body


def entropy_bytes(*counts):
    return sum(count * math.log2(sum(counts) / count) for count in counts) / 8


def test_levels_take_their_entropy():
    # Each block of 250 has one 1, which sets its scale, and else -1 at every tenth place.
    values = torch.zeros(400, 250)
    values[:, ::10] = -1
    values[:, 1] = 1
    channel = up({"kind": "int2", "block": 250})
    encoded, _ = channel.encode(WEIGHTS, {"w": values})
    ideal = entropy_bytes(400, 400 * 25, 400 * 224) + 400 * 4
    assert ideal < encoded.size < ideal + 60
    assert torch.equal(send(channel, {"w": values})["w"], values)


def test_positions_take_their_entropy():
    tensors = {"w": noise(200_000)}
    channel = up({"kind": "topk", "fraction": 0.01})
    encoded, _ = channel.encode(WEIGHTS, tensors, reference=zeros_like(tensors))
    positions = encoded.size - 2000 * 4
    assert positions == pytest.approx(entropy_bytes(2000, 198_000), rel=0.04)


@pytest.mark.parametrize("shape", [(30, 50), (50, 30), (20, 3, 5, 5)])
def test_lowrank_sends_a_change_of_that_rank_whole(shape):
    reference = {"w": noise(*shape)}
    change = noise(shape[0], 2, seed=1) @ noise(2, math.prod(shape[1:]), seed=2)
    tensors = {"w": reference["w"] + change.view(shape)}
    encoded, _ = up(RANK_TWO).encode(WEIGHTS, tensors, reference=reference)
    assert 0 < encoded.size - 4 * 2 * sum(change.shape) < 60
    torch.testing.assert_close(send(up(RANK_TWO), tensors, reference), tensors, rtol=0, atol=1e-4)


def test_lowrank_loses_little_more_than_the_truncated_svd():
    matrix = noise(60, 90) * 0.7 ** torch.arange(60.0)[:, None]
    arrived = send(up({"kind": "lowrank", "rank": 4}), {"w": matrix}, {"w": 0 * matrix})["w"]
    least = torch.linalg.svdvals(matrix)[4:].norm()
    assert least <= (arrived - matrix).norm() < 1.05 * least


@pytest.mark.parametrize("codec", [RANK_TWO, [RANK_TWO, "int4"], ["difference", "int2"]])
def test_differences_and_their_residual_add_up(codec):
    channel = up(codec)
    reference = {"w": noise(12, 20), "bias": noise(12)}
    residual = None
    wanted = zeros_like(reference)
    got = zeros_like(reference)
    for key in range(5):
        tensors = {name: value + noise(*value.shape, seed=key) for name, value in reference.items()}
        encoded, residual = channel.encode(
            WEIGHTS, tensors, reference=reference, residual=residual, key=key
        )
        for name, arrived in channel.decode(WEIGHTS, encoded, reference).items():
            wanted[name] += tensors[name]
            got[name] += arrived
    for name in reference:
        torch.testing.assert_close(got[name] + residual[name], wanted[name], rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("codec", LOSSY)
def test_bytes_change_nothing_and_inputs_stay(codec, dtype):
    tensors = {"w": noise(30, 20).T, "scalar": noise(), "empty": noise(0, 3), "new": noise(5)}
    tensors = {name: tensor.to(dtype) for name, tensor in tensors.items()}
    reference = {name: tensor / 2 for name, tensor in tensors.items() if name != "new"}
    residual = {"w": noise(20, 30, seed=1).to(dtype)}
    before = map_tensors(torch.clone, [tensors, reference, residual])
    channel = up(codec)
    encoded, _ = channel.encode(WEIGHTS, tensors, reference=reference, residual=residual)
    data = pack(encoded)
    near = channel.decode(WEIGHTS, encoded, reference)
    far = channel.decode(WEIGHTS, unpack(data), reference)
    assert list(near) == list(tensors)
    for name, tensor in tensors.items():
        assert (near[name].shape, near[name].dtype) == (tensor.shape, dtype)
    torch.testing.assert_close(near, far, rtol=0, atol=0)
    torch.testing.assert_close([tensors, reference, residual], before, rtol=0, atol=0)
    assert pack(encoded) == data


@pytest.mark.parametrize("codec", LOSSY)
def test_counts_masks_and_variances_travel_exactly(codec):
    tensors = {
        "steps": torch.tensor(2**60 + 1),
        "mask": noise(13) > 0,
        "bn.running_var": torch.tensor([1e-9, 3.3333, 700.1]),
    }
    reference = {name: torch.ones_like(tensor) for name, tensor in tensors.items()}
    torch.testing.assert_close(send(up(codec), tensors, reference), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("codec", LOSSY)
def test_divergence_shows_after_decoding(codec, bad):
    tensors = {"w": noise(600) * 1e6}
    assert send(up(codec), tensors, zeros_like(tensors))["w"].isfinite().all()
    tensors["w"][400] = bad
    assert not send(up(codec), tensors, zeros_like(tensors))["w"][400].isfinite()


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("codec", ROUNDING)
def test_the_largest_finite_values_stay_finite(codec, dtype):
    edge = torch.finfo(dtype).max
    arrived = send(up(codec), {"w": torch.tensor([edge, -edge], dtype=dtype)})["w"]
    assert arrived.isfinite().all()
    assert arrived[0] >= 65504
    assert arrived[1] <= -65504


@pytest.mark.parametrize("bits", range(1, 9))
def test_rounding_is_unbiased_and_goes_to_a_neighbour(bits):
    row, repeats = torch.tensor([1.0, 0.3, -0.62, 0.004]), 10_000
    arrived = send(up({"kind": "quantize", "bits": bits}), {"w": row.repeat(repeats, 1)})["w"]
    step = 2 / max(1, 2**bits - 2)
    assert (arrived - row).abs().max() < step
    # One rounding has a standard deviation of at most half a step.
    assert (arrived.double().mean(0) - row).abs().max() < 4 * (step / 2) / math.sqrt(repeats)


def test_each_block_has_its_own_scale():
    values = torch.tensor([1000.0, 0.0, -0.001, 0.0, 0.0, 0.0, 7.0])
    assert torch.equal(send(up({"kind": "int2", "block": 2}), {"w": values})["w"], values)


def test_the_key_decides_the_rounding():
    first, again, other = (send(up("int4"), {"w": noise(99)}, key=key)["w"] for key in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_difference_keeps_what_the_weights_would_lose():
    tensors, reference = {"w": torch.tensor([4096.25])}, {"w": torch.tensor([4096.0])}
    assert send(up("float16"), tensors, reference)["w"].item() == 4096.25
    assert send(up("float16"), tensors)["w"].item() == 4096


def test_topk_ranks_the_whole_part_and_breaks_ties_by_position():
    reference = {"a": torch.full((3,), 10.0), "b": torch.full((3,), 20.0)}
    tensors = {"a": torch.tensor([11.0, 12.0, 8.0]), "b": torch.tensor([22.0, 15.0, 20.0])}
    arrived = send(up(HALF), tensors, reference)
    assert arrived["a"].tolist() == [10, 12, 8]
    assert arrived["b"].tolist() == [20, 15, 20]


@pytest.mark.parametrize(("fraction", "kept"), [(0.07, 7), (0.001, 1), (0.075, 8), (1, 100)])
def test_topk_rounds_its_count_up(fraction, kept):
    tensors = {"w": torch.ones(100)}
    arrived = send(up({"kind": "topk", "fraction": fraction}), tensors, zeros_like(tensors))
    assert arrived["w"].sum() == kept


@pytest.mark.parametrize("fraction", [0.001, 0.1, 0.9])
@pytest.mark.parametrize(
    "values",
    [
        noise(20_000),
        noise(20_000).round(),
        noise(20_000) * (noise(20_000, seed=1) > 2),
        noise(20_000) * (1 + 99 * (torch.arange(20_000) % STRIDE == 0)),
        torch.zeros(20_000),
    ],
    ids=["distinct", "tied", "mostly zero", "misleading sample", "zero"],
)
def test_topk_picks_what_a_stable_sort_would(values, fraction):
    ranked = values.abs().argsort(descending=True, stable=True)
    expected = ranked[: round(fraction * len(values))].sort().values
    assert torch.equal(TopK(fraction=fraction).select(values, None), expected)


def test_weights_without_a_matching_reference_go_whole():
    tensors = {"grown": torch.tensor([1.0, 2.0, 3.0]), "new": torch.tensor([4.0, 5.0])}
    for codec in (HALF, [HALF, "float16"]):
        for reference in (None, {"grown": torch.ones(2)}):
            torch.testing.assert_close(send(up(codec), tensors, reference), tensors)


def test_error_feedback_sends_later_what_it_left_out():
    channel, tensors, reference = up(HALF), {"w": torch.tensor([3.0, 2.0])}, {"w": torch.zeros(2)}
    residual, seen = {"absent": torch.tensor([9.0])}, []
    for _ in range(2):
        encoded, residual = channel.encode(WEIGHTS, tensors, reference=reference, residual=residual)
        arrived = channel.decode(WEIGHTS, encoded, reference)
        seen.append((arrived["w"].tolist(), residual["w"].tolist()))
    assert seen == [([3, 0], [0, 2]), ([0, 4], [3, 0])]
    assert residual["absent"].item() == 9


def test_the_residual_holds_the_rounding_error_too():
    channel, tensors = up([HALF, "int2"]), {"w": noise(10, 10)}
    reference = zeros_like(tensors)
    encoded, residual = channel.encode(WEIGHTS, tensors, reference=reference)
    arrived = channel.decode(WEIGHTS, encoded, reference)
    torch.testing.assert_close(arrived["w"] + residual["w"], tensors["w"])


@pytest.mark.parametrize("rounding", [ONE_BIT, "int2"])
def test_coarse_rounding_does_not_blow_the_residual_up(rounding):
    channel, reference, residual = up([HALF, rounding]), {"w": torch.zeros(1000)}, None
    for key in range(100):
        tensors = {"w": noise(1000, seed=key)}
        _, residual = channel.encode(
            WEIGHTS, tensors, reference=reference, residual=residual, key=key
        )
    assert residual["w"].abs().max() < 100


def test_no_residual_is_kept_going_down_or_when_turned_off():
    tensors = {"w": noise(4)}
    for channel in (Compression(down=HALF).channel("down"), up({**HALF, "error_feedback": False})):
        assert channel.encode(WEIGHTS, tensors, reference=zeros_like(tensors))[1] is None


def test_other_parts_are_exact_unless_named_and_never_differences():
    channel = Compression(up=[HALF, "int2"], parts={"fisher": HALF}).channel("up")
    tensors, reference = {"w": torch.tensor([1.0, 5.0])}, {"w": torch.tensor([-9.0, 5.0])}
    assert send(channel, tensors, reference, "knowledge")["w"].tolist() == [1, 5]
    assert send(channel, tensors, reference, "fisher")["w"].tolist() == [0, 5]
    assert channel.encode("fisher", tensors, reference=reference, residual=reference)[1] is None


def test_sparse_tensors_keep_their_places_and_only_round_their_values():
    sparse = Sparse((3,), torch.tensor([0, 2]), torch.tensor([1.0, 2049.0, 3.0, 4.0]))
    arrived = send(up([HALF, "float16"]), {"w": sparse}, {"w": torch.full((3,), 0.5)})["w"]
    assert (arrived.shape, arrived.index.tolist()) == ((3,), [0, 2])
    assert arrived.values.tolist() == [1, 2048, 3, 4]
    assert arrived.values.dtype == torch.float32


def test_an_encoded_part_can_be_rebuilt_from_its_fields():
    tensors = {"w": noise(9), "s": Sparse((4,), torch.tensor([1]), torch.tensor([3]))}
    encoded, _ = up([HALF, "int4"]).encode(WEIGHTS, tensors, reference={"w": torch.zeros(9)})
    copy = map_tensors(torch.clone, encoded)
    assert pack(copy) == pack(encoded)
    assert len(tensors_in(copy)) == 5
    coded = copy.entries["w"]
    assert {Encoded, type(coded), type(coded.arrays[0]), type(copy.entries["s"])} <= set(STORED)
    assert isinstance(coded.arrays[0], Levels)


@pytest.mark.parametrize("codec", [*CODECS.kinds, *LOSSY, ["int8"]])
def test_compression_dumps_and_loads_back(codec):
    compression = Compression(up=codec, parts={"fisher": codec})
    dump = json.loads(json.dumps(compression.model_dump(mode="json")))
    assert Compression.model_validate(dump) == compression


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"up": []}, "not a chain"),
        ({"up": ["int8", "topk"]}, "not a chain"),
        ({"up": ["topk", "topk"]}, "not a chain"),
        ({"up": ["lowrank", "topk"]}, "not a chain"),
        ({"up": ["topk", "difference"]}, "not a chain"),
        ({"bits": 0}, "bits"),
        ({"bits": 33}, "bits"),
        ({"up": ["topk", "none"]}, "not a chain"),
        ({"down": ["float16", "int8"]}, "not a chain"),
        ({"up": ["topk", "int9"]}, "unknown kind 'int9'"),
        ({"up": {"kind": "quantize", "bits": 9}}, "up.bits"),
        ({"up": {"kind": "topk", "fraction": 0}}, "up.fraction"),
        ({"parts": {"weights": "int8"}}, "compression.up and compression.down"),
    ],
)
def test_senseless_compression_is_refused(given, message):
    with pytest.raises(ValidationError, match=message):
        Compression.model_validate(given)


SIGNS = """
from fedcl.network import Codec

class Signs(Codec):
    def encode(self, values, rng):
        return values > 0, values.abs().mean()

    def decode(self, arrays, count):
        positive, size = arrays
        return (2 * positive - 1) * size
"""


def test_a_codec_of_ones_own(tmp_path):
    (tmp_path / "mine.py").write_text(SIGNS)
    given = {"up": [HALF, "mine:Signs"]}
    channel = Compression.model_validate(given, context={"base": tmp_path}).channel("up")
    tensors = {"w": torch.tensor([0.5, -2.0, 4.0, 1.0])}
    assert send(channel, tensors, zeros_like(tensors))["w"].tolist() == [0, -3, 3, 0]
