"""The vision transformer (Dosovitskiy et al. 2021), with timm's tensor names."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional


@dataclass(frozen=True)
class Prompts:
    """Learned vectors that steer a frozen transformer. Each tensor is (rows, length, width)."""

    tokens: Tensor | None = None
    """Further input tokens. The features are then the mean of their outputs."""
    prefixes: Mapping[int, Tensor] = field(default_factory=dict)
    """By block: the first half goes before that block's keys, and the second before its values."""


class VisionTransformer(nn.Module):
    """Maps square images of the given `side` to the class token after the last LayerNorm."""

    def __init__(self, side: int, patch: int, width: int, depth: int, heads: int) -> None:
        super().__init__()
        self.patch = patch
        self.patch_embed = nn.Sequential(OrderedDict(proj=nn.Conv2d(3, width, patch, patch)))
        self.cls_token = nn.Parameter(torch.zeros(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + (side // patch) ** 2, width))
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width, eps=1e-6)

    def positions(self) -> Tensor:
        """What is added to each token to mark its place."""
        return self.pos_embed

    def tokens(self, images: Tensor) -> Tensor:
        """The class token and the patches with their positions, as (rows, tokens, width)."""
        patches = self.patch_embed(images).flatten(2).transpose(1, 2)
        tokens = torch.cat([self.cls_token.expand(len(images), -1, -1), patches], 1)
        return tokens + self.positions()

    def features(self, images: Tensor, prompts: Prompts | None = None) -> Tensor:
        """One vector for each image. The last block works out only the tokens that are read."""
        tokens = self.tokens(images)
        prompts = prompts or Prompts()
        read = 1
        if prompts.tokens is not None:
            tokens = torch.cat([prompts.tokens, tokens], 1)
            read = prompts.tokens.shape[1]
        for index, block in enumerate(self.blocks):
            first = read if block is self.blocks[-1] else None
            tokens = block(tokens, first, prompts.prefixes.get(index))
        features: Tensor = self.norm(tokens).mean(1)
        return features

    def forward(self, images: Tensor) -> Tensor:
        return self.features(images)


class Block(nn.Module):
    """Attention and a perceptron, each after a LayerNorm and beside a shortcut."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, eps=1e-6)
        self.attn = Attention(width, heads)
        self.norm2 = nn.LayerNorm(width, eps=1e-6)
        self.mlp = nn.Sequential(
            OrderedDict(
                fc1=nn.Linear(width, 4 * width), act=nn.GELU(), fc2=nn.Linear(4 * width, width)
            )
        )

    def forward(
        self, tokens: Tensor, first: int | None = None, prefix: Tensor | None = None
    ) -> Tensor:
        """The outputs for the `first` tokens, or for all."""
        tokens = tokens[:, :first] + self.attn(self.norm1(tokens), first, prefix)
        outputs: Tensor = tokens + self.mlp(self.norm2(tokens))
        return outputs


class Attention(nn.Module):
    """Self-attention with several heads."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)

    def forward(
        self, tokens: Tensor, first: int | None = None, prefix: Tensor | None = None
    ) -> Tensor:
        """The outputs for the `first` tokens, or for all. `Prompts` explains `prefix`."""
        parts = self.qkv(tokens).unflatten(2, (3, self.heads, -1))
        queries, keys, values = parts.permute(2, 0, 3, 1, 4)
        if prefix is not None:
            halves = (
                prefix.to(keys.dtype).unflatten(2, (self.heads, -1)).transpose(1, 2).chunk(2, 2)
            )
            keys = torch.cat([halves[0], keys], 2)
            values = torch.cat([halves[1], values], 2)
        mixed = functional.scaled_dot_product_attention(queries[:, :, :first], keys, values)
        outputs: Tensor = self.proj(mixed.transpose(1, 2).flatten(2))
        return outputs
