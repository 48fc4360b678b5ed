"""`fedcl serve` and `fedcl join` as the soak starts them: with a clock to set, and faults to order.

Both run in the soak's folder, and take their orders from files there.
"""

import json
import os
import signal
import time
from dataclasses import replace
from datetime import date
from pathlib import Path

import numpy as np

from benchmarks.soak_data import DIGITS
from fedcl.data import Split
from fedcl.data.own import calendar
from fedcl.sites.client.site import Site
from fedcl.sites.protocol import Packet, TrainRequest, pack_weights
from fedcl.sites.server import periods
from tests.sites.processes import script

TODAY = "today.txt"


def server(*command: str) -> None:
    """The server, for which it is the day that `TODAY` says."""
    calendar.today = lambda: date.fromisoformat(Path(TODAY).read_text())
    periods.RECONSIDER_S = 1.0
    script(*command)


def site(*command: str) -> None:
    """A site that notes the rows of each job, and obeys one order to misbehave at a time."""
    honest = Site._answer

    def answer(site: Site, asked: Packet) -> Packet:
        packet = honest(site, asked)
        if not isinstance(asked.header, TrainRequest):
            return packet
        job = asked.header.job
        rows = {split: _keys(site, job.position, split) for split in ("train", "test")}
        with Path(f"jobs-{site.name}.jsonl").open("a") as file:
            print(json.dumps({"round": job.round, "position": job.position} | rows), file=file)
        order = Path(f"order-{site.name}")
        return _obey(order, site, packet) if order.exists() and job.closes else packet

    Site._answer = answer
    script(*command)


def _obey(order: Path, site: Site, packet: Packet) -> Packet:
    what = order.read_text()
    if what == "pause":
        paused = order.rename(f"paused-{site.name}")
        while paused.exists():
            time.sleep(0.05)
        return packet
    order.unlink()
    if what == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    weights = packet.weights(site.data.device)
    return replace(packet, parts=pack_weights({name: -1e6 * t for name, t in weights.items()}))


def _keys(site: Site, position: int, split: Split) -> list[list[float]]:
    """The pressure and glucose of a task's rows, worked back from the inputs that a model gets."""
    streams = site.executor.context.streams
    rows = streams.rows(site.client, position, split)
    if not len(rows):
        return []
    inputs = streams.fetch(rows, np.full(len(rows), position))[0].numpy()
    record = streams.catalog.record
    values = inputs * record["scaling"]["std"] + record["scaling"]["mean"]
    places = [record["columns"].index(name) for name in ("pressure", "glucose")]
    return values[:, places].round(DIGITS).tolist()
