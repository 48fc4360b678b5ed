"""The 1,797 handwritten digits that ship with scikit-learn (Alpaydin and Kaynak 1998)."""

from functools import cache
from typing import ClassVar

import numpy as np
from pydantic import Field

from fedcl.core.libraries import installed_file
from fedcl.data.examples import Examples
from fedcl.data.sources.base import Source
from fedcl.data.store import digest


class Digits(Source):
    """8 x 8 handwritten digits. They need no download."""

    published: ClassVar[bool] = True

    test_fraction: float = Field(default=0.2, gt=0, lt=1)
    """The share of the rows that is cut off for testing, evenly over the classes."""

    def read(self) -> Examples:
        return _digits()


@cache
def _digits() -> Examples:
    # The file that `load_digits` reads. Importing scikit-learn takes longer than the quickstart.
    path = installed_file("sklearn", "datasets/data/digits.csv.gz")
    table = np.loadtxt(path, delimiter=",").astype(np.uint8)
    return Examples(
        inputs=np.ascontiguousarray(table[:, :64]).reshape(-1, 1, 8, 8),
        labels=table[:, 64].astype(np.int64),
        label_names=tuple("0123456789"),
        is_test=np.zeros(len(table), dtype=np.bool_),
        files={"digits.csv": digest(table.tobytes())},
        full_scale=16,
    )
