"""Private sites with tables of their own, and a stand-in for a server that may say anything."""

import json
import os
import signal
import sys
from itertools import count

import numpy as np
import pandas as pd
import torch
from flwr.app import Message

import fedcl
from fedcl.client.messages import Job
from fedcl.data.own.declared import blank_summary
from fedcl.network.records import ensure_identity
from fedcl.sites import protocol
from fedcl.sites.client.site import open_site
from fedcl.sites.periods import agree
from fedcl.sites.protocol import Packet, pack_weights
from tests.sites.processes import script

YEARS = (2024, 2025, 2026)
ROWS, BATCH, ROUNDS, EPSILON = 60, 20, 2, 1.5
FILE_EVENTS = {"open", "os.link", "os.mkdir", "os.remove", "os.rename", "os.truncate"}


def clinic(folder, name, **sections):
    """Writes a site's table, and returns its scenario as plain values."""
    draw = np.random.default_rng(list(name.encode()))
    pulse = draw.uniform(40, 160, ROWS * len(YEARS)).round(1)
    table = {"pulse": pulse, "year": np.repeat(YEARS, ROWS), "site": name}
    table["label"] = np.where(pulse > 100, "fast", "calm")
    pd.DataFrame(table).to_csv(folder / f"{name}.csv", index=False)
    public = {"rows": ROWS, "labels": ["calm", "fast"], "tasks": list(YEARS)}
    data = {"kind": "files", "path": str(folder / f"{name}.csv"), "client": "site", "task": "year"}
    return {
        "data": data | {"public": public | {"ranges": {"pulse": [40, 160]}}},
        "clients": {"count": 3},
        "model": "linear",
        "training": {"batch_size": BATCH},
        "schedule": {"rounds_per_task": ROUNDS},
        "privacy": {"unit": "example", "epsilon": EPSILON},
    } | sections


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def as_message(packet):
    ensure_identity()
    return Message(packet.records(), 1, packet.message_type)


def greeting(scenario, roster):
    summaries = {name: blank_summary(name).model_dump(mode="json") for name in roster}
    agreement = agree(scenario, summaries, None).agreement
    return Packet(protocol.JoinRequest(run="run", agreement=agreement))


def training(serial, round, position, weights, start=None, keep=()):
    job = Job(serial, 0, round, 0, position, False, {})
    return Packet(protocol.TrainRequest(start=start, keep=keep, job=job), pack_weights(weights))


class LoneSite:
    """The real site `north`, which is sent one message at a time."""

    def __init__(self, folder, **sections):
        self.scenario = fedcl.load_scenario(clinic(folder, "north", **sections))
        self.state = folder / "state"
        self.notes = []
        self.serial = 0
        self.restart()

    def restart(self):
        cpu = torch.device("cpu")
        self.site = open_site(self.scenario, "north", self.state, cpu, self.notes.append)

    def ask(self, packet):
        with self.site.folder.claim():
            return Packet.read(self.site.answer(as_message(packet)))

    def greet(self, roster=("north", "south", "west")):
        return self.ask(greeting(self.scenario, roster))

    def train(self, round, position=0, start=None, bias=0.0):
        """Returns the bytes of the upload, which are empty if there is none."""
        self.serial += 1
        weights = {"head.weight": torch.zeros(2, 1), "head.bias": torch.full((2,), bias)}
        keep = tuple(self.site.folder.serials())
        reply = self.ask(training(self.serial, round, position, weights, start, keep))
        assert self.site.fault is None, self.site.fault
        return b"".join(array.data for part in reply.parts.values() for array in part.values())


def doomed(folder, operations, *command):
    """Runs a command, and is killed at its nth operation on a file in `folder` once it trains."""
    seen = count(1)

    def audit(event, arguments):
        is_ours = event in FILE_EVENTS and str(folder) in str(arguments[0])
        if is_ours and ledger_exists(folder) and next(seen) == operations:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(audit)
    script(*command)


def ledger_exists(folder):
    return (folder / "privacy.jsonl").exists()
