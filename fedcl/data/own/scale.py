"""Finds a site whose numbers are in another unit than the other sites', before it trains."""

from collections.abc import Mapping
from statistics import median

import numpy as np

from fedcl.core.errors import InputError
from fedcl.data.catalog import Indices
from fedcl.data.naming import column_key
from fedcl.data.own.records import Records
from fedcl.data.own.terms import LEAST_ROWS, Agreement
from fedcl.data.record import flag_count

KEY = "data.scale"
FARTHEST = 25
"""How many agreed standard deviations a task's rows may lie from the agreed mean, on average."""
APART = 100
"""How many times larger or smaller than the others' a site's values may be."""
_ADVICE = "Check its unit. If the values are right, set data.scale: accept"


def check_scale(records: Records, cells: Indices, agreed: Agreement) -> None:
    """Refuse a column that is far outside the agreed scale in any task. No value is quoted."""
    places = {column_key(name): at for at, name in enumerate(records.numeric)}
    columns = [
        (name, records.values[:, places[column_key(name)]], mean, std)  # type: ignore[index]
        for name, mean, std in zip(agreed.numeric, agreed.mean, agreed.std, strict=False)
        if name not in records.encoded
    ]
    if records.targets is not None:
        targets = agreed.targets, records.targets.T, agreed.target_mean, agreed.target_std
        flags = flag_count(agreed.target_kind, len(agreed.targets))
        columns += list(zip(*targets, strict=True))[flags:]
    for name, values, mean, std in columns:
        known = ~np.isnan(values)
        counts = np.bincount(cells[known])
        distances = np.bincount(cells[known], np.abs(values[known] - mean) / std)
        if ((distances > FARTHEST * counts) & (counts >= LEAST_ROWS)).any() or (
            distances.sum() > FARTHEST * max(counts.sum(), LEAST_ROWS)
        ):
            cause = f"the column '{name}' is far outside the agreed scale"
            raise InputError(f"{cause}. {_ADVICE}.", KEY)


def sites_in_scale(name: str, sizes: Mapping[str, float]) -> set[str]:
    """The sites whose values of a column are of the usual size, given each one's root mean square.

    One that is far larger is left out of the scale, and so will stop when it checks its rows.
    """
    known = {site: size for site, size in sizes.items() if size > 0}
    if len(known) < 2 or max(known.values()) <= APART * min(known.values()):
        return set(sizes)
    usual = median(known.values())
    large = {site for site, size in known.items() if size > APART * usual}
    rest = [size for site, size in known.items() if site not in large]
    if large and max(rest) <= APART * min(rest):
        return sizes.keys() - large
    least = min(known, key=known.__getitem__)
    most = max(known, key=known.__getitem__)
    cause = f"the column '{name}' is over {APART} times as large at {most} as at {least}"
    raise InputError(f"{cause}. {_ADVICE} at the server and at {most}.", KEY)
