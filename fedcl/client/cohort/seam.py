"""The one place where a network's layers are exchanged for their cohort forms."""

from itertools import chain, pairwise

from torch import nn

from fedcl.client.cohort import dropout
from fedcl.client.cohort.convolution import Convolution
from fedcl.client.cohort.layers import BatchNorm, Dense, Embedding, Form, Mapped
from fedcl.client.layout import Layout
from fedcl.models import MaskedLinear
from fedcl.models.freezing import FrozenBatchNorm

FORMS: dict[type[nn.Module], type[Form]] = {
    nn.Linear: Dense,
    MaskedLinear: Dense,
    nn.Conv2d: Convolution,
    nn.Embedding: Embedding,
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), BatchNorm),
    **dict.fromkeys((nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d), Mapped),
    **dict.fromkeys((nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.PReLU), Mapped),
}


def has_forms(layout: Layout) -> bool:
    """Whether every tensor that differs between clients lies in a layer with a cohort form."""
    return all(
        type(layer) in FORMS or type(layer) is FrozenBatchNorm
        for layer in layout.module.modules()
        if next(layer.parameters(recurse=False), None) is not None
    )


def batched(layout: Layout, training: bool) -> nn.Module:
    """A copy of the network that runs a cohort."""
    module = layout.copy().module
    module.train(training)
    dropout.address_draws(module)
    root = _exchange(module, "", layout.canonical)
    for chain_of_layers in [m for m in root.modules() if type(m) is nn.Sequential]:
        for n, (first, second) in enumerate(pairwise(list(chain_of_layers))):
            if isinstance(first, Convolution) and type(second) in (nn.MaxPool2d, nn.AvgPool2d):
                vars(first)["pool"], chain_of_layers[n + 1] = second, nn.Identity()
    return root


def _exchange(layer: nn.Module, path: str, canonical: dict[str, str]) -> nn.Module:
    kind = FORMS.get(type(layer))
    own = chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False))
    if kind and (names := {name: canonical[path + name] for name, _ in own}):
        circular = kind is Convolution and layer.padding_mode != "zeros"
        return (Mapped if circular else kind)(layer, names)
    # `named_children` would pass over the second use of a layer that is used twice.
    for name, child in list(layer._modules.items()):
        if child is not None:
            layer._modules[name] = _exchange(child, f"{path}{name}.", canonical)
    return layer
