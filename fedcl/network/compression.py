"""The `compression` section of a scenario."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    PlainSerializer,
    SerializationInfo,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from fedcl.core.errors import InputError
from fedcl.core.options import Options, as_written
from fedcl.network.bits.forms import Form
from fedcl.network.channel import Channel
from fedcl.network.codecs import CODECS, Codec, Difference, Exact, Sparsifier
from fedcl.network.encoded import WEIGHTS, ModelFacts

_UNCOMPRESSED = 32


def _read_chain(
    given: Any, read_list: ValidatorFunctionWrapHandler, info: ValidationInfo
) -> tuple[Codec, ...]:
    if not isinstance(given, list | tuple):
        return (CODECS.build(given, info.context),)
    chain: tuple[Codec, ...] = read_list(given)
    match chain:
        case [_]:
            return chain
        case [Sparsifier() | Difference(), second]:
            if not isinstance(second, Sparsifier | Difference | Exact):
                return chain
    kinds = ", ".join(codec.kind for codec in chain)
    raise InputError(
        f"[{kinds}] is not a chain. A chain is topk, lowrank or difference and then a codec that "
        "rounds what is left, such as [{kind: topk, fraction: 0.01}, int8]"
    )


def _write_chain(chain: tuple[Codec, ...], info: SerializationInfo) -> Any:
    dumps = [codec.model_dump(mode=info.mode, context=info.context) for codec in chain]
    return dumps[0] if len(dumps) == 1 else dumps


Codecs = Annotated[
    tuple[Annotated[Codec, CODECS], ...], WrapValidator(_read_chain), PlainSerializer(_write_chain)
]


class Compression(Options):
    """How payloads become bytes. Give `bits`, or a codec or a chain of them for each part."""

    bits: Annotated[float, Field(gt=0, le=_UNCOMPRESSED)] | None = None
    """The mean bits for each value of a message, both ways and for every part that has no codec
    below. 0.3 sends a hundredth of float32's bytes. At 32, or left out, values travel exactly."""
    up: Codecs = as_written(("none",))
    """The codec for the weights that clients upload. Set it when the uplink is the bottleneck."""
    down: Codecs = as_written(("none",))
    """The codec for the weights that clients download. Set it to cut the server's traffic too."""
    parts: dict[str, Codecs] = as_written({})
    """Codecs for other parts, such as `fisher` or `knowledge`, in both directions. Set it when a
    method sends much beside the weights. A part that is not named follows `bits`."""

    @field_validator("parts")
    @classmethod
    def _other_parts(cls, parts: dict[str, Codecs]) -> dict[str, Codecs]:
        if WEIGHTS in parts:
            raise InputError("weights take compression.up and compression.down", WEIGHTS)
        return parts

    @field_validator("bits", mode="before")
    @classmethod
    def _none_is_exact(cls, bits: Any) -> Any:
        return None if bits == "none" else bits

    @property
    def is_exact(self) -> bool:
        """Whether every part travels exactly."""
        chains = [self.up, self.down, *self.parts.values()]
        has_codec = any(not isinstance(chain[0], Exact) for chain in chains)
        return self.bits in (None, _UNCOMPRESSED) and not has_codec

    def channel(
        self,
        direction: Literal["up", "down"],
        *,
        keeps_residual: bool | None = None,
        forms: Mapping[str, Form | None] | None = None,
        model: ModelFacts | None = None,
        bits_factor: float = 1.0,
    ) -> Channel:
        """The encoder and decoder for uploads or for downloads. By default only those who upload
        keep a residual. This direction gets `bits_factor` times the mean bits."""
        weights = {"up": self.up, "down": self.down}[direction]
        bits = None if self.bits is None or self.bits == _UNCOMPRESSED else self.bits * bits_factor
        follows_bits = bits is not None and isinstance(weights[0], Exact)
        return Channel(
            self.parts if follows_bits else {**self.parts, WEIGHTS: weights},
            keeps_residual=direction == "up" if keeps_residual is None else keeps_residual,
            # The server's residual is progress that all clients have made, and must not be lost.
            carries_all=direction == "down",
            bits=bits,
            forms=forms,
            model=model,
        )
