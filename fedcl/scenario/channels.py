"""The encoders and decoders of a run, for its model, its strategy and its sampling."""

import math
from typing import Literal

from fedcl.core.tensors import Tensors
from fedcl.network import Channel, ModelFacts
from fedcl.network.broadcast import checksum
from fedcl.scenario.resolved import ResolvedScenario

Direction = Literal["up", "down"]


def channel_of(
    resolved: ResolvedScenario, direction: Direction, *, keeps_residual: bool = False
) -> Channel:
    """The channel of uploads or of downloads. A sender that `keeps_residual` carries its error."""
    layout = resolved.layout
    bounds = resolved.capabilities.bounds
    shapes = bounds or {name: tensor.shape for name, tensor in first_weights(resolved).items()}
    model = ModelFacts(
        values=sum(math.prod(shape) for shape in shapes.values()),
        buffers=frozenset(layout.buffers),
        alive=layout.alive,
        device=layout.device,
    )
    compression = resolved.scenario.compression
    if not compression.bits:
        return compression.channel(direction, keeps_residual=keeps_residual, model=model)
    return compression.channel(
        direction,
        keeps_residual=keeps_residual,
        model=model,
        forms=resolved.strategy.forms(layout),
        bits_factor=_bits_factor(resolved, direction),
    )


def rounds_between_turns(resolved: ResolvedScenario) -> int:
    """About how many rounds pass from one job of a client to its next."""
    return max(1, round(resolved.clients / resolved.rules.goal))


def first_weights(resolved: ResolvedScenario) -> Tensors:
    """The untrained values of the tensors that travel."""
    initial = resolved.layout.initial()
    return {name: initial[name] for name in resolved.shared}


def first_checksum(resolved: ResolvedScenario) -> int | None:
    """That of the `first_weights`, where a download may begin at them.

    Processors of different kinds can draw weights from one seed that differ in their last bits.
    """
    return checksum(first_weights(resolved)) if channel_of(resolved, "down").follows else None


def steps_per_download(resolved: ResolvedScenario) -> float:
    """The coded steps in a usual download: the latest, and a kept one if the client has sat out."""
    return 2 - 1 / rounds_between_turns(resolved)


def _bits_factor(resolved: ResolvedScenario, direction: Direction) -> float:
    """A direction's bits over the mean. Each step of a download gets as many as an upload does."""
    steps = steps_per_download(resolved)
    if steps == 1 or resolved.scenario.secure:
        return 1.0
    usual = resolved.strategy.usual_values(resolved.layout, first_weights(resolved))
    up = sum(usual.up.values())
    down = sum(usual.down.values())
    of_upload = (up + down) / (up + steps * down) if down else 1.0
    return of_upload if direction == "up" else steps * of_upload
