"""Whether a user's model can work at all, and on which path its clients may be batched.

A real module is the reference. A batched path is taken only if it gives that module's outputs,
gradients and statistics at random weights, for clients with uneven batches.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.overrides import TorchFunctionMode

from fedcl.core.errors import InputError
from fedcl.core.gpu import checking_indices, without_cudnn
from fedcl.core.out_of_memory import memory_cure
from fedcl.core.seeding import random_state, seeded
from fedcl.core.tensors import Tensors, nbytes
from fedcl.methods import Layout
from fedcl.models.attributes import Attributes
from fedcl.models.binding import Binding
from fedcl.models.failures import blaming_the_model, failing_layer
from fedcl.models.tracing import differ, perturbed
from fedcl.training import dropout
from fedcl.training.forward_context import ForwardContext
from fedcl.training.paths import BatchedLayersPath, CohortPath, VmapPath, can_batch_layers
from fedcl.training.single import FunctionalModel, run

LARGEST = {"cpu": 16 << 20, "cuda": 256 << 20}
"""The bytes of the largest model that is batched. A larger one fills the device by itself."""
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_COUNTS = (7, 7, 5)
_MANY_ROWS_BYTES = 8 << 20
_WILD = 30.0


@dataclass(frozen=True)
class PathChoice:
    """How a model's clients are run."""

    path: CohortPath | None
    """None if they run one at a time on a real module."""
    obstacle: str | None = None
    """What in the model keeps them from being batched, as a clause that names the layer."""


@dataclass(frozen=True)
class _Client:
    """The random weights and the rows of one client in a trial pass."""

    weights: Tensors
    x: Tensor


