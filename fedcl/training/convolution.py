"""A 2-d convolution for a whole cohort."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional

from fedcl.training.batched_layers import BatchedLayer
from fedcl.training.forward_context import Tap, current

Move = Callable[[Tensor, int], Tensor]
PATCH_BYTES = {"cpu": 1 << 20, "cuda": 1 << 30}
"""Patches are copied out for as many rows at a time as fit in this, which on a CPU is its cache."""


@dataclass(frozen=True)
class ConvolutionTap(Tap):
    """A convolution's inputs, and the place at which its deltas arrive with the clients side by
    side."""

    layer: Any

    @staticmethod
    def suits(layer: Any) -> bool:
        """Whether `row_gradients` is right for a layer with these settings."""
        return (layer.dilation, layer.groups) == ((1, 1), 1) and not isinstance(layer.padding, str)

    def row_gradients(self, delta: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's gradients of the kernel and of the bias: its deltas times its patches."""
        layer = self.layer
        top, left = self.layer.padding
        delta = _one_after_another(delta, len(self.inputs) // len(delta)).flatten(2)
        x = functional.pad(self.inputs, (left, left, top, top)) if top or left else self.inputs
        patches = x.to(memory_format=torch.channels_last)
        for axis, size, stride in zip((2, 3), layer.kernel_size, layer.stride, strict=True):
            patches = patches.unfold(axis, size, stride)
        patches = patches.permute(0, 2, 3, 4, 5, 1)  # with the channels last, as they lie in memory
        kernels = delta.new_empty(*delta.shape[:2], *patches.shape[3:])
        rows = max(1, PATCH_BYTES[x.device.type] // patches[0].nbytes)
        parts = zip(delta.split(rows), patches.split(rows), kernels.split(rows), strict=True)
        for some_deltas, some_patches, out in parts:
            flat_patches = some_patches.reshape(len(some_deltas), some_deltas.shape[2], -1)
            torch.bmm(some_deltas, flat_patches, out=out.flatten(2))
        return kernels.permute(0, 1, 4, 2, 3), delta.sum(2)


class Convolution(BatchedLayer):
    """One grouped convolution, a group per client, in channels-last layout."""

    pool: nn.Module | None = None
    """The pooling that follows. Done while the clients lie side by side, it has long vectors of
    channels to work on, and leaves a fraction of the values to be moved back."""

    def forward(self, x: Tensor) -> Tensor:
        """Each client's images convolved with its own kernels, and pooled if a pooling follows."""
        layer = self.layer
        weight = self.tensor("weight")
        bias = self.optional("bias")
        width = len(weight)
        name = self.names["weight"]
        tapped = name in current.ctx.tapped
        if tapped:  # The bias joins the graph only so that the layer's output is part of it.
            bias = weight.new_zeros(weight.shape[:2]) if bias is None else bias
            bias = bias.detach().requires_grad_()
        out = functional.conv2d(
            _moved(x, width, _side_by_side, _one_after_another),
            weight.flatten(0, 1).to(memory_format=torch.channels_last),
            None if bias is None else bias.flatten(),
            stride=layer.stride,
            padding=layer.padding,
            dilation=layer.dilation,
            groups=layer.groups * width,
        )
        if tapped:
            tap = ConvolutionTap(
                weight=name,
                bias=self.names.get("bias"),
                inputs=x.detach(),
                edge=get_gradient_edge(out),
                mask=None,
                layer=layer,
            )
            current.ctx.taps.append(tap)
        return _moved(self._pooled(out), width, _one_after_another, _side_by_side)

    def _pooled(self, x: Tensor) -> Tensor:
        pooled: Tensor = x if self.pool is None else self.pool(x)
        return pooled


class _Move(torch.autograd.Function):
    """A change of layout whose gradient is moved back in memory too. Autograd would only restride
    it, and pooling's gradient would then copy everything out of channels-last and back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, width: int, there: Move, back: Move) -> Tensor:
        ctx.width = width
        ctx.back = back
        return there(x, width).detach()  # not a view, so that a ReLU may work in place

    @staticmethod
    def backward(ctx: Any, delta: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.back(delta, ctx.width), None, None, None


def _moved(x: Tensor, width: int, there: Move, back: Move) -> Tensor:
    if width == 1:
        return x.to(memory_format=torch.channels_last)
    return cast(Tensor, _Move.apply(x, width, there, back))  # type: ignore[no-untyped-call]


def _side_by_side(x: Tensor, width: int) -> Tensor:
    """(clients x rows, channels, h, w) as (rows, clients x channels, h, w)."""
    pixels: Tensor = x.unflatten(0, (width, -1)).permute(1, 3, 4, 0, 2).contiguous()
    return pixels.flatten(3).permute(0, 3, 1, 2)


def _one_after_another(x: Tensor, width: int) -> Tensor:
    pixels: Tensor = x.unflatten(1, (width, -1)).permute(1, 0, 3, 4, 2).contiguous()
    return pixels.flatten(0, 1).permute(0, 3, 1, 2)
