"""Numbers such as -999 that may stand for a missing value. They are never guessed at."""

import re

import numpy as np
from numpy.typing import NDArray

from fedcl.core.errors import InputError
from fedcl.data.own.records import Records

NINES = re.compile(r"-?9{2,}(\.9+)?|-9|-?(7{3,}|8{3,}|3276[78]|65535)")
_LEAST_ROWS = 10


def refuse_marks(records: Records) -> None:
    """Raise an InputError that names each suspect value, and the first row that has one."""
    columns = (
        dict(zip(records.numeric, np.asarray(records.values).T, strict=True))
        if records.features
        else {}
    )
    columns = {name: values for name, values in columns.items() if name not in records.encoded}
    if records.targets is not None:
        columns |= dict(zip(records.target_names, records.targets.T, strict=True))
    found = {name: mark for name, values in columns.items() if (mark := _mark(values)) is not None}
    if not found:
        return
    name, mark = next(iter(found.items()))
    rows = columns[name] == mark
    marks = ", ".join(dict.fromkeys(map(_spelled, found.values())))
    others = f" So may {marks} in other columns." if len(found) > 1 else ""
    raise InputError(
        f"{records.place(int(rows.argmax()))}, column '{name}': {_spelled(mark)} is far from all "
        f"other values ({rows.sum():,} of {len(rows):,} rows), so it may mean 'missing'.{others} "
        f"If so, set data.missing_values to [{marks}]. If it is a real value, set that to [].",
        "data.missing_values",
    )


def _mark(column: NDArray[np.float64]) -> float | None:
    values = np.ascontiguousarray(column)
    values = values[np.isfinite(values)]
    for extreme in (float(values.min()), float(values.max())) if len(values) else ():
        rest = values[values != extreme]
        if extreme == 0 or len(rest) < _LEAST_ROWS:
            continue
        low = rest.min()
        high = rest.max()
        gap = max(low - extreme, extreme - high)
        repeated = len(values) - len(rest) > 1
        if NINES.fullmatch(_spelled(extreme)):
            far = gap > 3 * rest.std() and (repeated or gap > high - low) and high > low
            suspect = far or (extreme < 0 <= low)
        else:
            # A negative whole number among amounts that cannot be negative, or one far beyond all.
            negative = extreme == round(extreme) < 0 <= low and (
                gap > 2 * rest.std() or extreme < -9
            )
            suspect = repeated and (negative or gap > 5 * (high - low))
            suspect = suspect and len(np.unique(rest[:10_000])) >= 5
        if suspect:
            return extreme
    return None


def _spelled(value: float) -> str:
    return f"{value:.15g}"
