"""The figures of `summary.json`, computed from the tables alone so that the two always agree."""

from collections import Counter, defaultdict
from collections.abc import Collection
from typing import Any, Literal

from fedcl.results.folder import RunFolder, strict_json
from fedcl.results.history import METRICS, History
from fedcl.results.metrics import mean
from fedcl.results.tables import read_rows

_BYTES = ("up_bytes", "down_bytes", "peer_bytes", "wasted_bytes")


def summarise(folder: RunFolder, score: Literal["accuracy", "nll"], model: str) -> dict[str, Any]:
    """The summary of the rows written so far, with `model` behind the headline figures."""
    rounds, clock, totals = 0, 0.0, dict.fromkeys(_BYTES, 0)
    for number, time, *sizes in read_rows(folder.path, "rounds", "round", "simulated_s", *_BYTES):
        rounds, clock = number, time
        for name, size in zip(_BYTES, sizes, strict=True):
            totals[name] += size or 0

    split, histories = _histories(folder)
    clients = histories.pop(model, {}).values()
    scores = [[value for _, value in client.last_scores()] for client in clients]
    scored = [mean(values) is not None for values in scores if values]
    summary: dict[str, Any] = strict_json(
        {
            "rounds": rounds,
            "score": score,
            "metrics": _metrics(clients, score),
            "scored": {
                "model": model,
                "split": split,
                "clients": scored.count(True),
                "clients_without_rows": scored.count(False),
            },
            "tasks": _task_scores(clients),
            "other_models": {name: _metrics(h.values(), score) for name, h in histories.items()},
            "communication": {**totals, "parts": _parts(folder)},
            "time": {"simulated_s": clock},
        }
    )
    return summary


def _histories(folder: RunFolder) -> tuple[str | None, dict[str, dict[str, History]]]:
    """The split that was scored, and each model's history on each client."""
    histories: dict[str, dict[str, History]] = defaultdict(lambda: defaultdict(History))
    split = None
    columns = (
        "model",
        "client",
        "split",
        "round",
        "stage",
        "boundary",
        "position",
        "task",
        "score",
    )
    for model, client, row_split, *row in read_rows(folder.path, "evaluations", *columns):
        split = split or row_split
        if row_split == split:
            histories[model][client].add(*row)
    return split, histories


def _metrics(clients: Collection[History], score: str) -> dict[str, float | None]:
    measured = [client.measure(lower_is_better=score == "nll") for client in clients]
    return {name: mean(values[name] for values in measured) for name in METRICS}


def _task_scores(clients: Collection[History]) -> dict[str, float | None]:
    scores = defaultdict(list)
    for client in clients:
        for task, value in client.last_scores():
            scores[task].append(value)
    # Numbered tasks are listed by number, even when the first client met them in another order.
    names = sorted(scores, key=int) if all(map(str.isdecimal, scores)) else scores
    return {name: mean(scores[name]) for name in names}


def _parts(folder: RunFolder) -> dict[str, Counter[str]]:
    parts: dict[str, Counter[str]] = defaultdict(Counter)
    for direction, part, size in read_rows(folder.path, "messages", "direction", "part", "bytes"):
        parts[direction][part] += size or 0
    return parts
