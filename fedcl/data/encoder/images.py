"""Encoders of images: a ViT or a ResNet saved by timm, or a model saved by transformers."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional

from fedcl.backbones.resnet import Block, Bottleneck, resnet
from fedcl.backbones.vit import VisionTransformer
from fedcl.core.tensors import Tensors
from fedcl.data.encoder.checkpoint import WEIGHTS, Checkpoint

if TYPE_CHECKING:
    from PIL.Image import Image

_FROM_TRANSFORMERS = ("vit", "deit", "dinov2", "dinov2_with_registers", "resnet")
_BICUBIC = 3
"""Pillow's number for that filter, which is how transformers stores it."""
_FROM_TIMM = re.compile(
    r"resnet(18|26|34|50|101|152|200)|(vit|deit)_(tiny|small|base|large|huge)_patch\d+_\d+(_in21k)?"
)
"""The architectures that `fedcl.backbones` has. Others may have the same tensors, and differ."""
_PROCESSOR = "preprocessor_config.json"
Scale = tuple[tuple[float, ...], tuple[float, ...]]


def check_architecture(checkpoint: Checkpoint) -> None:
    """Refuses weights that timm saved from a network which fedcl would run otherwise."""
    config = _config(checkpoint)
    if "pretrained_cfg" not in config or "architecture" not in config:
        return
    name = str(config["architecture"])
    pooling = "avg" if name.startswith("resnet") else "token"
    changed = dict(config.get("model_args") or {})
    if config.get("global_pool", pooling) != pooling:
        changed["global_pool"] = config["global_pool"]
    if changed or not _FROM_TIMM.fullmatch(name):
        variant = f"'{name}' with {changed}" if changed else f"'{name}'"
        raise checkpoint.unusable(
            f"it is timm's {variant}, and fedcl has only the plain ViT and ResNet. For DINOv2, "
            "use facebook/dinov2-small as data.encoder."
        )


def pixel_scale(checkpoint: Checkpoint) -> Scale | None:
    """The mean and the deviation of pixels between 0 and 1, if the files state them."""
    try:
        if stated := _config(checkpoint).get("pretrained_cfg"):
            return tuple(stated["mean"]), tuple(stated["std"])
        if not checkpoint.find(_PROCESSOR):
            return None
        stated = checkpoint.settings(_PROCESSOR)
        if not stated.get("do_normalize", True):
            return (0,), (1,)
        return tuple(stated["image_mean"]), tuple(stated["image_std"])
    except (LookupError, TypeError, AttributeError) as error:
        raise checkpoint.unusable(f"its settings are incomplete ({error!r})") from None


def _config(checkpoint: Checkpoint) -> dict[str, Any]:
    config = checkpoint.settings("config.json") if checkpoint.find("config.json") else {}
    return config if isinstance(config, dict) else {}


