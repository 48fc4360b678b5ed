"""Keeping some of a network's tensors as they start."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Self

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedcl.core.errors import InputError, suggest

_PLAIN = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


class FrozenBatchNorm(_BatchNorm):
    """Normalises by its stored statistics, in training too."""

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.training = False
        return self

    def _check_input_dim(self, input: Tensor) -> None:
        pass


def freeze(module: nn.Module, patterns: Sequence[str]) -> None:
    """A pattern names tensors or layers. One that starts with `!` takes back earlier ones."""
    named: dict[str, Tensor] = dict(module.named_parameters(remove_duplicate=False))
    named |= module.named_buffers(remove_duplicate=False)
    frozen: set[int] = set()
    for place, pattern in enumerate(patterns):
        glob = pattern.removeprefix("!")
        found = {
            id(tensor)
            for name, tensor in named.items()
            if fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")
        }
        if not found:
            layers = {name.partition(".")[0] for name in named}
            raise InputError(
                f"'{glob}' matches no tensor. {suggest(glob, named if '.' in glob else layers)}",
                f"model.freeze.{place}",
            )
        if pattern.startswith("!"):
            frozen -= found
        else:
            frozen |= found

    for parameter in module.parameters():
        if id(parameter) in frozen:
            parameter.requires_grad = False
    if not any(parameter.requires_grad for parameter in module.parameters()):
        raise InputError("this leaves no parameter to train", "model.freeze")
    for layer in module.modules():
        if isinstance(layer, _BatchNorm) and layer.track_running_stats:
            tensors = (
                layer.parameters(recurse=False) if layer.affine else layer.buffers(recurse=False)
            )
            if all(id(tensor) in frozen for tensor in tensors):
                _keep_statistics(layer)


def _keep_statistics(layer: _BatchNorm) -> None:
    # As frozen parameters they keep their names in a saved model, and are never sent.
    for name, buffer in list(layer.named_buffers(recurse=False)):
        setattr(layer, name, nn.Parameter(buffer, requires_grad=False))
    kind = type(layer)
    if kind in _PLAIN:
        layer.__class__ = FrozenBatchNorm
    else:  # It may have a forward of its own.
        layer.__class__ = type(f"Frozen{kind.__name__}", (kind, FrozenBatchNorm), {})
    layer.train(layer.training)
