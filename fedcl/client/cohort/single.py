"""A network as a function of one client's weights, with torch's own layers."""

import threading
from functools import partial
from itertools import chain
from typing import cast

from torch import Tensor, nn
from torch.func import functional_call

from fedcl.client.cohort import seam
from fedcl.client.cohort.sweep import Sweep, current
from fedcl.client.layout import KERNEL_LAYERS, Layout


class Single(threading.local):
    """Running a module changes it for the moment, so each thread has copies of its own."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self._copies: dict[tuple[bool, bool], tuple[nn.Module, list[str]]] = {}

    def __call__(self, sweep: Sweep, x: Tensor) -> Tensor:
        """`sweep` is that of a cohort of one."""
        module, names = self.copy(sweep.training, sweep.real is not None)
        own = {name: sweep.weights[name].squeeze(0) for name in names}
        for kernel in self.layout.alive:  # a masked layer runs with the first of its masks
            masks, variant = own[name := f"{kernel.removesuffix('weight')}mask"], sweep.variant
            own[name] = masks[variant:] if isinstance(variant, int) else masks[variant]
        current.sweep = sweep
        try:
            return cast(Tensor, functional_call(module, own, (x,)))
        finally:
            del current.sweep

    def copy(self, training: bool, padded: bool = False) -> tuple[nn.Module, list[str]]:
        """A module, and the names of the tensors that it holds."""
        if (training, padded) not in self._copies:
            canonical = self.layout.canonical
            module = seam.plain(self.layout.module, canonical, padded).train(training)
            for path, layer in module.named_modules():
                name = canonical.get(f"{path}.weight".lstrip("."))
                if name and isinstance(layer, KERNEL_LAYERS):
                    layer.register_forward_hook(partial(_edited, name))
            names = [name for name, _ in chain(module.named_parameters(), module.named_buffers())]
            self._copies[training, padded] = module, names
        return self._copies[training, padded]


def _edited(kernel: str, _: nn.Module, given: tuple[Tensor, ...], output: Tensor) -> Tensor:
    edit = current.sweep.edit
    return output if edit is None else edit(kernel, given[0], output)
