"""How much each weight matters: the mean of its squared, or absolute, per-example gradients.

A dense layer's per-example gradient is the outer product of its delta and its input, so their sum
is (delta^2)^T (input^2), or |delta|^T |input|, and no such gradient is ever formed. For other
layers each example runs as a client of its own. A model that cannot be batched goes one example at
a time, and so does one that a method runs its own way.

All is computed in evaluation mode, so buffers are untouched.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcl.core.gpu import without_cudnn
from fedcl.core.tensors import Tensors
from fedcl.methods.context import ClientContext, GradientSize, ImportanceQuery
from fedcl.training.forward_context import ForwardContext
from fedcl.training.net import CohortModel, alone

CHUNK_BYTES = 16 << 20


def mean_gradient_size(
    context: ClientContext, model: CohortModel, weights: Tensors, query: ImportanceQuery
) -> Tensors:
    """For each trained tensor, the mean over the query's rows of the size of their gradients."""
    rows = query.rows
    effective = query.effective
    forward = query.forward
    trainable = context.layout.trainable
    total = {name: torch.zeros_like(weights[name]) for name in trainable}
    if not len(rows):
        return total
    together = model.batched and effective is None and forward is None
    dense = model.simple_dense if together else {}
    spread = [
        name for name in trainable if not any(name in of_layer for of_layer in dense.values())
    ]
    each = model.row_bytes + sum(weights[name].nbytes for name in spread)
    chunk = max(1, CHUNK_BYTES // each) if together else 1
    variants = context.layout.model.variants

    for variant in range(variants):
        turn = np.arange(variant, len(rows), variants)
        net = context.passes(variant=variant)
        for start in range(0, len(turn), chunk):
            chosen = turn[start : start + chunk]
            x, y, others = context.fetch(rows[chosen])
            leaves = {
                name: weights[name].expand(len(x), *weights[name].shape).requires_grad_()
                for name in spread
            }
            running = alone(weights) | leaves
            if effective is not None:
                running |= alone(effective(_single(running)))
            ctx = ForwardContext(running, variant=variant, tapped=frozenset(dense))
            with _differentiable(model):
                outputs = forward(net, _single(running), x) if forward else model(ctx, x)
            for bias in (query.closed, others):
                outputs = outputs if bias is None else outputs + bias
            for term in query.terms(outputs, x, y, chosen):
                _accumulate(total, term.sum(), leaves, ctx, query.size)
    return {name: value.div_(len(rows)) for name, value in total.items()}


def _single(cohort: Tensors) -> Tensors:
    return {name: value.squeeze(0) for name, value in cohort.items()}


def _differentiable(model: CohortModel) -> AbstractContextManager[None]:
    """cuDNN refuses to differentiate a recurrent layer in evaluation mode."""
    if model.layout.device.type == "cuda" and model.live:
        return without_cudnn()
    return nullcontext()


def _accumulate(
    total: Tensors, loss: Tensor, leaves: Tensors, ctx: ForwardContext, size: GradientSize
) -> None:
    wanted: list[Any] = [*leaves.values(), *(tap.edge for tap in ctx.taps)]
    gradients = torch.autograd.grad(loss, wanted, retain_graph=True, allow_unused=True)
    for name, gradient in zip(leaves, gradients, strict=False):
        if gradient is not None:
            total[name] += size(gradient).sum(0)
    for tap, delta in zip(ctx.taps, gradients[len(leaves) :], strict=True):
        if delta is None:
            continue
        sizes = size(delta[0])
        summed = sizes.T @ size(tap.inputs[0])
        total[tap.weight] += summed if tap.mask is None else summed.mul_(tap.mask[0])
        if tap.bias in total:
            total[tap.bias] += sizes.sum(0)
