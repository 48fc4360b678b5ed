"""torch's `MultiheadAttention` as plain products that `vmap` can batch, with keyed dropout.

torch's own kernels for it have no batched form, and draw from the global generator.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeGuard

import torch
from torch import Tensor, nn
from torch.nn import functional


def is_supported(layer: nn.Module) -> TypeGuard[nn.MultiheadAttention]:
    """Whether `attend` can stand in for this layer's `forward`."""
    return type(layer) is nn.MultiheadAttention and layer.bias_k is None and not layer.add_zero_attn


def attend(  # noqa: PLR0917 (torch fixes the signature)
    drop: Callable[[Tensor, float], Tensor],
    layer: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The layer's `forward`, with `drop` for its dropout. `is_causal` is only a hint."""
    rows_second = query.ndim == 3 and not layer.batch_first
    queries, keys, values = (
        (projected.transpose(0, 1) if rows_second else projected)
        .unflatten(-1, (layer.num_heads, -1))
        .transpose(-2, -3)
        for projected in _projected(layer, query, key, value)
    )
    scores = queries @ keys.mT / math.sqrt(layer.head_dim)
    if attn_mask is not None:
        mask = _additive(attn_mask, scores)
        scores = scores + (mask if mask.ndim == 2 else mask.view(scores.shape))
    if key_padding_mask is not None:
        scores = scores + _additive(key_padding_mask, scores)[..., None, None, :]
    if attn_mask is None and key_padding_mask is None:
        shares = scores.softmax(-1)
    else:  # A query that may see no key attends to nothing.
        blind = scores.isneginf().all(-1, keepdim=True)
        shares = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    if layer.training and layer.dropout:
        shares = drop(shares, layer.dropout)
    mixed = (shares @ values).transpose(-2, -3).flatten(-2)
    out = functional.linear(mixed, layer.out_proj.weight, layer.out_proj.bias)
    weights = (shares.mean(-3) if average_attn_weights else shares) if need_weights else None
    return out.transpose(0, 1) if rows_second else out, weights


def _projected(
    layer: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor
) -> Sequence[Tensor]:
    joined = layer.in_proj_weight
    bias = layer.in_proj_bias
    if query is key is value and joined is not None:
        return functional.linear(query, joined, bias).chunk(3, -1)
    apart = layer.q_proj_weight, layer.k_proj_weight, layer.v_proj_weight
    weights = apart if joined is None else joined.chunk(3)
    biases = (None,) * 3 if bias is None else bias.chunk(3)
    return list(map(functional.linear, (query, key, value), weights, biases))


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    return mask if mask.is_floating_point() else torch.where(mask, -math.inf, 0).to(like.dtype)
