"""From rows of cells, with whatever people put around them, to a table."""

import logging
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from fedcl.core.errors import InputError
from fedcl.data.catalog import Indices
from fedcl.data.examples import Mask
from fedcl.data.files.table import Table, numbered

_log = logging.getLogger(__name__)


def trim(
    origin: str,
    names: Sequence[str],
    columns: Sequence[pa.ChunkedArray],
    numbers: Indices,
    semicolons: bool = False,
) -> Table:
    """Without empty rows and nameless columns."""
    place = numbered(origin, numbers)
    named, empty = {}, np.ones(len(numbers), dtype=np.bool_)
    for at, (name, column) in enumerate(zip(names, columns, strict=True)):
        if name:
            named[name] = column
            if empty.any():
                empty &= is_blank(column)
        elif not (blank := is_blank(column)).all():
            if at:
                raise InputError(
                    f"{place(int(blank.argmin()))}: column {at + 1} has a value, and no name in "
                    "the header. Name it, or put a value that has a separator in quotes.",
                    "data.path",
                )
            _log.warning("%s: the first column has no name, so it is left out.", origin)
    return Table(origin, named, len(numbers), place, semicolons).take(np.flatnonzero(~empty))


def is_blank(column: pa.ChunkedArray) -> Mask:
    if pa.types.is_string(column.type):
        blank = pc.equal(pc.utf8_trim_whitespace(column), "").fill_null(True)
    else:
        blank = pc.is_null(column, nan_is_null=True)
    return np.asarray(blank, dtype=np.bool_)
