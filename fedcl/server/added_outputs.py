"""Giving a trained model further outputs and inputs, for new classes and new categories."""

from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any

from torch import Size, Tensor

from fedcl.core.errors import InputError
from fedcl.core.seeding import seeded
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
    inputs: dict[str, int]
    """By name, how long the second axis of a tensor is now."""

    def __bool__(self) -> bool:
        return bool(self.outputs or self.inputs)


def grown_outputs(outputs: int, resolved: ResolvedScenario) -> Grown:
    """What grows when a model of an earlier task, with so many `outputs`, becomes this run's."""
    return Grown(_with_more_rows(outputs, resolved), _with_more_columns(resolved))


def _with_more_columns(resolved: ResolvedScenario) -> dict[str, int]:
    """A new category is the last input. Only models whose first layer takes them all gain any."""
    catalog = resolved.catalog
    if not catalog.record.get("agreement", {}).get("added_inputs"):
        return {}
    layout = resolved.layout
    first_layer = layout.hidden_weights[0] if layout.hidden_weights else layout.head
    assert first_layer is not None
    return {first_layer: layout.initial()[first_layer].shape[1], _EXAMPLES: catalog.input_shape[0]}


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
    if name in grown.inputs and tensor.ndim > 1:
        shape[1] = grown.inputs[name]
    return tensor if shape == list(tensor.shape) else padded(tensor, tuple(shape))
