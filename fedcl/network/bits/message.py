"""One part as one message: a heading and a route for each tensor, and then the values."""

import math
from dataclasses import replace
from enum import IntEnum

import torch
from torch import Tensor

from fedcl.core.tensors import Sparse, Tensors
from fedcl.network.arrays import WORKING, read_tensor, write_tensor
from fedcl.network.bits.forms import Allowance, Form, Significant, Slot
from fedcl.network.bits.headings import Extent, Heading, Headings
from fedcl.network.codecs.cast import saturate
from fedcl.network.encoded import ModelFacts, Part, Payload
from fedcl.network.entropy import Reader, Writer
from fedcl.network.factors import largest_magnitude

_LARGEST_VALUE = 1e18
"""The square of a larger value would not fit a float32. Such a tensor is sent exactly."""
_STATISTICS = ("running_mean", "running_var")
_CLAIM_OF_A_HEADING = 64


class Route(IntEnum):
    """How a tensor's values are sent."""

    UNCHANGED = 0
    """Not at all, because the receiver holds them."""
    EXACT = 1
    SIGNIFICANT = 2
    FORM = 3


class PartCoder:
    """Codes the parts that have this `form`. It holds no state."""

    def __init__(self, form: Form, model: ModelFacts, most_values: int) -> None:
        self.form = form
        self._model = model
        self._most_values = most_values + form.most_values

    def encode(
        self, part: Part, reference: Tensors, residual: Tensors, allowance: Allowance
    ) -> tuple[bytes | None, Tensors]:
        """The message, and what is left of the `residual` and the part for the next one.

        There is no message for a part that is larger than its receiver would take.
        """
        out = Writer()
        headings = Headings(reference, self._model.alive)
        out.size(len(part))
        out.claim(_CLAIM_OF_A_HEADING * len(part))
        in_form: list[tuple[Heading, Tensor]] = []
        for name, entry in part.items():
            heading = headings.write(out, name, entry)
            values = heading.values_of(entry)
            route = self._route(heading, values, owes=name in residual)
            out.number(route, len(Route))
            if route is Route.EXACT:
                write_tensor(out, values)
            elif route is Route.SIGNIFICANT:
                precision = Significant(8) if name in self._model.buffers else Significant()
                precision.write_one(out, values, allowance.rate)
            elif route is Route.FORM:
                in_form.append((heading, values))
        if out.claimed > self._most_values:
            return None, residual
        slots = [self._slot(heading) for heading, _ in in_form]
        targets = [
            self._target(slot, values, heading.within(_owed(residual, heading)))
            for slot, (heading, values) in zip(slots, in_form, strict=True)
        ]
        remaining = replace(allowance, bits=allowance.bits - out.bits)
        sent = self.form.write(out, slots, targets, remaining)
        left = dict(residual)
        for (heading, _), target, arrived in zip(in_form, targets, sent or (), strict=False):
            error = target.sub_(arrived.to(target.device)).mul_(self.form.carried)
            left[heading.name] = _entered(error, heading, _owed(residual, heading))
        return out.finish(), left

    def decode(self, data: bytes, reference: Tensors, beside: Payload) -> Part:
        """The part that a message stands for. Raises ValueError if it is malformed."""
        source = Reader(data, self._most_values)
        headings = Headings(reference, self._model.alive)
        device = self._model.device
        count = source.size()
        source.claim(_CLAIM_OF_A_HEADING * count)
        found: dict[str, tuple[Heading, Tensor | None]] = {}
        for _ in range(count):
            heading = headings.read(source)
            if heading.name in found:
                raise ValueError(f"{heading.name!r:.100} is in the message twice")
            found[heading.name] = heading, self._read_unless_in_form(source, heading)
        part: dict[str, Tensor | Sparse] = {}
        for name, (heading, values) in found.items():
            if values is None:
                slot = self._slot(heading)
                values = self.form.read(source, slot, beside).to(device)
                values = values if slot.base is None else values.add_(slot.base)
            if values.dtype != heading.dtype:
                values = saturate(values, heading.dtype)
            part[name] = heading.entry_of(values.to(device))
        source.finish()
        return part

    def _route(self, heading: Heading, values: Tensor, *, owes: bool) -> Route:
        base = heading.within(heading.known)
        if base is not None and not owes and (base is values or torch.equal(base, values)):
            return Route.UNCHANGED
        if heading.dtype not in WORKING or not values.numel():
            return Route.EXACT
        # NaN and inf must arrive as they are, for the server to reject them.
        if not largest_magnitude(values) < _LARGEST_VALUE:
            return Route.EXACT
        if heading.name in self._model.buffers:
            return Route.SIGNIFICANT if heading.name.endswith(_STATISTICS) else Route.EXACT
        return Route.FORM if self.form.takes(self._slot(heading)) else Route.SIGNIFICANT

    def _read_unless_in_form(self, source: Reader, heading: Heading) -> Tensor | None:
        route = Route(source.number(len(Route)))
        count = math.prod(heading.shape)
        if route is Route.EXACT:
            return read_tensor(source, heading.dtype, count).view(heading.shape)
        if route is Route.UNCHANGED:
            if (base := heading.within(heading.known)) is not None:
                return base
        elif heading.dtype in WORKING and count:
            if route is Route.SIGNIFICANT:
                return Significant().read_one(source, count).view(heading.shape)
            if self.form.takes(self._slot(heading)):
                return None
        raise ValueError(f"{heading.name!r:.100} cannot be sent in this way")

    def _slot(self, heading: Heading) -> Slot:
        dtype = WORKING[heading.dtype]
        base = heading.within(heading.known) if self.form.is_difference else None
        return Slot(
            name=heading.name,
            shape=heading.shape,
            dtype=dtype,
            base=None if base is None else base.detach().to(dtype),
            alive=heading.within(heading.alive),
            is_sparse=heading.extent is Extent.PLACES,
        )

    def _target(self, slot: Slot, values: Tensor, owed: Tensor | None) -> Tensor:
        """What the form is to send: the values or their change, and what is still owed."""
        target = values.to(slot.dtype)
        if slot.base is not None:
            target = target - slot.base
        elif self.form.carried:
            target = target.clone()
        if owed is not None:
            target += owed.to(target)
        return target if slot.alive is None else target * slot.alive


def _owed(residual: Tensors, heading: Heading) -> Tensor | None:
    """The residual of the whole tensor, unless that has changed its shape since."""
    owed = residual.get(heading.name)
    shape = heading.full_shape if heading.known is None else heading.known.shape
    return owed if owed is not None and owed.shape == shape else None


def _entered(error: Tensor, heading: Heading, owed: Tensor | None) -> Tensor:
    """The residual of the whole tensor, with this `error` in the rows that were sent."""
    if heading.index is None or heading.known is None:
        return error
    whole = error.new_zeros(heading.known.shape) if owed is None else owed.to(error)
    return whole.index_copy(0, heading.index, error)
