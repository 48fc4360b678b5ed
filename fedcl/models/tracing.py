"""Finding a model's structure from what it computes, and never from how it was written down.

The inputs are made up, so that a server without data finds the same as its clients.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fedcl.core.gpu import checking_indices
from fedcl.core.out_of_memory import memory_cure
from fedcl.core.seeding import random_state, seeded
from fedcl.core.tensors import Tensors
from fedcl.models.binding import Binding

KERNEL_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
_ROWS = 4


@dataclass(frozen=True)
class Trace:
    """What a few passes through a model have shown."""

    layers: tuple[str, ...]
    """The paths of the layers that hold parameters, in the order of their last use. Those that
    do not affect the outputs come first."""
    head: str | None
    """The path of the linear or convolution layer that makes the outputs."""
    following: dict[str, str]
    """For a layer's path, the path of the layer with parameters that takes its output directly."""
    adaptable: frozenset[str] = frozenset()
    """The paths of the plain linear and convolution layers whose weight is used only by calling
    them. An adapter can be added to the output of such a layer."""
    written: frozenset[str] = frozenset()
    """The tensors that a forward pass in training changes."""
    random_in_scoring: bool = False
    """Whether the model draws random numbers in evaluation mode."""


def trace(module: nn.Module, input_shape: tuple[int, ...], outputs: int, custom: bool) -> Trace:
    """Run `module`, which must be a spare copy. Only a `custom` model is run in training."""
    binding = Binding(module)
    like = next((t for t in binding.tensors().values() if t.is_floating_point()), torch.zeros(()))
    with seeded(0, like.device), torch.enable_grad(), checking_indices(like.device):
        # A model of tokens or of counts may refuse fractions.
        for make in (torch.rand, torch.ones, torch.zeros):
            x = make(_ROWS, *input_shape).to(like)
            with _ignoring_failure():  # The first real batch reports a model that cannot run.
                before = random_state(like.device)
                found = _structure(binding, x, outputs)
                random = random_state(like.device) != before
                if custom:
                    found = replace(found, written=_written(binding, x), random_in_scoring=random)
                return found
    layers = _with_parameters(module)
    wide = [path for path, layer in layers.items() if _width(layer) == outputs]
    return Trace(
        layers=tuple(sorted(layers)), head=wide[0] if len(wide) == 1 else None, following={}
    )


def perturbed(tensor: Tensor) -> Tensor:
    """`tensor` plus noise that is large enough to wake a layer which starts at or near zero."""
    inputs = tensor[0].numel() if tensor.ndim > 1 and len(tensor) else 4
    return tensor.detach() + torch.randn_like(tensor) / math.sqrt(max(inputs, 1))


def differ(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors have other shapes or values. NaN equals NaN."""
    return one.shape != other.shape or not bool(((one == other) | (one != one)).all())


@contextmanager
def _ignoring_failure() -> Iterator[None]:
    """Running out of memory is not ignored, or the structure would depend on what was free."""
    try:
        yield
    except Exception as error:
        if memory_cure(error):
            raise


def _structure(binding: Binding, x: Tensor, outputs: int) -> Trace:
    layers = _with_parameters(binding.module)
    following = {}
    made: dict[int, tuple[str, Any]] = {}
    calls: Counter[str] = Counter()

    def watch(path: str) -> Any:
        def hook(_: nn.Module, given: tuple[Any, ...], output: Any) -> None:
            calls[path] += bool(given)  # A hook does not see an input that is passed by name.
            if given and id(given[0]) in made:
                following[made[id(given[0])][0]] = path
            made[id(output)] = path, output  # keeping the output keeps its id from being reused

        return hook

    for path, layer in layers.items():
        if not isinstance(layer, torch.jit.ScriptModule):
            layer.register_forward_hook(watch(path))
    frozen = {id(p) for p in binding.module.parameters() if not p.requires_grad}
    leaves = {
        name: tensor.detach().requires_grad_()
        for name, tensor in binding.tensors().items()
        if id(tensor) in frozen and tensor.is_floating_point() and "running_" not in name
    }
    binding.module.train(False)  # noqa: FBT003 (an override may rename `mode`)
    with binding.replaced(leaves):
        uses = list(_uses(binding.module(x.clone())))
        last_use = dict(uses)
        counts = Counter(leaf for leaf, _ in uses)
        adaptable = frozenset(
            path
            for path, layer in layers.items()
            if _is_plain_kernel(layer) and counts[id(layer.weight)] == calls[path]
        )
        time = {
            path: max(last_use.get(id(p), -1) for p in _parameters(layer))
            for path, layer in layers.items()
        }
    order = sorted(layers, key=lambda path: (time[path], path))
    used = [path for path in order if time[path] >= 0 and _width(layers[path])]
    heads = [path for path in used if _width(layers[path]) == outputs] or used
    return Trace(
        layers=tuple(order),
        head=heads[-1] if heads else None,
        following=following,
        adaptable=adaptable,
    )


def _is_plain_kernel(layer: nn.Module) -> bool:
    has_custom_code = type(layer) not in KERNEL_LAYERS or "forward" in vars(layer)
    return not has_custom_code and getattr(layer, "groups", 1) == 1


def _uses(outputs: Tensor) -> Iterator[tuple[int, int]]:
    """The id of each leaf that `outputs` depend on, with when it was used, from first to last."""
    nodes: list[Any] = [outputs.grad_fn] if outputs.grad_fn else []
    seen = set(nodes)
    uses = []
    for node in nodes:
        for source, _ in node.next_functions:
            if hasattr(source, "variable"):
                uses.append((node._sequence_nr(), id(source.variable)))
            elif source is not None and source not in seen:
                seen.add(source)
                nodes.append(source)
    return ((leaf, when) for when, leaf in sorted(uses))


def _written(binding: Binding, x: Tensor) -> frozenset[str]:
    for parameter in binding.module.parameters():
        if parameter.is_floating_point():  # so that a buffer which copies a layer changes too
            parameter.data = perturbed(parameter)
    before: Tensors = {name: t.detach().clone() for name, t in binding.tensors().items()}
    binding.module.train(True)  # noqa: FBT003 (an override may rename `mode`)
    with _ignoring_failure():
        for _ in range(2):
            binding.module(x.clone())
    return frozenset(n for n, t in binding.tensors().items() if t is None or differ(t, before[n]))


def _with_parameters(module: nn.Module) -> dict[str, nn.Module]:
    return {path: layer for path, layer in module.named_modules() if _parameters(layer)}


def _parameters(layer: nn.Module) -> list[nn.Parameter]:
    """A parametrised layer keeps its weight's parameters in a submodule."""
    return list(layer.parameters(recurse=nn.utils.parametrize.is_parametrized(layer)))


def _width(layer: nn.Module) -> int | None:
    if not isinstance(layer, KERNEL_LAYERS):
        return None
    return layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
