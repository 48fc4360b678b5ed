"""How sites that each hold only their own file come to the labels, columns and scaling that a
simulation on all their rows would have. Summaries and agreements are plain JSON."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from datetime import date
from typing import Any

from fedcl.core.errors import InputError
from fedcl.data import encoder
from fedcl.data.build import with_agreed_files
from fedcl.data.catalog import Catalog
from fedcl.data.naming import column_key
from fedcl.data.own.disclosures import Disclosures
from fedcl.data.own.source import Files
from fedcl.data.own.terms import Agreement, Summary
from fedcl.data.partitions import Partition
from fedcl.data.period_rules import PeriodRules
from fedcl.data.sources.base import Source

Json = dict[str, Any]


def hold_own_rows(source: Source, partition: Partition) -> bool:
    """Whether each site has a file of its own, which the server never reads."""
    return isinstance(source, Files) and source.client is not None and partition.by_column


def declares(source: Source) -> bool:
    """Whether the scenario declares the labels, columns and tasks in the sites' place."""
    return isinstance(source, Files) and source.public is not None


def can_grow(source: Source) -> bool:
    """Whether further tasks can come with no edit of the scenario."""
    if not isinstance(source, Files):
        return False
    if source.public:
        return source.public.calendar is not None
    return "tasks" in source.implied()


def summarise(
    source: Source,
    seed: int,
    site: str,
    earlier: Json | None = None,
    told: Disclosures | None = None,
) -> Json:
    """The names, counts, means and spreads of the site's rows.

    A summary that will be sent needs what the site has `told` so far, and is entered there.
    """
    from fedcl.data.own.loading import summarise_site

    assert isinstance(source, Files)
    return summarise_site(source, seed, site, earlier, told).model_dump(mode="json")


def adopt(summary: Json, told: Disclosures) -> None:
    """Enter a summary from the audit log in what the site has `told`."""
    from fedcl.data.own import withholding

    withholding.adopt(Summary.read(summary, "a summary in the audit log"), told)


def settle(agreement: Json | None, told: Disclosures) -> None:
    """Note that a site has taken up an agreement, after which its tasks keep their names."""
    if agreement is not None:
        told.settled = sorted({*told.settled, *(task["name"] for task in agreement["tasks"])})
        told.period = agreement["period"]


def common_part(agreement: Json) -> Json:
    """What every site may know of an agreement: no site's counts, digests, files or changes."""
    common = {k: v for k, v in agreement.items() if k not in ("rows", "digests", "changes")}
    if "set_aside" in common:
        common["set_aside"] = {c: dict.fromkeys(p, 0) for c, p in common["set_aside"].items()}
    return common | {"files": {}, "tasks": [task | {"digest": 0} for task in agreement["tasks"]]}


def with_described_rows(agreement: Json, site: str, told: Disclosures) -> Json:
    """The common part of an agreement, and the site's rows as they were when it described them."""
    terms = common_part(Agreement.read(agreement, "the server's agreement").record())
    if not told.tasks:
        return terms
    agreed = {task["name"] for task in terms["tasks"]}
    tasks = {task: rows for task, rows in told.tasks.items() if task in agreed}
    # A digest that covers a column which the run does not use could never be repeated.
    wider = set(map(column_key, told.features)) - set(map(column_key, terms["features"]))
    return terms | {
        "files": {f"{site}/{name} ({sha[:8]})": sha for sha, name in told.files.items()},
        "rows": {site: {task: rows.train for task, rows in tasks.items()}},
        "digests": {site: {task: 0 if wider else rows.digest for task, rows in tasks.items()}},
    }


def with_agreement(catalog: Catalog, agreement: Json) -> Catalog:
    """The catalog with the whole agreement in place of its common part, or the other way round."""
    weights = {name: sha for name, sha in catalog.record["files"].items() if name == encoder.KEY}
    files = agreement["files"] | weights
    return replace(catalog, record=with_agreed_files(catalog.record, files, agreement))


def check(summary: Json) -> None:
    """Refuses a site's summary if it is malformed."""
    Summary.read(summary, "its summary of its data")


def agree(source: Source, summaries: Mapping[str, Json], earlier: Json | None = None) -> Json:
    """What `build_streams` takes as `agreed`, under the default rules. It reads no file."""
    agreement, waiting = agree_under(PeriodRules(), source, summaries, earlier)
    if agreement is None:
        raise InputError(f"no period can open. {waiting[0]}", "data.period")
    return agreement


def agree_under(
    rules: PeriodRules,
    source: Source,
    summaries: Mapping[str, Json],
    earlier: Json | None,
    *,
    retired: Collection[str] = (),
    set_aside: Mapping[str, Mapping[str, int]] | None = None,
    now: date | None = None,
) -> tuple[Json | None, tuple[str, ...]]:
    """The agreement, and sentences that say what waits.

    The agreement is `earlier` itself if it has gained nothing, and None if it has no task yet.
    """
    from fedcl.data.own import agreement, declared, loading

    assert isinstance(source, Files)
    read = {site: Summary.read(sent, f"the summary of {site}") for site, sent in summaries.items()}
    for site, summary in read.items():
        if list(summary.parts) != [site]:
            raise InputError(f"the summary of {site} speaks of other clients", "data")
    before = loading.read_agreement(earlier)
    if source.public:
        outcome = declared.agree(source, read, before, rules, now)
    else:
        outcome = agreement.agree(source, read, before, rules, retired=retired, set_aside=set_aside)
    if outcome.agreement is None or outcome.agreement == before:
        return earlier, outcome.waiting
    return outcome.agreement.record(), outcome.waiting
