import math
import zlib

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcl.core.tensors import Sparse, map_tensors, tensors_in
from fedcl.network import WEIGHTS, Compression, Encoded, ModelFacts, pack, unpack
from fedcl.network.arrays import as_bytes, from_bytes
from fedcl.network.bits.forms import CARRIED, Importance, Largest, Weighted
from fedcl.network.broadcast import Broadcast, receive
from fedcl.network.encoded import CODED, Packed
from fedcl.network.factors import leading_factors
from fedcl.network.rows import pack_rows, unpack_rows
from fedcl.strategies.shared import triangle
from fedcl.strategies.shared.gram_factor import GramFactor

FORMS = {
    "fisher": Importance(),
    "pull": Weighted(by="fisher"),
    "knowledge": Largest(),
    "gram": GramFactor(40),
}


def noise(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def channel(bits, **facts):
    return Compression(bits=bits).channel("up", forms=FORMS, model=ModelFacts(**facts))


def send(through, payload, reference):
    """What arrives after a trip through real bytes, the bytes of each part, and the residual."""
    encoded, residual = through.encode_all(payload, reference=reference, residual=None, key=len)
    wire = {name: pack(part) for name, part in encoded.items()}
    assert [len(data) for data in wire.values()] == [part.size for part in encoded.values()]
    arrived = through.decode_all({name: unpack(data) for name, data in wire.items()}, reference)
    return arrived, {name: len(data) for name, data in wire.items()}, residual


def model(seed=0):
    shapes = {"conv": (16, 4, 3, 3), "wide": (60, 400), "tall": (300, 40), "bias": (60,)}
    return {name: noise(*shape, seed=seed + n) for n, (name, shape) in enumerate(shapes.items())}


def moved(weights, size=0.01):
    return {name: value + size * model(9)[name] for name, value in weights.items()}


def error(got, wanted):
    return math.hypot(*(float((got[name] - wanted[name]).double().norm()) for name in wanted))


@pytest.mark.parametrize("bits", [0.2, 0.3, 1, 4, 10])
def test_a_message_fills_its_budget_and_never_passes_it(bits):
    reference = model()
    _, sizes, _ = send(channel(bits), {WEIGHTS: moved(reference)}, reference)
    budget = bits * sum(tensor.numel() for tensor in reference.values()) / 8
    assert 0.8 * budget < sizes[WEIGHTS] <= budget


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_noise_is_coded_within_two_thirds_of_a_bit_of_shannons_bound(bits):
    change = noise(100, 400)
    arrived, _, _ = send(channel(bits), {WEIGHTS: {"w": change}}, {"w": 0 * change})
    lost = float((arrived[WEIGHTS]["w"] - change).square().mean())
    assert 4.0**-bits < lost < 4.0 ** -(bits - 2 / 3)


def test_a_change_of_low_rank_needs_a_fraction_of_a_bit():
    change = noise(200, 3) @ noise(3, 300, seed=1)
    arrived, _, _ = send(channel(0.2), {WEIGHTS: {"w": change}}, {"w": 0 * change})
    # 12,000 bits are 8 for each of the factors' 1,500 values.
    assert (arrived[WEIGHTS]["w"] - change).norm() < 2**-5 * change.norm()


@pytest.mark.parametrize("scale", [1e-20, 1e15])
def test_the_scale_of_the_values_makes_no_difference(scale):
    zeros = map_tensors(torch.zeros_like, model())
    usual = send(channel(1), {WEIGHTS: model()}, zeros)[0][WEIGHTS]
    scaled = {name: scale * value for name, value in model().items()}
    arrived = send(channel(1), {WEIGHTS: scaled}, zeros)[0][WEIGHTS]
    assert error(arrived, scaled) / scale == pytest.approx(error(usual, model()), rel=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_the_residual_is_what_did_not_arrive_and_the_inputs_stay(dtype):
    reference = map_tensors(lambda tensor: tensor.to(dtype), model())
    weights = map_tensors(lambda tensor: tensor.to(dtype), moved(model(), 1))
    before = map_tensors(torch.clone, [weights, reference])
    arrived, _, residual = send(channel(0.5), {WEIGHTS: weights}, reference)
    torch.testing.assert_close([weights, reference], before, rtol=0, atol=0)
    for name, wanted in weights.items():
        assert arrived[WEIGHTS][name].dtype == dtype
        left = CARRIED * (wanted.double() - arrived[WEIGHTS][name].double())
        slack = 8 * max(torch.finfo(dtype).eps, 1e-7)
        torch.testing.assert_close(residual[name].double(), left, rtol=0, atol=slack)


def test_what_is_no_trained_weight_arrives_exactly_or_nearly():
    reference = {"bn.running_var": torch.ones(3), "count": torch.ones(1), "steps": torch.tensor(1)}
    weights = {
        "bn.running_var": torch.tensor([1e-9, 3.3333, 700.1]),
        "count": torch.tensor([123457.0]),
        "steps": torch.tensor(2**60 + 1),
        "mask": noise(13) > 0,
        "empty": noise(0, 3),
        "grown": noise(5, 4),
    }
    through = channel(0.1, buffers=frozenset(reference))
    arrived = send(through, {WEIGHTS: weights}, reference)[0][WEIGHTS]
    assert list(arrived) == list(weights)
    for name, precision in {"bn.running_var": 2**-8, "grown": 2**-11}.items():
        torch.testing.assert_close(arrived.pop(name), weights.pop(name), rtol=precision, atol=0)
    torch.testing.assert_close(arrived, weights, rtol=0, atol=0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("part", [WEIGHTS, "fisher", "other"])
def test_divergence_shows_after_decoding(part, bad):
    tensors = moved(model())
    tensors["wide"][3, 4] = bad
    arrived = send(channel(0.3), {part: tensors}, model())[0][part]
    torch.testing.assert_close(arrived["wide"], tensors["wide"], equal_nan=True)


@pytest.mark.parametrize("alive", [None, noise(60, 400, seed=5) > 0])
def test_rows_of_a_kernel_are_differences_from_those_rows(alive):
    kernel = noise(60, 400)
    units = torch.arange(0, 60, 3)
    change = 0.01 * noise(20, 400, seed=1) * (1 if alive is None else alive[units])
    rows = pack_rows(kernel[units] + change, units, kernel, alive)
    through = channel(4, alive={} if alive is None else {"w": alive})
    arrived, sizes, residual = send(through, {WEIGHTS: {"w": rows}}, {"w": kernel})
    assert sizes[WEIGHTS] <= 4 * len(rows.values) / 8
    assert arrived[WEIGHTS]["w"].index.tolist() == units.tolist()
    lost = kernel[units] + change - unpack_rows(arrived[WEIGHTS]["w"], kernel, alive)
    assert lost.norm() < 0.35 * change.norm()
    torch.testing.assert_close(residual["w"][units], CARRIED * lost, rtol=0, atol=1e-6)
    assert not residual["w"][1::3].any()


def test_rows_that_the_receiver_holds_cost_their_positions_alone():
    kernel = noise(60, 400)
    units = torch.arange(0, 60, 3)
    rows = pack_rows(kernel[units], units, kernel, None)
    arrived, sizes, _ = send(channel(1), {WEIGHTS: {"w": rows}}, {"w": kernel})
    assert torch.equal(arrived[WEIGHTS]["w"].values, rows.values)
    assert sizes[WEIGHTS] < 50


@pytest.mark.parametrize(("bits", "kept"), [(0.1, 100), (3, 500), (6, 1000)])
def test_knowledge_keeps_its_largest_values_and_is_passed_on_without_further_loss(bits, kept):
    adaptive = Sparse((60, 400), torch.arange(0, 24_000, 24), noise(1000))
    uploaded = send(channel(bits), {"knowledge": {"0/w": adaptive}}, {})[0]["knowledge"]
    got = uploaded["0/w"]
    largest = adaptive.values.abs().topk(kept).indices.sort().values
    assert (got.shape, got.index.tolist()) == (adaptive.shape, adaptive.index[largest].tolist())
    torch.testing.assert_close(got.values, adaptive.values[largest], rtol=1 / 3 + 1e-6, atol=0)
    down = Compression(bits=bits).channel("down", forms=FORMS)
    passed_on = down.decode("knowledge", down.encode("knowledge", uploaded)[0])
    assert torch.equal(passed_on["0/w"].dense(), got.dense())


def test_a_fisher_is_the_product_of_its_sums_and_the_pull_keeps_its_offsets():
    fisher = torch.outer((3 * noise(60)).exp(), (3 * noise(400, seed=1)).exp()) * 1e-8
    offsets = torch.outer(noise(60, seed=2), noise(400, seed=3))
    reference = {"wide": noise(60, 400)}
    payload = {"fisher": {"wide": fisher}, "pull": {"wide": fisher * offsets}}
    arrived, sizes, _ = send(channel(0.3), payload, reference)
    # Each of the two sums is rounded by at most a fifth.
    torch.testing.assert_close(arrived["fisher"]["wide"], fisher, rtol=1.2**2 - 1, atol=0)
    counts = fisher > 0.01 * fisher.mean()
    got = arrived["pull"]["wide"] / arrived["fisher"]["wide"]
    assert (got - offsets)[counts].norm() < 0.1 * offsets[counts].norm()
    assert sum(sizes.values()) <= 0.3 * 2 * 24_000 / 8


def gram_of(rows):
    gram = torch.zeros(triangle.triangle_size(rows.shape[1]))
    triangle.add_gram(gram, rows)
    return {"gram": {"gram": gram}}


@pytest.mark.parametrize(("count", "most_bytes"), [(1, 200), (6, 700), (100, 2300)])
def test_a_gram_matrix_is_precise_in_each_feature_whatever_its_scale(count, most_bytes):
    scales = (4 * noise(40, seed=1)).exp()
    rows = noise(count, 40) * scales
    arrived, sizes, _ = send(channel(4), gram_of(rows), {})
    assert sizes["gram"] < most_bytes
    lengths = rows.norm(dim=0, keepdim=True)
    lost = (arrived["gram"]["gram"] - gram_of(rows)["gram"]["gram"]).abs()
    assert (lost / gram_of(lengths)["gram"]["gram"]).max() < 0.01


def test_a_gram_factor_is_the_same_for_other_rows_with_that_gram_matrix():
    rows = noise(6, 40)
    mixed = torch.linalg.qr(noise(6, 6, seed=1)).Q @ rows
    factors = [triangle.thin_factor(gram_of(r)["gram"]["gram"], 20) for r in (rows, mixed)]
    sent = [leading_factors(factor, 6, None).right for factor in factors]
    torch.testing.assert_close(sent[0].abs(), sent[1].abs(), rtol=0, atol=1e-3)
    torch.testing.assert_close(sent[0].T @ sent[0], rows.T @ rows, rtol=0, atol=1e-3)


def test_a_named_codec_takes_a_part_out_of_the_budget():
    through = Compression(bits=0.3, up="float16", parts={"fisher": "none"}).channel("up")
    payload = {part: {"w": noise(1000)} for part in (WEIGHTS, "fisher", "other")}
    arrived, _, _ = send(through, payload, {})
    assert torch.equal(arrived[WEIGHTS]["w"], noise(1000).half().float())
    assert torch.equal(arrived["fisher"]["w"], noise(1000))
    assert not torch.equal(arrived["other"]["w"], noise(1000))


@pytest.mark.parametrize("bits", ["none", None, 32])
def test_the_bits_of_float32_compress_nothing(bits):
    assert Compression(bits=bits).is_exact
    assert Compression(bits=bits).channel("down").exact


def test_a_part_that_its_receiver_would_refuse_as_too_large_is_sent_plainly():
    tensors = {"w": noise(70_000)}
    encoded, _ = channel(1, values=10).encode(WEIGHTS, tensors)
    assert encoded.entries is tensors
    coded, _ = channel(1).encode(WEIGHTS, tensors)
    with pytest.raises(ValueError, match="more values than this model can need"):
        channel(1, values=10).decode(WEIGHTS, coded)


# Damaged messages


def samples():
    """Pairs of a message's bytes and the function that decodes them."""
    reference = {"w": noise(12, 60), "rows": noise(9, 50), "bias": noise(12)}
    alive = noise(9, 50, seed=2) > 0
    units = torch.tensor([1, 4, 8])
    payload = {
        WEIGHTS: {
            "w": reference["w"] + torch.outer(noise(12, seed=1), noise(60, seed=2)),
            "rows": pack_rows(noise(3, 50, seed=3), units, reference["rows"], alive),
            "bias": noise(12, seed=4),
            "steps": torch.tensor(3),
        },
        "fisher": {"w": noise(12, 60).square()},
        "pull": {"w": noise(12, 60, seed=5)},
        "knowledge": {"0/w": Sparse.of(noise(12, 60), noise(12, 60) > 1)},
        "gram": gram_of(noise(3, 40))["gram"],
    }
    facts = ModelFacts(values=1182, alive={"rows": alive})
    up = Compression(bits=2).channel("up", forms=FORMS, model=facts)
    encoded, _ = up.encode_all(payload, reference=reference, residual=None, key=len)
    found = [
        (message, lambda e, part=part: up.decode(part, e, reference, payload))
        for part, message in encoded.items()
    ]
    change = {"w": noise(12, 60, seed=6)}
    for chain in ([{"kind": "topk", "fraction": 0.1}, "int2"], [{"kind": "lowrank", "rank": 2}]):
        chained = Compression(up=chain).channel("up", model=facts)
        message, _ = chained.encode(WEIGHTS, change, reference=reference)
        assert isinstance(message.entries["w"], Packed)
        found.append((message, lambda e, c=chained: c.decode(WEIGHTS, e, reference)))
    broadcast = Broadcast.at(reference, clients=1)
    for keep in (True, False):
        broadcast.publish(up, reference | change, key=0, budget=None, keep=keep)
    download = broadcast.message(broadcast.catch_up(0, {}), None)
    return [*found, (download, lambda e: receive(up, e, reference, {}).part)]


SAMPLES = samples()
DAMAGE = st.dictionaries(st.floats(0, 1, exclude_max=True), st.integers(1, 255), min_size=1)


def damaged(data, damage):
    changes = {int(place * len(data)): mask for place, mask in damage.items()}
    return bytes(byte ^ changes.get(place, 0) for place, byte in enumerate(data))


def coded_bytes(message):
    [entry] = message.entries.values()
    return as_bytes(entry.data if isinstance(entry, Packed) else entry)


def with_bytes(message, data):
    [(name, entry)] = message.entries.items()
    if name == CODED:
        return Encoded({CODED: from_bytes(data)})
    return Encoded({name: Packed(entry.shape, entry.dtype, from_bytes(data))})


@pytest.mark.parametrize(("message", "decode"), SAMPLES)
def test_every_truncation_is_refused(message, decode):
    assert decode(unpack(pack(message)))
    data = coded_bytes(message)
    for length in range(len(data)):
        with pytest.raises(ValueError, match="cut short"):
            decode(with_bytes(message, data[:length]))


@settings(derandomize=True, deadline=None, max_examples=150, database=None)
@given(st.sampled_from(SAMPLES[:-1]), DAMAGE)
def test_damaged_bytes_are_refused(sample, damage):
    message, decode = sample
    with pytest.raises(ValueError, match="damaged"):
        decode(with_bytes(message, damaged(coded_bytes(message), damage)))


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.sampled_from(SAMPLES), DAMAGE)
def test_damage_under_a_matching_checksum_is_refused_or_stays_small(sample, damage):
    message, decode = sample
    data = damaged(coded_bytes(message)[:-4], damage)
    try:
        part = decode(with_bytes(message, data + zlib.crc32(data).to_bytes(4, "little")))
    except ValueError:
        return
    assert sum(tensor.numel() for tensor in tensors_in(dict(part))) < 2**25


@pytest.mark.parametrize("shape", [(2, 5), (10, 64)])
def test_a_tiny_model_gets_more_than_its_headings_take(shape):
    change = {"w": torch.outer(noise(shape[0]), noise(shape[1])), "bias": noise(shape[0])}
    zeros = map_tensors(torch.zeros_like, change)
    arrived = send(channel(0.01), {WEIGHTS: change}, zeros)[0][WEIGHTS]
    assert error(arrived, change) < 0.1 * error(zeros, change)
