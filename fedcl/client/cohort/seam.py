"""The one place where a network's layers are exchanged for their cohort forms."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain, pairwise

from torch import nn

from fedcl.client.cohort import dropout
from fedcl.client.cohort.convolution import Convolution
from fedcl.client.cohort.layers import BatchNorm, Dense, Embedding, Form, Mapped
from fedcl.models import MaskedLinear

FORMS: dict[type[nn.Module], type[Form]] = {
    nn.Linear: Dense,
    MaskedLinear: Dense,
    nn.Conv2d: Convolution,
    nn.Embedding: Embedding,
    **dict.fromkeys((nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d), BatchNorm),
    **dict.fromkeys((nn.Conv1d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d), Mapped),
    **dict.fromkeys((nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.PReLU), Mapped),
}


def obstacle(module: nn.Module) -> str | None:
    """Why this network has no cohort form, if so."""
    for path, layer in module.named_modules():
        where = f"{type(layer).__name__} '{path}'" if path else type(layer).__name__
        if isinstance(layer, nn.modules.batchnorm._NormBase) and not layer.track_running_stats:
            return f"{where} keeps no running statistics"
        if isinstance(layer, nn.Embedding) and (layer.max_norm or layer.scale_grad_by_freq):
            return f"{where} rescales its rows"
        if type(layer) not in FORMS and any(p.requires_grad for p in layer.parameters(False)):
            return f"{where} has no batched form"
    return None


def batched(module: nn.Module, canonical: dict[str, str]) -> nn.Module:
    """A copy that runs a cohort. `canonical` gives the one name of each tied tensor."""

    root = _exchange(_hollow_copy(module), "", partial(_form, FORMS, canonical))
    for chain_of_layers in [m for m in root.modules() if type(m) is nn.Sequential]:
        for n, (first, second) in enumerate(pairwise(list(chain_of_layers))):
            if isinstance(first, Convolution) and type(second) in (nn.MaxPool2d, nn.AvgPool2d):
                vars(first)["pool"], chain_of_layers[n + 1] = second, nn.Identity()
    return root


def plain(module: nn.Module, canonical: dict[str, str], padded: bool) -> nn.Module:
    """A copy with torch's own layers, for one client. Only dropout and noise are exchanged, and
    BatchNorm if there are rows of padding to leave out."""
    forms = {layer: form for layer, form in FORMS.items() if padded and form is BatchNorm}
    return _exchange(_hollow_copy(module), "", partial(_form, forms, canonical))


def _form(
    forms: Mapping[type[nn.Module], type[Form]],
    canonical: dict[str, str],
    layer: nn.Module,
    path: str,
) -> nn.Module | None:
    kind = forms.get(type(layer))
    own = chain(layer.named_parameters(recurse=False), layer.named_buffers(recurse=False))
    names = {name: canonical[path + name] for name, _ in own} if kind else {}
    if kind is None or not names:
        return dropout.addressed(layer)
    if kind is Convolution and layer.padding_mode != "zeros":
        kind = Mapped
    return kind(layer, names)


def _hollow_copy(module: nn.Module) -> nn.Module:
    """A copy that shares the tensors, which are only ever stood in for."""
    return copy.deepcopy(module, {id(t): t for t in chain(module.parameters(), module.buffers())})


def _exchange(
    layer: nn.Module, path: str, form: Callable[[nn.Module, str], nn.Module | None]
) -> nn.Module:
    exchanged = form(layer, path)
    if exchanged is not None:
        return exchanged
    # `named_children` would pass over the second use of a layer that is used twice.
    for name, child in list(layer._modules.items()):
        if child is not None:
            setattr(layer, name, _exchange(child, f"{path}{name}.", form))
    return layer
