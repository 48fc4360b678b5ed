"""The codecs of one direction of travel, by the part to which they apply."""

from collections.abc import Mapping, Sequence
from typing import cast

from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors
from fedcl.network.chain import CodecChain
from fedcl.network.codecs import Codec
from fedcl.network.encoded import WEIGHTS, Coded, Encoded, Part


class Channel:
    """Encodes and decodes parts. It holds no state, and never changes what it is given."""

    def __init__(self, codecs: Mapping[str, Sequence[Codec]], *, keeps_residual: bool) -> None:
        chains = {part: CodecChain(stages) for part, stages in codecs.items()}
        self._lossy = {part: chain for part, chain in chains.items() if not chain.exact}
        sparsifier = self._lossy[WEIGHTS].sparsifier if WEIGHTS in self._lossy else None
        self._feeds_back = keeps_residual and sparsifier is not None and sparsifier.error_feedback
        self.exact: bool = WEIGHTS not in self._lossy
        """Whether `weights` arrive as they were sent."""
        self.sparsifies: bool = sparsifier is not None
        """Whether `weights` lose all but some places of their difference from the reference."""

    def encode(
        self,
        part: str,
        tensors: Part,
        *,
        reference: Tensors | None = None,
        residual: Tensors | None = None,
        key: int = 0,
    ) -> tuple[Encoded, Tensors | None]:
        """The message, and the residual to pass next time (None where none is kept).

        `reference` is the weights that the receiver holds too. `key` seeds the rounding.
        """
        chain = self._lossy.get(part)
        if chain is None:
            return Encoded(tensors), None
        entries, left = chain.encode(
            tensors,
            (reference or {}) if part == WEIGHTS else None,
            (residual or {}) if part == WEIGHTS and self._feeds_back else None,
            generator(key, "codec", part),
        )
        return Encoded(entries), left

    def decode(self, part: str, encoded: Encoded, reference: Tensors | None = None) -> Part:
        """What the receiver sees. A message that does not fit the codecs raises ValueError."""
        chain = self._lossy.get(part)
        if chain is not None:
            return chain.decode(encoded.entries, (reference or {}) if part == WEIGHTS else None)
        if Coded in map(type, encoded.entries.values()):
            raise ValueError(f"{part!r} is compressed, but should travel exactly")
        return cast(Part, encoded.entries)
