"""The whole way from a user's files to examples, in a simulation or at one site."""

from functools import lru_cache
from pathlib import Path
from typing import Any

from fedcl.core.errors import InputError
from fedcl.data.examples import Examples
from fedcl.data.own.agreement import agree
from fedcl.data.own.inputs import to_examples
from fedcl.data.own.options import FileOptions
from fedcl.data.own.reading import read_records
from fedcl.data.own.records import Records
from fedcl.data.own.splits import split
from fedcl.data.own.summary import summarise
from fedcl.data.own.terms import Agreement, Summary


def load(
    options: FileOptions, seed: int, agreed: dict[str, Any] | None, site: str | None
) -> Examples:
    """Reads, splits and encodes the files. A `site` reads only its own rows, as was `agreed`."""
    terms = read_agreement(agreed)
    site = site if terms else None
    records = _read(options, terms, site)
    splits = split(records, options, seed)
    if terms is None or site is None:
        terms = agree(options, {"": summarise(records, splits)}, terms)
    elif site not in map(str, terms.clients):
        raise InputError(f"the run began without client '{site}'. Extend it to add one.", "data")
    elif changed := [n for n, sha in records.files.items() if sha not in terms.files.values()]:
        raise InputError(f"the data has changed since the run began: {changed[0]}", "data")
    return to_examples(records, splits, terms, options)


def summarise_site(
    options: FileOptions, seed: int, site: str, earlier: dict[str, Any] | None
) -> Summary:
    """Reads a site's files, and returns what the site tells the server about them."""
    if options.server_fraction:
        raise InputError("the server cannot hold rows of the sites' files", "data.server_fraction")
    records = _read(options, read_agreement(earlier), site)
    return summarise(records, split(records, options, seed))


def read_agreement(given: dict[str, Any] | None) -> Agreement | None:
    """Validates the agreement that a run has stored or a server has sent."""
    return None if given is None else Agreement.read(given, "the run's record of its data")


def _read(options: FileOptions, like: Agreement | None, site: str | None) -> Records:
    paths = [path for path in (options.path, options.test_path) if path]
    try:
        if like is not None or not all(map(Path.is_file, paths)):
            return read_records(options, like, site)
        stamps = tuple((s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(Path.stat, paths))
    except OSError as error:
        raise InputError(f"cannot read {options.path}: {error.strerror}", "data.path") from None
    return _read_once(options, site, stamps)


@lru_cache(maxsize=1)
def _read_once(options: FileOptions, site: str | None, stamps: object) -> Records:
    """A comparison reads the same file for every method and seed."""
    return read_records(options, None, site)
