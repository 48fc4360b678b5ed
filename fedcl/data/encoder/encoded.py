"""A data set's rows as an encoder's features, which are computed when they are first needed."""

from threading import Lock
from typing import Any

import numpy as np

from fedcl.data.catalog import Indices
from fedcl.data.encoder.cache import Features
from fedcl.data.encoder.device import encoding_device, encoding_on
from fedcl.data.encoder.options import Encoder


class Encoded:
    """An array of the shape (rows, features). `raw` holds the images, or one text for each row."""

    dtype = np.dtype(np.float32)

    def __init__(self, encoder: Encoder, raw: Any, white: int) -> None:
        self._encoder = encoder
        self._raw = raw
        self._white = white
        self._device = encoding_device()
        blank = np.zeros((1, *raw.shape[1:]), raw.dtype)
        self.shape = (len(raw), self._encode(blank, np.arange(1)).shape[1])
        self._features = np.zeros(self.shape, self.dtype)
        self._known = np.zeros(len(raw), np.bool_)
        self._lock = Lock()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Indices) -> Features:
        self.compute(rows)
        return self._features[rows]

    def compute(self, rows: Indices) -> None:
        """Get the features of these rows from the cache, or else from the encoder."""
        with self._lock:
            if len(lacking := np.unique(rows[~self._known[rows]])):
                self._features[lacking] = self._encode(self._raw, lacking)
                self._known[lacking] = True

    def _encode(self, raw: Any, rows: Indices) -> Features:
        with encoding_on(self._device):
            if raw.dtype.kind == "U":
                return self._encoder.encode_texts(raw[rows].tolist())
            return self._encoder.encode_images(raw, rows, self._white)
