"""Frozen, pretrained encoders of images and text, and the cache of their features."""

from fedcl.data.encoder.checkpoint import KEY
from fedcl.data.encoder.device import encoding_on
from fedcl.data.encoder.encoded import Encoded
from fedcl.data.encoder.options import Encoder

__all__ = ["KEY", "Encoded", "Encoder", "encoding_on"]
