"""A site's rows: how it describes them, and how it reads them once the run's terms are settled."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from flwr.app import ArrayRecord

from fedcl.core.errors import InputError, suggest
from fedcl.data import Catalog, Streams, placements
from fedcl.data.encoder import encoding_on
from fedcl.data.own import sites
from fedcl.data.own.disclosures import Disclosures
from fedcl.executor import prepare
from fedcl.scenario import Scenario, portable
from fedcl.scenario.resolved import ResolvedScenario
from fedcl.sites.client.door import quotable
from fedcl.sites.deployable import check_deployable, hold_own_rows

Agreement = dict[str, Any]


@dataclass(frozen=True)
class Prepared:
    """A run as one site sees it."""

    resolved: ResolvedScenario
    streams: Streams
    client: int


@dataclass(frozen=True)
class Description:
    """What a site tells its server of the run that it has prepared."""

    catalog: Catalog
    model: dict[str, Any] | None = None
    """The roles of the model's tensors, for a server that cannot build the model."""
    tensors: Mapping[str, ArrayRecord] = field(default_factory=dict)


class SiteData(Protocol):
    """The rows of a scenario file (`ScenarioData`), or a Flower app's data sets."""

    name: str
    scenario: Scenario
    device: torch.device
    needs_agreement: bool
    """Whether the rows can be read only once the server has settled the tasks and labels."""
    discloses: bool
    """Whether its counts tell of the site's own rows, so that it must remember what it has said."""
    places_rows: bool = False
    """Whether its rows may change between tasks, so that it must remember where each one went."""

    def settings(self) -> dict[str, Any]:
        """What must be the same at every site."""

    def summary(self, agreement: Agreement | None, told: Disclosures | None) -> dict[str, Any]:
        """What the server needs in order to settle the terms. It is entered in `told`."""

    def prepare(self, agreement: Agreement | None, told: Disclosures | None) -> Prepared:
        """Read the rows under these terms, and resolve the run."""

    def describe(self, resolved: ResolvedScenario, told: Disclosures | None) -> Description:
        """The run's tasks and model as the site has them. It is entered in `told`."""

    def digests(self, agreement: Agreement | None, resolved: ResolvedScenario | None) -> list[str]:
        """The digests of the site's files. They stay at the site."""


class ScenarioData(SiteData):
    """The data that a scenario names: the site's own file, or its part of a shipped data set."""

    def __init__(self, scenario: Scenario, name: str, device: torch.device) -> None:
        check_deployable(scenario)
        self.name = name
        self.scenario = scenario
        self.device = device
        self.needs_agreement = hold_own_rows(scenario)
        # A private site discloses nothing of its rows, and a shipped data set is no secret.
        self.discloses = self.needs_agreement and not sites.declares(scenario.data)
        self.places_rows = self.needs_agreement

    def settings(self) -> dict[str, Any]:
        return portable(self.scenario)

    def summary(self, agreement: Agreement | None, told: Disclosures | None) -> dict[str, Any]:
        # A site with another scenario says who it is all the same, and is told what differs.
        if not self.needs_agreement:
            return {}
        scenario = self.scenario
        with encoding_on(self.device):
            return sites.summarise(scenario.data, scenario.seed, self.name, agreement, told)

    def prepare(self, agreement: Agreement | None, told: Disclosures | None) -> Prepared:
        if agreement is not None and told is not None:
            if self.discloses:
                agreement = sites.with_described_rows(agreement, self.name, told)
            memory = {self.name: told.placements} if told.placements else None
            agreement = placements.beside(agreement, memory)
        site = self.name if self.needs_agreement else None
        resolved, streams = prepare(self.scenario, self.device, agreement, site, real=True)
        names = [str(name) for name in resolved.roster.names]
        if self.name not in names:
            hint = suggest(self.name, names[:50])
            raise quotable(InputError(f"the scenario has no client '{self.name}'. {hint}"))
        if told is not None and streams.placements is not None:
            told.placements = streams.placements.get(self.name, told.placements)
        return Prepared(resolved, streams, names.index(self.name))

    def describe(self, resolved: ResolvedScenario, told: Disclosures | None) -> Description:
        catalog = resolved.catalog
        if told is None or not self.discloses:
            return Description(catalog)
        agreement = catalog.record["agreement"]
        sites.settle(agreement, told)
        return Description(sites.with_agreement(catalog, sites.common_part(agreement)))

    def digests(self, agreement: Agreement | None, resolved: ResolvedScenario | None) -> list[str]:
        if resolved is not None and not self.needs_agreement:
            return sorted(resolved.catalog.record["files"].values())
        with suppress(InputError):  # Rows that the run does not use yet may be faulty.
            return sorted(self.summary(agreement, None)["files"].values())
        return []
