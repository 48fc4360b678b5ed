"""A year of monthly exports, as a simulation, as its extensions, and at real sites."""

import json
from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

import fedcl
from fedcl.data.own import calendar
from fedcl.scenario.periods import GROWING_LEARNERS, GROWING_MODELS, GROWING_STRATEGIES
from fedcl.sites.transport import authority
from tests.server.interruptions import table
from tests.sites.rig import finish

BEGINS = {"north": 1, "south": 1, "east": 3}


def export(site, month, rows=30):
    """Flows grow. From February on there is a label and a pump that sort before the others."""
    draw = np.random.default_rng([month, rows, *site.encode()])
    known = slice(1 if month == 1 else 0, None)
    return pd.DataFrame(
        {
            "site": site,
            "month": f"2026-{month:02}",
            "pump": np.resize(list("ABC")[known] * 2 + ["B"], rows),
            "flow": draw.normal(month / 4, 1, rows).round(3),
            "fault": np.resize(["leak", "ok", "wear"][known], rows),
        }
    )


def until(last, sites=BEGINS):
    return pd.concat([export(s, month) for s in sites for month in range(BEGINS[s], last + 1)])


def study(path, frame=None, **overrides):
    if frame is not None:
        frame.to_csv(path, index=False)
    data = {"kind": "files", "path": str(path), "label": "fault", "client": "site", "task": "month"}
    given = {
        "data": data | {"categorical": "pump", "period": "month"},
        "clients": {"count": 2},
        "model": {"kind": "mlp", "hidden": [8]},
        "training": {"lr": 0.05, "dtype": "float64", "momentum": 0.5, "optimizer_state": "run"},
        "schedule": {"rounds_per_task": 2},
    }
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    return fedcl.load_scenario(given, overrides=dotted)


def assert_same_weights(first, second):
    files = [path.relative_to(second) for path in second.glob("clients/**/*.safetensors")]
    for name in files or ["model.safetensors"]:
        weights = (load_file(folder / name) for folder in (first, second))
        torch.testing.assert_close(*weights, rtol=0, atol=1e-9)


def changes(folder):
    return json.loads((folder / "data.json").read_text())["agreement"]["changes"]


def trained(folder, client):
    """The client's training rows, by task."""
    held = pd.read_csv(folder / "holdings.csv").query("client == @client")
    return held.groupby("task").rows.sum().to_dict()


@pytest.fixture
def deploy(federation):
    authority.update(federation.certs, list(BEGINS))

    def deploy(files, local=None, **shared):
        """Start or extend the run. `local` has each site's own settings."""
        joined = []
        for name, frame in files.items():
            settings = shared | (local or {}).get(name, {})
            scenario = study(federation.folder / f"{name}.csv", frame, **settings)
            joined.append(federation.join(federation.site(scenario, name)))
        server = study(federation.folder / "none.csv", clients__count=len(files), **shared)
        return finish(federation.serve(server, extend=federation.out.exists()), *joined)

    return deploy


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice",
    [{"learner": "replay"}, {"method": "fedweit"}, {"learner": "cumulative", "model": "tabular"}],
)
def test_a_simulation_ends_as_its_extensions_do(choice, tmp_path):
    file = tmp_path / "all.csv"
    sites = ["north", "south"]
    fedcl.run(study(file, until(1, sites), **choice), tmp_path / "lived", device="cpu")
    for month in (2, 3):
        fedcl.resume(tmp_path / "lived", extend=study(file, until(month, sites), **choice))
    whole = fedcl.run(study(file, **choice), tmp_path / "whole", device="cpu")
    assert_same_weights(tmp_path / "lived", tmp_path / "whole")
    model = whole.model(client="north")
    assert list(model.columns) == ["flow", "pump=B", "pump=C", "pump=A"]
    assert not torch.equal(*model(torch.tensor([[0.0, 0, 0, 0], [0, 0, 0, 1]])))
    assert changes(tmp_path / "lived") == [
        "Task 2026-02 brings the label 'leak'.",
        "Task 2026-02 brings the category 'A' of 'pump'.",
    ]


