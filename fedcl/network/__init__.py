"""How a payload becomes bytes, and how long bytes and training take on the simulated clock."""

from fedcl.core.tensors import Sparse
from fedcl.network.channel import Channel
from fedcl.network.codecs import CODECS, Codec, Sparsifier
from fedcl.network.compression import Compression
from fedcl.network.encoded import WEIGHTS, Coded, Encoded, Levels, Part, Payload, dense
from fedcl.network.links import Compute, Links, Network
from fedcl.network.units import Duration, parse_duration
from fedcl.network.wire import pack, unpack

STORED: tuple[type, ...] = (Encoded, Coded, Levels, Sparse)
"""The dataclasses that an `Encoded` is made of, for whoever saves one and builds it again."""

__all__ = [
    "CODECS",
    "STORED",
    "WEIGHTS",
    "Channel",
    "Codec",
    "Compression",
    "Compute",
    "Duration",
    "Encoded",
    "Levels",
    "Links",
    "Network",
    "Part",
    "Payload",
    "Sparsifier",
    "dense",
    "pack",
    "parse_duration",
    "unpack",
]
