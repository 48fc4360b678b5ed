"""Tensors as whole numbers that add up without overflow, and their sum as tensors again.

A tensor's level l says that no site has a value of 2^(LOWEST + STRIDE l) or more in it. To find it,
each site fills as many of the tensor's LEVELS words with random numbers as its own level needs, and
leaves the rest 0. The sum then shows the highest level, and not whose it is or what the others are.

One scale for a whole tensor would round its small entries away, which ruins a matrix that is solved
or a variance that is divided by. For such a tensor the first sum finds, in the same way, how many
levels below the top its smallest entry lies. If one word cannot span both, each value takes two.
"""

import math
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import NonNegativeInt, TypeAdapter

from fedcl.core.tensors import Tensors
from fedcl.network.arrays import dtype_code, dtype_of
from fedcl.privacy.secure.primitives import Vector, digest

LEVELS = 64
STRIDE = 3
LOWEST = -64
"""The levels reach from 2^-64 to 2^128, which is beyond the largest float32."""
RUNAWAY = 10_000
"""How many times the model's largest weight a change to one may be. The server sees no single
update to reject, and one so large would ruin the model and round all others to nothing."""
KEPT_BITS = 24
"""The precision of a float32, which the smallest entry of a tensor of 128 bits is to keep."""

Bits = Literal[32, 64, 128]
"""The most bits that a value takes. With 128 it takes a second word of 64 only if it needs one."""
Shifts = list[tuple[int, ...]]
"""By slot, the power of two that scales a value for each of its words."""


class Slot(NamedTuple):
    """The place of one tensor in a vector."""

    name: str
    shape: tuple[NonNegativeInt, ...]
    dtype: NonNegativeInt
    bits: Bits
    change: bool = False
    """Whether it travels as its change from the download."""


_SLOTS = TypeAdapter(tuple[Slot, ...])
FIGURES = [Slot(name, (), dtype_code(torch.float64), 64) for name in ("weight", "rows", "loss")]
"""What each site adds beside its tensors: their weight, its rows, and its rows times its loss."""


@dataclass(frozen=True)
class Form:
    """The tensors of a sum. All of its sites must have the same."""

    tensors: tuple[Slot, ...]

    @classmethod
    def read(cls, data: bytes) -> Self:
        """The form that `to_bytes` wrote. Raises ValueError if it is malformed."""
        return cls(_SLOTS.validate_json(data))

    def to_bytes(self) -> bytes:
        """The form as a field of a message."""
        return _SLOTS.dump_json(self.tensors)

    def check(self, reference: Tensors) -> None:
        """Raise ValueError unless a sum of this form can be added to this download."""
        for slot in self.tensors:
            dtype_of(slot.dtype)
            if slot.change and (
                slot.name not in reference or reference[slot.name].shape != slot.shape
            ):
                raise ValueError("its tensors are not the model's")

    @property
    def slots(self) -> tuple[Slot, ...]:
        """The tensors' slots, and then the figures'."""
        return (*self.tensors, *FIGURES)

    @property
    def ranges_size(self) -> tuple[int, int]:
        """The bytes of the vector of ranges, and how many of its words are wide.

        In both vectors the last word is 1 at each site, so a sum shows whether all masks are gone.
        """
        ranges = len(self.slots) + sum(slot.bits == 128 for slot in self.slots)
        return 4 * (LEVELS * ranges + 1), 0

    def values_size(self, shifts: Shifts) -> tuple[int, int]:
        """The bytes of the vector of values, and how many of its words are wide."""
        pairs = list(zip(self.slots, shifts, strict=True))
        wide = sum(math.prod(slot.shape) * len(words) for slot, words in pairs if slot.bits > 32)
        narrow = sum(math.prod(slot.shape) for slot in self.slots if slot.bits == 32)
        return 8 * wide + 4 * (narrow + 1), wide

    def words(self, vector: Vector, shifts: Shifts) -> Iterator[NDArray[np.signedinteger]]:
        """Each slot's words in a vector of values, as a view with a row for each of its shifts."""
        rest = {64: vector.wide.view("<i8"), 32: vector.narrow.view("<i4")}
        for slot, slot_shifts in zip(self.slots, shifts, strict=True):
            bits = min(slot.bits, 64)
            shape = len(slot_shifts), math.prod(slot.shape)
            words, rest[bits] = np.split(rest[bits], [math.prod(shape)])
            yield words.reshape(shape)

    def shifts(self, levels: bytes, clients: int) -> Shifts:
        """The powers of two that make a sum over so many clients fill its words.

        `levels` has each slot's level, and then the depth of each slot of 128 bits.
        """
        spare = 1 + (clients - 1).bit_length()
        depths = iter(levels[len(self.slots) :])
        shifts: Shifts = []
        for slot, level in zip(self.slots, levels, strict=False):
            usable = min(slot.bits, 64) - spare
            shift = usable - LOWEST - STRIDE * level
            span = STRIDE * (level - LEVELS + next(depths) + 1) if slot.bits == 128 else 0
            needs_two = span > 0 and span + KEPT_BITS > usable
            shifts.append((shift, shift + usable) if needs_two else (shift,))
        return shifts


