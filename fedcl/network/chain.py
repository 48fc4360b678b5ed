"""Applies a chain of codecs to one part: take differences, choose values, then encode them."""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

import numpy as np
import torch
from torch import Tensor

from fedcl.core.tensors import Sparse, Tensors
from fedcl.network.arrays import WORKING, dtype_name
from fedcl.network.codecs import Codec, Difference, Sparsifier
from fedcl.network.codecs.cast import saturate
from fedcl.network.encoded import Array, Coded, Entry, Levels, Packed, Part
from fedcl.network.packing import shorter, unpacked

_NAMED = {dtype_name(dtype): dtype for dtype in WORKING}


class CodecChain:
    """At most one sparsifier or difference, then one codec for the values that are left.

    A `reference` of None stands for a part that is never sent as differences, where the first
    stage applies to every dense tensor. Otherwise it applies to the differences alone, because a
    weight that is left out must keep its value and not become zero.
    """

    def __init__(self, codecs: Sequence[Codec]) -> None:
        self.sparsifier = codecs[0] if isinstance(codecs[0], Sparsifier) else None
        self.difference = codecs[0] if isinstance(codecs[0], Difference) else None
        self.codec = codecs[-1]
        self.keeps_values = type(self.codec).encode is Codec.encode
        first_stage = self.sparsifier or self.difference
        self.exact = self.keeps_values and first_stage is None
        self.carries_error = first_stage is not None and first_stage.error_feedback

    def encode(
        self,
        tensors: Part,
        reference: Tensors | None,
        residual: Tensors | None,
        rng: np.random.Generator,
    ) -> tuple[dict[str, Entry], Tensors | None]:
        """The entries to send and, if `residual` is not None, what they leave out."""
        entries: dict[str, Entry] = dict(tensors)
        candidates: Tensors = {}
        for name, tensor in tensors.items():
            given = tensor.values if isinstance(tensor, Sparse) else tensor
            # The least error could make a small variance negative.
            if given.dtype not in WORKING or name.endswith("running_var"):
                continue
            values = given.detach().to(WORKING[given.dtype]).reshape(-1)
            if isinstance(tensor, Sparse):
                if not self.keeps_values:
                    entries[name] = self._write(tensor, values, rng, tensor.index)
                continue
            if (base := _like(reference, name, tensor.shape)) is not None:
                values = values - base.to(values)
            if (self.sparsifier or self.difference) and (base is not None or reference is None):
                if (owed := _like(residual, name, tensor.shape)) is not None:
                    values = values + owed.to(values)
                candidates[name] = values
            elif not self.keeps_values:
                entries[name] = self._write(tensor, values, rng, delta=base is not None)

        left = {name: owed for name, owed in (residual or {}).items() if name not in tensors}
        for name, index in self._choose(candidates, rng).items():
            values = candidates[name]
            coded = self._write(tensors[name], values[index], rng, index, reference is not None)
            entries[name] = coded
            if residual is not None:
                # A residual implies a reference, so `values` is a difference made above.
                error = values[index] - self._read(coded) if self.codec.contracts else 0.0
                values[index] = error
                left[name] = values.view(coded.shape)
        for name, values in candidates.items() if self.difference else ():
            entries[name], error = self._reduced(tensors[name], values, rng, reference is not None)
            left[name] = error
        packed = {n: shorter(e) if isinstance(e, Coded) else e for n, e in entries.items()}
        return packed, None if residual is None else left

    def decode(
        self,
        entries: Mapping[str, Entry],
        reference: Tensors | None,
        most_values: int,
        device: torch.device,
    ) -> Part:
        """The part that `entries` stand for. Raises ValueError if they do not fit these codecs, or
        if their packed tensors have more than `most_values` together."""
        plain = _unpacked(entries, most_values, device)
        self._check_kept(plain)
        part: dict[str, Tensor | Sparse] = {}
        for name, entry in plain.items():
            if not isinstance(entry, Coded):
                part[name] = entry
                continue
            try:
                part[name] = self._restore(name, entry, reference)
            except ValueError as error:
                raise ValueError(f"cannot decode {name!r}: {error}") from error
        return part

    def _reduced(
        self, source: Tensor | Sparse, values: Tensor, rng: np.random.Generator, delta: bool
    ) -> tuple[Coded, Tensor]:
        """The flat `values` after the difference stage and the codec, and what that leaves out."""
        assert self.difference is not None
        tensor = values.view(source.shape)
        reduced = self.difference.reduce(tensor, rng)
        coded = self._write(source, reduced, rng, delta=delta)
        arrived = self._read(coded) if self.codec.contracts else reduced
        return coded, tensor - self.difference.expand(arrived, tensor.shape)

    def _choose(self, candidates: Tensors, rng: np.random.Generator) -> Tensors:
        """Each tensor's positions among those that the sparsifier picks from all of them."""
        if self.sparsifier is None or not candidates:
            return {}
        flat = torch.cat(list(candidates.values()))
        index = self.sparsifier.select(flat, rng) if len(flat) else flat.long()
        index = index.to(flat.device)
        starts = list(accumulate(map(len, candidates.values()), initial=0))
        cuts = torch.searchsorted(index, index.new_tensor(starts)).tolist()
        spans = zip(candidates, starts, pairwise(cuts), strict=False)
        return {name: index[low:high] - start for name, start, (low, high) in spans}

    def _write(
        self,
        source: Tensor | Sparse,
        values: Tensor,
        rng: np.random.Generator,
        index: Tensor | None = None,
        delta: bool = False,
    ) -> Coded:
        dtype = dtype_name(source.values.dtype if isinstance(source, Sparse) else source.dtype)
        arrays = tuple(map(_flat, self.codec.encode(values, rng)))
        sparse = isinstance(source, Sparse)
        return Coded(
            shape=tuple(source.shape),
            dtype=dtype,
            count=len(values),
            arrays=arrays,
            index=index,
            delta=delta,
            sparse=sparse,
        )

    def _read(self, coded: Coded) -> Tensor:
        if coded.dtype not in _NAMED:
            raise ValueError(f"{coded.dtype} only travels exactly")
        values = self.codec.decode(coded.arrays, coded.count)
        if values.shape != (coded.count,):
            raise ValueError(f"expected {coded.count} values, not {tuple(values.shape)}")
        return values.to(WORKING[_NAMED[coded.dtype]])

    def _restore(self, name: str, coded: Coded, reference: Tensors | None) -> Tensor | Sparse:
        base = _like(reference, name, coded.shape) if coded.delta else None
        if coded.delta and base is None:
            raise ValueError(f"it is a difference, and no reference has its shape {coded.shape}")
        values = self._read(coded)
        index = coded.index
        dtype = _NAMED[coded.dtype]
        if index is not None and coded.sparse:
            return Sparse(coded.shape, index, saturate(values, dtype))
        if index is None and coded.count != math.prod(coded.shape):
            if not self.difference or coded.count != self.difference.reduced_count(coded.shape):
                raise ValueError(f"{coded.count} values cannot stand for the shape {coded.shape}")
            if base is None and reference is not None:
                raise ValueError("weights are only factored as a difference")
            values = self.difference.expand(values, coded.shape).reshape(-1)
        if base is not None:
            values = values.to(base.device)
            if index is None:
                values = values + base.to(values.dtype)
            else:
                values = base.to(values.dtype).index_add(0, index.to(base.device), values)
        elif index is not None:
            if reference is not None:
                raise ValueError("weights are only sparsified as a difference")
            values = values.new_zeros(math.prod(coded.shape)).index_copy_(0, index, values)
        return saturate(values, dtype).reshape(coded.shape)

    def _check_kept(self, entries: Mapping[str, Tensor | Sparse | Coded]) -> None:
        """Tie the sparsified shapes to the values sent, so a few bytes cannot claim a huge one."""
        sparsified = [
            entry
            for entry in entries.values()
            if isinstance(entry, Coded) and entry.index is not None and not entry.sparse
        ]
        if not sparsified:
            return
        if self.sparsifier is None:
            raise ValueError("the message is sparsified, but its codec does not sparsify")
        places = sum(math.prod(entry.shape) for entry in sparsified)
        kept = sum(entry.count for entry in sparsified)
        due = self.sparsifier.keeps(places)
        if kept != due:
            raise ValueError(f"the message keeps {kept} of {places} values, not {due}")


