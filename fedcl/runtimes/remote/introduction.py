"""What a site says of itself and of its data when it joins a run."""

import secrets
from contextlib import suppress
from typing import Any

from fedcl.core.errors import InputError
from fedcl.data.own import sites
from fedcl.runtimes.remote.admission import hold_own_rows
from fedcl.runtimes.remote.protocol import DataSummary, SiteCatalog
from fedcl.runtimes.remote.state_folder import StateFolder
from fedcl.scenario import Scenario, fingerprint, portable
from fedcl.scenario.resolved import ResolvedScenario


class Introduction:
    """Makes a site's two answers to a `JoinRequest`."""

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

    def summary(self, agreement: dict[str, Any] | None) -> DataSummary:
        """Describe the site's own file, under the `agreement` of the run so far if it has one."""
        # A site with another scenario says who it is all the same, and is told what differs.
        if not hold_own_rows(self._scenario):
            return DataSummary(**self._who, summary={})
        return DataSummary(**self._who, summary=self._summarise(agreement))

    def catalog(self, resolved: ResolvedScenario, client: int) -> SiteCatalog:
        """Describe the data as the site reads it for this run."""
        order = resolved.roster.orders[client]
        sizes = tuple(resolved.roster.sizes[client, : len(order)].tolist())
        if resolved.privacy:
            sizes = (resolved.privacy.rows,) * len(order)
        return SiteCatalog(
            **self._who,
            catalog=resolved.catalog,
            order=order,
            sizes=sizes,
            states=tuple(self._states.serials()),
        )

    def file_digests(self) -> list[str]:
        """The digests of the site's own files. They stay at the site."""
        with suppress(InputError):  # Rows that the run does not use yet may be faulty.
            return sorted(self._summarise(self._states.agreement)["files"].values())
        return []

    def _summarise(self, agreement: dict[str, Any] | None) -> dict[str, Any]:
        return sites.summarise(self._scenario.data, self._scenario.seed, self._name, agreement)
