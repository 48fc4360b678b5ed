"""The server's decision whether a period opens, from its sites' summaries."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import date
from typing import Any

from fedcl.data.own import sites
from fedcl.scenario import Scenario
from fedcl.scenario.periods import period_rules, with_adjustments

Json = dict[str, Any]


@dataclass(frozen=True)
class Outcome:
    """What the sites have agreed on, and what has to wait."""

    agreement: Json | None
    """The earlier agreement itself if nothing is gained. None while not one period is ready."""
    waiting: tuple[str, ...]
    """Sentences for the log that say what waits, and why."""


def agree(
    scenario: Scenario,
    summaries: Mapping[str, Json],
    earlier: Json | None,
    *,
    retired: Collection[str] = (),
    set_aside: Mapping[str, Mapping[str, int]] | None = None,
    stored: Mapping[str, Any] | None = None,
    now: date | None = None,
) -> Outcome:
    """Open the periods that are ready. It reads no file and changes nothing.

    The `retired` sites are no part of a quorum. `set_aside` has, by site, `rows_added` that must
    not be used until they change. `stored` are the checkpoint's settings, from which the rates and
    rounds may differ. `now` is the day by which the periods of a private run open.
    """
    agreement, waiting = sites.agree_under(
        period_rules(scenario),
        scenario.data,
        summaries,
        earlier,
        retired=retired,
        set_aside=set_aside,
        now=now,
    )
    if agreement is earlier:
        return Outcome(earlier, waiting or ("No site has the rows of a further period.",))
    if agreement and earlier and stored:
        agreement = with_adjustments(agreement, earlier, stored, scenario)
    return Outcome(agreement, waiting)


def rows_added(agreement: Json, earlier: Json | None, site: str) -> dict[str, int]:
    """By period, the digest of a site's rows wherever they differ from those of `earlier`."""
    had = (earlier or {}).get("digests", {}).get(site, {})
    has = agreement.get("digests", {}).get(site, {})
    return {period: digest for period, digest in has.items() if had.get(period) != digest}
