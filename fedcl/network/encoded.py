"""A payload's parts before and after encoding, and their length on the wire."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedcl.core.tensors import Sparse, Tensors

Part = Mapping[str, Tensor | Sparse]
Payload = dict[str, Part]
"""Parts by the name that the ledger gives them. `weights` takes the direction's codec; any other
part (`fisher`, `knowledge`, ...) travels exactly unless the scenario names it."""

WEIGHTS = "weights"
CODED = "#coded"
"""The name of the bytes that stand for a whole part."""


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What both ends of a channel know of the model."""

    values: int = 1 << 24
    """How many values its shared tensors can have. That bounds what a message may claim."""
    buffers: frozenset[str] = frozenset()
    alive: Mapping[str, Tensor] = field(default_factory=dict)
    """For each masked kernel, the entries that count."""
    device: torch.device = field(default=torch.device("cpu"))


def dense(payload: Payload, part: str) -> Tensors:
    """The dense tensors of a part; none if the part is absent."""
    return {name: t for name, t in payload.get(part, {}).items() if isinstance(t, Tensor)}


MESSAGE_HEADER = 8
ENTRY_HEADER = 5
ARRAY_HEADER = 5
COUNT = 4


@dataclass(frozen=True, eq=False)
class Levels:
    """Whole numbers below 2**bits. They take a uint8 each in memory, and `bits` on the wire."""

    values: Tensor
    bits: int

    def checked(self) -> NDArray[np.uint8]:
        """The flat values on the CPU. Raises ValueError unless they fit `bits`."""
        values = self.values.numpy(force=True).reshape(-1)
        if values.dtype != np.uint8 or not 1 <= self.bits <= 8:
            raise ValueError("levels are uint8 and take 1 to 8 bits")
        if int(values.max(initial=0)) >> self.bits:
            raise ValueError(f"a level does not fit {self.bits} bits")
        return values


Array = Tensor | Levels


@dataclass(frozen=True, eq=False)
class Coded:
    """One float tensor after a lossy codec."""

    shape: tuple[int, ...]
    dtype: str
    """The type that decoding restores, such as `float32`."""
    count: int
    """How many values `arrays` stand for."""
    arrays: tuple[Array, ...]
    index: Tensor | None = None
    """The flat positions of the values, unless they fill the tensor."""
    delta: bool = False
    """Whether the values are differences from the receiver's reference."""
    sparse: bool = False
    """Whether it was sent as a `Sparse`, and so decodes to one."""


@dataclass(frozen=True, eq=False)
class Packed:
    """A `Coded` whose positions and arrays are entropy-coded into the bytes `data`."""

    shape: tuple[int, ...]
    dtype: str
    data: Tensor


Entry = Tensor | Sparse | Coded | Packed


@dataclass(frozen=True, eq=False)
class Encoded:
    """One part of a payload, ready to send. Its tensors stay on their device until `pack`."""

    entries: Mapping[str, Entry]

    @cached_property
    def size(self) -> int:
        """The length of `pack(self)`."""
        size = MESSAGE_HEADER
        for name, entry in self.entries.items():
            size += ENTRY_HEADER + len(name.encode()) + COUNT * len(entry.shape)
            size += body_size(entry)
        return size


def bit_bytes(bits: int) -> int:
    """The bytes that so many bits take."""
    return (bits + 7) // 8


def index_width(places: int) -> int:
    """The bytes of one index into so many places."""
    return 1 if places <= 1 << 8 else 2 if places <= 1 << 16 else 4


def uses_bitmap(places: int, kept: int) -> bool:
    """Whether `kept` positions among `places` are shorter as a bitmap than as a list of indices."""
    return bit_bytes(places) < kept * index_width(places)


def body_size(entry: Entry) -> int:
    """The bytes of an entry after its name and shape."""
    if isinstance(entry, Tensor):
        return _data(entry)
    if isinstance(entry, Packed):
        return COUNT + _data(entry.data)
    size = 0
    if entry.index is not None:
        places = math.prod(entry.shape)
        size = COUNT + min(bit_bytes(places), entry.index.numel() * index_width(places))
    if isinstance(entry, Sparse):
        return size + COUNT + _data(entry.values)
    arrays = sum(ARRAY_HEADER + _data(array) for array in entry.arrays)
    return size + COUNT * entry.sparse + 1 + arrays


def _data(array: Array) -> int:
    if isinstance(array, Levels):
        return bit_bytes(array.values.numel() * array.bits)
    return bit_bytes(array.numel()) if array.dtype is torch.bool else array.nbytes
