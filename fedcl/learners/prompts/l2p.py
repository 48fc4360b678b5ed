"""Learning to Prompt (Wang et al. 2022).

loss = CE(head(mean of the outputs of [P_i for i in S; x])) + key_weight sum_S (1 - cos(q(x), k_i))

S holds the prompts of the pool whose keys k_i are nearest to the query q(x).
"""

from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeFloat, model_validator
from torch import Tensor
from torch.nn.functional import normalize

from fedcl.backbones.vit import Prompts
from fedcl.core.errors import InputError
from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors
from fedcl.learners.prompts.query import query
from fedcl.learners.shared.backbone import OnFrozenBackbone, require_vit, token_width, uniform
from fedcl.methods import Layout, Learner, Passes, Step, Training

_PROMPTS = "pool/prompts"
_KEYS = "pool/keys"
Count = Annotated[int, Field(ge=1, le=1024)]


class L2P(OnFrozenBackbone, Learner):
    """Each image picks prompts from one pool by their keys, and takes them as further tokens."""

    privacy_units: ClassVar[tuple[str, ...]] = ()

    pool: Count = 10
    """The prompts in the pool (M in the paper). Raise it for many tasks that differ."""
    length: Count = 5
    """The tokens of each prompt. Longer prompts learn more, and slow each pass."""
    chosen: Count = 5
    """The prompts that an image takes (N in the paper). With fewer, tasks share less."""
    key_weight: NonNegativeFloat = 0.1
    """The weight of the pull of the chosen keys towards the query (lambda in the paper). Under Adam
    only 0 makes a difference, and leaves the keys at random."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.chosen > self.pool:
            raise InputError(f"a pool of {self.pool} has no {self.chosen} prompts", "chosen")
        return self

    def review(self, layout: Layout, training: Training) -> list[str]:
        require_vit(self.kind, layout)
        return super().review(layout, training)

    def added_tensors(self, layout: Layout) -> Tensors:
        draw = generator(layout.seed, "prompt pool")
        width = token_width(layout)
        return {
            _PROMPTS: uniform(draw, 1, self.pool, self.length, width),
            _KEYS: uniform(draw, 1, self.pool, width),
        }

    def forward(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        cosines = normalize(query(net, weights, x)) @ normalize(weights[_KEYS]).T
        nearest, chosen = cosines.topk(self.chosen)
        net.kept["mismatch"] = (1 - nearest).sum(1)
        return net.given(prompts=Prompts(weights[_PROMPTS][chosen].flatten(1, 2)))(weights, x)

    def loss(self, step: Step) -> Tensor:
        return step.loss + self.key_weight * step.mean(step.kept["mismatch"])
