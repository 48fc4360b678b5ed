"""Giving a trained model further outputs, for the classes of added tasks."""

from dataclasses import fields, is_dataclass, replace
from typing import Any

from torch import Size, Tensor

from fedcl.core.errors import InputError
from fedcl.core.seeding import seeded
from fedcl.models.binding import Binding
from fedcl.scenario.resolved import ResolvedScenario

Grown = dict[str, tuple[tuple[int, ...], int]]
"""By name, the shape that a tensor had and the rows that it has now."""


def grown_outputs(outputs: int, resolved: ResolvedScenario) -> Grown:
    """The tensors that gain rows when a model with so many `outputs` becomes this run's model."""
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
    """New outputs start at 0, in the weights and in all else that is kept under their names."""
    if not grown:
        return node
    if isinstance(node, Tensor):
        return _pad_tensor(node, grown, name)
    if isinstance(node, dict):
        return {key: pad(value, grown, key) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(pad(value, grown) for value in node)
    if is_dataclass(node) and not isinstance(node, type):
        values = {f.name: pad(getattr(node, f.name), grown, f.name) for f in fields(node)}
        return replace(node, **values)
    return node


def _pad_tensor(tensor: Tensor, grown: Grown, name: Any) -> Tensor:
    if name is None and tensor.ndim > 1 and any(tensor.shape == s for s, _ in grown.values()):
        raise InputError(
            "this run's method keeps its tensors in a list without their names, so it cannot be "
            "given more outputs",
            "tasks",
        )
    if name not in grown or tensor.shape[:1] != grown[name][0][:1]:
        return tensor
    padded = tensor.new_zeros(grown[name][1], *tensor.shape[1:])
    padded[: len(tensor)] = tensor
    return padded
