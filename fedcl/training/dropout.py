"""Dropout and noise that are the same alone or in a cohort, with or without padding."""

import math
from functools import partial

from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from fedcl.methods.draws import draw_keys, hashed, normal, row_keys
from fedcl.methods.layout import RANDOM_LAYERS
from fedcl.models.vae import Noise
from fedcl.training import attention
from fedcl.training.forward_context import current

_SPATIAL_AXES = {nn.Dropout: 0, nn.Dropout1d: 1, nn.Dropout2d: 2, nn.Dropout3d: 3}


def address_draws(module: nn.Module) -> None:
    """Make the module's `RANDOM_LAYERS` and attention draw from the keys of the current pass."""
    for layer in module.modules():
        if type(layer) in RANDOM_LAYERS:
            draw = _noise if isinstance(layer, Noise) else _dropout
            vars(layer)["forward"] = partial(draw, layer)  # type: ignore[arg-type]
        elif attention.is_supported(layer):
            vars(layer)["forward"] = partial(attention.attend, _dropped, layer)


def _dropout(layer: _DropoutNd, x: Tensor) -> Tensor:
    if not layer.training or layer.p == 0:
        return x
    # Without a batch axis, torch takes the first axis for the channels. Dropout2d does not.
    axes = _SPATIAL_AXES[type(layer)]
    kept = x.ndim if not axes else 2 if axes == 2 or x.ndim == axes + 2 else 1
    factors = _factors(x, (*x.shape[:kept], *[1] * (x.ndim - kept)), layer.p)
    return x.mul_(factors) if layer.inplace else x * factors


def _dropped(x: Tensor, rate: float) -> Tensor:
    return x * _factors(x, x.shape, rate)


def _factors(like: Tensor, shape: tuple[int, ...], rate: float) -> Tensor:
    """The next draw of the current pass: 0 with the probability `p`, and else 1 / (1 - p)."""
    ctx = current.ctx
    assert ctx.keys is not None
    ctx.draws += 1
    bits = hashed(draw_keys(ctx.keys, ctx.draws), math.prod(shape) // len(ctx.keys))
    keep = (bits >> 8 >= round((rate - 0.5) * 2**24)).view(shape)
    return keep.to(like.dtype).mul_(1 / (1 - rate) if rate < 1 else 0)


def _noise(layer: Noise, x: Tensor) -> Tensor:
    """Outside training a row's noise follows from its values, so that its score is its own."""
    ctx = current.ctx
    if not ctx.training:
        return normal(row_keys(x), layer.size, x.dtype)
    assert ctx.keys is not None
    ctx.draws += 1
    count = len(x) // len(ctx.keys) * layer.size
    return normal(draw_keys(ctx.keys, ctx.draws), count, x.dtype).view(len(x), layer.size)
