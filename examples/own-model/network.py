"""An own model. fedcl calls it with the shape of one example and the number of outputs."""

import math

from torch import Tensor, nn


class Residual(nn.Module):
    """Dense residual blocks. `width` and `blocks` come from the scenario."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int, width: int, blocks: int = 2):
        super().__init__()
        self.stem = nn.Linear(math.prod(input_shape), width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Dropout(0.1))
            for _ in range(blocks)
        )
        self.head = nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.stem(x.flatten(1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)
