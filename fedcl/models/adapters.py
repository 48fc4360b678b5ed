"""Low-rank adapters: a layer runs with W + B A, and that sum is never formed in a pass.

A method gives a layer an adapter by putting `adapter(...)` among the weights of a pass, as from its
`effective` hook.
"""

from collections.abc import Container
from typing import Any

from torch import Tensor
from torch.nn import functional

from fedcl.core.tensors import Tensors

_A = "+a"
_B = "+b"


def adapter(kernel: str, a: Tensor, b: Tensor) -> Tensors:
    """The tensors that add `b @ a` to the weight named `kernel`, seen as (outputs, inputs)."""
    return {kernel + _A: a, kernel + _B: b}


def adapters_in(weights: Tensors) -> Tensors:
    """The adapters among `weights`."""
    return {name: tensor for name, tensor in weights.items() if name.endswith((_A, _B))}


def merged(weights: Tensors, apart: Container[str] = ()) -> Tensors:
    """`weights` with each adapter added into its kernel, except for the kernels in `apart`."""
    whole = dict(weights)
    for kernel in [name.removesuffix(_A) for name in weights if name.endswith(_A)]:
        if kernel not in apart:
            base = whole[kernel]
            change = whole.pop(kernel + _B) @ whole.pop(kernel + _A)
            whole[kernel] = base + change.view(base.shape)
    return whole


def adapted(kernel: str, layer: Any, weights: Tensors, x: Tensor, output: Tensor) -> Tensor:
    """The `output` of a linear or convolution layer plus B (A x), if the layer has an adapter.

    `weights` are those of a cohort of one.
    """
    if kernel + _A not in weights:
        return output
    a = weights[kernel + _A].squeeze(0)
    b = weights[kernel + _B].squeeze(0)
    if layer.weight.ndim == 2:
        return output + functional.linear(functional.linear(x, a), b)
    channels = 1 - layer.weight.ndim
    thin = layer._conv_forward(x, a.unflatten(1, layer.weight.shape[1:]), None)
    return output + functional.linear(thin.movedim(channels, -1), b).movedim(-1, channels)
