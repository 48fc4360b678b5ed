"""What the methods that steer a frozen, pretrained network have in common."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from itertools import count, takewhile
from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeInt
from torch import Tensor

from fedcl.backbones.vit import VisionTransformer
from fedcl.core.errors import InputError
from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors, nest
from fedcl.learners.shared.requirements import require_head
from fedcl.learners.shared.task_setup import POSITION, OncePerTask
from fedcl.methods import BaseStrategy, Layout, Method, Training
from fedcl.methods.capabilities import has, trains_own_way

Blocks = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]


class OnFrozenBackbone(Method):
    """Freezes all of the model but its head, and trains on the current task's classes only."""

    common_model: ClassVar[bool] = True
    masks_past_classes: ClassVar[bool] = True

    def review(self, layout: Layout, training: Training) -> list[str]:
        refusal = f"'{self.kind}' needs a classifier that ends in a linear layer. Use 'lora'."
        layout.objective.require_classes(refusal, "model")
        require_head(layout, refusal, "model")
        if layout.initial()[str(layout.head)].ndim != 2:
            raise InputError(refusal, "model")
        if layout.model.weights is None and not layout.model.custom:
            return [f"'{self.kind}' freezes a backbone that is untrained. Set model.weights."]
        return []

    def refuses(self, other: Method) -> str | None:
        if isinstance(other, BaseStrategy):
            if trains_own_way(other) or not other.topology.has_server:
                return "it needs a server that only merges what clients train. Use 'fedavg'."
        elif trains_own_way(other) or has(other, "positions", "private", "frozen", "task_weights"):
            return "each has its own way to keep past tasks. Use one of them alone."
        return None

    def settled_tensors(self, layout: Layout) -> Mapping[str, int | range]:
        head = str(layout.head), f"{str(layout.head).removesuffix('weight')}bias"
        return {name: 0 for name in layout.held if name in layout.trainable and name not in head}


class PartPerTask(OncePerTask, OnFrozenBackbone):
    """Gives each task tensors of its own, which are trained and sent during that task only."""

    @abstractmethod
    def new_part(self, layout: Layout, draw: np.random.Generator) -> Tensors:
        """The first values of one task's tensors."""

    def added_tensors(self, layout: Layout) -> Tensors:
        added = super().added_tensors(layout)
        for position in range(layout.positions):
            draw = generator(layout.seed, "task's part", position)
            added |= nest(part(position), self.new_part(layout, draw))
        return added

    def settled_tensors(self, layout: Layout) -> Mapping[str, int | range]:
        names = self.new_part(layout, generator(layout.seed, "task's part"))
        settled = dict(super().settled_tensors(layout))
        for position in range(layout.positions):
            for name in names:
                settled[f"{part(position)}/{name}"] = range(position, position + 1)
        return settled


def part(position: int) -> str:
    """What the names of the tensors of the task at `position` begin with."""
    return f"task{position}"


def by_task(weights: Tensors, name: str) -> Tensor:
    """All tasks' tensors of that name, along a new first axis."""
    names = (f"{part(position)}/{name}" for position in count())
    return torch.stack([weights[full_name] for full_name in takewhile(weights.__contains__, names)])


def current(weights: Tensors) -> Tensor:
    """The position of the latest task that has begun, as a tensor of one element."""
    return weights[POSITION].clamp_min(0)


def begun(weights: Tensors, tasks: int) -> Tensor:
    """For each of so many `tasks`, whether it has begun."""
    return torch.arange(tasks, device=weights[POSITION].device) <= current(weights)


def uniform(draw: np.random.Generator, bound: float, *shape: int) -> Tensor:
    """Random first values between -`bound` and `bound`."""
    return torch.from_numpy(draw.uniform(-bound, bound, shape))


def token_width(layout: Layout) -> int:
    """The size of the features from which the head makes the outputs."""
    return layout.initial()[str(layout.head)].shape[1]


def require_vit(kind: str, layout: Layout, blocks: Iterable[int] = (), key: str = "") -> None:
    """Refuse the method `kind` unless the model is `vit`, and has the `blocks` that `key` names."""
    if not isinstance(layout.module, VisionTransformer):
        raise InputError(
            f"'{kind}' works inside a vision transformer. Use the model "
            "{kind: vit, weights: timm/vit_base_patch16_224.augreg_in21k}.",
            "model",
        )
    depth = len(layout.module.blocks)
    named = sorted(blocks)
    if named and named[-1] >= depth:
        raise InputError(f"the model's blocks are 0 to {depth - 1}, and not {named[-1]}", key)
    if len(set(named)) < len(named):
        raise InputError("a block is named twice", key)
