"""The variational autoencoder (Kingma and Welling 2014) that generative replay draws from.

loss = (BCE(decode(mean + sigma noise), x) + KL(N(mean, sigma^2) || N(0, I))) / the inputs of a row

A generator is a dict of tensors. Its `low` and `high` map each input to between 0 and 1.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, linear

from fedcl.core.tensors import Tensors


def create(like: Tensor, hidden: Sequence[int], latents: int, draw: np.random.Generator) -> Tensors:
    """An untrained one for flat rows `like` these, begun as torch begins its linear layers."""
    inputs = like.shape[1]
    widths = {
        "encoder": (inputs, *hidden, 2 * latents),
        "decoder": (latents, *reversed(hidden), inputs),
    }
    vae = {"low": like.new_zeros(inputs), "high": like.new_ones(inputs)}
    for part, part_widths in widths.items():
        for layer, (fan_in, fan_out) in enumerate(pairwise(part_widths)):
            for name, shape in {"weight": (fan_out, fan_in), "bias": (fan_out,)}.items():
                values = draw.uniform(-1, 1, shape) / fan_in**0.5
                vae[f"{part}.{layer}.{name}"] = torch.from_numpy(values).to(like)
    return vae


def bounds(vae: Tensors, x: Tensor) -> Tensors:
    """`low` and `high`, widened to hold `x`."""
    return {"low": vae["low"].minimum(x.amin(0)), "high": vae["high"].maximum(x.amax(0))}


def sampler(vae: Tensors) -> Tensors:
    """All that `sample` needs."""
    return {name: value for name, value in vae.items() if not name.startswith("encoder.")}


def latents(vae: Tensors) -> int:
    """How many latent variables the generator has."""
    return vae["decoder.0.weight"].shape[1]


def sample(vae: Tensors, noise: Tensor) -> Tensor:
    """Flat rows: the decoder's means for standard normal `noise`."""
    low = vae["low"]
    high = vae["high"]
    return torch.addcmul(low, _run(vae, "decoder", noise).sigmoid(), high - low)


def losses(vae: Tensors, x: Tensor, noise: Tensor) -> Tensor:
    """Each flat row's negative evidence lower bound, per input."""
    x = (x - vae["low"]) / (vae["high"] - vae["low"])
    mean, log_variance = _run(vae, "encoder", x).chunk(2, 1)
    logits = _run(vae, "decoder", mean + (log_variance / 2).exp() * noise)
    error = binary_cross_entropy_with_logits(logits, x, reduction="none").sum(1)
    divergence = (mean.square() + log_variance.exp() - log_variance - 1).sum(1) / 2
    return (error + divergence) / x.shape[1]


def _run(vae: Tensors, part: str, x: Tensor) -> Tensor:
    for layer in range(sum(name.startswith(part) for name in vae) // 2):
        weight = vae[f"{part}.{layer}.weight"]
        bias = vae[f"{part}.{layer}.bias"]
        x = linear(x.relu() if layer else x, weight, bias)
    return x.to(vae["low"].dtype)  # the products may have been taken in bfloat16
