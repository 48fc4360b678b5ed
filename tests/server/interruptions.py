"""Runs with state in every place that has any, and what it means for two of them to agree."""

import csv
from pathlib import Path

import torch
from safetensors.torch import load_file

import fedcl

STATEFUL = {
    "data": "digits",
    "tasks": {"kind": "permuted", "count": 2},
    "clients": {
        "count": 4,
        "dropout": 0.1,
        "compute": {"examples_per_s": [100, 170, 310, 60]},
        "state_memory": 25_000,  # too little for all, so some states are on the disk
    },
    "model": {"kind": "mlp", "hidden": [8]},
    "strategy": "fedcurv",
    "learner": "ewc",
    "compression": {"up": {"kind": "topk", "fraction": 0.3}, "down": "topk"},
    "training": {"optimizer": "adam", "lr": 0.01, "steps": 2, "optimizer_state": "run"},
    "schedule": {"rounds_per_task": 3},
    "checkpoint": {"every": 1},
}
SCHEDULES = {
    "sync": {"clients.sampling": {"kind": "power-of-choice", "per_round": 3}},
    "async": {"schedule.kind": "async", "schedule.buffer": 2},
}


def stateful(schedule="sync", **changes):
    dotted = {key.replace("__", "."): value for key, value in changes.items()}
    return fedcl.load_scenario(STATEFUL, overrides=SCHEDULES[schedule] | dotted)


def shipped(name, **changes):
    brief = {"training.dtype": "float64", "training.batch_size": 64, "schedule.rounds_per_task": 2}
    dotted = {key.replace("__", "."): value for key, value in changes.items()}
    return fedcl.load_scenario(name, overrides=brief | dotted)


class Crash(BaseException):
    """Ends a run where it stands, as a kill would."""


def crash():
    raise Crash


class Watch:
    """Remembers the notes, and calls `after[n]` when round n has ended and is not yet saved."""

    def __init__(self, after=None):
        self.after, self.notes, self.began_at = after or {}, [], None

    def begin(self, rounds, done):
        self.began_at = done

    def round(self, number, train_loss, score):
        self.after.get(number, lambda: None)()

    def note(self, text):
        self.notes.append(text)

    def said(self, words):
        return any(words in note for note in self.notes)


def contents(folder):
    files = (file for file in Path(folder).rglob("*") if file.is_file() and file.name != ".lock")
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


def models(folder):
    files = [*folder.glob("model.safetensors"), *folder.glob("clients/**/*.safetensors")]
    assert files
    return {file.relative_to(folder).as_posix(): load_file(file) for file in files}


def table(folder, name):
    with (folder / f"{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def assert_same_confusion(folder, reference):
    """The confusion and the baseline, which come from the clients' tallies."""
    got, expected = fedcl.load_run(folder), fedcl.load_run(reference)
    assert got.metrics["baseline"] == expected.metrics["baseline"]
    if expected.summary["score"] == "accuracy":
        assert table(folder, "confusion") == table(reference, "confusion")


def assert_same(folder, reference, tolerance=0.0):
    """The models, the ledger, the scores and the rounds, apart from the time that they took."""
    torch.testing.assert_close(models(folder), models(reference), rtol=0, atol=tolerance)
    got, expected = fedcl.load_run(folder), fedcl.load_run(reference)
    assert got.summary["status"] == "finished"
    assert got.summary["communication"] == expected.summary["communication"]
    assert table(folder, "messages") == table(reference, "messages")
    assert_same_confusion(folder, reference)
    for name in ("rounds", "evaluations"):
        for row, other in zip(table(folder, name), table(reference, name), strict=True):
            for key in (key for key in row.keys() - {"wall_s"} if row[key] != other[key]):
                assert abs(float(row[key]) - float(other[key])) <= tolerance, (key, row, other)
