"""A vision transformer as a classifier, whose shape follows from its pretrained weights."""

import math
from typing import Annotated, ClassVar

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional

from fedcl.backbones.vit import Prompts, VisionTransformer
from fedcl.core.errors import InputError
from fedcl.models.model import Shape, image_shape
from fedcl.models.pretrained import PretrainedImageModel

_HEAD_WIDTH = 64
_UNTRAINED = {"patch": 4, "width": 192, "depth": 6}


class ViT(PretrainedImageModel):
    """A vision transformer with timm's tensor names. It resizes and normalises images itself."""

    standard_layers: ClassVar[bool] = True

    usual_scale: ClassVar[float | None] = 0.5

    size: Annotated[int, Field(ge=1, le=2048)] | None = None
    """The side in pixels to which images are resized: by default that of `weights`, or else of the
    data. Half the side takes about a quarter of the time, and costs accuracy."""
    patch: PositiveInt | None = None
    """The side of a patch in pixels: that of `weights`, or else 4. Larger patches are faster."""
    width: PositiveInt | None = None
    """The size of a token: that of `weights`, or else 192."""
    depth: Annotated[int, Field(ge=1, le=256)] | None = None
    """The number of blocks: that of `weights`, or else 6."""
    heads: PositiveInt | None = None
    """The attention heads: by default one for each 64 of `width`, as in ViT-Ti, S, B and L. A
    weights file does not record this, so set it for others, such as 16 for ViT-H."""

    def build(self, input_shape: Shape, outputs: int) -> nn.Module:
        channels, *sides = image_shape(input_shape, "vit")
        if channels not in (1, 3):
            raise InputError(
                f"'vit' takes 1 or 3 channels, and these images have {channels}", "model"
            )
        stored = self._stored_sizes()
        sizes = _UNTRAINED | stored
        for name in _UNTRAINED:
            given = getattr(self, name)
            if given and given != stored.get(name, given):
                raise InputError(
                    f"it is {stored[name]} in the weights, not {given}", f"model.{name}"
                )
            sizes[name] = given or sizes[name]
        patch = sizes["patch"]
        width = sizes["width"]
        size = self.size or sizes.get("size") or math.ceil(max(sides) / patch) * patch
        if size % patch:
            raise InputError(f"{size} is no multiple of the patch size, {patch}", "model.size")
        heads = self.heads or max(1, width // _HEAD_WIDTH)
        if width % heads:
            raise InputError(f"a width of {width} cannot be cut into {heads} heads", "model.heads")
        net = Classifier(
            side=sizes.get("size", size),
            patch=patch,
            width=width,
            depth=sizes["depth"],
            heads=heads,
        )
        normalisation = self.normalisation()
        assert normalisation is not None  # since there is a `usual_scale`
        net.prepare(sides, size, *normalisation)
        net.head = nn.Linear(width, outputs)
        self._refuse_other_variants(net)
        return net

    def _stored_sizes(self) -> dict[str, int]:
        if not (shapes := self.given_shapes()):
            return {}
        kernel = shapes.get("patch_embed.proj.weight", ())
        places = shapes.get("pos_embed", ())
        grid = math.isqrt(max(places[1] - 1, 0)) if len(places) == 3 else 0
        if len(kernel) != 4 or not grid or grid**2 + 1 != places[1]:
            raise InputError(
                "these are not the weights of a plain ViT under timm's tensor names. Use a name "
                "such as timm/vit_base_patch16_224.augreg_in21k.",
                "model.weights",
            )
        depth = len({name.split(".")[1] for name in shapes if name.startswith("blocks.")})
        return {"patch": kernel[2], "width": kernel[0], "depth": depth, "size": grid * kernel[2]}

    def _refuse_other_variants(self, net: nn.Module) -> None:
        """Without a layer that the weights were trained with, the features would be wrong."""
        if self.weights is not None:
            extra = self.given_shapes().keys() - net.state_dict().keys()
            # The names of methods' own tensors, in an earlier run's model, have a slash or colon.
            if layers := sorted(name for name in extra if not {"/", ":"} & set(name)):
                raise InputError(
                    f"it has '{layers[0]}', so it is a variant that 'vit' does not run. As a "
                    "frozen data.encoder it may work.",
                    "model.weights",
                )


class Classifier(VisionTransformer):
    """The transformer, after the resizing and normalising of images and before a linear head."""

    head: nn.Linear

    def prepare(self, sides: list[int], size: int, gain: Tensor, shift: Tensor) -> None:
        """Take images with these `sides`, and run them at `size`."""
        grid = math.isqrt(self.pos_embed.shape[1] - 1)
        patch = self.patch
        self.gain = nn.Buffer(gain.expand(3, 1, 1).contiguous(), persistent=False)
        self.shift = nn.Buffer(shift, persistent=False)
        self.resize_rows = nn.Buffer(_bicubic(sides[0], size), persistent=False)
        self.resize_columns = nn.Buffer(_bicubic(sides[1], size), persistent=False)
        self.resize_grid = nn.Buffer(_bicubic(grid, size // patch), persistent=False)

    def positions(self) -> Tensor:
        """The position embedding, interpolated to the grid of the resized images."""
        resize = self.resize_grid
        grid = self.pos_embed[0, 1:].T.unflatten(1, (resize.shape[1], -1))
        return torch.cat([self.pos_embed[:, :1], (resize @ grid @ resize.T).flatten(1).T[None]], 1)

    def forward(self, images: Tensor, prompts: Prompts | None = None) -> Tensor:
        images = self.resize_rows @ (images * self.gain + self.shift) @ self.resize_columns.T
        logits: Tensor = self.head(self.features(images, prompts))
        return logits


def _bicubic(before: int, after: int) -> Tensor:
    """The matrix that resizes one axis. Unlike `interpolate`, a product is deterministic."""
    lines = torch.eye(before)[None, None]
    return functional.interpolate(lines, (after, before), mode="bicubic", antialias=True)[0, 0]
