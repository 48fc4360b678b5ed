"""The periods that most sites have held back, and which of their rows are not tried again.

A period that is held back is taken back whole, so the next one tries its rows again. Faulty rows
that stay in a site's file would spoil every later try. So once two periods in a row are held back,
the rows that the verdicts point at are set aside. Rows that have been in three such periods are set
aside whoever holds them. Rows that are set aside are used again as soon as they are corrected.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict

from fedcl.sites.periods import rows_added
from fedcl.sites.protocol import Judgement

TRIES_WITH_SUSPECTS = 2
MOST_TRIES = 3

Agreement = dict[str, Any]
RowsBySite = dict[str, dict[str, int]]
"""By site and period, the digest of the rows."""


class _Rows(NamedTuple):
    """One site's rows of one period, as they were at some time."""

    site: str
    period: str
    digest: int


class Setback(BaseModel):
    """One try whose model most sites have held back."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    period: str
    """The newest period of the try."""
    scenario: str
    """The fingerprint of its settings."""
    rows: RowsBySite
    """The rows that it has added to the run."""
    suspects: RowsBySite
    """Those of them that the verdicts point at."""

    @classmethod
    def of(
        cls,
        agreement: Agreement,
        earlier: Agreement,
        scenario: str,
        verdicts: Mapping[str, Judgement],
    ) -> Self:
        """The try that has led from the `earlier` agreement to this one."""
        rows = _added(agreement, earlier)
        suspects = {
            site: {period: rows[site][period] for period in verdict.unlike if period in rows[site]}
            for site, verdict in verdicts.items()
            if site in rows
        }
        if not any(suspects.values()):  # A model that suits only a few has followed their rows.
            content = (site for site in suspects if not verdicts[site].held_back)
            suspects = {site: rows[site] for site in content}
        period = agreement["tasks"][-1]["name"]
        return cls(period=period, scenario=scenario, rows=rows, suspects=suspects)


def rows_to_set_aside(setbacks: Sequence[Setback]) -> RowsBySite:
    """The rows that the next try leaves out, after these setbacks in a row."""
    tries: defaultdict[_Rows, set[str]] = defaultdict(set)
    for setback in setbacks:
        for rows in _each(setback.rows):
            tries[rows].add(setback.period)
    suspects = set()
    if len({setback.period for setback in setbacks}) >= TRIES_WITH_SUSPECTS:
        suspects = {rows for setback in setbacks for rows in _each(setback.suspects)}
    aside: RowsBySite = {}
    for rows, periods in tries.items():
        if rows in suspects or len(periods) >= MOST_TRIES:
            aside.setdefault(rows.site, {})[rows.period] = rows.digest
    return aside


def is_repeat(
    setbacks: Sequence[Setback], agreement: Agreement, earlier: Agreement, scenario: str
) -> bool:
    """Whether a try has nothing that the last one lacked, and leaves out nothing more."""
    if not setbacks:
        return False
    last = setbacks[-1]
    return (
        last.scenario == scenario
        and rows_to_set_aside(setbacks) == rows_to_set_aside(setbacks[:-1])
        and set(_each(_added(agreement, earlier))) <= set(_each(last.rows))
    )


def _added(agreement: Agreement, earlier: Agreement) -> RowsBySite:
    return {site: rows_added(agreement, earlier, site) for site in map(str, agreement["clients"])}


def _each(rows: RowsBySite) -> Iterator[_Rows]:
    for site, digests in rows.items():
        for period, digest in digests.items():
            yield _Rows(site, period, digest)
