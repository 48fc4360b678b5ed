"""Hospitals and a server that follow their files, as threads of one process."""

import csv
import json
import threading
from concurrent.futures import Future

import torch
from safetensors.torch import load_file

import fedcl
from fedcl.results.events import read_events
from fedcl.runtimes import grpc
from fedcl.sites.client.site import open_site
from fedcl.sites.server import periods, rendezvous, router
from fedcl.sites.transport import authority, dial
from fedcl.sites.transport.credentials import Credentials
from tests.server.interruptions import Crash
from tests.sites.hospitals import COLUMNS, visits
from tests.sites.rig import LONG_S, start, until

NAMES = ("east", "north", "south")


def swapped(rows):
    return [[*row[:-1], {"ill": "well", "well": "ill"}[row[-1]]] for row in rows]


class Months:
    """Each hospital has a folder, with a file for each month."""

    def __init__(self, federation, monkeypatch):
        self.federation = federation
        self.folder = federation.folder
        self.out = federation.out
        self.settings = {}
        self.notes = {}
        self.sites = {}
        self.server: Future | None = None
        self._stop = threading.Event()
        monkeypatch.setattr(periods, "LOOK_S", 0.02)
        monkeypatch.setattr(dial, "NEWS_S", 0.02)
        monkeypatch.setattr(rendezvous, "NEWCOMER_S", 0)
        poll = router.NodeRouter.poll

        def poll_or_die(node_router):
            if self._stop.is_set():
                raise Crash
            poll(node_router)

        monkeypatch.setattr(router.NodeRouter, "poll", poll_or_die)

    def scenario(self, name="nowhere", **settings):
        data = {"kind": "files", "label": "outcome", "client": "site", "task": "month"}
        values = {
            "data": data | {"path": str(self.folder / name), "ignore": ["patient"]},
            "clients": {"count": len(NAMES)},
            "model": "linear",
            "training": {"lr": 0.3, "batch_size": 64, "dtype": "float64"},
            "schedule": {"rounds_per_task": 2},
        }
        return fedcl.load_scenario(values, overrides=self.settings | settings)

    def export(self, month, *names, edit=list):
        for name in names or NAMES:
            (self.folder / name).mkdir(exist_ok=True)
            with self.file(name, month).open("w", newline="") as file:
                csv.writer(file).writerows([COLUMNS, *edit(visits(name, month))])

    def file(self, name, month):
        return self.folder / name / f"{month}.csv"

    def serve(self, gather_s=LONG_S, scenario=None, **options) -> Future:
        self._stop.clear()
        options = {"follow": True, "gather_s": gather_s} | options
        self.server = self.federation.serve(scenario or self.scenario(), **options)
        return self.server

    def kill_server(self):
        self._stop.set()
        if self.server:
            self.server.exception(LONG_S)

    def join(self, name, follow=True, **settings) -> Future:
        federation = self.federation
        authority.update(federation.certs, [name])
        notes = self.notes.setdefault(name, [])
        state = self.folder / f"site-{name}"
        scenario = self.scenario(name, **settings)
        site = self.sites[name] = open_site(
            scenario, name, state, torch.device("cpu"), notes.append
        )
        credentials = Credentials.of_client(federation.certs, name)
        if not follow:
            return start(lambda: grpc.join(site, credentials, federation.address, notes.append))
        return start(lambda: grpc.follow(site, credentials, federation.address, settle_s=0.05))

    def begin(self, **options):
        """Start everyone, and wait until the first month is trained."""
        self.export(1)
        self.serve(**options)
        joined = [self.join(name) for name in NAMES]
        self.until_trained("2026-01")
        return joined

    def until(self, condition):
        until(lambda: condition() or (self.server.done() and self.server.result()))

    def until_trained(self, period):
        self.until(lambda: period in self.periods and self.state == "waiting for rows")

    def until_said(self, name, words):
        self.until(lambda: any(words in note for note in self.notes[name]))

    @property
    def state(self):
        return self._read("status.json").get("state")

    @property
    def periods(self):
        """Those of the run, once it has finished them."""
        if self._read("summary.json").get("status") != "finished":
            return []
        agreement = self._read("data.json").get("agreement", {})  # A rollback may be replacing it.
        return [task["name"] for task in agreement.get("tasks", ())]

    def events(self, event):
        return [row for row in read_events(self.out) if row["event"] == event]

    def simulate(self):
        """The folder of a simulation on all hospitals' files together."""
        rows = [
            [name, *row]
            for name in NAMES
            for file in sorted((self.folder / name).iterdir(), key=lambda file: int(file.stem))
            for row in list(csv.reader(file.read_text().splitlines()))[1:]
        ]
        with (self.folder / "pooled.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["site", *COLUMNS], *rows])
        return fedcl.run(self.scenario("pooled.csv"), self.folder / "local", device="cpu").path

    def assert_same_weights(self, other):
        """The server's global model is that in another folder."""
        models = [load_file(folder / "model.safetensors") for folder in (self.out, other)]
        torch.testing.assert_close(*models, rtol=0, atol=1e-8)

    def close(self):
        for site in self.sites.values():
            site.fault = Crash()
        self.kill_server()

    def _read(self, name):
        try:
            return json.loads((self.out / name).read_text())
        except FileNotFoundError:
            return {}