@dataclass(frozen=True)
class Preprocessing:
    """How a model's authors turned a picture into its input."""

    side: int
    crop: float | None
    """The share of the shorter side that a central square keeps. None squeezes the whole image."""
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Preprocessing":
        """Reads it from the files of timm or of transformers."""
        config = checkpoint.settings("config.json")
        scale = pixel_scale(checkpoint) or ((0,), (1,))
        try:
            if stated := config.get("pretrained_cfg"):
                crop = None if stated.get("crop_mode") == "squash" else stated["crop_pct"]
                return cls(stated["input_size"][-1], crop, stated["interpolation"], *scale)
            if (kind := config["model_type"]) not in _FROM_TRANSFORMERS:
                raise checkpoint.unusable(
                    f"the rows are images, and it is a '{kind}'. Use a ViT, DINOv2 or a ResNet."
                )
            return cls._of_transformers(checkpoint.settings(_PROCESSOR), scale)
        except (LookupError, TypeError, AttributeError) as error:
            raise checkpoint.unusable(f"its settings are incomplete ({error!r})") from None

    @classmethod
    def _of_transformers(cls, stated: dict[str, Any], scale: Scale) -> "Preprocessing":
        side = _side(stated["size"])
        crop = stated.get("crop_pct")
        if stated.get("do_center_crop"):
            crop = _side(stated["crop_size"]) / side
            side = _side(stated["crop_size"])
        interpolation = "bicubic" if stated.get("resample") == _BICUBIC else "bilinear"
        return cls(side, crop, interpolation, *scale)

    @property
    def resized_side(self) -> int:
        """The length of an image's shorter side before the crop."""
        return self.side if self.crop is None else int(self.side / self.crop + 1e-6)

    def fit(self, image: "Image", height: int, width: int) -> "Image":
        """The photo at this size, squeezed only if the model's authors squeezed theirs.

        A square of `resized_side` is not resized again, so the model sees what they showed it.
        """
        from PIL.Image import Resampling  # Only a folder of pictures pays for the import.

        resampling = Resampling[self.interpolation.upper()]
        if self.crop is None:
            return image.resize((width, height), resampling)
        covering = (
            max(width, image.width * height // image.height),
            max(height, image.height * width // image.width),
        )
        # The offsets of the two crops, this one and the model's, add up to that of a single one.
        left = (covering[0] - self.side) // 2 - (width - self.side) // 2
        top = (covering[1] - self.side) // 2 - (height - self.side) // 2
        return image.resize(covering, resampling).crop((left, top, left + width, top + height))

    def __call__(self, images: Tensor) -> Tensor:
        """The model's inputs for grey or coloured images whose values lie between 0 and 1."""
        sides = [self.side] * 2
        if self.crop is not None:
            shorter = self.resized_side
            sides = [shorter * side // min(images.shape[2:]) for side in images.shape[2:]]
        images = functional.interpolate(images, sides, mode=self.interpolation, antialias=True)
        top, left = ((side - self.side) // 2 for side in sides)
        square = images[..., top : top + self.side, left : left + self.side].clamp(0, 1)
        mean, std = (square.new_tensor(values).view(-1, 1, 1) for values in (self.mean, self.std))
        return (square.expand(-1, 3, -1, -1) - mean) / std


def _side(size: int | dict[str, int]) -> int:
    return size if isinstance(size, int) else size.get("shortest_edge") or size["height"]


@lru_cache(maxsize=1)
def image_model(
    checkpoint: Checkpoint, digest: str, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Maps inputs to features: a transformer's class token, or the mean of a ResNet's last map.

    The `digest` keeps a model whose files were replaced from being taken for the one in memory.
    """
    if "pretrained_cfg" in checkpoint.settings("config.json"):
        return _from_timm(checkpoint).eval().to(device)
    model = checkpoint.model(device)

    def features(inputs: Tensor) -> Tensor:
        last: Tensor = model(inputs).last_hidden_state
        return last.mean((2, 3)) if last.ndim == 4 else last[:, 0]

    return features


def _from_timm(checkpoint: Checkpoint) -> nn.Module:
    try:
        stored = load_file(checkpoint.file(WEIGHTS))
    except SafetensorError as error:
        raise checkpoint.unusable(f"its {WEIGHTS} is not whole ({error})") from None
    tensors = {n: t.float() for n, t in stored.items() if not n.startswith(("head.", "fc."))}
    try:
        with torch.device("meta"):
            network = _vit(tensors) if "cls_token" in tensors else _resnet(tensors)
        network.load_state_dict(tensors, assign=True)
    except (KeyError, RuntimeError):
        raise checkpoint.unusable(
            "of timm's models, only the plain ViT and ResNet are supported. For DINOv2, use "
            "facebook/dinov2-small or a larger one of that kind."
        ) from None
    return network


def _vit(tensors: Tensors) -> nn.Module:
    width, _, patch, _ = tensors["patch_embed.proj.weight"].shape
    side = patch * round((tensors["pos_embed"].shape[1] - 1) ** 0.5)
    heads = min(max(width // 64, 1), 16)  # as in each of timm's sizes, from tiny to huge
    return VisionTransformer(side, patch, width, _blocks(tensors, "blocks"), heads)


def _resnet(tensors: Tensors) -> nn.Module:
    blocks = [count for stage in range(1, 5) if (count := _blocks(tensors, f"layer{stage}"))]
    kind = Bottleneck if "layer1.0.conv3.weight" in tensors else Block
    return resnet(3, blocks, kind, small=tensors["conv1.weight"].shape[-1] == 3)


def _blocks(tensors: Tensors, layer: str) -> int:
    return len({name.split(".")[1] for name in tensors if name.startswith(f"{layer}.")})
