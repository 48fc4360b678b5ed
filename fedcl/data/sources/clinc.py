"""CLINC150 (Larson et al. 2019): English requests to an assistant, with 150 intents."""

import json
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from pydantic import field_validator

from fedcl.core.errors import InputError
from fedcl.core.options import as_written
from fedcl.data.download import Remote, download
from fedcl.data.examples import Examples, Grouping
from fedcl.data.sources.base import EncoderOption, Source
from fedcl.data.store import damaged, data_folder, digest, find, parse_once, read_content

FILES = ("data_full.json", "domains.json")


class Clinc150(Source):
    """22,500 requests in 10 domains, each of which is a task. None of them is out of scope."""

    published: ClassVar[bool] = True

    url: ClassVar[str] = "https://github.com/clinc/oos-eval/raw/master/data"

    encoder: EncoderOption = as_written({})
    """The frozen model that turns each request into features. A bare word is its `weights`."""

    @field_validator("validation_fraction", "binarize")
    @classmethod
    def _check_unset(cls, given: Any) -> Any:
        if given:
            raise InputError(
                "clinc150 is text, and has validation rows of its own. Leave this out."
            )
        return given

    @property
    def has_validation(self) -> bool:
        return True

    def implied(self) -> dict[str, Any]:
        return {"tasks": {"kind": "column", "setting": "class"}}

    def read(self) -> Examples:
        folder = data_folder("clinc150")
        missing = [Remote(f"{self.url}/{name}") for name in FILES if not find(name, folder)]
        download(missing, folder, check=_read_json)
        return parse_once(_parse, [find(name, folder) or folder / name for name in FILES])


def _read_json(path: Path) -> Any:
    try:
        return json.loads(read_content(path))
    except ValueError as error:
        raise damaged(path, f"it is not JSON ({error})") from None


def _parse(requests: Path, domains: Path) -> Examples:
    splits = _read_json(requests)
    intents = _read_json(domains)
    try:
        domain_of = {
            name: at
            for at, domain_intents in enumerate(intents.values())
            for name in domain_intents
        }
        numbers = {name: at for at, name in enumerate(domain_of)}
        rows = [
            (text, numbers[intent], domain_of[intent], split)
            for split in ("train", "val", "test")
            for text, intent in splits[split]
        ]
        texts, labels, codes, sides = map(np.array, zip(*rows, strict=True))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise damaged(requests, f"it does not go with {domains.name} ({error!r})") from None
    classes = tuple(
        tuple(numbers[name] for name in domain_intents) for domain_intents in intents.values()
    )
    paths = dict(zip(FILES, (requests, domains), strict=True))
    return Examples(
        inputs=texts,
        labels=labels,
        label_names=tuple(numbers),
        is_test=sides == "test",
        is_validation=sides == "val",
        files={name: digest(read_content(path)) for name, path in paths.items()},
        groupings={
            "task": Grouping(codes, tuple(intents), classes, (len(numbers),) * len(classes))
        },
    )
