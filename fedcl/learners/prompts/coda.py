"""CODA-Prompt (Smith et al. 2023).

prefix = sum_m cos(q(x) * A_m, K_m) P_m,   in each prompted block

The sum is over the components of all tasks so far. A task trains only its own, which start
orthonormal, and orthogonal to the earlier ones.
"""

from typing import Annotated, ClassVar

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from fedcl.backbones.vit import Prompts
from fedcl.core.errors import InputError
from fedcl.core.tensors import Tensors
from fedcl.learners.prompts.query import PrefixLength, query
from fedcl.learners.shared import backbone
from fedcl.learners.shared.backbone import Blocks, PartPerTask, by_task, part, token_width
from fedcl.methods import Client, Layout, Learner, Passes, Training

_PARTS = ("prefixes", "keys", "attention")
"""Each is (components, blocks, values)."""


class CODAPrompt(PartPerTask, Learner):
    """Each image gets prefixes of its own, as a weighted sum of all tasks' components."""

    privacy_units: ClassVar[tuple[str, ...]] = ()

    components: Annotated[int, Field(ge=1, le=1024)] = 10
    """The components that each task adds to a block. The paper divides 100 among its tasks."""
    length: PrefixLength = 8
    """The length of a prefix. A longer one learns more, and costs more bytes."""
    blocks: Blocks = (0, 1, 2, 3, 4)
    """The blocks, counted from 0, that get a prefix."""

    def review(self, layout: Layout, training: Training) -> list[str]:
        backbone.require_vit(self.kind, layout, self.blocks, "learner.blocks")
        notes = super().review(layout, training)
        width = token_width(layout)
        if self.components * layout.positions > width:
            raise InputError(
                f"{layout.positions} tasks of {self.components} components cannot have orthogonal "
                f"keys in a model of width {width}. Use at most {width // layout.positions}.",
                "learner.components",
            )
        return notes

    def new_part(self, layout: Layout, draw: np.random.Generator) -> Tensors:
        shape = (self.components, len(self.blocks))
        width = token_width(layout)
        return {
            name: normalize(torch.from_numpy(draw.normal(size=(*shape, values))), dim=2)
            for name, values in zip(_PARTS, (self.length * width, width, width), strict=True)
        }

    def set_up_task(self, client: Client) -> Tensors:
        new = {}
        for name in _PARTS:
            so_far = by_task(client.weights, name)[: client.position + 1].flatten(0, 1)
            # Gram-Schmidt in each block is a QR decomposition whose R has a positive diagonal.
            q, r = torch.linalg.qr(so_far.permute(1, 2, 0).cpu().double())
            basis = (q * r.diagonal(dim1=1, dim2=2).sign()[:, None]).permute(2, 0, 1)
            new[f"{part(client.position)}/{name}"] = (
                basis[-self.components :].contiguous().to(so_far)
            )
        return new

    def forward(self, net: Passes, weights: Tensors, x: Tensor) -> Tensor:
        prefixes, keys, attention = (by_task(weights, name) for name in _PARTS)
        q = query(net, weights, x)
        # cos(q * A, K), without a copy of each query for each component
        products = torch.einsum("nd,tmbd->ntmb", q, attention * normalize(keys, dim=3))
        squares = torch.einsum("nd,tmbd->ntmb", q.square(), attention.square())
        shares = products * squares.clamp_min(1e-24).rsqrt()
        shares = shares * backbone.begun(weights, len(keys))[:, None, None]
        sums = torch.einsum("ntmb,tmbv->bnv", shares, prefixes).unflatten(2, (self.length, -1))
        prompts = Prompts(prefixes=dict(zip(self.blocks, sums.unbind(), strict=True)))
        return net.given(prompts=prompts)(weights, x)
