"""Addressed randomness: a draw depends on its address alone, never on earlier draws."""

import hashlib

import numpy as np


def address(seed: int, purpose: str, *place: int | str) -> int:
    """A 63-bit key for (seed, purpose, client, round, ...), the same on every machine."""
    text = "/".join(map(str, (seed, purpose, *place)))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") >> 1


def generator(seed: int, purpose: str, *place: int | str) -> np.random.Generator:
    """A fresh generator for that address."""
    return np.random.Generator(np.random.PCG64(address(seed, purpose, *place)))
