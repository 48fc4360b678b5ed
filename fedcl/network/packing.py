"""Entropy coding of a `Coded` tensor's positions and levels. It changes no value."""

import math

import torch

from fedcl.network.arrays import DTYPES, as_bytes, dtype_code, from_bytes, read_tensor, write_tensor
from fedcl.network.encoded import Array, Coded, Levels, Packed, body_size
from fedcl.network.entropy import Reader, Writer


def shorter(coded: Coded) -> Coded | Packed:
    """The tensor as it is or packed, whichever takes fewer bytes."""
    is_reduced = coded.index is None and coded.count != math.prod(coded.shape)
    has_levels = any(isinstance(array, Levels) for array in coded.arrays)
    if not (is_reduced or has_levels or coded.index is not None):
        return coded
    packed = _packed(coded)
    # Only the packed form can say how many values stand for the whole tensor.
    return packed if is_reduced or body_size(packed) < body_size(coded) else coded


def _packed(coded: Coded) -> Packed:
    out = Writer()
    out.flag(coded.delta)
    out.flag(coded.sparse)
    out.flag(coded.index is not None)
    if coded.index is not None:
        out.positions(coded.index.numpy(force=True), math.prod(coded.shape))
    out.size(coded.count)
    out.number(len(coded.arrays), 256)
    for array in coded.arrays:
        out.flag(isinstance(array, Levels))
        if isinstance(array, Levels):
            out.number(array.bits - 1, 8)
            out.size(array.values.numel())
            out.symbols(array.checked())
        else:
            out.number(dtype_code(array.dtype), len(DTYPES))
            out.size(array.numel())
            write_tensor(out, array)
    return Packed(shape=coded.shape, dtype=coded.dtype, data=from_bytes(out.finish()))


def unpacked(packed: Packed, most_values: int, device: torch.device) -> Coded:
    """The inverse of `shorter`. Raises ValueError if the bytes are malformed, or if they hold more
    than `most_values` positions, levels and other values."""
    source = Reader(as_bytes(packed.data), most_values)
    delta = source.flag()
    sparse = source.flag()
    index = None
    if source.flag():
        index = torch.from_numpy(source.positions(math.prod(packed.shape))).to(device)
    count = source.size()
    source.claim(count)
    arrays = tuple(_read_array(source, device) for _ in range(source.number(256)))
    source.finish()
    if (sparse and (index is None or delta)) or (
        index is not None and not sparse and count != len(index)
    ):
        raise ValueError("its positions do not fit its values")
    return Coded(
        shape=packed.shape,
        dtype=packed.dtype,
        count=count,
        arrays=arrays,
        index=index,
        delta=delta,
        sparse=sparse,
    )


def _read_array(source: Reader, device: torch.device) -> Array:
    has_levels = source.flag()
    kind = source.number(8 if has_levels else len(DTYPES))
    count = source.size()
    source.claim(count)
    if not has_levels:
        return read_tensor(source, DTYPES[kind], count).to(device)
    values = torch.from_numpy(source.symbols(count)).to(torch.uint8)
    levels = Levels(values, bits=kind + 1)
    levels.checked()
    return Levels(values.to(device), levels.bits)
