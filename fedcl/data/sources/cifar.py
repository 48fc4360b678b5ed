"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009), from the binary versions, which hold no pickles."""

import shutil
import tarfile
import zlib
from dataclasses import replace
from gzip import BadGzipFile
from pathlib import Path, PurePosixPath
from typing import ClassVar

import numpy as np

from fedcl.data.download import Remote, download, staging
from fedcl.data.examples import Examples, Grouping
from fedcl.data.sources.base import Source
from fedcl.data.store import damaged, data_folder, digest, find, parse_once, read_content

_PIXELS = 3 * 32 * 32


class _Cifar(Source):
    """Reads the binary version of either CIFAR data set."""

    folder: ClassVar[str]
    archive: ClassVar[Remote]
    unpacked: ClassVar[str]
    """The folder that the archive unpacks to."""
    batches: ClassVar[tuple[str, ...]]
    """The files of rows. The last holds the test rows."""
    label_files: ClassVar[dict[str, int]]
    """For each label byte of a row, the file that names its values and how many there are."""

    def read(self) -> Examples:
        folder = data_folder(self.folder)
        places = (folder / self.unpacked, folder)
        if not all(find(name, *places) for name in self.batches):
            self._unpack(folder)
        paths = [find(name, *places) or folder / name for name in self.batches]
        examples = parse_once(type(self)._parse, paths)
        *coarse, fine = (_names(find(f, *places), n) for f, n in self.label_files.items())
        groupings = {
            key: replace(grouping, names=names)
            for (key, grouping), names in zip(examples.groupings.items(), coarse, strict=True)
        }
        return replace(examples, label_names=fine, groupings=groupings)

    def _unpack(self, folder: Path) -> None:
        archive = folder / self.archive.name
        if not archive.is_file():
            download([self.archive], folder)
        with staging(folder / self.unpacked) as stage:
            try:
                with tarfile.open(archive) as tar:
                    for member in tar:
                        # Only known names are written, so no path in an archive is ever followed.
                        name = PurePosixPath(member.name).name
                        wanted = member.isfile() and name in (*self.batches, *self.label_files)
                        if wanted and (content := tar.extractfile(member)):
                            with (stage / name).open("wb") as file:
                                shutil.copyfileobj(content, file)
            except (tarfile.TarError, BadGzipFile, EOFError, zlib.error) as error:
                raise damaged(archive, "it is not a whole tar archive") from error
            if missing := [name for name in self.batches if not (stage / name).exists()]:
                raise damaged(archive, f"it lacks {missing[0]}, which the binary version has")

    @classmethod
    def _parse(cls, *paths: Path) -> Examples:
        counts = list(cls.label_files.values())
        width = len(counts) + _PIXELS
        tables = []
        files = {}
        for name, path in zip(cls.batches, paths, strict=True):
            content = read_content(path)
            if not content or len(content) % width:
                cause = f"its {len(content):,} bytes are not a whole number of {width:,}-byte rows"
                raise damaged(path, cause)
            tables.append(np.frombuffer(content, np.uint8).reshape(-1, width))
            if (tables[-1][:, : len(counts)] >= counts).any():
                raise damaged(path, "it has labels that this data set does not have")
            files[name] = digest(content)
        *coarse, fine = (
            np.concatenate([table[:, at] for table in tables]).astype(np.int64)
            for at in range(len(counts))
        )
        return Examples(
            inputs=np.concatenate([table[:, -_PIXELS:] for table in tables]).reshape(-1, 3, 32, 32),
            labels=fine,
            label_names=(),
            is_test=np.arange(len(fine)) >= len(fine) - len(tables[-1]),
            files=files,
            full_scale=255,
            groupings={"superclass": Grouping(coarse[0], ())} if coarse else {},
        )


class Cifar10(_Cifar):
    """60,000 colour pictures of 32 x 32 pixels in 10 classes."""

    published: ClassVar[bool] = True

    folder = "cifar10"
    archive = Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        "c32a1d4ab5d03f1284b67883e8d87530",
    )
    unpacked = "cifar-10-batches-bin"
    batches = (*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin")
    label_files: ClassVar[dict[str, int]] = {"batches.meta.txt": 10}


class Cifar100(_Cifar):
    """60,000 colour pictures of 32 x 32 pixels in 100 classes, five to each of 20 superclasses."""

    published: ClassVar[bool] = True

    folder = "cifar100"
    archive = Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        "03b5dce01913d631647c71ecec9e9cb8",
    )
    unpacked = "cifar-100-binary"
    batches = ("train.bin", "test.bin")
    label_files: ClassVar[dict[str, int]] = {
        "coarse_label_names.txt": 20,
        "fine_label_names.txt": 100,
    }


def _names(path: Path | None, count: int) -> tuple[str, ...]:
    if path is None:
        return tuple(map(str, range(count)))
    names = tuple(read_content(path).decode(errors="replace").split())
    if len(names) != count or len(set(names)) != count:
        raise damaged(path, f"it should hold {count} different names")
    return names
