"""Vega, Vega-Lite and Vega-Embed as one script, which is cached because bundling takes seconds."""

import base64
import gzip
import hashlib
import os
import secrets
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from pathlib import Path

from platformdirs import user_cache_path


@cache
def packed_script() -> str:
    """The JavaScript that draws a report's charts, gzipped and in Base64, as `page.js` unpacks it.

    It is most of every report, and a comparison has a report for each run. It comes from the
    user's cache if that copy is intact.
    """
    path = user_cache_path("fedcl") / f"vega-{version('vl-convert-python')}.js.gz.txt"
    with suppress(OSError, UnicodeError):
        checksum, _, kept = path.read_bytes().decode().partition("\n")
        if checksum == _checksum(kept):
            return kept
    import vl_convert

    script = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    made = base64.b64encode(gzip.compress(script.encode(), mtime=0)).decode()
    _keep(path, f"{_checksum(made)}\n{made}")
    return made


def _checksum(text: str) -> str:
    """The cached file's first line. Without it, a damaged copy would spoil every later report."""
    return hashlib.sha256(text.encode()).hexdigest()


def _keep(path: Path, text: str) -> None:
    """Cache the script if possible. Other runs may write it too, or the folder be read-only."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.{secrets.token_hex(4)}")
    with suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(text.encode())
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