@pytest.mark.parametrize(
    "setting", ["domain", *(pytest.param(s, marks=pytest.mark.slow) for s in ("class", "task"))]
)
def test_no_score_depends_on_a_later_tasks_rows(setting, tmp_path):
    def scores(name, frame):
        scenario = study(tmp_path / f"{name}.csv", frame, tasks__setting=setting)
        fedcl.run(scenario, tmp_path / name, device="cpu")
        rows = table(tmp_path / name, "evaluations")
        return [r["score"] for r in rows if (r["stage"], r["position"]) == ("1", "1")]

    other = until(2).query("month == '2026-02'").assign(flow=lambda f: f.flow * 10, pump="D")
    other["fault"] = np.resize(["burst", "crack", "ok", "rust"], len(other))
    expected = scores("same", until(2))
    assert scores("other", pd.concat([until(1), other])) == expected != []
    losses = [table(tmp_path / name, "rounds")[1]["train_loss"] for name in ("same", "other")]
    assert float(losses[0]) == pytest.approx(float(losses[1]), abs=1e-9)


@pytest.mark.slow
def test_rates_rounds_and_the_way_of_reading_may_change_as_a_period_opens(tmp_path):
    file, out = tmp_path / "all.csv", tmp_path / "out"
    fedcl.run(study(file, until(2)), out, device="cpu")
    with pytest.raises(fedcl.InputError, match="only when a period opens"):
        fedcl.resume(out, extend=study(file, training__lr=0.01))
    march = until(3).assign(flow=lambda f: f.flow.where(f.month < "2026-03", f.flow + 100))
    with pytest.raises(fedcl.InputError, match=r"data\.scale: accept"):
        fedcl.resume(out, extend=study(file, march))
    later = {"training__lr": 1e-4, "schedule__rounds_per_task": 1, "data__missing_values": [-999]}
    assert (
        fedcl.resume(out, extend=study(file, data__scale="accept", **later)).summary["rounds"] == 5
    )
    assert "From task 2026-03 on, training.lr is 0.0001. It was 0.05." in changes(out)
    april = pd.concat([march, until(4).query("month == '2026-04'")])
    assert fedcl.resume(out, extend=study(file, april, **later)).summary["rounds"] == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice",
    [{"learner": kind, "tasks__setting": "class"} for kind in GROWING_LEARNERS]
    + [{"strategy": kind, "training__momentum": 0} for kind in GROWING_STRATEGIES]
    + [
        {"learner": kind, "model": "tabular", "tasks__setting": "class"}
        for kind in GROWING_LEARNERS
    ]
    + [
        {"strategy": kind, "model": "tabular", "training__momentum": 0}
        for kind in GROWING_STRATEGIES
    ]
    + [{"model": kind, "data__window": 2, "data__time": "minute"} for kind in GROWING_MODELS],
    ids=lambda choice: str(next(iter(choice.values()))),
)
def test_each_choice_that_is_listed_takes_a_new_category(choice, tmp_path):
    file = tmp_path / "all.csv"
    rows = until(3).assign(minute=lambda f: np.arange(len(f)))
    fedcl.run(study(file, rows[rows.month == "2026-01"], **choice), tmp_path / "out", device="cpu")
    result = fedcl.resume(tmp_path / "out", extend=study(file, rows, **choice))
    assert result.model(client="north").columns[-1] == "pump=A"


@pytest.mark.slow
def test_twelve_months_at_real_sites_end_as_their_simulation_does(deploy, tmp_path):
    for month in range(1, 13):
        begun = [site for site, first in BEGINS.items() if first <= month]
        deploy({site: until(month, [site]) for site in begun}, method="fedcurv")
    fedcl.run(study(tmp_path / "all.csv", until(12), method="fedcurv"), tmp_path / "whole")
    assert_same_weights(tmp_path / "out", tmp_path / "whole")


