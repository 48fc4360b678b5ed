"""A federation small enough for paper, and a record of what its clients were handed."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

from fedcl import load_scenario
from fedcl.client.worker import Worker
from fedcl.runner.simulation import describe
from fedcl.server.simulated_queue import SimulatedQueue

# A linear model on 8 x 8 digits: a message's 8 bytes, then 5 + name + 4 x rank + data per tensor.
MODEL = 8 + (5 + len("head.weight") + 8 + 4 * 640) + (5 + len("head.bias") + 4 + 4 * 10)


def scenario(**sections):
    """Three clients, three rounds, and 20 examples in each. Mappings merge one level deep."""
    usual = {
        "base": str(Path(__file__).parent),
        "data": {"kind": "digits"},
        "model": {"kind": "mlp", "hidden": []},
        "clients": {"count": 3},
        "training": {"steps": 2, "batch_size": 10},
        "schedule": {"kind": "sync", "rounds_per_task": 3},
        "checkpoint": {"every": "never"},
    }
    return usual | {
        key: usual.get(key, {}) | value if isinstance(value, dict) else value
        for key, value in sections.items()
    }


def taking(*seconds):
    """Clients whose 20 examples take these times."""
    return {"count": len(seconds), "compute": {"examples_per_s": [20 / s for s in seconds]}}


def holdings(**sections):
    """By client and position, what `fedcl describe` shows."""
    return [c["tasks"] for c in describe(load_scenario(scenario(**sections)))["clients"]]


def records(table):
    """A data frame's rows as dicts, with None for a gap. A list of them stays as it is."""
    if isinstance(table, list):
        return table
    return table.astype(object).where(table.notna(), None).to_dict("records")


def column(rows, name, **where):
    return [row[name] for row in records(rows) if where.items() <= row.items()]


def jobs(result, *names):
    """The named cells of each job's download, with clients as numbers."""
    downloads = [
        m for m in records(result.messages) if (m["direction"], m["part"]) == ("down", "weights")
    ]
    return [tuple(int(m[n]) if n == "client" else m[n] for n in names) for m in downloads]


def merged(result):
    """The clients of each round."""
    ended = jobs(result, "round", "client", "outcome")
    return [
        [c for r, c, o in ended if (r, o) == (row["round"], "merged")]
        for row in records(result.rounds)
    ]


@dataclass
class Record:
    in_flight: list = field(default_factory=list)
    batches: list = field(default_factory=list)
    """The clients of each call to the worker."""
    trained: dict = field(default_factory=dict)
    """By serial number: the state before, the reply and the state after."""
    times: list = field(default_factory=list)


@contextmanager
def recording():
    record = Record()
    train, send, wait = Worker.train, SimulatedQueue.send, SimulatedQueue.wait

    def training(worker, assignments):
        done = train(worker, assignments)
        record.batches.append([job.client for job, _ in assignments])
        for (job, before), (reply, after) in zip(assignments, done, strict=True):
            assert job.serial not in record.trained
            record.trained[job.serial] = before, reply, after
        return done

    def sending(queue, in_flight):
        record.in_flight += in_flight
        send(queue, in_flight)

    def waiting(queue, until):
        ended = wait(queue, until)
        record.times.append(queue.now)
        return ended

    with (
        patch.object(Worker, "train", training),
        patch.object(SimulatedQueue, "send", sending),
        patch.object(SimulatedQueue, "wait", waiting),
    ):
        yield record
