"""A 2-d convolution for a whole cohort."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedcl.training import spectral
from fedcl.training.batched_layers import BatchedLayer

Move = Callable[[Tensor, int], Tensor]


class Convolution(BatchedLayer):
    """One grouped convolution, a group per client, in channels-last layout."""

    pool: nn.Module | None = None
    """The pooling that follows. Done while the clients lie side by side, it has long vectors of
    channels to work on, and leaves a fraction of the values to be moved back."""

    def forward(self, x: Tensor) -> Tensor:
        """Each client's images convolved with its own kernels, and pooled if a pooling follows."""
        layer, weight, bias = self.layer, self.tensor("weight"), self.optional("bias")
        width = len(weight)
        if self._spectral(x, weight):
            return self._pooled(spectral.convolve(x, weight, bias, layer.padding))
        out = functional.conv2d(
            _moved(x, width, _side_by_side, _one_after_another),
            weight.flatten(0, 1).to(memory_format=torch.channels_last),
            None if bias is None else bias.flatten(),
            layer.stride,
            layer.padding,
            layer.dilation,
            layer.groups * width,
        )
        return _moved(self._pooled(out), width, _one_after_another, _side_by_side)

    def _pooled(self, x: Tensor) -> Tensor:
        pooled: Tensor = x if self.pool is None else self.pool(x)
        return pooled

    def _spectral(self, x: Tensor, weight: Tensor) -> bool:
        """On a CPU, where it more than halves the operations. Never in float64, which is for
        checking: its rounding would break the exact ties that a direct convolution keeps."""
        layer = self.layer
        plain = (layer.stride, layer.dilation, layer.groups) == ((1, 1), (1, 1), 1)
        if not plain or isinstance(layer.padding, str) or x.is_cuda or x.dtype != torch.float32:
            return False
        if torch.is_autocast_enabled("cpu"):
            return False
        if any(p >= k for p, k in zip(layer.padding, layer.kernel_size, strict=True)):
            return False
        size = x.shape[2], x.shape[3]
        return spectral.saving(len(x) // len(weight), weight.shape, size, layer.padding) > 2


class _Move(torch.autograd.Function):
    """A change of layout whose gradient is moved back in memory too. Autograd would only restride
    it, and pooling's gradient would then copy everything out of channels-last and back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, width: int, there: Move, back: Move) -> Tensor:
        ctx.width, ctx.back = width, back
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
