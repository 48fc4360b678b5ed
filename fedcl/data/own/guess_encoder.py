"""The encoder that a first scenario starts from, given what this machine has and can fetch."""

from importlib.util import find_spec
from typing import NamedTuple

from fedcl.core.errors import InputError
from fedcl.data.encoder import Encoder
from fedcl.data.encoder.words import HASHED_WORDS

IMAGE_ENCODER = "facebook/dinov2-small"
TEXT_ENCODER = Encoder.model_fields["weights"].default


class Choice(NamedTuple):
    """A value for `data.encoder`, and what the user is told if it is not the pretrained one."""

    encoder: str | None
    remark: str | None = None


def choose_encoder(*, for_text: bool) -> Choice:
    """The pretrained encoder of text or of images, if its library and its weights are at hand."""
    name = TEXT_ENCODER if for_text else IMAGE_ENCODER
    fallback = HASHED_WORDS if for_text else None
    meanwhile = "the text is read as hashed words" if for_text else "the model learns from pixels"
    if not _has_extra():
        gain = "knows what words mean" if for_text else "needs far fewer images"
        cure = "pip install 'fedcl[encoders]'"
        return Choice(fallback, f"{meanwhile}. `{cure}` adds a pretrained encoder, which {gain}.")
    try:
        Encoder(weights=name).digest()
    except InputError:
        return Choice(
            fallback,
            f"{meanwhile}, because '{name}' could not be fetched from the Hugging Face hub. Try "
            "again when the hub answers, or name a copy with --set data.encoder=FOLDER.",
        )
    return Choice(name)


def _has_extra() -> bool:
    return all(map(find_spec, ("transformers", "sentence_transformers")))
