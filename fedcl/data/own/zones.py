"""Times that state their offset from UTC. Each cell is read by itself."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from fedcl.data.own import numbers
from fedcl.data.own.tables import Table, as_text

_CLOCK = r"\d:\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[AaPp]\.?[Mm]\.?)?"
_HAS_ZONE = rf"{_CLOCK} ?(?:[A-Z]{{3,5}}|[+-]\d)"
_ZONED = (
    rf"^(?P<local>.*?{_CLOCK}) ?(?:[A-Z]{{3,5}})?"
    r" ?(?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?\s*$"
)
_RANGE = r"(?:^| )\d\d?:\d\d ?- ?\d\d?:\d\d\s*$"
"""`10:00-11:00` is an hour of the day, and no time that is eleven hours behind UTC."""


def without_zones(table: Table, names: Sequence[str]) -> tuple[Table, NDArray[np.float64] | None]:
    """The table with local times in these columns, and how many seconds each is ahead of UTC.

    A zone's name, such as CST, stands for several offsets, and so is not converted.
    """
    offsets = None
    for name in names:
        column = table.flat(name, "data.time")
        if not ("string" in str(column.type) or getattr(column.type, "tz", None)):
            continue
        text = as_text(column)
        if not pc.any(pc.match_substring_regex(text, _HAS_ZONE)).as_py():
            continue
        parts = pc.extract_regex(text, _ZONED)
        seconds = 3600 * _number(parts, "hours") + 60 * _number(parts, "minutes")
        behind = np.asarray(pc.equal(pc.struct_field(parts, "sign").fill_null(""), "-"))
        offsets = np.where(behind, -seconds, seconds)
        offsets[np.asarray(pc.match_substring_regex(text, _RANGE))] = 0
        local = pc.coalesce(pc.struct_field(parts, "local"), text)
        table = replace(table, columns=table.columns | {name: local})
    return table, offsets


def _number(parts: pa.ChunkedArray, name: str) -> NDArray[np.float64]:
    digits = pc.struct_field(parts, name).fill_null("")
    return numbers.as_floats(pc.if_else(pc.equal(digits, ""), "0", digits))
