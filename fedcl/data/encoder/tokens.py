"""Text as the token numbers of a pretrained model's own tokeniser."""

import logging
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedcl.data.encoder.checkpoint import Checkpoint
from fedcl.data.encoder.text import recipe_files

PADDING = -1
"""Fills a row of tokens after its text has ended."""
_USUAL_TOKENS = 256
_TEXTS_AT_ONCE = 4096
_log = logging.getLogger(__name__)


def tokenised(
    checkpoint: Checkpoint, texts: Sequence[str], max_tokens: int | None
) -> NDArray[np.int32]:
    """A row of one length for each text. An empty text gets the token that ends one."""
    tokeniser = _tokeniser(checkpoint, tuple(recipe_files(checkpoint).values()))
    config = checkpoint.settings("config.json")
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 1 << 20
    length = min(max_tokens or _USUAL_TOKENS, tokeniser.model_max_length, positions)
    tokens = np.full((len(texts), length), PADDING, np.int32)
    tokens[:, 0] = tokeniser.eos_token_id or 0
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        some = list(texts[start : start + _TEXTS_AT_ONCE])
        rows = tokeniser(some, truncation=True, max_length=length)["input_ids"]
        for at, row in enumerate(rows, start):
            tokens[at, : len(row)] = row
    if full := int((tokens[:, -1] != PADDING).sum()):
        _log.warning(
            "%d of %d texts fill all %d tokens, and the model reads no further. Raise "
            "data.encoder.max_tokens, or cut the texts into shorter rows.",
            full,
            len(texts),
            length,
        )
    return tokens


def spelled(checkpoint: Checkpoint, tokens: Sequence[int]) -> list[str]:
    """The text of each token."""
    tokeniser = _tokeniser(checkpoint, tuple(recipe_files(checkpoint).values()))
    return [tokeniser.decode([token]) for token in tokens]


@lru_cache(maxsize=1)
def _tokeniser(checkpoint: Checkpoint, digests: tuple[str, ...]) -> Any:
    """The `digests` keep files that were replaced apart from those in memory."""
    if not any(map(checkpoint.find, ("tokenizer.json", "tokenizer_config.json", "vocab.txt"))):
        raise checkpoint.unusable("it has no tokeniser's files")
    folder = checkpoint.folder
    with checkpoint.loading():
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
