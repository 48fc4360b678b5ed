import math
import struct
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcl.core.tensors import Sparse, tensors_in
from fedcl.network import WEIGHTS, Compression, Encoded, Levels, pack, unpack
from fedcl.network.arrays import DTYPES

CHAIN = [{"kind": "topk", "fraction": 0.25}, "int4"]
CHANNEL = Compression(up=CHAIN, parts={"fisher": CHAIN}).channel("up")
REFERENCE = {"w": torch.zeros(4, 10)}
TENSORS = {
    "w": torch.arange(40.0).view(4, 10),
    "whole": torch.ones(3),
    "mask": torch.tensor([True, False, True]),
    "s": Sparse((300,), torch.tensor([2, 299]), torch.tensor([1.0, 2.0])),
    "i": Sparse((9,), torch.tensor([0, 4, 8]), torch.tensor([1, 2, 3], dtype=torch.int8)),
}
ENCODED = CHANNEL.encode(WEIGHTS, TENSORS, reference=REFERENCE)[0]
MESSAGE = pack(ENCODED)
FLOAT32, BOOL = 11, 0


def entry(form, dtype, shape, body=b""):
    return struct.pack(f"<HcBBB{len(shape)}I", 1, b"w", form, dtype, len(shape), *shape) + body


def message(*entries):
    return b"FCL\x01" + struct.pack("<I", len(entries)) + b"".join(entries)


def test_the_bytes_are_the_documented_ones():
    dense = torch.tensor([1.0, -2.0])
    assert pack(Encoded({"w": dense})) == message(entry(0, FLOAT32, [2], struct.pack("<2f", 1, -2)))
    assert pack(Encoded({"w": TENSORS["mask"]})) == message(entry(0, BOOL, [3], b"\x05"))
    body = struct.pack("<I2HI2f", 2, 2, 299, 2, 1, 2)
    assert pack(Encoded({"w": TENSORS["s"]})) == message(entry(3, FLOAT32, [300], body))
    encoded, _ = (
        Compression(up="int2").channel("up").encode(WEIGHTS, {"w": torch.tensor([3.0, -3, 0])})
    )
    body = struct.pack("<BBIBBIf", 2, 128 + 2, 3, 0b01_00_10, FLOAT32, 1, 3)
    assert pack(encoded) == message(entry(4, FLOAT32, [3], body))


@pytest.mark.filterwarnings("ignore:ComplexHalf")
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_and_shape_comes_back(dtype):
    raw = torch.arange(6 * dtype.itemsize, dtype=torch.uint8)
    flat = raw % 2 == 0 if dtype is torch.bool else raw.view(dtype)
    tensors = {"größe": flat.view(2, 3), "": flat[1], "empty": flat[:0].view(3, 0)}
    encoded = Encoded(tensors)
    assert len(pack(encoded)) == encoded.size
    back = unpack(pack(encoded)).entries
    assert [(n, t.shape, t.dtype) for n, t in back.items()] == [
        (n, t.shape, t.dtype) for n, t in tensors.items()
    ]
    assert torch.equal(back["größe"].view(-1).view(torch.uint8), flat.view(torch.uint8))


