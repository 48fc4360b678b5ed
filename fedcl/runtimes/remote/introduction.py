"""What a site says of itself and of its data when it joins a run."""

import secrets
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from fedcl.client.messages import Reply
from fedcl.core.errors import InputError
from fedcl.data import Streams
from fedcl.data.own import sites
from fedcl.data.own.disclosures import Disclosures
from fedcl.runtimes.remote.admission import hold_own_rows
from fedcl.runtimes.remote.disclosed import read_disclosures, write_disclosures
from fedcl.runtimes.remote.protocol import DataSummary, SiteCatalog
from fedcl.runtimes.remote.state_folder import StateFolder
from fedcl.scenario import Scenario, fingerprint, portable
from fedcl.scenario.resolved import ResolvedScenario


class Introduction:
    """Makes a site's two answers to a `JoinRequest`.

    Making an answer writes nothing, so that it can be previewed. Call `remember` before it is sent.
    """

    def __init__(self, scenario: Scenario, name: str, states: StateFolder) -> None:
        self._scenario = scenario
        self._name = name
        self._states = states
        self._who: dict[str, Any] = {
            "client": name,
            "fingerprint": fingerprint(scenario),
            "scenario": portable(scenario),
            "process": secrets.token_hex(8),
        }
        # A private site discloses nothing of its rows, and a shipped data set is no secret.
        self._discloses = hold_own_rows(scenario) and not sites.declares(scenario.data)
        self._unsent: Disclosures | None = None

    def summary(self, agreement: dict[str, Any] | None) -> DataSummary:
        """Describe the site's own file, under the `agreement` of the run so far if it has one."""
        # A site with another scenario says who it is all the same, and is told what differs.
        if not hold_own_rows(self._scenario):
            return DataSummary(**self._who, summary={})
        told = self._told.model_copy(deep=True) if self._discloses else None
        summary = self._summarise(agreement, told)
        self._unsent = told
        return DataSummary(**self._who, summary=summary)

    def catalog(self, resolved: ResolvedScenario, client: int) -> SiteCatalog:
        """Describe the data as the site reads it for this run."""
        order = resolved.roster.orders[client]
        sizes = resolved.roster.sizes[client, : len(order)].tolist()
        catalog = resolved.catalog
        if resolved.privacy:
            sizes = [resolved.privacy.rows] * len(order)
        elif self._discloses:
            agreement = catalog.record["agreement"]
            catalog = sites.with_agreement(catalog, sites.common_part(agreement))
            self._unsent = self._told.model_copy(deep=True)
            sites.settle(agreement, self._unsent)
            sizes = _tell_sizes(resolved, client, self._unsent)
        return SiteCatalog(
            **self._who,
            catalog=catalog,
            order=order,
            sizes=tuple(sizes),
            states=tuple(self._states.serials()),
        )

    def remember(self) -> None:
        """Enter the answer that was made last in the site's record of what it has disclosed."""
        if self._unsent is not None and self._unsent != self._told:
            write_disclosures(self._states.path, self._unsent)
            self._told = self._unsent
        self._unsent = None

    def terms(self, agreement: dict[str, Any] | None) -> dict[str, Any] | None:
        """The server's `agreement`, with the site's own record of the rows that it described."""
        if agreement is None or not self._discloses:
            return agreement
        return sites.with_described_rows(agreement, self._name, self._told)

    def scorable(self, streams: Streams, client: int) -> Streams:
        """The streams without the held-out rows whose scores would give a changed row away."""
        if not self._discloses:
            return streams
        split = self._scenario.evaluation.split
        self._unsent = self._told.model_copy(deep=True)
        for task in set(streams.roster.orders[client]):
            rows = streams.shares(task, split)[client]
            name = f"scored/{streams.catalog.tasks[task].name}"
            kept = self._unsent.rows_to_score(name, streams.targets(rows))
            streams = streams.with_rows(client, task, split, rows[kept])
        self.remember()
        return streams

    def as_told(
        self, reply: Reply, resolved: ResolvedScenario, client: int, position: int
    ) -> Reply:
        """A training job's reply, with the numbers of rows that the site's catalog gave."""
        if not (self._discloses and reply.examples):
            return reply
        true = resolved.roster.sizes[client].tolist()
        told = _tell_sizes(resolved, client, self._told)
        # A learner draws on its task, on all tasks so far, or on every task.
        spans = (slice(position, position + 1), slice(position + 1), slice(None))
        span = next((span for span in spans if sum(true[span]) >= reply.examples), spans[-1])
        rows = round(reply.examples * sum(told[span]) / sum(true[span])) or reply.examples
        if rows == reply.examples:
            return reply
        return replace(reply, examples=rows, trained=self._scenario.training.examples(rows))

    def file_digests(self) -> list[str]:
        """The digests of the site's own files. They stay at the site."""
        with suppress(InputError):  # Rows that the run does not use yet may be faulty.
            return sorted(self._summarise(self._states.agreement, None)["files"].values())
        return []

    @cached_property
    def _told(self) -> Disclosures:
        told = read_disclosures(self._states.path)
        told.unrecorded |= bool(self._states.serials()) and not told.figures
        return told

    def _summarise(
        self, agreement: dict[str, Any] | None, told: Disclosures | None
    ) -> dict[str, Any]:
        scenario = self._scenario
        return sites.summarise(scenario.data, scenario.seed, self._name, agreement, told)


def _tell_sizes(resolved: ResolvedScenario, client: int, told: Disclosures) -> list[int]:
    order = resolved.roster.orders[client]
    sizes = resolved.roster.sizes[client].tolist()
    names = (str(resolved.catalog.tasks[task].name) for task in order)
    return [told.tell_size(name, size) for name, size in zip(names, sizes, strict=False)]
