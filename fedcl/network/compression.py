"""The `compression` section of a scenario."""

from typing import Annotated, Any, Literal

from pydantic import (
    PlainSerializer,
    SerializationInfo,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    field_validator,
)

from fedcl.core.errors import InputError
from fedcl.core.options import Options, as_written
from fedcl.network.channel import Channel
from fedcl.network.codecs import CODECS, Codec, Exact, Sparsifier
from fedcl.network.encoded import WEIGHTS


def _read_chain(
    given: Any, read_list: ValidatorFunctionWrapHandler, info: ValidationInfo
) -> tuple[Codec, ...]:
    if not isinstance(given, list | tuple):
        return (CODECS.build(given, info.context),)
    chain: tuple[Codec, ...] = read_list(given)
    match chain:
        case [_]:
            return chain
        case [Sparsifier(), second] if not isinstance(second, Sparsifier | Exact):
            return chain
    kinds = ", ".join(codec.kind for codec in chain)
    raise InputError(
        f"[{kinds}] is not a chain. A chain is one codec that drops values and then one that "
        "rounds the rest, such as [{kind: topk, fraction: 0.01}, int8]"
    )


def _write_chain(chain: tuple[Codec, ...], info: SerializationInfo) -> Any:
    dumps = [codec.model_dump(mode=info.mode, context=info.context) for codec in chain]
    return dumps[0] if len(dumps) == 1 else dumps


Codecs = Annotated[
    tuple[Annotated[Codec, CODECS], ...], WrapValidator(_read_chain), PlainSerializer(_write_chain)
]


class Compression(Options):
    """How payloads become bytes. Each value is a codec, or a list of them as a chain."""

    up: Codecs = as_written(("none",))
    """The codec for the weights that clients upload. Set it when the uplink is the bottleneck."""
    down: Codecs = as_written(("none",))
    """The codec for the weights that clients download. Set it to cut the server's traffic too."""
    parts: dict[str, Codecs] = as_written({})
    """Codecs for other parts, such as `fisher` or `knowledge`, in both directions. Set it when a
    method sends much beside the weights. A part that is not named travels exactly."""

    @field_validator("parts")
    @classmethod
    def _other_parts(cls, parts: dict[str, Codecs]) -> dict[str, Codecs]:
        if WEIGHTS in parts:
            raise InputError("weights take compression.up and compression.down", WEIGHTS)
        return parts

    def channel(self, direction: Literal["up", "down"]) -> Channel:
        """The encoder and decoder for uploads or for downloads."""
        weights = {"up": self.up, "down": self.down}[direction]
        # Going down, the next difference from what a client holds includes what it has missed.
        return Channel({**self.parts, WEIGHTS: weights}, keeps_residual=direction == "up")
