"""Who may take part, and what the server learns of the data from those who do."""

import math
from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from fedcl.data import Catalog, Indices, Roster
from fedcl.data.orders import draw_orders
from fedcl.data.own import sites
from fedcl.sites.deployable import hold_own_rows
from fedcl.sites.protocol import JoinReply, JoinRequest, Packet, SiteCatalog
from fedcl.sites.server.requirements import Requirements

LARGEST_INPUT = 1 << 28
"""The most values in one example that a site can make the server build a model for."""


class Admission:
    """The `JoinPolicy` of a run: it admits sites that have the run's scenario and data.

    `barred` gives, by name, why a site has no part in the periods that are being added.
    """

    arrival = "has joined"

    def __init__(
        self,
        requirements: Requirements,
        greeting: JoinRequest,
        agreement: dict[str, Any] | None,
        barred: Mapping[str, str],
    ) -> None:
        scenario = requirements.scenario
        self.scenario = scenario
        self._agreement = agreement if hold_own_rows(scenario) else None
        """It holds every site's counts, so sites are sent only its common part."""
        common = sites.common_part(self._agreement) if self._agreement else agreement
        self.greeting = Packet(greeting.model_copy(update={"agreement": common}))
        self.names: tuple[int | str, ...] = tuple(
            agreement["clients"]
            if agreement and hold_own_rows(scenario)
            else range(scenario.clients.count)
        )
        self.replies: dict[int, SiteCatalog] = {}
        self._requirements = requirements
        self._barred = barred
        self._places = {str(name): client for client, name in enumerate(self.names)}
        self._rows = (
            agreement.get("rows") or None if agreement and hold_own_rows(scenario) else None
        )
        self.catalog: Catalog | None = None
        """The data that every site must have, once that is settled."""
        self.roster: Roster | None = None

    @property
    def sizes(self) -> Indices:
        """The training rows by client and position, once the run has its roster."""
        assert self.roster is not None
        return self.roster.sizes

    def most_rows(self, client: int) -> float:
        """The rows that a client has joined with."""
        return int(self.sizes[client].sum())

    def check(self, reply: JoinReply) -> None:
        """Raise ValueError unless the site has the run's scenario and code."""
        self._requirements.check(reply)

    def admit(self, reply: JoinReply) -> int:
        """The number of the client that replied. Raises ValueError with a reason to turn it
        away."""
        if not isinstance(reply, SiteCatalog):
            raise ValueError("it did not send its catalog")
        if reply.client in self._barred:
            raise ValueError(f"its rows do not fit the others': {self._barred[reply.client]}")
        if reply.client not in self._places:
            raise ValueError(f"the scenario has no client '{reply.client}'")
        _check_form(reply)
        if self._agreement is not None:
            catalog = sites.with_agreement(reply.catalog, self._agreement)
            reply = reply.model_copy(update={"catalog": catalog})
        client = self._places[reply.client]
        if self.catalog is not None and reply.catalog != self.catalog:
            raise ValueError(
                f"its data is not the run's: {_catalog_difference(reply.catalog, self.catalog)}"
            )
        if self._rows and reply.client in self._rows:
            _check_rows(reply, self._rows[reply.client])
        if self.roster is not None:
            row = self.roster.sizes[client, : len(reply.order)]
            moved = self._rows is None and row.any() and tuple(row.tolist()) != reply.sizes
            if reply.order != self.roster.orders[client] or moved:
                raise ValueError("its tasks or its numbers of rows are not those that the run has")
            if tuple(row.tolist()) != reply.sizes:  # The run began without this site.
                sizes = self.roster.sizes.copy()
                sizes[client, : len(reply.sizes)] = reply.sizes
                self.roster = replace(self.roster, sizes=sizes)
        self.replies[client] = reply
        return client

    def draw_roster(
        self, catalog: Catalog, present: Collection[int], before: Roster | None
    ) -> Roster:
        """Build the run's roster. A missing site gets the scenario's task order, and no rows yet.

        If it has its own file, it keeps the rows that it had `before` an extension.
        """
        tasks = self.scenario.tasks
        clients = len(self.names)
        replies = {client: self.replies[client] for client in present}
        drawn = draw_orders(
            tasks.order, len(catalog.tasks), tasks.per_client, clients, self.scenario.seed
        )
        orders = tuple(replies[c].order if c in replies else drawn[c] for c in range(clients))
        sizes = np.zeros((clients, max(map(len, orders))), np.int64)
        if before is not None and self._rows is not None:
            had = before.sizes[:clients, : sizes.shape[1]]
            sizes[: len(had), : had.shape[1]] = had
        for client, reply in replies.items():
            sizes[client, : len(reply.sizes)] = reply.sizes
        return Roster(self.names, orders, sizes)


def _check_form(reply: SiteCatalog) -> None:
    catalog = reply.catalog
    order = reply.order
    shape = catalog.input_shape
    record = catalog.record
    checks = {
        "input shape": 0 < len(shape) < 9 and min(shape) > 0 and math.prod(shape) <= LARGEST_INPUT,
        "list of tasks": all(0 <= o < catalog.outputs for t in catalog.tasks for o in t.outputs),
        "record of files": isinstance(record.get("files"), dict) and "fingerprint" in record,
        "order of tasks": 0 < len(order) == len(reply.sizes) and max(order) < len(catalog.tasks),
    }
    for what, sound in checks.items():
        if not sound:
            raise ValueError(f"its handshake has an impossible {what}")


def _check_rows(reply: SiteCatalog, summarised: dict[str, int]) -> None:
    """A site's rows are its weight in every average, so they must be those of its summary."""
    # Without a task column the summary has one task, and the scenario cuts it into several.
    # A task that it lacks has no bound: the site's summary of it may have come too late.
    for task, size in zip(reply.order, reply.sizes, strict=True):
        name = str(reply.catalog.tasks[task].name)
        # A task also trains the late rows of earlier periods.
        most = sum(summarised.values()) if name in summarised or "" in summarised else size
        if size > most:
            raise ValueError(
                f"it claims {size:,} rows of task {name}, and its summary had {most:,}"
            )


def _catalog_difference(found: Catalog, agreed: Catalog) -> str:
    files = found.record["files"]
    wanted = agreed.record["files"]
    names = [name for name in wanted | files if files.get(name) != wanted.get(name)]
    if names:
        return f"these files differ: {', '.join(names)[:300]}"
    parts = [f.name for f in fields(Catalog) if getattr(found, f.name) != getattr(agreed, f.name)]
    return f"it differs in {', '.join(parts)}".replace("record", "labels, columns or scaling")
