"""Who may take part, and what the server learns of the data from those who do."""

import json
import math
from collections.abc import Collection, Iterator
from dataclasses import fields
from typing import Any

import numpy as np

from fedcl.core.errors import InputError
from fedcl.data import Catalog, Roster
from fedcl.data.orders import draw_orders
from fedcl.data.own import sites
from fedcl.runtimes.remote.protocol import JoinReply, JoinRequest, SiteCatalog
from fedcl.scenario import Scenario, fingerprint, portable

LARGEST_INPUT = 1 << 28
"""The most values in one example that a site can make the server build a model for."""


class Admission:
    arrival = "has joined"

    def __init__(self, scenario: Scenario, run: str, agreement: dict[str, Any] | None) -> None:
        self.scenario, self.greeting = scenario, JoinRequest(run=run, agreement=agreement)
        self.names: tuple[int | str, ...] = tuple(
            agreement["clients"]
            if agreement and hold_own_rows(scenario)
            else range(scenario.clients.count)
        )
        self.hellos: dict[int, SiteCatalog] = {}
        self._fingerprint = fingerprint(scenario)
        self._places = {str(name): client for client, name in enumerate(self.names)}
        self.catalog: Catalog | None = None
        """The data that every site must have, once that is settled."""
        self.roster: Roster | None = None

    def admit(self, hello: JoinReply) -> int:
        check_same_scenario(hello, self.scenario, self._fingerprint)
        if not isinstance(hello, SiteCatalog):
            raise ValueError("it did not answer the greeting")
        if hello.client not in self._places:
            raise ValueError(f"the scenario has no client '{hello.client}'")
        _check_form(hello)
        client = self._places[hello.client]
        if self.catalog is not None and hello.catalog != self.catalog:
            raise ValueError(f"its data is not the run's: {_unlike(hello.catalog, self.catalog)}")
        if self.roster is not None:
            row = self.roster.sizes[client, : len(hello.order)]
            moved = row.any() and tuple(row.tolist()) != hello.sizes
            if hello.order != self.roster.orders[client] or moved:
                raise ValueError("its tasks or its numbers of rows are not those that the run has")
            row[:] = hello.sizes  # news only if the run began without this site
        self.hellos[client] = hello
        return client

    def draw_roster(self, catalog: Catalog, present: Collection[int]) -> Roster:
        """A site that is missing has the order that the scenario gives it, and no rows so far."""
        tasks, clients = self.scenario.tasks, len(self.names)
        hellos = {client: self.hellos[client] for client in present}
        drawn = draw_orders(
            tasks.order, len(catalog.tasks), tasks.per_client, clients, self.scenario.seed
        )
        orders = tuple(hellos[c].order if c in hellos else drawn[c] for c in range(clients))
        sizes = np.zeros((clients, max(map(len, orders))), np.int64)
        for client, hello in hellos.items():
            sizes[client, : len(hello.sizes)] = hello.sizes
        return Roster(self.names, orders, sizes)


def hold_own_rows(scenario: Scenario) -> bool:
    return sites.hold_own_rows(scenario.data, scenario.clients.partition)


def check_same_scenario(told: JoinReply, scenario: Scenario, own_hash: str) -> None:
    if told.fingerprint != own_hash:
        found = differences(told.scenario, portable(scenario), "the server")
        raise ValueError(f"its scenario is not the server's: {found or 'the hashes differ'}")


def check_deployable(scenario: Scenario) -> None:
    if hold_own_rows(scenario) and "count" not in scenario.clients.model_fields_set:
        raise InputError(
            "the server has no file to count the clients in. Say how many sites there are.",
            "clients.count",
        )
    if hold_own_rows(scenario) and scenario.strategy.needs_server_rows:
        raise InputError(
            f"'{scenario.strategy.kind}' needs rows on the server, and here each site holds only "
            "its own file. Use 'fedavg'.",
            "strategy",
        )
    scenario.strategy.topology.check_deployable(scenario.strategy.kind)


def differences(own: dict[str, Any], other: dict[str, Any], whose: str) -> str:
    """The first keys in which two scenarios differ, in words. Empty if there are none."""
    found = list(_differences(own, other, ""))
    return "; ".join(
        f"{key[:80]} is {json.dumps(a)[:80]}, and {whose} has {json.dumps(b)[:80]}"
        for key, a, b in found[:3]
    )


def _differences(own: Any, other: Any, key: str) -> Iterator[tuple[str, Any, Any]]:
    if isinstance(own, dict) and isinstance(other, dict):
        alike = own.get("kind") == other.get("kind")
        for name in other | own if alike else ["kind"]:
            yield from _differences(own.get(name), other.get(name), f"{key}.{name}".lstrip("."))
    elif own != other:
        yield key, own, other


def _check_form(hello: SiteCatalog) -> None:
    catalog, order = hello.catalog, hello.order
    shape, record = catalog.input_shape, catalog.record
    checks = {
        "input shape": 0 < len(shape) < 9 and min(shape) > 0 and math.prod(shape) <= LARGEST_INPUT,
        "list of tasks": all(0 <= o < catalog.outputs for t in catalog.tasks for o in t.outputs),
        "record of files": isinstance(record.get("files"), dict) and "fingerprint" in record,
        "order of tasks": 0 < len(order) == len(hello.sizes) and max(order) < len(catalog.tasks),
    }
    for what, sound in checks.items():
        if not sound:
            raise ValueError(f"its handshake has an impossible {what}")


def _unlike(own: Catalog, agreed: Catalog) -> str:
    files, wanted = own.record["files"], agreed.record["files"]
    names = [name for name in wanted | files if files.get(name) != wanted.get(name)]
    if names:
        return f"these files differ: {', '.join(names)[:300]}"
    parts = [f.name for f in fields(Catalog) if getattr(own, f.name) != getattr(agreed, f.name)]
    return f"it differs in {', '.join(parts)}".replace("record", "labels, columns or scaling")
