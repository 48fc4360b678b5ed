"""What a message says of a tensor before its values: its name, its shape and its positions.

A tensor that has the name, shape and type of one of the receiver's weights is given by its number.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from fedcl.core.tensors import Sparse, Tensors
from fedcl.network.arrays import DTYPES, dtype_code, read_shape, write_shape
from fedcl.network.entropy import Reader, Writer
from fedcl.network.rows import holds_rows, pack_rows, unpack_rows


class Extent(IntEnum):
    """Which of a tensor's values are sent."""

    WHOLE = 0
    PLACES = 1
    """Those of a `Sparse`."""
    ROWS = 2
    """Some rows of one of the receiver's weights."""
    LIVING_ROWS = 3
    """The same, without the entries that the model's masks switch off."""


@dataclass(frozen=True, kw_only=True)
class Heading:
    """One tensor of a part. Its values are coded as a dense tensor of `shape`."""

    name: str
    extent: Extent
    dtype: torch.dtype
    full_shape: tuple[int, ...]
    """The shape of the tensor or the `Sparse` that is sent."""
    index: Tensor | None
    count: int
    """How many values a `Sparse` of the extent `PLACES` has."""
    known: Tensor | None
    """The receiver's weight that it is like, or that it holds rows of."""
    alive: Tensor | None
    """That weight's mask, if it has one."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape in which the values are coded."""
        if self.extent is Extent.PLACES:
            return (self.count,)
        if self.index is None or self.known is None:
            return self.full_shape
        return (len(self.index), *self.known.shape[1:])

    def within(self, tensor: Tensor | None) -> Tensor | None:
        """Of a tensor that is shaped like `known`, the entries that stand where the values do."""
        if tensor is None or self.extent is Extent.PLACES:
            return None
        return tensor if self.index is None else tensor[self.index.to(tensor.device)]

    def values_of(self, entry: Tensor | Sparse) -> Tensor:
        """The dense tensor that is coded for this entry."""
        if isinstance(entry, Tensor):
            return entry.detach()
        if self.extent is Extent.PLACES or self.known is None:
            return entry.values.detach()
        return unpack_rows(entry, self.known, self._packing_mask)

    def entry_of(self, values: Tensor) -> Tensor | Sparse:
        """The inverse of `values_of`."""
        if self.index is None:
            return values
        index = self.index.to(values.device)
        if self.extent is Extent.PLACES or self.known is None:
            return Sparse(self.full_shape, index, values)
        return pack_rows(values, index, self.known, self._packing_mask)

    @property
    def _packing_mask(self) -> Tensor | None:
        return self.alive if self.extent is Extent.LIVING_ROWS else None


class Headings:
    """Writes and reads headings, for a receiver that holds the weights `reference`."""

    def __init__(self, reference: Tensors, alive: Mapping[str, Tensor]) -> None:
        self._reference = reference
        self._alive = alive
        self._names = sorted(reference)
        self._numbers = {name: number for number, name in enumerate(self._names)}

    def write(self, out: Writer, name: str, entry: Tensor | Sparse) -> Heading:
        """Add the heading of an entry to a message."""
        extent, known = self._extent(name, entry)
        values = entry.values if isinstance(entry, Sparse) else entry
        out.number(extent, len(Extent))
        out.flag(known is not None)
        if known is not None:
            out.number(self._numbers[name], len(self._names))
        else:
            out.text(name)
            out.number(dtype_code(values.dtype), len(DTYPES))
            write_shape(out, entry.shape)
        index = entry.index if isinstance(entry, Sparse) else None
        if index is not None:
            out.positions(index.numpy(force=True), math.prod(entry.shape))
        if extent is Extent.PLACES:
            out.size(len(values))
        heading = Heading(
            name=name,
            extent=extent,
            dtype=values.dtype,
            full_shape=tuple(entry.shape),
            index=index,
            count=values.numel(),
            known=known,
            alive=self._mask(name, known),
        )
        out.claim(math.prod(heading.shape))
        return heading

    def read(self, source: Reader) -> Heading:
        """The next heading. Its values have been claimed."""
        extent = Extent(source.number(len(Extent)))
        has_rows = extent in (Extent.ROWS, Extent.LIVING_ROWS)
        known = None
        if source.flag():
            if not self._names:
                raise ValueError("it speaks of weights that the receiver does not hold")
            name = self._names[source.number(len(self._names))]
            known = self._reference[name]
            dtype = known.dtype
            shape = tuple(known.shape[: 1 if has_rows else None])
        else:
            name = source.text()
            dtype = DTYPES[source.number(len(DTYPES))]
            shape = read_shape(source)
        alive = self._mask(name, known)
        lacks_mask = extent is Extent.LIVING_ROWS and alive is None
        if has_rows and (known is None or not shape or lacks_mask):
            raise ValueError(f"{name!r:.100} has no such rows")
        index = None
        if extent is not Extent.WHOLE:
            index = torch.from_numpy(source.positions(math.prod(shape)))
        heading = Heading(
            name=name,
            extent=extent,
            dtype=dtype,
            full_shape=shape,
            index=index,
            count=source.size() if extent is Extent.PLACES else 0,
            known=known,
            alive=alive,
        )
        source.claim(math.prod(heading.shape))
        return heading

    def _extent(self, name: str, entry: Tensor | Sparse) -> tuple[Extent, Tensor | None]:
        """The entry's extent, and the receiver's weight that gives its shape, if one does."""
        known = self._reference.get(name)
        if isinstance(entry, Tensor):
            form = None if known is None else (known.shape, known.dtype)
            return Extent.WHOLE, known if form == (entry.shape, entry.dtype) else None
        if known is None or not known.ndim:
            return Extent.PLACES, None
        if holds_rows(entry, known, None):
            return Extent.ROWS, known
        if (alive := self._mask(name, known)) is not None and holds_rows(entry, known, alive):
            return Extent.LIVING_ROWS, known
        return Extent.PLACES, None

    def _mask(self, name: str, known: Tensor | None) -> Tensor | None:
        alive = self._alive.get(name)
        return None if known is None or alive is None or alive.shape != known.shape else alive
