"""The bytes that a run will send, worked out before it trains."""

import torch

from fedcl.core.randomness import generator
from fedcl.network import WEIGHTS, Encoded
from fedcl.scenario.channels import Direction, channel_of, first_weights, steps_per_download
from fedcl.scenario.resolved import ResolvedScenario


def estimate_traffic(resolved: ResolvedScenario) -> dict[str, int | None]:
    """The bytes of the usual parts of every job. They are None where there is no server."""
    strategy = resolved.strategy
    if not strategy.topology.has_server:
        return dict.fromkeys(("up_bytes", "down_bytes"))
    jobs = resolved.rounds * resolved.rules.goal
    if not strategy.trains:
        jobs = int((resolved.roster.sizes > 0).sum())
    usual = strategy.usual_values(resolved.layout, first_weights(resolved))
    up = sum(count * _bytes_each(resolved, "up", part) for part, count in usual.up.items())
    down = sum(count * _bytes_each(resolved, "down", part) for part, count in usual.down.items())
    return {"up_bytes": round(jobs * up), "down_bytes": round(jobs * down)}


def _bytes_each(resolved: ResolvedScenario, direction: Direction, part: str) -> float:
    """The bytes of a value of this part. A codec is tried on a random change of the weights."""
    first = first_weights(resolved)
    values = sum(tensor.numel() for tensor in first.values())
    channel = channel_of(resolved, direction)
    if direction == "up" and resolved.scenario.secure:
        return Encoded(first).size / values
    if channel.bits and channel.is_under_bits(part):
        return channel.bits / 8
    draw = generator(resolved.seed, "traffic")
    changed = {}
    for name, tensor in first.items():
        change = torch.from_numpy(draw.standard_normal(tensor.numel(), "float32"))
        changed[name] = tensor + change.view(tensor.shape).to(tensor)
    size = channel.encode(part, changed, reference=first)[0].size / values
    if part == WEIGHTS and direction == "down" and channel.follows:
        return size * steps_per_download(resolved)
    return size
