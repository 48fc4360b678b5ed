"""The array paths for very many clients, against the paths that take one client at a time."""

import json

import pandas as pd
import pytest

import fedcl
from fedcl.report import read_page
from fedcl.results import alike, columns
from fedcl.server import evaluation
from tests.training.rig import OWN

CROWD = {
    "data": "digits",
    "clients": {"count": 300, "partition": "dirichlet", "sampling": {"per_round": 20}},
    "model": "linear",
    "training": {"dtype": "float64", "lr": 0.5},
    "schedule": {"rounds_per_task": 2},
    "base": str(OWN),
}


def leaves(tree, path=""):
    if isinstance(tree, dict | list):
        for key, own in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(own, f"{path}/{key}")
    else:
        yield path, tree


def figures(result):
    summary = {k: v for k, v in result.summary.items() if k not in ("time", "environment")}
    drawn = [own for section in read_page(result.path).sections for own in section.blocks]
    specs = {own.title: own.spec for own in drawn if hasattr(own, "spec")}
    specs.pop("Final score of each client")  # Its bins' edges depend on the last bit.
    return dict(leaves(json.loads(json.dumps([summary, specs]))))


def houses(folder):
    table = pd.DataFrame(
        {"rooms": [n % 7 for n in range(1500)], "age": [n % 11 for n in range(1500)]}
    )
    table.assign(price=table["rooms"] ** 2).to_csv(folder / "houses.csv", index=False)
    data = {"kind": "files", "path": str(folder / "houses.csv"), "target": "price"}
    return {"data": data, "clients": CROWD["clients"] | {"partition": "iid"}}


@pytest.mark.parametrize(
    "sections",
    [
        lambda _: {"tasks": {"kind": "split", "count": 2, "order": [0, 1, 0]}},
        lambda _: {
            "tasks": {"kind": "split", "count": 2, "order": "per-client", "setting": "task"}
        },
        houses,
    ],
    ids=["a task recurs", "own orders", "regression"],
)
def test_they_give_the_same_tables_summary_and_charts(sections, tmp_path, monkeypatch):
    scenario = CROWD | sections(tmp_path)
    singly = fedcl.run(scenario, tmp_path / "singly")
    expected = figures(singly)
    monkeypatch.setattr(evaluation, "MANY_CLIENTS", 7)
    monkeypatch.setattr(columns, "LARGE_BYTES", 0)
    together = fedcl.run(scenario, tmp_path / "together")
    groups = alike.AlikeClients(together.path, "evaluations")
    assert len(groups.names) == 300 > len({name for [name] in groups.rows("client")})
    for name in ("evaluations", "metrics"):
        ours, theirs = (pd.read_csv(run.path / f"{name}.csv") for run in (together, singly))
        pd.testing.assert_frame_equal(ours, theirs, rtol=1e-12)
    pd.testing.assert_series_equal(together.rounds["score"], singly.rounds["score"], rtol=1e-12)
    assert figures(together) == pytest.approx(expected)
