"""DualPrompt (Wang et al. 2022).

loss = CE(head(f(x; g, e_t))) + key_weight (1 - cos(q(x), k_t))

The prefixes g serve all tasks, and e_t and its key k_t belong to task t. In training t is the
current task. In scoring it is the task whose key is nearest to the query q(x).
"""

from typing import ClassVar

import numpy as np
import torch
from pydantic import NonNegativeFloat
from torch import Tensor
from torch.nn.functional import normalize

from fedcl.backbones.vit import Prompts
from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors
from fedcl.learners.prompts.query import PrefixLength, query
from fedcl.learners.shared import backbone
from fedcl.learners.shared.backbone import Blocks, PartPerTask, by_task, token_width, uniform
from fedcl.methods import Layout, Learner, Passes, Step, Training

_GENERAL = "general/prefixes"


class DualPrompt(PartPerTask, Learner):
    """Early blocks get prefixes that all tasks share, and later blocks those of one task."""

    privacy_units: ClassVar[tuple[str, ...]] = ()

    general_blocks: Blocks = (0, 1)
    """The blocks, counted from 0, that get the shared prefixes (G-Prompts in the paper)."""
    general_length: PrefixLength = 6
    """The length of a shared prefix. A longer one carries more between tasks, and drifts more."""
    expert_blocks: Blocks = (2, 3, 4)
    """The blocks that get a task's own prefixes (E-Prompts in the paper)."""
    expert_length: PrefixLength = 20
    """The length of a task's prefix. A longer one learns more, and costs more bytes."""
    key_weight: NonNegativeFloat = 1.0
    """The weight of the pull of a task's key towards its queries (lambda in the paper). Under Adam
    only 0 makes a difference, and leaves the keys at random."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        backbone.require_vit(self.kind, layout, self.general_blocks, "learner.general_blocks")
        blocks = self.general_blocks + self.expert_blocks
        backbone.require_vit(self.kind, layout, blocks, "learner.expert_blocks")
        return super().review(layout, training)

    def added_tensors(self, layout: Layout) -> Tensors:
        shape = len(self.general_blocks), self.general_length, token_width(layout)
        general = uniform(generator(layout.seed, "general prefixes"), 1, *shape)
        return super().added_tensors(layout) | {_GENERAL: general}

    def new_part(self, layout: Layout, draw: np.random.Generator) -> Tensors:
        width = token_width(layout)
        prefixes = uniform(draw, 1, len(self.expert_blocks), self.expert_length, width)
        return {"prefixes": prefixes, "key": uniform(draw, 1, width)}

    def forward(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        keys = by_task(weights, "key")
        cosines = normalize(query(net, weights, x)) @ normalize(keys).T
        if net.training:
            task = backbone.current(weights).expand(len(x))
            net.kept["mismatch"] = 1 - cosines.gather(1, task[:, None]).squeeze(1)
        else:
            task = cosines.where(backbone.begun(weights, len(keys)), -torch.inf).argmax(1)
        general = weights[_GENERAL].expand(len(x), -1, -1, -1).unbind(1)
        expert = by_task(weights, "prefixes")[task].unbind(1)
        prefixes = dict(
            zip(self.general_blocks + self.expert_blocks, general + expert, strict=True)
        )
        return net.given(prompts=Prompts(prefixes=prefixes))(weights, x)

    def loss(self, step: Step) -> Tensor:
        return step.loss + self.key_weight * step.mean(step.kept["mismatch"])
