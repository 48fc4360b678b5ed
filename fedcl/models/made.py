"""MADE, the masked autoencoder for distribution estimation (Germain et al. 2015).

    h = relu(x (W1 * M1) + b1)        logits = h (W2 * M2) + x (D * MD) + b2

The masks let each output see only the inputs before it in an order, so the outputs are the
conditionals of one distribution over binary vectors.
"""

import math
from typing import ClassVar, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fedcl.core.errors import InputError
from fedcl.core.randomness import generator
from fedcl.core.tensors import Tensors
from fedcl.models.model import Model, Shape
from fedcl.objectives.base import Objective
from fedcl.objectives.density import BinaryDensity


class MADE(Model):
    """An autoregressive density model of binary inputs. It is scored by NLL."""

    standard_layers: ClassVar[bool] = True

    hidden: PositiveInt = 500
    """The width of the hidden layer. A wider one fits better, and costs more bytes."""
    direct: bool = True
    """Whether inputs connect straight to the outputs after them. That fits better, and adds a
    weight for each pair of inputs."""
    order: Literal["random", "natural"] = "random"
    """The order of the inputs: drawn from the seed, or as they are stored. Keep the stored order if
    it has a meaning, such as time."""
    orders: PositiveInt = 1
    """Above 1, order-agnostic training: steps take turns with this many orders, each with all of
    its own masks, and the score is that of their mixture."""
    masks: Literal["shared", "per-client"] = "shared"
    """Whether all clients draw the same masks. Averaging works best if they do."""

    @property
    def objective(self) -> Objective:
        """MADE is trained and scored by the likelihood of binary inputs."""
        return BinaryDensity()

    @property
    def personal_constants(self) -> bool:
        """Whether each client has masks of its own."""
        return self.masks == "per-client"

    @property
    def variants(self) -> int:
        return self.orders

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        if math.prod(input_shape) < 2:
            raise InputError("'made' needs examples of two values or more", "model")
        return MaskedAutoencoder(input_shape, self.hidden, self.direct, self.orders)

    def constants(self, input_shape: Shape, seed: int, client: int | None) -> Tensors:
        size = math.prod(input_shape)
        owner = "shared" if client is None else client
        draws = [generator(seed, "masks", owner, n) for n in range(self.orders)]
        degrees = [torch.from_numpy(draw.integers(0, size - 1, self.hidden)) for draw in draws]
        degree = torch.stack(degrees)
        rank = torch.stack([torch.from_numpy(draw.permutation(size)) for draw in draws])
        if self.order == "natural":
            rank[0] = torch.arange(size)
        masks = {
            "encoder.mask": rank[:, None, :] <= degree[:, :, None],
            "decoder.mask": degree[:, None, :] < rank[:, :, None],
        }
        if self.direct:
            masks["direct.mask"] = rank[:, None, :] < rank[:, :, None]
        return {name: mask.float() for name, mask in masks.items()} | {"rank": rank}


class MaskedLinear(nn.Linear):
    """A dense layer whose weight is multiplied by one of several masks."""

    mask: Tensor

    def __init__(self, inputs: int, outputs: int, variants: int, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.register_buffer("mask", torch.zeros(variants, outputs, inputs))
        self.variant = 0

    def forward(self, input: Tensor) -> Tensor:
        return functional.linear(input, self.weight * self.mask[self.variant], self.bias)


class MaskedAutoencoder(nn.Module):
    """The network of MADE, in which each output sees only the inputs before it."""

    rank: Tensor

    def __init__(self, input_shape: Shape, hidden: int, direct: bool, variants: int) -> None:
        super().__init__()
        size = math.prod(input_shape)
        self.input_shape = input_shape
        self.encoder = MaskedLinear(size, hidden, variants)
        self.decoder = MaskedLinear(hidden, size, variants)
        self.direct = MaskedLinear(size, size, variants, bias=False) if direct else None
        self.register_buffer("rank", torch.zeros(variants, size, dtype=torch.int64))

    def forward(self, x: Tensor) -> Tensor:
        x = x.flatten(1)
        logits: Tensor = self.decoder(self.encoder(x).relu())
        return logits if self.direct is None else logits + self.direct(x)

    @torch.no_grad()
    def sample(self, count: int, seed: int = 0) -> Tensor:
        """Examples drawn from the model: each picks an order, then its inputs one by one."""
        draw = generator(seed, "samples")
        variants, size = self.rank.shape
        chosen = torch.from_numpy(draw.integers(0, variants, count)).to(self.rank.device)
        x = torch.from_numpy(draw.random((count, size))).to(self.encoder.weight)
        for variant in chosen.unique().tolist():
            x[chosen == variant] = self._ancestral(x[chosen == variant], variant)
        return x.view(count, *self.input_shape)

    def _ancestral(self, noise: Tensor, variant: int) -> Tensor:
        encoder = self.encoder.weight * self.encoder.mask[variant]
        decoder = self.decoder.weight * self.decoder.mask[variant]
        x = torch.zeros_like(noise)
        inner = self.encoder.bias.repeat(len(x), 1)
        for i in self.rank[variant].argsort().tolist():
            logit = inner.relu() @ decoder[i] + self.decoder.bias[i]
            if self.direct is not None:
                logit += x @ self.direct.weight[i]  # later inputs are still 0
            x[:, i] = noise[:, i] < logit.sigmoid()
            inner.addr_(x[:, i], encoder[:, i])
        return x