@pytest.mark.slow
def test_sites_read_their_files_their_own_way_and_late_rows_are_learned(deploy, tmp_path):
    files = {site: export(site, 1, 50) for site in BEGINS}
    deploy(files)
    record = (tmp_path / "site-north/disclosed.json").read_bytes()
    early = {
        "north": pd.concat([files["north"], export("north", 2, 11)]),
        "east": pd.concat([files["east"], export("east", 2, 50)]),
    }
    assert deploy(files | early).summary["rounds"] == 2
    said = [
        json.loads(text)["figures"]
        for text in (record, (tmp_path / "site-north/disclosed.json").read_bytes())
    ]
    assert said[0] == said[1]

    def through(month):
        """The labels stay January's, since a model that guesses a new one would be held back."""
        found = {s: pd.concat([export(s, m, 50) for m in range(1, month + 1)]) for s in BEGINS}
        return {site: rows.replace({"leak": "ok"}) for site, rows in found.items()}

    deploy(through(2) | {"south": files["south"]})
    march = through(3)
    march["south"] = march["south"].rename(columns={"flow": "L_per_s"}).assign(seen="2026-05-01")
    deploy(march, {"south": {"data__rename": {"l_per_*": "flow"}, "data__scale": "accept"}})
    assert trained(tmp_path / "out", "south") == {"2026-01": 40, "2026-02": 0, "2026-03": 80}


@pytest.mark.slow
def test_a_private_run_follows_the_calendar_and_pays_for_no_row_twice(
    deploy, federation, monkeypatch
):
    public = {"rows": 30, "labels": ["leak", "ok", "wear"], "ranges": {"flow": [-3, 5]}}
    shared = {
        "data__public": public | {"calendar": {"first": "2026-01", "grace_days": 5}},
        "privacy": {"unit": "example", "epsilon": 3},
        "training__momentum": 0,
    }

    def on(day, north):
        monkeypatch.setattr(calendar, "today", lambda: date.fromisoformat(day))
        deploy({"north": north, "south": until(4, ["south"])}, **shared)
        [site] = [site for site in federation.sites[-2:] if site.name == "north"]
        streams = site.apply_agreement().streams
        tasks = range(len(streams.catalog.tasks))
        held = [[len(streams.shares(t, side).rows) for side in ("train", "test")] for t in tasks]
        assert 0.05 < sum(test for _, test in held) / np.sum(held) < 0.4
        return np.sum(held, 1).tolist()

    assert on("2026-03-05", until(1, ["north"])) == [30]
    assert on("2026-03-06", until(1, ["north"])) == [30, 0]
    record = federation.folder / "site-north/disclosed.json"
    backup = record.read_bytes()
    corrected = until(3, ["north"]).reset_index(drop=True)
    corrected.loc[:3, "month"] = "2026-03"
    corrected.loc[4:9, "flow"] += 0.5
    assert on("2026-04-06", corrected) == [30, 30, 30]
    record.write_bytes(backup)
    assert on("2026-05-06", until(4, ["north"]))[-1] == 30


@pytest.mark.slow
def test_a_private_site_that_began_without_rows_has_them_learned(deploy, federation, monkeypatch):
    public = {"rows": 30, "labels": ["leak", "ok", "wear"], "ranges": {"flow": [-3, 5]}}
    shared = {
        "data__public": public | {"calendar": {"first": "2026-01"}, "id": "visit"},
        "privacy": {"unit": "example", "epsilon": 3},
    }
    south, north = (until(2, [site]).assign(visit=range(60)) for site in ("south", "north"))
    for month, rows in ((2, 0), (3, 60)):
        monkeypatch.setattr(calendar, "today", lambda month=month: date(2026, month, 10))
        deploy({"south": south, "north": north[:rows]}, **shared)
    streams = federation.sites[-1].apply_agreement().streams
    assert sum(len(streams.shares(1, side).rows) for side in ("train", "test")) == 60