def _unpacked(
    entries: Mapping[str, Entry], most_values: int, device: torch.device
) -> dict[str, Tensor | Sparse | Coded]:
    """The entries, with each packed one as the `Coded` that it was."""
    plain: dict[str, Tensor | Sparse | Coded] = {}
    for name, entry in entries.items():
        if isinstance(entry, Packed):
            try:
                # Beside its values a tensor may have positions, and a few arrays as long.
                entry = unpacked(entry, 8 * most_values, device)
            except ValueError as error:
                raise ValueError(f"cannot decode {name!r}: {error}") from error
            arrays = [a.values if isinstance(a, Levels) else a for a in entry.arrays]
            positions = 0 if entry.index is None else len(entry.index)
            restored = entry.count if entry.sparse else math.prod(entry.shape)
            most_values -= max(restored, positions, sum(map(len, arrays)) // 4)
            if most_values < 0:
                raise ValueError("it holds more values than this model can need")
        plain[name] = entry
    return plain


def _like(tensors: Tensors | None, name: str, shape: Sequence[int]) -> Tensor | None:
    """The tensor of that name, flat, if there is one and it has that shape."""
    tensor = None if tensors is None else tensors.get(name)
    if isinstance(tensor, Tensor) and tensor.shape == shape:
        return tensor.detach().reshape(-1)
    return None


def _flat(array: Array) -> Array:
    # The wire carries no array's shape, and a codec must behave the same without the wire.
    if isinstance(array, Levels):
        return Levels(array.values.reshape(-1), array.bits)
    return array.reshape(-1)