def choose_path(layout: Layout, sample: Tensor, row_bytes: int) -> PathChoice:
    """Choose the path of a user's model. Raises InputError if the model cannot be trained."""
    on_gpu = layout.device.type == "cuda"
    exact = without_cudnn() if on_gpu else nullcontext()
    with seeded(0, layout.device), torch.enable_grad(), exact:
        first = _Client(_random_weights(layout), sample)
        _require_trainable_outputs(layout, first)
        if nbytes(layout.initial()) > LARGEST[layout.device.type]:
            return PathChoice(None)
        obstacle = _built_obstacle(layout.module) or _running_obstacle(layout, first)
        if obstacle:
            return PathChoice(None, obstacle)
        clients = [_Client(_random_weights(layout), _rows(sample, rows)) for rows in _COUNTS]
        mapped = VmapPath(FunctionalModel(layout))
        if obstacle := _mapping_obstacle(layout, mapped, clients):
            return PathChoice(None, obstacle)
        batched = BatchedLayersPath(layout)
        with suppress(Exception):  # Whatever fails on this path is left to the other.
            many = min(400, _MANY_ROWS_BYTES // row_bytes // len(clients))
            if can_batch_layers(layout) and _batched_layers_hold(layout, batched, clients, many):
                return PathChoice(batched)
        return PathChoice(mapped)


def _subject(path: str) -> str:
    return f"the model's layer `{path}`" if path else "the model"


def _require_trainable_outputs(layout: Layout, client: _Client) -> None:
    wild = replace(client, weights=_scaled(layout, client.weights))
    for training in (True, False):
        found = _reference(layout, client, training, keyed=False)
        if training and not any(name in found for name in layout.trainable):
            raise InputError(
                "the model's outputs depend on no parameter that is trained. Remove a detach(), "
                "no_grad() or argmax on their way.",
                "model",
            )
        with torch.no_grad():
            extreme = _reference(layout, wild, training, keyed=False)["outputs"]
        layout.objective.check_range(torch.cat([found["outputs"], extreme]), training)


def _built_obstacle(module: nn.Module) -> str | None:
    for path, layer in module.named_modules():
        if cause := next(_built_causes(layer), None):
            return f"{_subject(path)} {cause}"
    return None


def _built_causes(layer: nn.Module) -> Iterator[str]:
    if isinstance(layer, torch.jit.ScriptModule):
        yield "is compiled by TorchScript"
    if any(getattr(layer, kind) for kind in _HOOKS):
        yield "has a hook, as pruned and weight-normalised layers do"
    for name, parameter in layer.named_parameters(recurse=False):
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            yield f"has a hook on the gradient of `{name}`"
    if "forward" in vars(layer):
        yield "has had its `forward` replaced"
    if type(layer).get_extra_state is not nn.Module.get_extra_state:
        yield "keeps extra state"
    if isinstance(layer, nn.RNNBase):
        yield "is recurrent, and torch cannot batch it"
    if isinstance(layer, nn.modules.batchnorm._BatchNorm) and not layer.track_running_stats:
        yield "keeps no running statistics"
    if isinstance(layer, nn.Embedding) and (layer.max_norm or layer.scale_grad_by_freq):
        yield "rescales its rows"


def _running_obstacle(layout: Layout, client: _Client) -> str | None:
    """What a pass does beside computing outputs."""
    for training in (True, False):
        binding = _real(layout, client, training, keyed=True)
        module = binding.module
        x = client.x.clone()
        attributes = Attributes(binding.module)
        if not training and layout.trace.random_in_scoring:
            binding = _real(layout, client, training, keyed=False)
            module = binding.module
            attributes = Attributes(binding.module)
        with _watched(module, layout.device) as causes:
            run(layout, module, _context([client], training), x)
        if causes:
            return causes[0]
        for name, tensor in binding.tensors().items():
            path, _, attribute = name.rpartition(".")
            statistic = training and isinstance(module.get_submodule(path), _NormBase)
            if not statistic and (tensor is None or differ(tensor, client.weights[name])):
                return f"{_subject(path)} changes its tensor `{attribute}` as it runs"
        for path, attribute in attributes.changed():
            return f"{_subject(path)} changes its attribute `{attribute}` as it runs"
        if differ(x, client.x):
            return "the model changes its input in place"
    if written := layout.trace.written.difference(_statistics(layout)):
        path, _, attribute = min(written).rpartition(".")
        return f"{_subject(path)} changes its tensor `{attribute}` as it runs"
    return None


def _statistics(layout: Layout) -> Iterator[str]:
    for path, layer in layout.module.named_modules():
        if isinstance(layer, _NormBase):
            yield from (name for name, _ in layer.named_buffers(path))


@contextmanager
def _watched(module: nn.Module, device: torch.device) -> Iterator[list[str]]:
    """Lists the layers that draw random numbers, or put a hook on a gradient, in a pass."""
    causes = list[str]()
    running = [""]
    state = [random_state(device)]

    def cross(path: str | None, *_: Any) -> None:
        state.append(random_state(device))
        if state.pop(0) != state[0]:
            causes.append(f"{_subject(running[-1])} draws its own random numbers")
        if path is None:
            running.pop()
        else:
            running.append(path)

    class Watch(TorchFunctionMode):
        """Notices when the model puts a hook on a gradient."""

        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is Tensor.register_hook:
                causes.append(f"{_subject(running[-1])} puts a hook on a gradient")
            return func(*args, **(kwargs or {}))

    for path, layer in module.named_modules():
        layer.register_forward_pre_hook(partial(cross, path))
        layer.register_forward_hook(partial(cross, None))
    with Watch():
        yield causes


def _mapping_obstacle(layout: Layout, mapped: VmapPath, clients: Sequence[_Client]) -> str | None:
    # Scoring pads its batches and chooses their size, so a row's outputs must be its own.
    with torch.no_grad():
        whole = _reference(layout, clients[0], training=False)["outputs"]
        two_rows = replace(clients[0], x=clients[0].x[:2])
        part = _reference(layout, two_rows, training=False)["outputs"]
    if not _agree({"outputs": part}, {"outputs": whole[:2]}):
        return "the model mixes the rows of a batch in evaluation mode"
    for training, graded in ((True, True), (False, True), (False, False)):
        with torch.set_grad_enabled(graded):
            try:
                same = _matches(layout, mapped, clients, training)
            except (InputError, RuntimeError) as error:
                if memory_cure(error):
                    return "the model needs too much memory for several clients at once"
                cause = error.__cause__ or error
                path = failing_layer(cause, mapped.single.binding(training).module)
                if "data-dependent control flow" in str(cause) or ".item()" in str(cause):
                    return f"{_subject(path)} reads a tensor's value in Python"
                return f"{_subject(path)} uses an operation that torch.func.vmap cannot batch"
        if not same:
            return "the model computes other values under torch.func.vmap than by itself"
    return None


def _batched_layers_hold(
    layout: Layout, batched: BatchedLayersPath, clients: Sequence[_Client], many: int
) -> bool:
    if not all(_matches(layout, batched, clients, training) for training in (True, False)):
        return False
    with torch.no_grad():  # A model may cut a large batch into pieces, across the clients.
        large = [replace(client, x=_rows(client.x, max(many, 2))) for client in clients]
        if not all(_matches(layout, batched, large, training) for training in (True, False)):
            return False
    # A leak that is too faint for a tolerance, or begins at large values, still changes bits.
    wild = _Client(_scaled(layout, clients[1].weights), clients[1].x.flip(0))
    with suppress(InputError), torch.no_grad():  # A model of tokens refuses other values.
        louder = replace(wild, x=wild.x * _WILD)
        _reference(layout, louder, training=True)
        wild = louder
    calm = _together(layout, batched, clients, training=True)
    stormy = _together(layout, batched, [clients[0], wild, clients[2]], training=True, padding=1)
    return not any(
        differ(tensor, stormy[place][name])
        for place in (0, 2)
        for name, tensor in calm[place].items()
    )


def _matches(layout: Layout, path: CohortPath, clients: Sequence[_Client], training: bool) -> bool:
    found = _together(layout, path, clients, training)
    return all(
        _agree(together, _reference(layout, client, training, key=key))
        for key, (together, client) in enumerate(zip(found, clients, strict=True))
    )


def _agree(found: Tensors, wanted: Tensors) -> bool:
    """Within rounding. A gradient that cancels to nearly 0 is held to the size of the others."""
    if found.keys() != wanted.keys() or not all(
        tensor.isfinite().all() for tensor in wanted.values()
    ):
        return False
    sizes = {name: float(tensor.abs().max()) for name, tensor in wanted.items() if tensor.numel()}
    tolerance = torch.finfo(wanted["outputs"].dtype).eps ** 0.5
    floor = max(sizes.values()) / 100
    return all(
        float((found[name] - wanted[name]).abs().max()) <= tolerance * (size + floor)
        for name, size in sizes.items()
    )


def _reference(
    layout: Layout, client: _Client, training: bool, keyed: bool = True, key: int = 0
) -> Tensors:
    """A real module's outputs, and by name its gradients and its statistics afterwards."""
    binding = _real(layout, client, training, keyed)
    ctx = _context([client], training, key)
    with checking_indices(layout.device):
        outputs = run(layout, binding.module, ctx, client.x.clone())
    if outputs.requires_grad:
        with blaming_the_model(client.x), nullcontext() if training else suppress(RuntimeError):
            _loss(outputs).backward()
    held = binding.tensors()
    gradients = {name: held[name].grad for name in layout.trainable if name in held}
    found = {name: grad.to_dense() for name, grad in gradients.items() if grad is not None}
    return (
        found
        | {name: held[name] for name in layout.buffers if name in held}
        | {"outputs": outputs.detach()}
    )


def _together(
    layout: Layout, path: CohortPath, clients: Sequence[_Client], training: bool, padding: int = 0
) -> list[Tensors]:
    """What `_reference` gives for each client, from one pass. Row `padding` fills short batches."""
    ctx = _context(clients, training)
    size = max(len(client.x) for client in clients)
    names = [name for name in layout.trainable if name in layout.held]
    leaves = [ctx.weights[name].requires_grad_() for name in names]
    x = torch.cat(
        [torch.cat([client.x, client.x[[padding] * (size - len(client.x))]]) for client in clients]
    )
    stacked = path(ctx, x).unflatten(0, (len(clients), size))
    outputs = [padded[: len(client.x)] for padded, client in zip(stacked, clients, strict=True)]
    found = {name: ctx.weights[name] for name in layout.buffers if name in layout.held}
    if stacked.requires_grad:
        loss = torch.stack([_loss(of_client) for of_client in outputs]).sum()
        gradients = torch.autograd.grad(loss, leaves, allow_unused=True)
        found |= {
            name: grad for name, grad in zip(names, gradients, strict=True) if grad is not None
        }
    return [
        {name: tensor[place] for name, tensor in found.items()} | {"outputs": of_client.detach()}
        for place, of_client in enumerate(outputs)
    ]


def _loss(outputs: Tensor) -> Tensor:
    """A sum in which every output has a factor of its own."""
    factors = torch.arange(outputs.numel(), device=outputs.device).to(outputs.dtype).cos()
    return (outputs * factors.view(outputs.shape)).sum()


def _real(layout: Layout, client: _Client, training: bool, keyed: bool) -> Binding:
    binding = layout.copy(client.weights, copied=True)
    binding.module.train(training)
    if keyed:
        dropout.address_draws(binding.module)
    return binding


def _context(clients: Sequence[_Client], training: bool, first_key: int = 0) -> ForwardContext:
    weights = {
        name: torch.stack([client.weights[name] for client in clients])
        for name in clients[0].weights
    }
    counts = tuple(len(client.x) for client in clients)
    x = clients[0].x
    keys = torch.arange(first_key, first_key + len(clients), dtype=torch.int32, device=x.device)
    if len(set(counts)) == 1 or not training:
        return ForwardContext(weights, training, keys=keys)
    real = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    return ForwardContext(weights, training, real.to(x), keys, counts=counts)


def _random_weights(layout: Layout) -> Tensors:
    weights = {name: layout.initial()[name] for name in layout.held}
    moved = {name: perturbed(weights[name]) for name in layout.trainable if name in weights}
    # Clients' statistics differ too. A variance must stay positive.
    running = [
        name for name in layout.buffers if name in weights and name.endswith(("_mean", "_var"))
    ]
    return (
        weights
        | moved
        | {name: weights[name] + torch.rand_like(weights[name]) / 4 for name in running}
    )


def _scaled(layout: Layout, weights: Tensors) -> Tensors:
    return weights | {name: weights[name] * _WILD for name in layout.trainable if name in weights}


def _rows(sample: Tensor, count: int) -> Tensor:
    return sample[torch.randperm(max(count, len(sample)))[:count] % len(sample)]
