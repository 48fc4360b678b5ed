"""How a payload becomes bytes, and how long bytes and training take on the simulated clock."""

from fedcl.core.tensors import Sparse
from fedcl.network.broadcast import Broadcast
from fedcl.network.channel import Channel
from fedcl.network.codecs import CODECS, Codec, Sparsifier
from fedcl.network.compression import Compression
from fedcl.network.encoded import (
    WEIGHTS,
    Coded,
    Encoded,
    Levels,
    ModelFacts,
    Packed,
    Part,
    Payload,
    dense,
)
from fedcl.network.links import Compute, Links, Network
from fedcl.network.units import Duration, parse_duration
from fedcl.network.wire import pack, unpack

STORED: tuple[type, ...] = (Encoded, Coded, Packed, Levels, Sparse, Broadcast)
"""The dataclasses of messages and of the server's broadcast, for whoever saves them."""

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
    "ModelFacts",
    "Network",
    "Part",
    "Payload",
    "Sparsifier",
    "dense",
    "pack",
    "parse_duration",
    "unpack",
]
