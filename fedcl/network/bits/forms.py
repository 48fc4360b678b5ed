"""How the values of a part are coded. A strategy names a form for each part that needs its own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from fedcl.core.tensors import Sparse, Tensors
from fedcl.network.bits.allocation import approximate
from fedcl.network.bits.approximation import SCALE_BITS, SMALLEST_SCALE, Factored, Rounded
from fedcl.network.codecs.topk import TopK
from fedcl.network.encoded import Part, Payload, dense
from fedcl.network.entropy import Reader, Writer
from fedcl.network.factors import as_matrix, largest_magnitude

_MANTISSA = 23
_LEAST_BITS = 1024
_INFINITY = 0xFF << _MANTISSA


@dataclass(frozen=True, kw_only=True)
class Slot:
    """What both ends know of a tensor before its values are coded."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    """The type in which its arithmetic is done, float32 or float64."""
    base: Tensor | None = None
    """The values that the receiver holds in its place."""
    alive: Tensor | None = None
    """The entries that the model's masks let count."""
    is_sparse: bool = False


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """What a form is given to write a part with."""

    rate: float
    """The scenario's bits for each value."""
    bits: float
    """What is left of the part's budget."""
    rng: np.random.Generator
    beside: Payload
    """The other parts of the message."""


class Form(ABC):
    """Codes the finite floating-point tensors of one part."""

    is_budgeted: ClassVar[bool] = False
    """Whether it keeps to a budget. Other forms keep to a precision, whatever that takes."""
    is_difference: bool = False
    """Whether it sends differences from the weights that the receiver holds."""
    carried: float = 0.0
    """The share of what a message leaves out that the sender adds to its next one."""
    most_values: int = 0
    """How many values the part may have beyond what any part of this model may."""

    def takes(self, slot: Slot) -> bool:
        """Whether it can code this tensor. Any other is sent as `Significant`."""
        return True

    def thinned(self, part: Part, rate: float) -> Part:
        """What a client uploads of the part, at `rate` bits for each of its values."""
        return part

    @abstractmethod
    def write(
        self, out: Writer, slots: Sequence[Slot], values: Sequence[Tensor], allowance: Allowance
    ) -> list[Tensor] | None:
        """Add the tensors to a message. If its error is `carried`, return what will be read."""

    @abstractmethod
    def read(self, source: Reader, slot: Slot, beside: Payload) -> Tensor:
        """The next tensor. `beside` holds the parts that came earlier in the message."""


@dataclass(frozen=True)
class Significant(Form):
    """Each value keeps so many significant bits, or more under a generous budget.

    The error is a fixed share of each value, so signs and zeros survive at any scale.
    """

    bits: int = 11

    def write(
        self, out: Writer, slots: Sequence[Slot], values: Sequence[Tensor], allowance: Allowance
    ) -> None:
        for tensor in values:
            self.write_one(out, tensor, allowance.rate)

    def write_one(self, out: Writer, tensor: Tensor, rate: float) -> None:
        """Add one tensor. Its signs and exponents take about four of the `rate` bits."""
        width = min(max(self.bits, math.floor(rate) - 3) - 1, _MANTISSA)
        dropped = _MANTISSA - width
        floats = tensor.float().reshape(-1).numpy(force=True)
        patterns = floats.view(np.int32) & 0x7FFFFFFF
        rounded = np.minimum(patterns + (1 << dropped >> 1), _INFINITY - 1) >> dropped
        exponents = rounded >> width
        present = exponents > 0
        # Exponents are counted from just under the least, which then stands for the value 0.
        floor = int(exponents.min(initial=0xFF, where=present)) - 1
        negative = floats[present] < 0
        out.number(width, _MANTISSA + 1)
        out.flag(negative.any())
        out.number(floor, 0xFF)
        out.symbols((exponents - floor).clip(min=0))
        out.words(rounded[present], width)
        out.words(negative.view(np.uint8), int(negative.any()))

    def read(self, source: Reader, slot: Slot, beside: Payload) -> Tensor:
        return self.read_one(source, math.prod(slot.shape)).view(slot.shape).to(slot.dtype)

    def read_one(self, source: Reader, count: int) -> Tensor:
        """The flat float32 values that `write_one` wrote."""
        width = source.number(_MANTISSA + 1)
        is_signed = source.flag()
        floor = source.number(0xFF)
        exponents = source.symbols(count)
        present = exponents > 0
        exponents[present] += floor
        if exponents.max(initial=0) >= 0xFF:
            raise ValueError("an exponent is out of range")
        patterns = exponents.astype(np.uint32) << np.uint32(_MANTISSA)
        mantissas = source.words(int(present.sum()), width) << (_MANTISSA - width)
        signs = source.words(len(mantissas), is_signed) << 31
        patterns[present] |= (mantissas | signs).astype(np.uint32)
        return torch.from_numpy(patterns.view(np.float32))


@dataclass(frozen=True)
class Largest(Significant):
    """For sparse tensors that may be rough. An upload keeps as many of the largest values as the
    budget affords, each as the nearest power of two. The server can pass those on with no loss."""

    _BITS_WITH_POSITION: ClassVar[int] = 6
    _LEAST_SHARE: ClassVar[float] = 0.1

    bits: int = 1

    def thinned(self, part: Part, rate: float) -> Part:
        share = max(rate / self._BITS_WITH_POSITION, self._LEAST_SHARE)
        kept = dict(part)
        for name, entry in part.items():
            if (
                share < 1
                and isinstance(entry, Sparse)
                and len(entry.values) == len(entry.index) > 0
            ):
                chosen = TopK(fraction=share).select(entry.values, np.random.default_rng(0))
                kept[name] = Sparse(entry.shape, entry.index[chosen], entry.values[chosen])
        return kept