def test_views_and_parameters_are_packed_by_value():
    grid = torch.arange(6.0).view(2, 3)
    tensors = {
        "transposed": grid.T,
        "expanded": grid[:1].expand(4, 3),
        "parameter": torch.nn.Parameter(grid),
        "conjugate": torch.tensor([1 + 2j]).conj(),
    }
    torch.testing.assert_close(unpack(pack(Encoded(tensors))).entries, tensors, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("places", "kept", "cost"),
    [
        (256, 0, 0),
        (256, 31, 31),
        (256, 33, 32),
        (257, 2, 4),
        (65_536, 2, 4),
        (65_537, 2, 8),
        (65_537, 3000, 8193),
        (2**32, 2, 8),
    ],
)
def test_positions_take_the_cheaper_form(places, kept, cost):
    shape = (places // 2, 2) if places % 2 == 0 else (places, 1)
    index = torch.arange(places - kept, places)
    encoded = Encoded({"w": Sparse(shape, index, torch.ones(kept))})
    assert encoded.size == len(pack(encoded)) == 8 + (5 + 1 + 8) + (4 + cost) + (4 + 4 * kept)
    assert torch.equal(unpack(pack(encoded)).entries["w"].index, index)


@pytest.mark.parametrize("index", [[3, 1], [1, 1], [-1, 2], [2, 8]])
def test_positions_that_a_bitmap_would_garble_are_not_packed(index):
    with pytest.raises(ValueError, match="'w': positions must ascend"):
        pack(Encoded({"w": Sparse((8,), torch.tensor(index), torch.ones(2))}))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(
    shapes=st.lists(st.lists(st.integers(0, 9), max_size=3), max_size=4),
    fraction=st.floats(0.001, 1),
    bits=st.integers(1, 8),
    block=st.integers(1, 70),
)
def test_any_message_has_its_size_and_comes_back(shapes, fraction, bits, block):
    chain = [
        {"kind": "topk", "fraction": fraction},
        {"kind": "quantize", "bits": bits, "block": block},
    ]
    channel = Compression(parts={"fisher": chain}).channel("down")
    tensors = {
        str(place): torch.arange(float(math.prod(shape))).sin().view(shape)
        for place, shape in enumerate(shapes)
    }
    encoded, _ = channel.encode("fisher", tensors)
    data = pack(encoded)
    assert len(data) == encoded.size
    near, far = channel.decode("fisher", encoded), channel.decode("fisher", unpack(data))
    torch.testing.assert_close(near, far, rtol=0, atol=0)


def test_every_truncation_is_refused():
    for length in range(len(MESSAGE)):
        with pytest.raises(ValueError, match="cut short"):
            unpack(MESSAGE[:length])


@settings(derandomize=True, deadline=None, max_examples=400, database=None)
@given(st.dictionaries(st.integers(0, len(MESSAGE) - 1), st.integers(0, 255), max_size=3))
def test_damaged_bytes_are_refused_or_stay_small(damage):
    data = bytes(damage.get(place, byte) for place, byte in enumerate(MESSAGE))
    try:
        encoded = unpack(data)
        part = CHANNEL.decode(WEIGHTS, encoded, REFERENCE)
    except ValueError:
        return
    assert encoded.size == len(data)
    assert sum(tensor.numel() for tensor in tensors_in(part)) <= 8 * len(data)


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"FCL\x02" + MESSAGE[4:], "format 1"),
        (MESSAGE + b"\0", "follow the end"),
        (message(entry(0, BOOL, [0]), entry(0, BOOL, [0])), "twice"),
        (message(entry(1, FLOAT32, [0])), "unknown form"),
        (message(entry(0, 99, [0])), "unknown tensor type"),
        (message(entry(0, BOOL, [3], b"\x0f")), "pad"),
        (message(entry(0, FLOAT32, [2**25, 2**25])), "cut short"),
        (message(entry(0, FLOAT32, [0, 2**31, 2**31, 2**31])), "too large"),
        (message(entry(3, FLOAT32, [2**20, 2**20], bytes(8))), "places"),
        (message(entry(3, FLOAT32, [100], struct.pack("<IBI", 1, 100, 0))), "lie within"),
        (message(entry(3, FLOAT32, [100], struct.pack("<I2BI", 2, 7, 7, 0))), "ascend"),
        (message(entry(3, FLOAT32, [8], struct.pack("<IBI", 2, 0b111, 0))), "marks 3"),
    ],
)
def test_inconsistent_bytes_are_refused(data, reason):
    with pytest.raises(ValueError, match=reason):
        unpack(data)


def levels(count, level=0, bits=4):
    return Levels(torch.full((count,), level, dtype=torch.uint8), bits)


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("w", {"shape": (10, 4)}, "no reference"),
        ("w", {"delta": False}, "only sparsified as a difference"),
        ("w", {"dtype": "int64"}, "exactly"),
        ("whole", {"arrays": ()}, "levels of 4 bits"),
        ("whole", {"arrays": (levels(3, bits=8), torch.ones(1))}, "levels of 4 bits"),
        ("whole", {"arrays": (levels(3, 15), torch.ones(1))}, "out of range"),
        ("whole", {"arrays": (levels(3), -torch.ones(1))}, "out of range"),
        ("whole", {"arrays": (levels(3), torch.ones(2))}, "expected 1 values"),
        ("whole", {"shape": (2**25, 2**25)}, f"expected {2**50} values"),
    ],
)
def test_content_that_does_not_fit_the_codec_is_refused(name, change, reason):
    data = pack(Encoded({name: replace(ENCODED.entries[name], **change)}))
    with pytest.raises(ValueError, match=reason):
        CHANNEL.decode(WEIGHTS, unpack(data), REFERENCE)


def test_a_few_kept_values_cannot_claim_a_huge_tensor():
    coded = CHANNEL.encode("fisher", {"w": torch.ones(4)})[0].entries["w"]
    data = pack(Encoded({"w": replace(coded, shape=(2**16, 2**16))}))
    with pytest.raises(ValueError, match=f"keeps 1 of {2**32} values, not {2**30}"):
        CHANNEL.decode("fisher", unpack(data))


@pytest.mark.parametrize(("codec", "reason"), [("none", "exactly"), ("int4", "does not sparsify")])
def test_another_channels_message_is_refused(codec, reason):
    with pytest.raises(ValueError, match=reason):
        Compression(up=codec).channel("up").decode(WEIGHTS, ENCODED, REFERENCE)
