"""Ways to convolve for a cohort, forward and backward on one of the trainer's threads.

python -m benchmarks.convolution
"""

import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from fedcl.core.machine import reuse_freed_memory
from fedcl.training import spectral

LAYERS = {
    # clients, rows, inputs, outputs, side, padding, whether the input needs a gradient
    "`cnn` 1": (6, 20, 1, 16, 28, 0, False),
    "`cnn` 2": (6, 20, 16, 32, 12, 0, True),
    "`lenet` 1": (1, 100, 3, 20, 32, 2, False),
    "`lenet` 2": (1, 100, 20, 50, 16, 2, True),
}


def each(x: Tensor, weight: Tensor, pad: int) -> list[Tensor]:
    return [functional.conv2d(own, w, padding=pad) for own, w in zip(x, weight, strict=True)]


def grouped(x: Tensor, weight: Tensor, pad: int) -> list[Tensor]:
    return [functional.conv2d(x, weight.flatten(0, 1), padding=pad, groups=len(weight))]


def unfolded(x: Tensor, weight: Tensor, pad: int) -> list[Tensor]:
    patches = functional.unfold(x, weight.shape[-1], padding=pad).mT
    return [patches.reshape(len(weight), -1, patches.shape[-1]) @ weight.flatten(2).mT]


def frequencies(x: Tensor, weight: Tensor, pad: int) -> list[Tensor]:
    return [spectral.convolve(x, weight, None, (pad, pad))]


def side_by_side(x: Tensor) -> Tensor:
    return x.transpose(0, 1).flatten(1, 2).contiguous()


def channels_last(x: Tensor) -> Tensor:
    return x.to(memory_format=torch.channels_last)


WAYS = {
    "client by client": (each, lambda x: x),
    "unfolded products": (unfolded, lambda x: x.flatten(0, 1)),
    "grouped": (grouped, side_by_side),
    "grouped, channels last": (grouped, lambda x: channels_last(side_by_side(x))),
    "frequency domain": (frequencies, lambda x: channels_last(x.flatten(0, 1))),
}


def best_ms(convolve: Callable[..., list[Tensor]], x: Tensor, weight: Tensor, pad: int) -> float:
    deltas = [torch.randn_like(out) for out in convolve(x, weight, pad)]
    wanted, times = [t for t in (x, weight) if t.requires_grad], []
    for _ in range(9):
        started = time.thread_time()
        torch.autograd.grad(convolve(x, weight, pad), wanted, deltas)
        times.append(time.thread_time() - started)
    return 1000 * min(times)


def main() -> None:
    torch.set_num_threads(1)
    reuse_freed_memory()
    print(f"| layer, ms | {' | '.join(WAYS)} |\n|{'---|' * (len(WAYS) + 1)}")
    for name, (clients, rows, inputs, outputs, side, pad, inner) in LAYERS.items():
        x = torch.randn(clients, rows, inputs, side, side)
        weight = torch.randn(clients, outputs, inputs, 5, 5, requires_grad=True)
        times = [
            best_ms(way, lay_out(x).detach().requires_grad_(inner), weight, pad)
            for way, lay_out in WAYS.values()
        ]
        print(f"| {name} | {' | '.join(f'{ms:.1f}' for ms in times)} |", flush=True)


if __name__ == "__main__":
    main()
