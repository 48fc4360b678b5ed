"""Tensors, levels and positions as little-endian bytes, and back from untrusted ones."""

import math
import struct
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedcl.network.encoded import Levels, bit_bytes, index_width, uses_bitmap
from fedcl.network.entropy import Reader, Writer

# A type's code is its place here, so new ones go at the end.
DTYPES = (
    torch.bool,
    torch.uint8,
    torch.uint16,
    torch.uint32,
    torch.uint64,
    torch.int8,
    torch.int16,
    torch.int32,
    torch.int64,
    torch.float16,
    torch.bfloat16,
    torch.float32,
    torch.float64,
    torch.complex32,
    torch.complex64,
    torch.complex128,
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
    torch.float4_e2m1fn_x2,
)
WORKING = {
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
    torch.float32: torch.float32,
    torch.float64: torch.float64,
}
"""The types that codecs apply to, and the type in which the arithmetic on each is done."""
MAX_RANK = 64


def dtype_name(dtype: torch.dtype) -> str:
    """A tensor type's name, such as `float32`."""
    return str(dtype).removeprefix("torch.")


def dtype_code(dtype: torch.dtype) -> int:
    """The number that stands for a tensor type on the wire."""
    if dtype not in DTYPES:
        raise ValueError(f"a tensor of {dtype} cannot be sent")
    return DTYPES.index(dtype)


def dtype_of(code: int) -> torch.dtype:
    """The tensor type that a number from the wire stands for."""
    if code >= len(DTYPES):
        raise ValueError(f"unknown tensor type {code}")
    return DTYPES[code]


def tensor_bytes(tensor: Tensor) -> bytes:
    """A tensor's values in row-major order. Booleans take one bit each."""
    if tensor.numel() == 0:
        return b""
    # The copy settles device, strides and lazy conjugation at once.
    flat = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach()).view(-1)
    if tensor.dtype is torch.bool:
        return np.packbits(flat.numpy(), bitorder="little").tobytes()
    return flat.view(torch.uint8).numpy().tobytes()


def from_bytes(data: bytes) -> Tensor:
    """Bytes as a tensor, in which form they can travel and be stored."""
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy())


def as_bytes(entry: object) -> bytes:
    """The inverse of `from_bytes`. Raises ValueError for anything else."""
    if not (isinstance(entry, Tensor) and entry.dtype is torch.uint8 and entry.ndim == 1):
        raise ValueError("it should be a string of bytes")
    return entry.numpy(force=True).tobytes()


def write_tensor(out: Writer, tensor: Tensor) -> None:
    """Add a tensor's values to an entropy-coded message, exactly."""
    out.raw(tensor_bytes(tensor))


def read_tensor(source: Reader, dtype: torch.dtype, count: int) -> Tensor:
    """The flat tensor that `write_tensor` wrote. Its `count` must have been claimed."""
    length = bit_bytes(count) if dtype is torch.bool else count * dtype.itemsize
    return WireReader(source.raw(length)).tensor(dtype, count)


def write_shape(out: Writer, shape: Sequence[int]) -> None:
    """Add a shape to an entropy-coded message."""
    out.number(len(shape), MAX_RANK + 1)
    for side in shape:
        out.size(side)


def read_shape(source: Reader) -> tuple[int, ...]:
    """The shape that `write_shape` wrote."""
    return possible(tuple(source.size() for _ in range(source.number(MAX_RANK + 1))))


def possible(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The shape. Raises ValueError if no tensor can have it."""
    # An empty tensor has no data to bound its other sides, and their strides could overflow.
    if len(shape) > MAX_RANK or math.prod(side or 1 for side in shape) >= 1 << 56:
        raise ValueError("its shape is too large for any tensor")
    return shape


def level_bytes(levels: Levels) -> bytes:
    """Quantisation levels, packed at their number of bits."""
    values = levels.checked()
    if levels.bits < 8:
        bits = np.unpackbits(values[:, None], axis=1, count=levels.bits, bitorder="little")
        values = np.packbits(bits, bitorder="little")
    return values.tobytes()


def position_bytes(index: Tensor, places: int) -> bytes:
    """The count of some ascending positions, then a list or a bitmap, whichever is shorter."""
    positions = index.cpu().numpy()
    _check_positions(positions, places)
    count = struct.pack("<I", len(positions))
    if not uses_bitmap(places, len(positions)):
        return count + positions.astype(f"<u{index_width(places)}").tobytes()
    bitmap = np.zeros(places, dtype=bool)
    bitmap[positions] = True
    return count + np.packbits(bitmap, bitorder="little").tobytes()


def _check_positions(positions: np.ndarray, places: int) -> None:
    if places > 1 << 32:
        raise ValueError(f"a sparse tensor has at most 2**32 places, not {places}")
    if len(positions) and (
        positions[0] < 0 or positions[-1] >= places or (positions[1:] <= positions[:-1]).any()
    ):
        raise ValueError(f"positions must ascend, and lie within {places} places")


class WireReader:
    """Reads an untrusted message from its start, and raises ValueError if it is malformed.

    Nothing is allocated until its bytes are known to be there.
    """

    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def take(self, length: int) -> memoryview:
        """The next `length` bytes."""
        if length > len(self.rest):
            raise ValueError(f"the message is cut short by {length - len(self.rest)} bytes or more")
        taken = self.rest[:length]
        self.rest = self.rest[length:]
        return taken

    def number(self, width: int) -> int:
        """The next `width` bytes, as an unsigned integer."""
        return int.from_bytes(self.take(width), "little")

    def tensor(self, dtype: torch.dtype, count: int) -> Tensor:
        """A flat tensor of `count` values, as `tensor_bytes` wrote it."""
        if count == 0:
            return torch.empty(0, dtype=dtype)
        if dtype is torch.bool:
            return torch.from_numpy(self._bits(count).view(bool))
        data = np.frombuffer(self.take(count * dtype.itemsize), dtype=np.uint8)
        tensor = torch.empty(count, dtype=dtype)
        tensor.view(torch.uint8).numpy()[:] = data
        return tensor

    def levels(self, bits: int, count: int) -> Levels:
        """`count` levels of `bits` each, as `level_bytes` wrote them."""
        if bits == 8 or count == 0:
            return Levels(self.tensor(torch.uint8, count), bits)
        rows = self._bits(count * bits).reshape(count, bits)
        values = rows[:, 0].copy()
        for bit in range(1, bits):
            values |= rows[:, bit] << bit
        return Levels(torch.from_numpy(values), bits)

    def positions(self, places: int) -> Tensor:
        """Positions among so many `places`, as `position_bytes` wrote them."""
        count = self.number(4)
        if uses_bitmap(places, count):
            positions = np.flatnonzero(self._bits(places).view(bool))
            if len(positions) != count:
                raise ValueError(f"a bitmap marks {len(positions)} positions, not {count}")
        else:
            width = index_width(places)
            positions = np.frombuffer(self.take(count * width), dtype=f"<u{width}")
        positions = positions.astype(np.int64)
        _check_positions(positions, places)
        return torch.from_numpy(positions)

    def _bits(self, count: int) -> np.ndarray:
        data = np.frombuffer(self.take(bit_bytes(count)), dtype=np.uint8)
        bits = np.unpackbits(data, bitorder="little")
        if bits[count:].any():
            raise ValueError("the bits that pad a byte must be 0")
        return bits[:count]
