"""Gates on hidden units: one factor for each output of a linear layer or channel of a convolution.

A gate acts before the unit's activation. For a gate of 0 or more and a ReLU, that is the same as
acting after it. Where a normalisation follows the layer, the gate acts on its scale and shift,
since it would undo a factor on its input.
"""

from functools import lru_cache

from torch import Tensor, nn

from fedcl.core.tensors import Tensors, unnest
from fedcl.methods import Layout, Learner, Passes

GATE = "gate"
_NORMS = (nn.modules.batchnorm._NormBase, nn.GroupNorm, nn.LayerNorm)


def units(layout: Layout) -> dict[str, int]:
    """The layers that can have gates, by the name of their weight, and how many units each has."""
    return {kernel: len(layout.initial()[kernel]) for kernel in layout.kernels}


def by_unit(values: Tensor, kernel: Tensor) -> Tensor:
    """One value for each output unit, shaped to broadcast over the layer's `kernel`."""
    return values.view(-1, *[1] * (kernel.ndim - 1))


class Gating(Learner):
    """A learner whose `effective` weights hold a gate for each hidden layer, under `gate/`."""

    def forward(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        return gated(net, weights, x, unnest(GATE, weights))


def gated(net: Passes, weights: Tensors, x: Tensor, gates: Tensors) -> Tensor:
    """The model's outputs under `gates`, which hold a vector for some or all of the `units`."""
    norms = _norms(net.layout)
    initial = net.layout.initial()
    scaled = {
        name: weights.get(name, initial[name]) * gate
        for kernel, gate in gates.items()
        for name in norms.get(kernel, ())
    }

    def edit(kernel: str, _: Tensor, output: Tensor) -> Tensor:
        if kernel not in gates or kernel in norms:
            return output
        return output * gates[kernel].view(-1, *[1] * (initial[kernel].ndim - 2))

    return net(weights | scaled, x, edit)


@lru_cache(maxsize=4)
def _norms(layout: Layout) -> dict[str, list[str]]:
    """By kernel, the scale and shift of a normalisation that takes its output directly."""
    widths = units(layout)
    found = {}
    for path, following in layout.trace.following.items():
        norm = layout.module.get_submodule(following)
        kernel = f"{path}.weight"
        parameters = dict(norm.named_parameters(following))
        if not isinstance(norm, _NORMS):
            continue
        shapes = {parameter.shape for parameter in parameters.values()}
        if shapes == {(widths.get(kernel),)}:
            found[kernel] = [layout.canonical[name] for name in parameters]
    return found
