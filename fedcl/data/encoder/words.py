"""Text as hashed words, which needs no weights and no vocabulary."""

import hashlib
import re
from collections.abc import Sequence

import numpy as np

from fedcl.data.encoder.cache import Features

HASHED_WORDS = "hashed-words"
"""Its name as `data.encoder`."""
_BUCKETS = 1 << 15
_FEATURES = 512
_WORD = r"[\u3040-\u30ff\u4e00-\u9fff]|[^\W\u3040-\u30ff\u4e00-\u9fff]+"
"""Chinese and Japanese have no spaces, so each of their characters counts as a word."""


def hashed_words(texts: Sequence[str]) -> Features:
    """The sum of a fixed random vector for each word that a text has, at about length 1.

    Counts in as many buckets would learn less, since scaling would blow up those of rare words.
    """
    from sklearn.feature_extraction.text import HashingVectorizer

    hashing = HashingVectorizer(
        n_features=_BUCKETS, token_pattern=_WORD, binary=True, alternate_sign=False
    )
    words = hashing.transform(texts).astype(np.float32)
    used = np.unique(words.indices)
    drawn = b"".join(hashlib.shake_128(b"%d" % bucket).digest(_FEATURES // 8) for bucket in used)
    bits = np.unpackbits(np.frombuffer(drawn, np.uint8)).reshape(len(used), _FEATURES)
    signs = bits * np.float32(2) - 1
    features: Features = words[:, used] @ (signs / np.float32(_FEATURES**0.5))
    return features


def count_words(text: str) -> int:
    """How many words a text has, not counting numbers."""
    return sum(not word.isdecimal() for word in re.findall(_WORD, text))
