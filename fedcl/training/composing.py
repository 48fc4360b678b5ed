"""A cohort's `Composed` weights and their gradients, in few passes over the memory."""

from typing import Any

import torch
from torch import Tensor

from fedcl.methods.composition import Composed
from fedcl.training.pooling import PooledRows
from fedcl.training.scratch import scratch

COLUMNS = {"cpu": 1 << 15, "cuda": 1 << 30}
"""The pool is multiplied by a gradient in parts of so many columns, which stay in the cache."""


def composed_value(parts: Composed) -> Tensor:
    """`parts.value()` for each client, from parts that have a client axis."""
    shares = parts.attention
    pool = parts.knowledge
    if isinstance(pool, PooledRows) and shares is not None:
        shares = (shares[:, :, None] * pool.picks).sum(1)
        pool = pool.pool
    value: Tensor = _Compose.apply(parts.base, parts.gate, parts.addition, shares, pool)  # type: ignore[no-untyped-call]
    return value


class _Compose(torch.autograd.Function):
    """base * gate + addition + shares @ pool. The pool is one for all clients, or one for each."""

    @staticmethod
    def forward(ctx: Any, *parts: Any) -> Tensor:
        base, gate, addition, shares, pool = parts
        ctx.save_for_backward(base, gate, pool)
        value = torch.addcmul(addition, base, gate, out=scratch(base, *base.shape))
        if pool is not None:
            _by_pool(value, pool).baddbmm_(_by_pool(shares, pool), pool)
        return value

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor | None, ...]:
        base, gate, pool = ctx.saved_tensors
        delta = delta.contiguous()
        units = gate.numel()
        of_gate = torch.bmm(delta.view(units, 1, -1), base.reshape(units, 1, -1).mT)
        of_base = torch.mul(delta, gate, out=scratch(base))
        of_shares = None
        if pool is not None:
            columns = COLUMNS[pool.device.type]
            parts = zip(
                _by_pool(delta, pool).split(columns, 2), pool.split(columns, 2), strict=True
            )
            products = [torch.bmm(some, rows.mT) for some, rows in parts]
            of_shares = torch.stack(products).sum(0).flatten(0, 1)
        return of_base, of_gate.view(gate.shape), delta, of_shares, None


def _by_pool(stacked: Tensor, pool: Tensor) -> Tensor:
    """With the axes (pools, clients of a pool, values)."""
    return stacked.view(len(pool), len(stacked) // len(pool), -1)
