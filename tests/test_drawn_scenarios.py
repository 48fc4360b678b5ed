"""A scenario drawn from all features is refused up front, or runs to its end, and then its saved
models repeat the recorded scores on the user's own test file.

`FEDCL_DRAWS=500 pytest -m slow tests/test_drawn_scenarios.py` tries more. A failure names its seed.
"""

import os
import random
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch

import fedcl
from fedcl.report import reporting
from tests.strategies.test_contract import CASES
from tests.test_combinations import CODECS, IN_TURN, LEARNERS, STRATEGIES, TIMED, TRAININGS

QUICK = 12
DRAWS = int(os.environ.get("FEDCL_DRAWS", "36"))
SITES = ("east", "north", "west")
LABELS = {"m0": "pqr", "m1": "pq", "m2": "rs"}
"""Months differ in how many labels they have, and share some."""
COLUMNS = {
    "labels": {"label": "label", "ignore": ["price", "cost", "hour"]},
    "target": {"target": "price", "ignore": ["label", "cost", "hour"]},
    "targets": {"target": ["price", "cost"], "ignore": ["label", "hour"]},
    "forecast": {"target": "price", "ignore": ["label"], "time": "hour", "window": 3, "horizon": 2},
    "windows": {"label": "label", "ignore": ["price", "cost"], "time": "hour", "window": 3},
    "images": {},
}
MLP = {"kind": "mlp", "hidden": [6]}
MODELS = [MLP, MLP, MLP | {"dropout": 0.2}, MLP | {"batch_norm": True}, {"kind": "linear"}]
FEATURES = {
    "secure": {"secure_aggregation": True},
    "example privacy": {"privacy": {"unit": "example", "epsilon": 8}},
    "client privacy": {"privacy": {"unit": "client", "epsilon": 50}},
    "recurring": {"tasks.order": [0, 1, 0, 2, 1]},
    "own orders": {"tasks.order": [[0, 1, 0], [1, 2], [2, 0, 1]]},
    "all metrics": {"evaluation.metrics": "all"},
    "all models": {"evaluation.also": ["local", "latest"]},
}


def rows(seed, each):
    draw = np.random.default_rng(seed)
    cells = [
        (site, month, labels[n % len(labels)])
        for site in SITES
        for month, labels in LABELS.items()
        for n in range(each)
    ]
    table = pd.DataFrame(cells, columns=["site", "month", "label"])
    level = table.label.map("pqrs".index).to_numpy()
    table["hour"] = 1000 * seed + np.arange(len(table)) % (3 * each)
    table["a"] = 50 + 5 * level + draw.normal(0, 4, len(table))
    table["b"] = draw.normal(size=len(table))
    table["price"] = 2 * table.a + draw.normal(0, 9, len(table))
    table["cost"] = table.b + draw.normal(size=len(table))
    pixels = draw.integers(0, 150, (len(table), 1, 4, 4)) + 30 * level[:, None, None, None]
    return table.round(3), pixels.astype(np.uint8)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name, (table, pixels) in {"train": rows(0, 24), "test": rows(1, 12)}.items():
        table.to_csv(folder / f"{name}.csv", index=False)
        columns = {key: table[key].to_numpy(str) for key in ("site", "month")}
        np.savez(folder / f"{name}.npz", x=pixels, y=table.label.to_numpy(str), **columns)
    return folder


