"""Features on the disk, found by the content of the row that they were computed from.

So runs share them whatever their seed, split or subset, and a pass that was stopped goes on where
it was. Each encoder has a folder of files that are written once and never changed.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from fedcl.core.disk import deny_others
from fedcl.data.catalog import Indices
from fedcl.data.download import staging

Features = NDArray[np.float32]
_KEY_BYTES = 16
_ROWS_IN_A_FILE = 128


def row_key(content: bytes) -> bytes:
    """What the cache knows a row by."""
    return hashlib.blake2b(content, digest_size=_KEY_BYTES).digest()


def cached(folder: Path, keys: Sequence[bytes], encode: Callable[[Indices], Features]) -> Features:
    """The features for each key. `encode` is given the places of keys that `folder` lacks."""
    places = {key: place for place, key in enumerate(keys)}
    found = _read(folder, set(places))
    if len(found) < len(places):
        with staging(folder):
            deny_others(folder)  # Features tell much about the rows behind them.
        with FileLock(folder / "lock"):  # Runs that start together compute each row once.
            found |= _read(folder, places.keys() - found.keys())
            lacking = np.array([place for key, place in places.items() if key not in found])
            blocks = np.split(lacking, range(_ROWS_IN_A_FILE, len(lacking), _ROWS_IN_A_FILE))
            title = f"Encoding {len(lacking):,} rows"
            console = Console(stderr=True)
            for block in track(blocks, title, console=console, disable=len(blocks) < 2):
                if len(block):
                    found |= _write(folder, [keys[place] for place in block], encode(block))
    return np.stack([found[key] for key in keys])


def _read(folder: Path, wanted: set[bytes]) -> dict[bytes, Features]:
    found: dict[bytes, Features] = {}
    for file in sorted(folder.glob("*.safetensors")):
        try:
            stored = load_file(file)
        except SafetensorError:  # The rows of a damaged file are computed again.
            continue
        rows = zip(map(bytes, stored["keys"]), stored["features"], strict=True)
        found |= {key: features for key, features in rows if key in wanted}
    return found


def _write(folder: Path, keys: list[bytes], features: Features) -> dict[bytes, Features]:
    joined = b"".join(keys)
    stored: dict[str, NDArray[Any]] = {
        "keys": np.frombuffer(joined, np.uint8).reshape(-1, _KEY_BYTES),
        "features": features,
    }
    with staging(folder) as stage:
        save_file(stored, stage / f"{row_key(joined).hex()}.safetensors")
    return dict(zip(keys, features, strict=True))
