"""`data.encoder`: a frozen, pretrained model that turns each image or text into features."""

import hashlib
import json
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import astuple, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import (
    Field,
    SerializationInfo,
    ValidationInfo,
    field_serializer,
    model_validator,
)
from torch import Tensor

from fedcl.core.errors import InputError
from fedcl.core.hub import file_digest
from fedcl.core.options import Options, base_folder
from fedcl.data.catalog import Indices
from fedcl.data.encoder.cache import Features, cached, row_key
from fedcl.data.encoder.checkpoint import KEY, Checkpoint
from fedcl.data.encoder.device import encoding_device
from fedcl.data.encoder.images import Preprocessing, check_architecture, image_model
from fedcl.data.encoder.text import recipe_files, text_model
from fedcl.data.encoder.tokens import tokenised
from fedcl.data.encoder.words import HASHED_WORDS, hashed_words
from fedcl.data.store import data_folder

_IMAGES_AT_ONCE = 16
_TEXTS_AT_ONCE = 64
_log = logging.getLogger(__name__)


class Encoder(Options):
    """A frozen, pretrained model whose features are the inputs, in place of images or text."""

    weights: str = "sentence-transformers/all-MiniLM-L6-v2"
    """A model's name on the Hugging Face hub, or a folder that holds one with safetensors weights.
    For images take a ViT, DINOv2 or a ResNet. For text that is not English take a multilingual
    sentence encoder. `hashed-words` reads text without any model."""
    max_tokens: Annotated[int, Field(ge=2)] | None = None
    """Longer texts are cut off, with a warning. By default it is the model's `max_seq_length`.
    Raise it for long texts. It counts only as far as the model has positions. For `tokens` it is by
    default 256."""
    tokens: bool = False
    """Whether a text's token numbers are the inputs, and no features. The model `transformers` sets
    it, with its own `weights`."""
    crop: bool = True
    """Whether an image is cropped to its centre as the model's authors did. Turn it off where the
    edges matter, as in CIFAR. The whole image is then resized to the model's square."""
    normalize: bool = True
    """Whether pixels get the model's own mean and deviation. Without that they lie between 0 and
    1, as some papers have them."""
    precision: Literal["float32", "bfloat16"] = "float32"
    """What the model computes in. `bfloat16` is several times faster on a GPU or a CPU that has it.
    Other CPUs would be slower with it, so they keep to float32."""
    recipe: Annotated[int, Field(ge=1, le=2)] = 2
    """2 follows all of the model's files. 1 is for runs that began with it: it squeezes photos to
    one size first, and takes a text's first token or its mean, at length 1."""

    @model_validator(mode="before")
    @classmethod
    def _find_folder(cls, given: Any, info: ValidationInfo) -> Any:
        given = {"weights": given} if isinstance(given, str) else given
        if isinstance(given, dict) and isinstance(given.get("weights"), str):
            folder = base_folder(info.context) / os.path.expanduser(given["weights"])  # noqa: PTH111
            if os.path.isdir(folder):  # noqa: PTH112 (pathlib raises for an impossible name)
                return given | {"weights": str(folder.resolve())}
        return given

    @field_serializer("weights")
    def _write(self, weights: str, info: SerializationInfo) -> str:
        portable = (info.context or {}).get("portable")
        return "" if portable and Path(weights).is_absolute() else weights

    @property
    def checkpoint(self) -> Checkpoint:
        """The model's files."""
        return Checkpoint(self.weights)

    def digest(self) -> str:
        """A hash of all that the model's files decide, which is the same wherever they lie."""
        if self.weights == HASHED_WORDS:
            return _hash(HASHED_WORDS)
        checkpoint = self.checkpoint
        if self.recipe == 1:
            return checkpoint.digest()
        if "vocab_size" in checkpoint.settings("config.json"):
            return _hash(recipe_files(checkpoint))
        config = file_digest(checkpoint.file("config.json"))
        return _hash([checkpoint.digest(), config, astuple(Preprocessing.of(checkpoint))])

    def check_recorded(self, digest: str | None) -> None:
        """Raise InputError unless this is the encoder of the run that recorded this `digest`."""
        if self.digest() != digest:
            cause = f"'{self.weights}' has other weights than it had in the run, or other settings"
            raise InputError(cause, KEY)

    def encode_texts(self, texts: Sequence[str], keep: bool = True) -> Features:
        """The features of each text. With `keep` they come from the cache, and go into it."""
        if self.weights == HASHED_WORDS:
            return hashed_words(texts)
        if self.tokens:
            return tokenised(self.checkpoint, texts, self.max_tokens).astype(np.float32)
        identity = _hash(recipe_files(self.checkpoint)), self.max_tokens, self.recipe
        order = np.argsort([len(text) for text in texts], kind="stable")  # So little is padded.
        ordered = [texts[place] for place in order]

        def encode(places: Indices) -> Features:
            model = text_model(self.checkpoint, *identity, encoding_device())
            return self._in_batches(
                lambda batch: model([ordered[place] for place in batch]), places, _TEXTS_AT_ONCE
            )

        if keep:
            keys = [row_key(text.encode(errors="surrogatepass")) for text in ordered]
            features = cached(self._folder(*identity), keys, encode)
        else:
            features = encode(np.arange(len(texts)))
        if cut := int(features[:, -1].sum()):
            _log.warning(
                "%d of %d texts are too long for the encoder, which does not read their ends. "
                "Raise data.encoder.max_tokens, or take a model for longer texts.",
                cut,
                len(texts),
            )
        return features[np.argsort(order), :-1]

    def encode_images(self, images: Any, rows: Indices, white: int, keep: bool = True) -> Features:
        """The features of those `rows` of `images`, in which the value `white` is the brightest."""
        if len(images.shape) != 4 or images.shape[1] not in (1, 3):
            raise InputError(
                "it needs images of 1 or 3 channels, or a column named by data.text. These rows "
                f"have the shape {tuple(images.shape[1:])}.",
                KEY,
            )
        prepare = self.preprocessing()
        digest = self.digest()
        device = encoding_device()

        def pixels(places: Indices) -> Tensor:
            shares = torch.from_numpy(images[rows[places]].astype(np.float32)).to(device) / white
            if not ((shares >= 0) & (shares <= 1)).all():
                raise InputError("pixels must be uint8, or else lie between 0 and 1", KEY)
            return shares

        def encode(places: Indices) -> Features:
            model = image_model(self.checkpoint, digest, device)
            return self._in_batches(lambda at: model(prepare(pixels(at))), places, _IMAGES_AT_ONCE)

        if not keep:
            return encode(np.arange(len(rows)))
        keys = [row_key(images[row].tobytes()) for row in rows[:, None]]
        form = [*images.shape[1:], str(images.dtype), white]
        return cached(self._folder(digest, astuple(prepare), form), keys, encode)

    def preprocessing(self) -> Preprocessing:
        """How an image becomes the model's input."""
        if self.weights == HASHED_WORDS:
            raise InputError(f"{HASHED_WORDS} is for text, and these rows are images", KEY)
        if self.recipe > 1:
            check_architecture(self.checkpoint)
        steps = Preprocessing.of(self.checkpoint)
        steps = steps if self.crop else replace(steps, crop=None)
        return steps if self.normalize else replace(steps, mean=(0,), std=(1,))

    def _folder(self, *identity: Any) -> Path:
        return data_folder("features") / _hash([*identity, self.precision])[:32]

    def _in_batches(
        self, model: Callable[[Indices], Tensor], places: Indices, size: int
    ) -> Features:
        device = encoding_device()
        lower = self.precision == "bfloat16" and _has_bfloat16(device)
        with torch.inference_mode(), torch.autocast(device.type, torch.bfloat16, lower):
            parts = [model(places[at : at + size]) for at in range(0, len(places), size)]
            features: Features = torch.cat(parts).float().cpu().numpy()
        if not np.isfinite(features).all():
            raise self.checkpoint.unusable("it gives features that are not finite")
        return features


def _has_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" or bool(torch.cpu._is_avx512_bf16_supported())


def _hash(values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()
