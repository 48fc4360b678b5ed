"""Codecs: what is left out of a tensor, and how the rest is written."""

from fedcl.core.registry import Registry
from fedcl.network.codecs.base import Codec, Exact, Sparsifier
from fedcl.network.codecs.cast import BFloat16, Float16
from fedcl.network.codecs.lowrank import Difference, LowRank
from fedcl.network.codecs.quantize import Int2, Int4, Int8, Quantize
from fedcl.network.codecs.topk import TopK

CODECS: Registry[Codec] = Registry(
    "codecs",
    Codec,
    {
        "none": Exact,
        "float16": Float16,
        "bfloat16": BFloat16,
        "int8": Int8,
        "int4": Int4,
        "int2": Int2,
        "quantize": Quantize,
        "topk": TopK,
        "difference": Difference,
        "lowrank": LowRank,
    },
)

__all__ = ["CODECS", "Codec", "Difference", "Exact", "Sparsifier"]
