"""Vega, Vega-Lite and Vega-Embed as one script. Bundling them takes seconds, so it is kept."""

import hashlib
import os
import secrets
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path


@cache
def script() -> str:
    path = user_cache_path("fedcl") / f"vega-{version('vl-convert-python')}.js"
    with suppress(OSError, UnicodeError):
        seal, _, kept = path.read_bytes().decode().partition("\n")
        if seal == _seal(kept):
            return kept
    import vl_convert

    made = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    _keep(path, f"{_seal(made)}\n{made}")
    return made


def _seal(text: str) -> str:
    """A damaged copy would otherwise spoil every later report, silently."""
    return f"// {hashlib.sha256(text.encode()).hexdigest()}"


def _keep(path: Path, text: str) -> None:
    """Several runs may do this at once, and the folder may be read-only."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.{secrets.token_hex(4)}")
    with suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(text.encode())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
