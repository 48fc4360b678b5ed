"""A finished private run is given a further task, which may bring a new label."""

import json

import numpy as np
import pandas as pd
import pytest

import fedcl
from fedcl.data.own import sites
from fedcl.scenario.resolved import load_streams
from tests.sites.conftest import federation  # noqa: F401

pytestmark = pytest.mark.slow

ROWS = 200
METHODS = [
    {"learner": "lwf"},
    {"strategy": "fedncm"},
    {"strategy": "fed3r"},
    {"strategy": {"kind": "ranpac", "projection": 16}},
]
CENTRES = {"ill": (1, 1), "well": (9, 1), "flu": (5, 9)}


def write_table(path):
    """Each label's rows lie around a centre of its own. Only 2026 has `flu`."""
    draw = np.random.default_rng(0)
    rows = [
        (site, year, label, *draw.normal(CENTRES[label], 0.3).round(2))
        for site in (0, 1)
        for year, labels in ((2025, ["ill", "well"]), (2026, list(CENTRES)))
        for label in draw.choice(labels, ROWS)
    ]
    pd.DataFrame(rows, columns=["site", "year", "label", "x", "y"]).to_csv(path, index=False)
    return path


def scenario(path, years, labels, **sections):
    public = {"rows": ROWS, "labels": labels, "tasks": years}
    public["ranges"] = {"x": [0, 10], "y": [0, 10]}
    data = {"kind": "files", "path": str(path), "client": "site", "task": "year", "public": public}
    given = {
        "data": data,
        "clients": {"count": 2},
        "model": "linear",
        "training": {"batch_size": 50, "lr": 1.0},
        "schedule": {"rounds_per_task": 3},
        "privacy": {"unit": "example", "epsilon": 20},
    }
    return fedcl.load_scenario(given | sections)


def both_years(path, **sections):
    """The new label is listed first, and still gets the last output."""
    first = scenario(path, [2025], ["ill", "well"], **sections)
    return first, scenario(path, [2025, 2026], ["flu", "ill", "well"], **sections)


def assert_has_learned_both_years(result, spent_before):
    tasks = json.loads((result.path / "data.json").read_text())["model"]["tasks"]
    assert [task["outputs"] for task in tasks] == [[0, 1], [0, 1, 2]]
    model = result.model(task=2026)
    assert model.labels == ("ill", "well", "flu")
    assert model.predict(pd.DataFrame(CENTRES.values(), columns=["x", "y"])) == list(CENTRES)
    assert result.summary["privacy"]["epsilon"] == pytest.approx(spent_before)


@pytest.mark.parametrize("setting", ["domain", pytest.param("class", marks=pytest.mark.slow)])
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_a_simulation_gains_a_year_and_a_label(tmp_path, method, setting):
    tasks = {"kind": "column", "setting": setting}
    first, second = both_years(write_table(tmp_path / "rows.csv"), tasks=tasks, **method)
    spent = fedcl.run(first, tmp_path / "run", device="cpu").summary["privacy"]["epsilon"]
    result = fedcl.resume(tmp_path / "run", extend=second, device="cpu")
    assert_has_learned_both_years(result, spent)


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_real_sites_gain_a_year_and_a_label(tmp_path, federation, method):  # noqa: F811
    first, second = both_years(write_table(tmp_path / "rows.csv"), **method)
    spent = federation.run(first).summary["privacy"]["epsilon"]
    assert_has_learned_both_years(federation.run(second, extend=True), spent)


@pytest.mark.parametrize(
    ("years", "labels", "cause"),
    [
        ([2025], ["ill", "well", "flu"], "a new label may only come with a new task"),
        ([2026, 2025], ["ill", "well", "flu"], "data.public.tasks: was"),
        ([2025, 2026], ["ill", "well", "flu"], "this extension would bring that to"),
    ],
)
def test_what_a_second_year_may_not_do(tmp_path, years, labels, cause):
    """`cumulative` trains on the first year's rows again, and they have spent their budget."""
    path = write_table(tmp_path / "rows.csv")
    first = scenario(path, [2025], ["ill", "well"], learner="cumulative")
    fedcl.run(first, tmp_path / "run", device="cpu")
    with pytest.raises(fedcl.InputError, match=cause):
        fedcl.resume(tmp_path / "run", extend=scenario(path, years, labels, learner="cumulative"))


def test_a_late_row_of_an_earlier_year_with_the_new_label_is_left_out(tmp_path):
    path = write_table(tmp_path / "rows.csv")
    first, second = both_years(path)
    earlier = sites.agree(first.data, {"0": sites.summarise(first.data, 0, "0")})
    agreed = sites.agree(second.data, {"0": sites.summarise(second.data, 0, "0")}, earlier)
    with path.open("a") as file:
        file.write("0,2025,flu,5,9\n0,2025,ill,1,1\n")
    assert load_streams(second, agreed, "0").roster.sizes[0].tolist() == [ROWS + 1, ROWS]
