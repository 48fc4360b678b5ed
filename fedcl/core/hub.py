"""Files of pretrained models: getting one from the Hugging Face hub, and telling them apart."""

import hashlib
from functools import cache
from pathlib import Path

from fedcl.core.errors import InputError


def hub_file(model: str, name: str, key: str) -> Path:
    """A file of `owner/name[@revision]` on the hub. `key` is the scenario key that names it."""
    path = find_hub_file(model, name, key)
    if path is None:
        raise InputError(
            f"cannot get {name} of '{model}' from the Hugging Face hub, which has no such file. "
            "Check the name, or give the path of a local copy.",
            key,
        )
    return path


@cache
def find_hub_file(model: str, name: str, key: str) -> Path | None:
    """As `hub_file`, with None if the hub says that there is no such file.

    A hub that does not answer is an error, since the file may exist and change the result.
    """
    from huggingface_hub import _CACHED_NO_EXIST, hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError

    repository, _, revision = model.partition("@")
    try:
        return Path(hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # The hub's versions raise the errors of different HTTP clients.
        # A mirror's 404 comes as the cause of another error.
        responses = [getattr(each, "response", None) for each in (error, error.__cause__)]
        if any(getattr(response, "status_code", None) == 404 for response in responses):
            return None
        if isinstance(error, LocalEntryNotFoundError):
            known = try_to_load_from_cache(repository, name, revision=revision or None)
            if known is _CACHED_NO_EXIST:
                return None
        reason = " ".join(str(error).split()[:40])
        raise InputError(
            f"cannot get {name} of '{model}' from the Hugging Face hub. Check the name, or give "
            f"the path of a local copy. ({type(error).__name__}: {reason})",
            key,
        ) from error


def file_digest(path: Path) -> str:
    """The SHA-256 of a file, which is read again only if the file has changed."""
    status = path.stat()
    return _digest(path, status.st_size, status.st_mtime_ns)


@cache
def _digest(path: Path, size: int, changed: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
