"""The binary density estimation benchmarks.

Larochelle and Murray 2011; Van Haaren and Davis 2012.
"""

import logging
import re
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, field_validator

from fedcl.core.errors import InputError, suggest
from fedcl.data.cuts import runs
from fedcl.data.download import Remote, download
from fedcl.data.examples import Examples, Grouping
from fedcl.data.sources.base import Source
from fedcl.data.store import damaged, data_folder, digest, find, parse_once, read_content

_SPLITS = ("train", "valid", "test")
_log = logging.getLogger(__name__)


class Debd(Source):
    """Tables of zeros and ones without labels. The publisher's `valid` rows are training rows."""

    published: ClassVar[bool] = True

    url: ClassVar[str] = "https://github.com/arranger1044/DEBD/raw/master/datasets"

    names: tuple[str, ...] = Field(min_length=1)
    """The data sets to use, such as `[adult, connect4]`. With `tasks: datasets` each is a task."""
    width: int | None = Field(default=None, ge=1, le=100_000)
    """Rows are padded with zeros to this many columns. Default: those of the widest data set."""

    @field_validator("names", mode="before")
    @classmethod
    def _allow_one_name(cls, given: Any) -> Any:
        return (given,) if isinstance(given, str) else given

    @field_validator("names")
    @classmethod
    def _check_names(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        for name in names:
            if not re.fullmatch(r"[\w-]+", name, re.ASCII):
                raise InputError(f"'{name}' is not the name of a data set, such as 'adult'")
            if names.count(name) > 1:
                raise InputError(f"'{name}' is listed twice")
        return names

    def read(self) -> Examples:
        parts = [parse_once(_parse, self._files(name)) for name in self.names]
        widths = [part.input_shape[0] for part in parts]
        width = self.width or max(widths)
        if width < max(widths):
            widest = self.names[widths.index(max(widths))]
            raise InputError(f"'{widest}' has {max(widths)} columns, over {width}", "data.width")
        codes = runs(np.array([len(part) for part in parts]))
        padded = [
            np.pad(np.asarray(p.inputs), ((0, 0), (0, width - p.input_shape[0]))) for p in parts
        ]
        return Examples(
            inputs=np.concatenate(padded),
            labels=np.zeros_like(codes),
            label_names=(),
            is_test=np.concatenate([part.is_test for part in parts]),
            files={name: sha for part in parts for name, sha in part.files.items()},
            binary=True,
            groupings={"dataset": Grouping(codes, self.names)},
        )

    def _files(self, name: str) -> list[Path]:
        """The splits that are in place, if they will do. Otherwise the rest are downloaded."""
        folder = data_folder("debd")
        files = {split: f"{name}.{split}.data" for split in _SPLITS}
        found = {s: path for s in _SPLITS if (path := find(files[s], folder, folder / name))}
        missing = [split for split in _SPLITS if split not in found]
        if found and (self.test_fraction is not None or ("test" in found and len(found) > 1)):
            if missing:
                _log.warning("%s: using only its %s rows", name, " and ".join(found))
            return list(found.values())
        advice = ""
        if found:
            advice = "Set data.test_fraction to cut test rows from the splits that are in place. "
        elif here := {path.name.split(".")[0] for path in folder.glob("*.data*")}:
            advice = f"'{name}' is not among the data sets in place. {suggest(name, here)} "
        remotes = [Remote(f"{self.url}/{name}/{files[split]}") for split in missing]
        download(remotes, folder, check=_parse, advice=advice)
        return [found.get(split, folder / files[split]) for split in _SPLITS]


def _parse(*paths: Path) -> Examples:
    tables = [_table(path) for path in paths]
    for path, table in zip(paths, tables, strict=True):
        if table.shape[1] != tables[0].shape[1]:
            cause = f"it has {table.shape[1]} columns, and {paths[0].name} {tables[0].shape[1]}"
            raise damaged(path, cause)
    names = [path.name.removesuffix(".gz") for path in paths]
    is_test = np.repeat([n.endswith(".test.data") for n in names], [len(t) for t in tables])
    return Examples(
        inputs=np.concatenate(tables),
        labels=np.zeros(len(is_test), dtype=np.int64),
        label_names=(),
        is_test=is_test,
        files={name: digest(table.tobytes()) for name, table in zip(names, tables, strict=True)},
    )


def _table(path: Path) -> NDArray[np.uint8]:
    lines = read_content(path).removeprefix(b"\xef\xbb\xbf").replace(b" ", b"").splitlines()
    rows: list[bytes] = []
    for number, line in enumerate(lines, start=1):
        if not line:
            continue
        if line[::2].strip(b"01") or line[1::2].strip(b",") or line.endswith(b","):
            raise damaged(path, f"line {number} is not zeros and ones with commas between")
        rows.append(line[::2])
        if len(rows[-1]) != len(rows[0]):
            raise damaged(path, f"line {number} has {len(rows[-1])} columns, not {len(rows[0])}")
    if not rows:
        raise damaged(path, "it has no rows")
    return np.frombuffer(b"".join(rows), np.uint8).reshape(len(rows), -1) - np.uint8(ord("0"))