def drawn(seed, folder):
    """A scenario, its overrides, and the names of its kind of data and its features."""
    draw = random.Random(seed)
    kind = list(COLUMNS)[seed % len(COLUMNS)]
    suffix = "npz" if kind == "images" else "csv"
    data = {"kind": "files", "path": f"train.{suffix}", "test_path": f"test.{suffix}"}
    settings = ["task", "domain"] if "target" in COLUMNS[kind] else ["task", "domain", "class"]
    scenario = {
        "base": str(folder),
        "data": data | {"client": "site", "task": "month"} | COLUMNS[kind],
        "tasks": {"kind": "column", "setting": draw.choice(settings)},
        "model": draw.choice(MODELS),
        "training": {"batch_size": 12, "lr": 0.03, "dtype": "float64"},
        "schedule": {"rounds_per_task": 1},
        "evaluation": {"every": "end"},
    }
    features = [name for name in FEATURES if draw.random() < 0.22]
    # Privacy and secure sums refuse most choices, so they mostly get plain ones.
    guarded = any(name == "secure" or "privacy" in name for name in features)
    plain = guarded and draw.random() < 0.8
    strategy = CASES[draw.choice(["fedavg", "fedprox"] + ["local"] * (not plain))]
    learner = CASES[draw.choice(["fedavg", "lwf", "si"])]
    keys = {}
    if not plain:
        if draw.random() < 0.4:
            strategy = draw.choice(STRATEGIES)
        else:
            learner = draw.choice(LEARNERS)
        for choices in (TRAININGS, CODECS, IN_TURN + TIMED):
            keys |= draw.choice(choices)
    for case in (strategy, learner):
        wanted = ("tasks.setting", "learner", "strategy", "data.server_fraction")
        keys |= {key: value for key, value in case.overrides.items() if key.startswith(wanted)}
    for name in features:
        keys |= FEATURES[name]
    scenario |= {"strategy": strategy.strategy, "learner": learner.learner}
    return scenario, keys, [kind, *features]


def score_on_test_file(model, kind, client, task):
    table, pixels = rows(1, 12)
    chosen = ((table.site == client) & (table.month == task)).to_numpy()
    table, columns = table[chosen], COLUMNS[kind]
    if kind == "images":
        best = model(torch.from_numpy(pixels[chosen] / 255)).argmax(1)
        said = [model.labels[at] for at in best]
    else:
        said = model.predict(table)
    truth = table[columns.get("target", "label")].to_numpy()[columns.get("horizon", 0) :]
    pairs = [pair for pair in zip(said, truth, strict=False) if pair[0] is not None]
    said, truth = map(np.array, zip(*pairs, strict=True))
    return np.sqrt(np.mean((said - truth) ** 2)) if "target" in columns else np.mean(said == truth)


def runs_and_reloads(seed, folder, out):
    """The features that ran. There are none if the scenario was refused."""
    scenario, keys, features = drawn(seed, folder)
    try:
        result = fedcl.run(scenario, out, overrides=keys, device="cpu")
    except fedcl.InputError:
        if out.exists():
            raise
        return []
    assert result.summary["status"] == "finished"
    assert "rejected" not in set(result.messages.outcome)
    scores = result.evaluations.dropna(subset="score")
    scores = scores[scores["round"] == result.summary["rounds"]]
    # At a boundary, a position past the stage is a task that the client has not begun.
    scores = scores[(scores.position <= scores.stage) | (scores.boundary == 0)]
    trained = {file.stem for file in out.glob("clients/*.safetensors")}
    scores = scores[(scores.model == "global") | scores.client.isin(trained)]
    assert len(scores)
    for row in scores.sample(min(len(scores), 5), random_state=seed).itertuples():
        model = result.model(row.client, row.task, scored=row.model)
        found = score_on_test_file(model, features[0], row.client, row.task)
        assert found == pytest.approx(row.score, rel=1e-4), row
    return ["any", *features]


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(QUICK), id="few"),
        pytest.param(range(QUICK, QUICK + DRAWS), id="many", marks=pytest.mark.slow),
    ],
)
def test_drawn_scenarios_are_refused_or_repeat_their_scores(seeds, files, tmp_path, monkeypatch):
    monkeypatch.setattr(reporting, "try_report", lambda *_: None)  # It takes longer than a run.
    ran, failures = Counter(), []
    for seed in seeds:
        try:
            ran.update(runs_and_reloads(seed, files, tmp_path / str(seed)))
        except Exception as error:
            error.add_note(f"with the seed {seed}: {drawn(seed, files)}")
            failures.append(error)
    if failures:
        raise ExceptionGroup("some scenarios fail", failures)
    assert ran["any"] >= len(seeds) / 2, ran
    if len(seeds) > QUICK:
        assert ran.keys() >= {*COLUMNS, *FEATURES}, ran
