"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Xiao, Rasul and Vollgraf), as IDX files."""

import math
import struct
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fedcl.data.download import Remote, download
from fedcl.data.examples import Examples
from fedcl.data.sources.base import Source
from fedcl.data.store import damaged, data_folder, digest, find, parse_once, read_content

FILES = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)


class Mnist(Source):
    """70,000 handwritten digits of 28 x 28 pixels."""

    published: ClassVar[bool] = True

    folder: ClassVar[str] = "mnist"
    url: ClassVar[str] = "https://ossci-datasets.s3.amazonaws.com/mnist"
    md5s: ClassVar[tuple[str, ...]] = (
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    )
    label_names: ClassVar[tuple[str, ...]] = tuple("0123456789")

    def read(self) -> Examples:
        folder = data_folder(self.folder)
        missing = [
            Remote(f"{self.url}/{name}.gz", md5)
            for name, md5 in zip(FILES, self.md5s, strict=True)
            if not find(name, folder)
        ]
        download(missing, folder)
        paths = [find(name, folder) or folder / name for name in FILES]
        return replace(parse_once(_parse, paths), label_names=self.label_names)


class FashionMnist(Mnist):
    """70,000 pictures of clothing of 28 x 28 pixels."""

    published: ClassVar[bool] = True

    folder = "fashion-mnist"
    url = "https://github.com/zalandoresearch/fashion-mnist/raw/master/data/fashion"
    md5s = (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    )
    label_names = (
        *("T-shirt", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )


def _parse(*paths: Path) -> Examples:
    contents = [read_content(path) for path in paths]
    images = []
    labels = []
    for at in (0, 2):
        images.append(_idx_array(paths[at], contents[at], (28, 28)))
        labels.append(_idx_array(paths[at + 1], contents[at + 1], ()))
        if len(labels[-1]) != len(images[-1]):
            cause = f"it has {len(labels[-1]):,} labels for {len(images[-1]):,} images"
            raise damaged(paths[at + 1], cause)
        if labels[-1].max() > 9:
            raise damaged(paths[at + 1], f"it has label {labels[-1].max()}, and 9 is the highest")
    return Examples(
        inputs=np.concatenate(images).reshape(-1, 1, 28, 28),
        labels=np.concatenate(labels).astype(np.int64),
        label_names=(),
        is_test=np.repeat([False, True], [len(part) for part in labels]),
        files={name: digest(content) for name, content in zip(FILES, contents, strict=True)},
        full_scale=255,
    )


def _idx_array(path: Path, content: bytes, row_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    axes = 1 + len(row_shape)
    header = 4 + 4 * axes
    if len(content) < header or content[:4] != bytes([0, 0, 8, axes]):
        raise damaged(path, f"it is not an IDX file of {'images' if row_shape else 'labels'}")
    shape = struct.unpack(f">{axes}I", content[4:header])
    if shape[1:] != row_shape:
        raise damaged(path, f"its images are {shape[1]} x {shape[2]}, not 28 x 28")
    if not shape[0]:
        raise damaged(path, "it has no rows")
    if len(content) - header != math.prod(shape):
        cause = f"its header promises {math.prod(shape):,} bytes, not {len(content) - header:,}"
        raise damaged(path, cause)
    return np.frombuffer(content, np.uint8, offset=header).reshape(shape)
