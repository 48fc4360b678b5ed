"""How much each weight matters: the mean of its squared, or absolute, per-example gradients.

A dense layer's per-example gradient is the outer product of its delta and its input, so their sum
is (delta^2)^T (input^2), or |delta|^T |input|, and no such gradient is ever formed. For other
layers each example runs as a client of its own. What has no cohort form goes one example at a time,
and so does a network that a method runs its own way.

All is computed in evaluation mode, so buffers are untouched.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from fedcl.core.tensors import Tensors
from fedcl.data import Indices
from fedcl.methods.context import ClientContext, Rows
from fedcl.methods.passes import Forward, Passes
from fedcl.training.forward_context import ForwardContext
from fedcl.training.net import alone

Labels = Literal["true", "predicted", "sampled", "exact"]
Effective = Callable[[Tensors], Tensors]
_Terms = Callable[[Tensor, Tensor, Tensor, Indices], Iterable[Tensor]]
"""From some rows' outputs, inputs, targets and places: per-example values to differentiate."""
_Size = Callable[[Tensor], Tensor]
"""The square or the absolute value. The size of a product must be the product of the sizes."""

CHUNK_BYTES = 16 << 20


def fisher(
    context: ClientContext,
    weights: Tensors,
    effective: Effective | None,
    rows: Rows,
    closed: Tensor | None,
    labels: Labels,
    draw: np.random.Generator,
    forward: Forward | None = None,
) -> Tensors:
    """The diagonal Fisher information. A density model has no labels to choose among, and always
    uses its data."""
    noise = torch.from_numpy(draw.random(len(rows))).to(context.layout.device, context.layout.dtype)

    def terms(outputs: Tensor, x: Tensor, y: Tensor, chosen: Indices) -> Iterable[Tensor]:
        return _losses(context, outputs, x, y, labels, noise[chosen])

    return _mean_size(context, weights, effective, forward, rows, closed, terms, torch.square)


def sensitivity(
    context: ClientContext,
    weights: Tensors,
    effective: Effective | None,
    rows: Rows,
    closed: Tensor | None,
    forward: Forward | None = None,
) -> Tensors:
    """The mean absolute gradient of the squared length of the outputs that are open."""

    def terms(outputs: Tensor, x: Tensor, y: Tensor, chosen: Indices) -> Iterable[Tensor]:
        return [outputs.masked_fill(outputs.isneginf(), 0).square()]

    return _mean_size(context, weights, effective, forward, rows, closed, terms, torch.abs)


def _mean_size(
    context: ClientContext,
    weights: Tensors,
    effective: Effective | None,
    forward: Forward | None,
    rows: Rows,
    closed: Tensor | None,
    terms: _Terms,
    size: _Size,
) -> Tensors:
    trainable = context.layout.trainable
    total = {name: torch.zeros_like(weights[name]) for name in trainable}
    if not len(rows):
        return total
    together = context.net.batched and effective is None and forward is None
    dense = context.net.simple_dense if together else {}
    spread = [name for name in trainable if not any(name in own for own in dense.values())]
    each = context.net.row_bytes + sum(weights[name].nbytes for name in spread)
    chunk = max(1, CHUNK_BYTES // each) if together else 1
    variants = context.layout.model.variants

    for variant in range(variants):
        turn = np.arange(variant, len(rows), variants)
        net = Passes.of(context.net.single, variant=variant)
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
            with _differentiable(context):
                outputs = forward(net, _single(running), x) if forward else context.net(ctx, x)
            for bias in (closed, others):
                outputs = outputs if bias is None else outputs + bias
            for term in terms(outputs, x, y, chosen):
                _accumulate(total, term.sum(), leaves, ctx, size)
    return {name: value.div_(len(rows)) for name, value in total.items()}


def _single(cohort: Tensors) -> Tensors:
    return {name: value.squeeze(0) for name, value in cohort.items()}


def _differentiable(context: ClientContext) -> AbstractContextManager[None]:
    """cuDNN refuses to differentiate a recurrent layer in evaluation mode."""
    if context.layout.device.type == "cuda" and context.net.live:
        return torch.backends.cudnn.flags(enabled=False)
    return nullcontext()


def _accumulate(
    total: Tensors, loss: Tensor, leaves: Tensors, ctx: ForwardContext, size: _Size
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


def _losses(
    context: ClientContext, outputs: Tensor, x: Tensor, y: Tensor, labels: Labels, noise: Tensor
) -> Iterator[Tensor]:
    """Per-example losses whose squared gradients add up to the Fisher."""
    losses = context.objective.losses
    if labels == "true" or not context.objective.supervised:
        yield losses(outputs, x, y)
        return
    p = outputs.detach().softmax(1)
    if labels == "predicted":
        yield losses(outputs, x, p.argmax(1))
    elif labels == "sampled":
        below = p.cumsum(1)
        yield losses(outputs, x, (below > noise[:, None] * below[:, -1:]).int().argmax(1))
    else:
        for label in p.any(0).nonzero().flatten().tolist():
            # Where this class is closed for a row, any open one stands in, with a weight of 0.
            target = torch.where(p[:, label] > 0, label, p.argmax(1))
            yield losses(outputs, x, target) * p[:, label].sqrt()
