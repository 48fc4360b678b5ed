"""Convolution in the frequency domain, written as batched real matrix products.

A 5x5 kernel costs 25 multiplications per pixel and channel pair, and in the frequency domain
about 3. The transforms are small dense matrices, which a processor multiplies far faster than it
runs an FFT of this size. Autograd differentiates the products as they stand.
"""

import math
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

Pair = tuple[int, int]


def saving(rows: int, weight: torch.Size, size: Pair, padding: Pair) -> float:
    """The operations of a direct convolution of stride 1, over those of `convolve`."""
    _, outputs, inputs, *kernel = weight
    (height, width), taps = size, math.prod(kernel)
    out_height, out_width = (
        n + 2 * p - k + 1 for n, p, k in zip(size, padding, kernel, strict=True)
    )
    tall, wide = 2 * ((height + padding[0]) // 2 + 1), width + padding[1]
    transforms = inputs * tall * width * (height + 2 * wide)
    transforms += outputs * tall * out_width * (out_height + 2 * wide)
    products = 2 * tall * wide * inputs * outputs
    direct = out_height * out_width * taps * inputs * outputs
    return direct / (transforms + products * (1 + taps / rows))


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: Pair) -> Tensor:
    """`x` is (clients x rows, channels, h, w), and `weight` and `bias` have a client axis."""
    clients, outputs, inputs, *kernel = weight.shape
    rows, (height, width) = len(x) // clients, x.shape[2:]
    bases = _bases((height, width), (kernel[0], kernel[1]), padding, x.dtype, x.device)
    pixels = _transposed(x.permute(0, 2, 3, 1).reshape(clients, rows, -1))
    half = _times(bases.down, pixels.view(clients, height, -1))
    spectrum = _times(bases.across, half.view(-1, 2 * width, inputs * rows))

    response = _times(bases.kernel, weight.flatten(3).flatten(1, 2).mT)
    response = response.view(-1, 2, 2, outputs, inputs).transpose(2, 3)
    product = torch.bmm(
        response.reshape(-1, 2 * outputs, 2 * inputs), spectrum.view(-1, 2 * inputs, rows)
    )

    half = _times(bases.back_across, product.view(len(spectrum), -1, outputs * rows))
    out = _times(bases.back_down, half.view(clients, bases.back_down.shape[1], -1))
    out = _transposed(out.view(clients, -1, rows)).view(clients, -1, outputs)
    out = out if bias is None else out + bias[:, None]
    return out.view(len(x), len(bases.back_down), -1, outputs).permute(0, 3, 1, 2)


def _times(matrix: Tensor, batch: Tensor) -> Tensor:
    return torch.bmm(matrix.expand(len(batch), -1, -1), batch)


def _transposed(batch: Tensor) -> Tensor:
    """Each matrix transposed in memory. As a channel shuffle it is faster than a strided copy,
    and its gradient comes back contiguous too."""
    count, rows, columns = batch.shape
    flat = batch.reshape(count, 1, 1, rows * columns).permute(0, 3, 1, 2)
    return torch.channel_shuffle(flat, rows).permute(0, 2, 3, 1).reshape(count, columns, rows)


class Bases(NamedTuple):
    """Complex numbers are pairs of reals. Only half of the vertical frequencies are kept."""

    down: Tensor
    across: Tensor
    kernel: Tensor
    back_across: Tensor
    back_down: Tensor


@lru_cache(maxsize=32)
def _bases(
    size: Pair, kernel: Pair, padding: Pair, dtype: torch.dtype, device: torch.device
) -> Bases:
    # With a period of size + padding, what wraps around lands on the padding's zeros.
    tall, wide = (n + p for n, p in zip(size, padding, strict=True))
    out = [n + 2 * p - k + 1 for n, p, k in zip(size, padding, kernel, strict=True)]
    kept = tall // 2 + 1

    def waves(frequencies: int, period: int, places: Tensor) -> Tensor:
        angle = torch.outer(torch.arange(frequencies).double(), places.double()) * 2 * math.pi
        return torch.polar(torch.ones_like(angle), angle / period)

    def product(z: Tensor) -> Tensor:
        """Multiplication by z as a 2x2 matrix, on two new last axes."""
        return torch.stack([z.real, -z.imag, z.imag, z.real], -1).unflatten(-1, (2, 2))  # type: ignore[no-any-return]

    down = waves(kept, tall, -torch.arange(size[0]))
    across = product(waves(wide, wide, -torch.arange(size[1])))
    taps = torch.einsum(
        "au,bv->abuv",
        waves(kept, tall, torch.arange(kernel[0]) - padding[0]),
        waves(wide, wide, torch.arange(kernel[1]) - padding[1]),
    )
    back_across = product(waves(wide, wide, torch.arange(out[1])) / wide)
    mirrored = 2 - (2 * torch.arange(kept) % tall == 0).double()
    back_down = waves(kept, tall, torch.arange(out[0])) * mirrored[:, None] / tall
    bases = (
        torch.view_as_real(down).transpose(1, 2).flatten(0, 1),
        across.permute(0, 2, 3, 1).reshape(2 * wide, -1),
        product(taps.flatten(2).flatten(0, 1)).permute(0, 2, 3, 1).flatten(0, 2),
        back_across.permute(2, 1, 0, 3).reshape(-1, 2 * wide),
        product(back_down)[:, :, 0].transpose(0, 1).flatten(1),
    )
    return Bases(*(basis.to(device, dtype).contiguous() for basis in bases))
