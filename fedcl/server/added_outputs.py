"""Giving a trained model further outputs and inputs, for new classes and new categories."""

from dataclasses import dataclass, fields, is_dataclass, replace
from math import prod
from typing import Any

import torch
from torch import Size, Tensor

from fedcl.core.errors import InputError
from fedcl.core.seeding import seeded
from fedcl.core.tensors import Sparse
from fedcl.models.binding import Binding
from fedcl.models.widening import padded
from fedcl.scenario.resolved import ResolvedScenario

_EXAMPLES = "x"
"""What a memory calls the inputs of the rows that it keeps."""


@dataclass(frozen=True)
class Grown:
    """The tensors that are larger now than when they were stored."""

    outputs: dict[str, tuple[tuple[int, ...], int]]
    """By name, the shape that a tensor had and the rows that it has now."""
    inputs: dict[str, tuple[int, range]]
    """By name, the axis along which a tensor takes the inputs, counted from its last, and the
    lengths that this axis may have had. Their `stop` is its length now."""

    def __bool__(self) -> bool:
        return bool(self.outputs or self.inputs)


def grown_outputs(outputs: int, resolved: ResolvedScenario) -> Grown:
    """What grows when a model of an earlier task, with so many `outputs`, becomes this run's."""
    return Grown(_with_more_rows(outputs, resolved), _with_more_columns(resolved))


def _with_more_columns(resolved: ResolvedScenario) -> dict[str, tuple[int, range]]:
    """A new category is the last input. Only models whose layers take the inputs last gain any."""
    catalog = resolved.catalog
    added = len(catalog.record.get("agreement", {}).get("added_inputs", ()))
    if not added:
        return {}
    layout = resolved.layout
    columns, *window = catalog.input_shape
    grown = {_EXAMPLES: (-len(catalog.input_shape), range(columns - added, columns))}
    layers = [layout.hidden_weights[0] if layout.hidden_weights else layout.head]
    if layout.model.inputs_reach_head:
        layers.append(layout.head)
    for name in filter(None, layers):
        weight = layout.initial()[name]
        each = prod(window) if weight.ndim == 2 else 1  # A dense layer takes the whole window.
        grown[name] = (1 - weight.ndim, range(weight.shape[1] - added * each, weight.shape[1]))
    return grown


def _with_more_rows(
    outputs: int, resolved: ResolvedScenario
) -> dict[str, tuple[tuple[int, ...], int]]:
    rows = resolved.catalog.outputs
    layout = resolved.layout
    if outputs == rows or not layout.objective.has_head:
        return {}
    with seeded(0):
        before = Binding(layout.model.build(resolved.catalog.input_shape, outputs))
    was, now = (
        {name: binding[binding.canonical[name]] for name in binding.persistent}
        for binding in (before, Binding(layout.module))
    )
    grown = {n: t.shape for n, t in was.items() if n in now and t.shape != now[n].shape}
    fits = all(s[:1] == (outputs,) and now[n].shape == (rows, *s[1:]) for n, s in grown.items())
    if not resolved.strategy.trains and (heads := _added_heads(outputs, resolved)):
        grown = heads  # The model's last layer is never read.
    # What is not trained is not stored either, and would be drawn anew.
    if not fits or was.keys() != now.keys() or grown.keys() & layout.fixed:
        raise InputError(f"this run's model cannot grow from {outputs} outputs to {rows}", "tasks")
    return {name: (tuple(shape), rows) for name, shape in grown.items()}


def _added_heads(outputs: int, resolved: ResolvedScenario) -> dict[str, Size]:
    """The earlier shapes of the heads that a closed-form strategy keeps beside the model."""
    layout = resolved.layout
    shapes = {name: layout.initial()[name].shape for name in layout.added}
    return {
        name: Size((outputs, *shape[1:]))
        for name, shape in shapes.items()
        if name in layout.trainable and shape[:1] == (resolved.catalog.outputs,)
    }


def pad(node: Any, grown: Grown, name: Any = None) -> Any:
    """What is new starts at 0, in the weights and in all else that is kept under their names."""
    if not grown:
        return node
    if isinstance(node, Tensor):
        return _pad_tensor(node, grown, name)
    if isinstance(node, Sparse) and name in grown.inputs and len(node.shape) > 1:
        held = Sparse(node.shape, node.index, torch.ones_like(node.index)).dense()
        return Sparse.of(_pad_tensor(node.dense(), grown, name), _pad_tensor(held, grown, name) > 0)
    if isinstance(node, dict):
        return {key: pad(value, grown, key) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(pad(value, grown) for value in node)
    if is_dataclass(node) and not isinstance(node, type):
        values = {f.name: pad(getattr(node, f.name), grown, f.name) for f in fields(node)}
        return replace(node, **values)
    return node


def _pad_tensor(tensor: Tensor, grown: Grown, name: Any) -> Tensor:
    had = grown.outputs.values()
    if name is None and tensor.ndim > 1 and any(tensor.shape == s for s, _ in had):
        raise InputError(
            "this run's method keeps its tensors in a list without their names, so it cannot be "
            "given more outputs",
            "tasks",
        )
    shape = list(tensor.shape)
    if name in grown.outputs and tensor.shape[:1] == grown.outputs[name][0][:1]:
        shape[0] = grown.outputs[name][1]
    # A method's own version of a weight is named after it, as in `fc1.weight:adaptive`.
    axis, lengths = grown.inputs.get(str(name).partition(":")[0], (0, range(0)))
    if 0 < -axis < tensor.ndim and shape[axis] in lengths:
        shape[axis] = lengths.stop
    return tensor if shape == list(tensor.shape) else padded(tensor, tuple(shape))