@dataclass(frozen=True)
class Contribution:
    """What one site adds to a sum, or what a sum comes to: a weighted mean of tensors."""

    tensors: Tensors
    weight: float
    rows: int
    loss: float
    reference: Tensors
    """The download. A tensor that is named in it travels as its change from there, which is
    smaller and so keeps more digits."""
    bits: Mapping[str, Bits] = field(default_factory=dict)
    """The bits of those tensors that need more than their type would give them."""
    bound: float | None = None
    """If given, the tensors' range, which then tells nothing of their values. Each takes 64 bits,
    and multiples of 2^-51 times this are added exactly."""

    @cached_property
    def form(self) -> Form:
        """Floats of up to 32 bits take 32. Wider ones that are not weights are statistics, and may
        take 128. All else takes 64."""
        slots = []
        for name, tensor in sorted(self.tensors.items()):
            change = name in self.reference and self.reference[name].shape == tensor.shape
            bits: Bits = 64
            if tensor.is_floating_point() and tensor.itemsize <= 4:
                bits = 32
            elif tensor.is_floating_point() and not change:
                bits = 128
            bits = 64 if self.bound else max(bits, self.bits.get(name, bits))
            slots.append(Slot(name, tuple(tensor.shape), dtype_code(tensor.dtype), bits, change))
        return Form(tuple(slots))

    def fault(self) -> str | None:
        """Why it cannot be added, if it cannot."""
        if not all(map(math.isfinite, self._largest)):
            return "it holds NaN or inf"
        slots = zip(self.form.tensors, self._largest, strict=False)
        changes = {s.name: most for s, most in slots if s.change and s.name not in self.bits}
        model = max(
            [1, *(_largest(self.reference[name].double().numpy(force=True)) for name in changes)]
        )
        if max(changes.values(), default=0) > RUNAWAY * model * self.weight:
            return f"it is over {RUNAWAY:,} times as large as the model"
        return "it is too large for a secure sum" if max(self.levels) > LEVELS else None

    @cached_property
    def levels(self) -> list[int]:
        """Each slot's level at this site."""
        tensors = len(self.tensors)
        least = [self.bound or 0] * tensors + [0] * len(FIGURES)
        return [_level(max(pair)) for pair in zip(self._largest, least, strict=True)]

    @cached_property
    def _depths(self) -> list[int]:
        """For each slot of 128 bits, how many levels lie above its smallest value that is not 0."""
        depths = []
        for slot in self.form.tensors:
            if slot.bits == 128:
                sizes = np.abs(self._values_of(slot))
                smallest = float(sizes.min(where=sizes > 0, initial=math.inf))
                depths.append(LEVELS - _level(smallest) if smallest < math.inf else 0)
        return depths

    @cached_property
    def _largest(self) -> list[float]:
        return [_largest(values) for values in self._values()]

    def fingerprint(self) -> bytes | None:
        """A digest of the tensors' values. None if they add nothing to a sum."""
        if not any(self.levels[: -len(FIGURES)]):
            return None
        return digest(*[digest(values.tobytes()) for values in self._values()][: -len(FIGURES)])

    def ranges(self) -> Vector:
        """This site's vector in the first sum."""
        counts = [*self.levels, *self._depths]
        filled = (secrets.token_bytes(4 * count).ljust(4 * LEVELS, b"\0") for count in counts)
        return Vector(b"".join(filled) + (1).to_bytes(4, "little"))

    def quantize(self, levels: bytes, clients: int) -> Vector:
        """This site's vector in the second sum. Raises ValueError if a value would not fit."""
        pairs = zip([*self.levels, *self._depths], levels, strict=True)
        if not all(needed <= level <= LEVELS for needed, level in pairs):
            raise ValueError("its update does not fit the ranges that the server named")
        shifts = self.form.shifts(levels, clients)
        vector = Vector(*self.form.values_size(shifts))
        for words, values, slot_shifts in zip(
            self.form.words(vector, shifts), self._values(), shifts, strict=True
        ):
            # The cast rounds towards zero, so no change overshoots and a variance stays positive.
            scaled = np.ldexp(values, slot_shifts[0])
            words[0] = scaled
            if len(slot_shifts) == 2:
                words[1] = np.ldexp(scaled - np.trunc(scaled), slot_shifts[1] - slot_shifts[0])
        vector.narrow[-1] = 1
        return vector

    def _values_of(self, slot: Slot) -> NDArray[np.float64]:
        change = self.tensors[slot.name].double() - _start(slot, self.reference)
        return change.mul_(self.weight).numpy(force=True).ravel()

    def _values(self) -> Iterator[NDArray[np.float64]]:
        yield from map(self._values_of, self.form.tensors)
        for figure in (self.weight, self.rows, self.rows * self.loss):
            yield np.array([figure], np.float64)


def highest_levels(ranges: Vector) -> bytes:
    """The levels and depths that `Form.shifts` takes, from the sum of the sites' `ranges`."""
    filled = ranges.narrow[:-1].reshape(-1, LEVELS) != 0
    return bytes((filled * np.arange(1, LEVELS + 1)).max(1).tolist())


def dequantize(
    total: Vector, form: Form, shifts: Shifts, reference: Tensors, device: torch.device
) -> Contribution:
    """The sites' weighted mean, with their total weight and rows, from the sum of their values."""
    *sums, weight, rows, loss = (
        torch.from_numpy(np.ldexp(words.astype(np.float64), -np.array(scales)[:, None]).sum(0))
        for words, scales in zip(form.words(total, shifts), shifts, strict=True)
    )
    tensors = {}
    for slot, summed in zip(form.tensors, sums, strict=True):
        mean = (summed / (float(weight) or 1)).view(slot.shape).to(device) + _start(slot, reference)
        dtype = dtype_of(slot.dtype)
        tensors[slot.name] = (mean if dtype.is_floating_point else mean.round()).to(dtype)
    return Contribution(tensors, float(weight), int(rows), float(loss / rows), reference)


def _level(size: float) -> int:
    exponent = math.frexp(size)[1] if size else LOWEST
    return max(0, math.ceil((exponent - LOWEST) / STRIDE))


def _largest(values: NDArray[np.floating]) -> float:
    return float(np.abs(values).max(initial=0))


def _start(slot: Slot, reference: Tensors) -> torch.Tensor | float:
    return reference[slot.name].double() if slot.change else 0.0
