"""The codecs of one direction of travel, by the part to which they apply."""

from collections.abc import Callable, Mapping, Sequence
from typing import cast

from torch import Tensor

from fedcl.core.randomness import generator
from fedcl.core.tensors import Sparse, Tensors, nest, unnest
from fedcl.network.arrays import as_bytes, from_bytes
from fedcl.network.bits.forms import CHANGES, Allowance, Form, Significant, carrying
from fedcl.network.bits.message import PartCoder
from fedcl.network.chain import CodecChain
from fedcl.network.codecs import Codec
from fedcl.network.encoded import (
    CODED,
    WEIGHTS,
    Coded,
    Encoded,
    ModelFacts,
    Packed,
    Part,
    Payload,
)

_FRAMING = Encoded({CODED: from_bytes(b"")}).size
_LEAST_SHARE = 0.5
"""However much the other parts of a message take, a part gets this share of its own bits."""


class Channel:
    """Encodes and decodes parts. It holds no state, and never changes what it is given.

    A part travels through its chain in `codecs`. One that has none is coded in its form, at `bits`
    for each value, or travels exactly if `bits` is None. A sender that `carries_all` lets none of
    its residual fade.
    """

    def __init__(
        self,
        codecs: Mapping[str, Sequence[Codec]],
        *,
        keeps_residual: bool,
        carries_all: bool = False,
        bits: float | None = None,
        forms: Mapping[str, Form | None] | None = None,
        model: ModelFacts | None = None,
    ) -> None:
        self._chains = {part: CodecChain(stages) for part, stages in codecs.items()}
        self._keeps_residual = keeps_residual
        self._carries_all = carries_all
        self._forms = {WEIGHTS: CHANGES, **(forms or {})}
        self.model = model or ModelFacts()
        self.bits = bits
        chain = self._chain(WEIGHTS)
        self.budgeted: bool = self._coder(WEIGHTS) is not None
        """Whether `weights` are coded under `bits`."""
        self.exact: bool = chain is None and not self.budgeted
        """Whether `weights` arrive as they were sent."""
        self.sparsifies: bool = chain is not None and chain.sparsifier is not None
        """Whether `weights` lose all but some places of their difference from the reference."""
        self.follows: bool = self.budgeted or (chain is not None and chain.difference is not None)
        """Whether `weights` are differences whose error is carried, with no places chosen."""

    def encode(
        self,
        part: str,
        tensors: Part,
        *,
        reference: Tensors | None = None,
        residual: Tensors | None = None,
        key: int = 0,
        budget: float | None = None,
        beside: Payload | None = None,
    ) -> tuple[Encoded, Tensors | None]:
        """The message, and the residual to pass next time (None where none is kept).

        `reference` is the weights that the receiver holds too. `key` seeds the rounding. Under
        `bits`, `budget` is the bytes that the part may take if not its own share, and `beside` is
        the whole payload.
        """
        if chain := self._chain(part):
            carries = part == WEIGHTS and self._keeps_residual and chain.carries_error
            entries, left = chain.encode(
                tensors,
                (reference or {}) if part == WEIGHTS else None,
                (residual or {}) if carries else None,
                generator(key, "codec", part),
            )
            return Encoded(entries), left
        coder = self._coder(part)
        if coder is None or self.bits is None:
            return Encoded(tensors), None
        budget = self.share(tensors) if budget is None else budget
        allowance = Allowance(
            rate=self.bits,
            bits=8 * (budget - _FRAMING),
            rng=generator(key, "codec", part),
            beside=beside or {},
        )
        owed = (residual or {}) if coder.form.carried else {}
        data, left = coder.encode(tensors, reference or {}, owed, allowance)
        plain = Encoded(tensors)
        if data is None or _FRAMING + len(data) >= plain.size:
            return plain, owed if coder.form.carried else None
        return Encoded({CODED: from_bytes(data)}), left if coder.form.carried else None

    def decode(
        self,
        part: str,
        encoded: Encoded,
        reference: Tensors | None = None,
        beside: Payload | None = None,
    ) -> Part:
        """What the receiver sees. A message that does not fit the codecs raises ValueError.

        `beside` holds the parts of the message that have been decoded already.
        """
        if chain := self._chain(part):
            held = (reference or {}) if part == WEIGHTS else None
            return chain.decode(encoded.entries, held, self._most_values(part), self.model.device)
        coder = self._coder(part)
        if coder is not None and encoded.entries.keys() == {CODED}:
            data = as_bytes(encoded.entries[CODED])
            return coder.decode(data, reference or {}, beside or {})
        if not {Coded, Packed}.isdisjoint(map(type, encoded.entries.values())):
            raise ValueError(f"{part!r} is compressed, but should travel exactly")
        return cast(Part, encoded.entries)

    def encode_all(
        self,
        payload: Payload,
        *,
        reference: Tensors | None,
        residual: Tensors | None,
        key: Callable[[str], int],
    ) -> tuple[dict[str, Encoded], Tensors | None]:
        """As `encode`, for a whole upload. `key` gives each part's key.

        Parts that keep to a budget share what the other parts leave of the payload's. The residual
        of a part other than `weights` is nested under its name.
        """
        budgeted = [part for part in payload if self._is_budgeted(part)]
        spare = sum(self.share(payload[part]) for part in payload if self._coder(part))
        wanted = sum(self.share(payload[part]) for part in budgeted)
        encoded = {}
        for part in [*(part for part in payload if part not in budgeted), *budgeted]:
            is_nested = part != WEIGHTS
            coder = self._coder(part)
            scale = max(spare / wanted, _LEAST_SHARE) if wanted else 1
            encoded[part], left = self.encode(
                part,
                coder.form.thinned(payload[part], self.bits or 0) if coder else payload[part],
                reference=reference,
                residual=unnest(part, residual) if residual and is_nested else residual,
                key=key(part),
                budget=scale * self.share(payload[part]) if part in budgeted else None,
                beside=payload,
            )
            if coder and part not in budgeted:
                spare -= encoded[part].size
            if left is not None:
                residual = (residual or {}) | nest(part, left) if is_nested else left
        return {part: encoded[part] for part in payload}, residual

    def decode_all(self, encoded: Mapping[str, Encoded], reference: Tensors | None) -> Payload:
        """As `decode`, for a whole payload."""
        payload: Payload = {}
        for part, message in encoded.items():
            payload[part] = self.decode(part, message, reference, payload)
        return payload

    def share(self, tensors: Part) -> float:
        """The bytes that `bits` give to these tensors."""
        if self.bits is None:
            return 0.0
        values: list[Tensor] = [t.values if isinstance(t, Sparse) else t for t in tensors.values()]
        return self.bits * sum(tensor.numel() for tensor in values) / 8

    def is_under_bits(self, part: str) -> bool:
        """Whether `bits` apply to this part."""
        return self._coder(part) is not None

    def _is_budgeted(self, part: str) -> bool:
        coder = self._coder(part)
        return coder is not None and coder.form.is_budgeted

    def _chain(self, part: str) -> CodecChain | None:
        chain = self._chains.get(part)
        return None if chain is None or chain.exact else chain

    def _coder(self, part: str) -> PartCoder | None:
        if self.bits is None or part in self._chains:
            return None
        if (form := self._forms.get(part, Significant())) is None:
            return None
        if not self._keeps_residual:
            form = carrying(form, 0.0)
        elif self._carries_all:
            form = carrying(form, 1.0)
        return PartCoder(form, self.model, self._most_values(part))

    def _most_values(self, part: str) -> int:
        """A few models' worth for the weights. Other parts may hold statistics, or many models."""
        models = self.model.values
        return 4 * models + (1 << 16) if part == WEIGHTS else 32 * models + (1 << 24)