@dataclass(frozen=True)
class Approximate(Form):
    """The closest that the budget allows: each matrix as rounded factors, or rounded directly."""

    is_budgeted: ClassVar[bool] = True
    is_difference: bool = False
    carried: float = 0.0

    def takes(self, slot: Slot) -> bool:
        return not slot.is_sparse and (slot.base is not None or not self.is_difference)

    def write(
        self, out: Writer, slots: Sequence[Slot], values: Sequence[Tensor], allowance: Allowance
    ) -> list[Tensor] | None:
        matrices = [_lying(as_matrix(tensor)) for tensor in values]
        counts = [largest_magnitude(matrix) > SMALLEST_SCALE for matrix in matrices]
        nonzero = [matrix for matrix, count in zip(matrices, counts, strict=True) if count]
        budget = allowance.bits - len(slots) - SCALE_BITS * counts.count(False)
        # The headings of a tiny model can take all of its budget, and it must learn all the same.
        least = min(_LEAST_BITS, 8 * sum(map(torch.numel, nonzero))) + 32 * len(nonzero)
        budget = max(budget, least)
        found = iter(approximate(nonzero, budget, allowance.rng) if nonzero else ())
        sent = []
        for slot, matrix, count in zip(slots, matrices, counts, strict=True):
            chosen = next(found) if count else Rounded(np.zeros(matrix.shape, np.int32), 0.0)
            out.flag(isinstance(chosen, Factored))
            chosen.write(out)
            if self.carried:
                sent.append(_shaped(chosen.values(slot.dtype), slot))
        return sent if self.carried else None

    def read(self, source: Reader, slot: Slot, beside: Payload) -> Tensor:
        rows = slot.shape[0] if len(slot.shape) > 1 else 1
        short, long = sorted((rows, math.prod(slot.shape) // rows))
        kind = Factored if source.flag() else Rounded
        return _shaped(kind.read(source, (short, long)).values(slot.dtype), slot)


CARRIED = 0.9
"""A client's error fades as it waits, because its training has made up for some of it since."""
CHANGES = Approximate(is_difference=True, carried=CARRIED)
"""The form of the weights."""


@dataclass(frozen=True)
class Importance(Form):
    """For values that are never negative and span many orders of magnitude, such as a Fisher.

    A matrix is sent as its row sums and column sums, and stands for their product over its total.
    Where the budget allows, each value is sent by itself.
    """

    _SUMS: ClassVar[Significant] = Significant(2)
    _RATE_FOR_EACH_VALUE: ClassVar[int] = 6

    def write(
        self, out: Writer, slots: Sequence[Slot], values: Sequence[Tensor], allowance: Allowance
    ) -> None:
        for tensor in values:
            matrix = as_matrix(tensor).clamp_min(0)
            by_sums = min(matrix.shape) > 1 and allowance.rate < self._RATE_FOR_EACH_VALUE
            out.flag(by_sums)
            if not by_sums:
                self._SUMS.write_one(out, matrix, allowance.rate)
                continue
            rows = matrix.mean(1)
            self._SUMS.write_one(out, rows / (float(rows.mean()) or 1), allowance.rate)
            self._SUMS.write_one(out, matrix.mean(0), allowance.rate)

    def read(self, source: Reader, slot: Slot, beside: Payload) -> Tensor:
        if not source.flag():
            return self._SUMS.read(source, slot, beside)
        if len(slot.shape) < 2:
            raise ValueError("only a matrix has row sums")
        rows = self._SUMS.read_one(source, slot.shape[0])
        columns = self._SUMS.read_one(source, math.prod(slot.shape[1:]))
        product = torch.outer(rows.to(slot.dtype), columns.to(slot.dtype))
        return torch.threshold_(product, SMALLEST_SCALE, 0).view(slot.shape)


@dataclass(frozen=True)
class Weighted(Approximate):
    """For offsets that have been multiplied by the importances in the part `by`.

    The offsets are approximated, and the receiver multiplies them by the importances that it got.
    """

    by: str = ""

    def write(
        self, out: Writer, slots: Sequence[Slot], values: Sequence[Tensor], allowance: Allowance
    ) -> None:
        offsets = []
        for slot, tensor in zip(slots, values, strict=True):
            importance = self._importance(allowance.beside, slot).to(tensor)
            # An importance far below its tensor's mean is what rounding has left of a difference.
            offsets.append(tensor / (importance.abs() + (1e-4 * importance.mean().abs() + 1e-30)))
        super().write(out, slots, offsets, allowance)

    def read(self, source: Reader, slot: Slot, beside: Payload) -> Tensor:
        offsets = super().read(source, slot, beside)
        return offsets.mul_(self._importance(beside, slot).to(offsets))

    def _importance(self, beside: Payload, slot: Slot) -> Tensor:
        importances: Tensors = dense(beside, self.by)
        if slot.name not in importances or importances[slot.name].shape != slot.shape:
            raise ValueError(f"the part '{self.by}' has no tensor that fits it")
        return importances[slot.name]


def carrying(form: Form, share: float) -> Form:
    """The form, with another `share` of its error carried if it carries any."""
    return replace(form, carried=share) if isinstance(form, Approximate) and form.carried else form


def _lying(matrix: Tensor) -> Tensor:
    """The matrix or its transpose, whichever has no more rows than columns."""
    return matrix if len(matrix) <= matrix.shape[1] else matrix.T.contiguous()


def _shaped(matrix: Tensor, slot: Slot) -> Tensor:
    """The tensor of which `_lying(as_matrix(tensor))` is this matrix."""
    rows = slot.shape[0] if len(slot.shape) > 1 else 1
    tensor = (matrix if len(matrix) == rows else matrix.T).reshape(slot.shape)
    return tensor if slot.alive is None else tensor.mul_(slot.alive.cpu())
