"""Data sets of pictures that the Hugging Face hub keeps as Parquet files."""

import json
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt

from fedcl.core.hub import file_digest
from fedcl.data.catalog import Indices
from fedcl.data.download import Remote, download
from fedcl.data.examples import Examples, Grouping, Mask
from fedcl.data.sources.base import Source
from fedcl.data.store import damaged, data_folder, parse_once

Pixels = NDArray[np.uint8]


class _HubPictures(Source):
    """Reads a column `image` of encoded pictures, and a column of class numbers."""

    url: ClassVar[str]
    files: ClassVar[tuple[str, ...]]
    """The file of training rows, and that of test rows if there is one."""
    label: ClassVar[str]
    classes: ClassVar[int]
    shape: ClassVar[tuple[int, int, int]]
    client: ClassVar[str | None] = None
    """The column that names each row's client, if there is one."""

    def read(self) -> Examples:
        folder = data_folder(self.kind)
        missing = [name for name in self.files if not (folder / name).is_file()]
        download([Remote(f"{self.url}/{name}") for name in missing], folder)
        paths = [folder / name for name in self.files]
        return parse_once(_Parser(type(self), self._most_clients()), paths)

    def _most_clients(self) -> int | None:
        return None


class TinyImageNet(_HubPictures):
    """110,000 colour pictures of 64 x 64 pixels in 200 classes. As in papers, the publisher's
    validation rows are the test rows."""

    published: ClassVar[bool] = True

    url = "https://huggingface.co/datasets/zh-plus/tiny-imagenet/resolve/main/data"
    files = (
        "train-00000-of-00001-1359597a978bc4fa.parquet",
        "valid-00000-of-00001-70d52db3c749a935.parquet",
    )
    label = "label"
    shape = (3, 64, 64)
    classes = 200


class Femnist(_HubPictures):
    """62 classes of handwritten digits and letters (Caldas et al. 2018). Writers are clients."""

    published: ClassVar[bool] = True

    url = "https://huggingface.co/datasets/flwrlabs/femnist/resolve/main/data"
    files = ("train-00000-of-00001.parquet",)
    label = "character"
    shape = (1, 28, 28)
    client = "writer_id"
    classes = 62

    test_fraction: float = Field(default=0.1, gt=0, lt=1)
    """The share of the rows that is cut off for testing. The publisher made no split."""
    writers: PositiveInt | None = None
    """Keeps only so many writers, evenly spread over the list of all. Fewer load faster."""

    def implied(self) -> dict[str, Any]:
        return {"clients": {"partition": "column"}}

    def _most_clients(self) -> int | None:
        return self.writers


@dataclass(frozen=True)
class _Parser:
    """Equal parsers give equal results, so each is run once in a process."""

    source: type[_HubPictures]
    most_clients: int | None

    def __call__(self, *paths: Path) -> Examples:
        inputs, labels, names, groupings = zip(*map(self._read, paths), strict=True)
        return Examples(
            inputs=np.concatenate(inputs),
            labels=np.concatenate(labels),
            label_names=names[0],
            is_test=np.arange(sum(map(len, labels))) >= len(labels[0]),
            files={path.name: file_digest(path) for path in paths},
            full_scale=255,
            groupings=groupings[0],
        )

    def _read(self, path: Path) -> tuple[Pixels, Indices, tuple[str, ...], dict[str, Grouping]]:
        from pyarrow import ArrowException, parquet

        source = self.source
        groupings = {}
        try:
            table = parquet.read_table(path)
            names = self._label_names(table.schema.metadata or {})
            if source.client:
                kept, groupings["client"] = self._clients(table[source.client].to_pylist())
                table = table.filter(kept)
            labels = table[source.label].to_numpy().astype(np.int64)
            if not 0 <= labels.min() <= labels.max() < len(names):
                raise ValueError("it has labels that it does not name")
            pictures = [_decode(cell["bytes"], source.shape) for cell in table["image"].to_pylist()]
        except (
            ArrowException,
            AttributeError,
            LookupError,
            OSError,
            TypeError,
            ValueError,
        ) as error:
            raise damaged(path, f"it is not the hub's file ({error!r})") from None
        return np.stack(pictures), labels, names, groupings

    def _label_names(self, metadata: dict[bytes, bytes]) -> tuple[str, ...]:
        """The hub's older files name no classes, so these go by their numbers."""
        features = (
            json.loads(metadata.get(b"huggingface", "{}")).get("info", {}).get("features", {})
        )
        names = features.get(self.source.label, {}).get("names")
        return tuple(names or map(str, range(self.source.classes)))

    def _clients(self, owners: list[str]) -> tuple[Mask, Grouping]:
        """Which rows are kept, and whose those are."""
        names, codes = np.unique(owners, return_inverse=True)
        count = min(self.most_clients or len(names), len(names))
        chosen = np.arange(count) * len(names) // count
        kept = np.isin(codes, chosen)
        return kept, Grouping(np.searchsorted(chosen, codes[kept]), tuple(names[chosen].tolist()))


def _decode(content: bytes, shape: tuple[int, int, int]) -> Pixels:
    from PIL import Image

    with Image.open(BytesIO(content)) as picture:
        if picture.size != shape[1:]:
            raise ValueError(f"it has a picture of {picture.width} x {picture.height} pixels")
        pixels = np.asarray(picture.convert("RGB" if shape[0] == 3 else "L"), np.uint8)
    return np.atleast_3d(pixels).transpose(2, 0, 1)
