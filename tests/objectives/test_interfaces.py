"""Each kind of target with the main methods, and through each way to use a run."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import fedcl
from fedcl.cli import main
from fedcl.inference.trained import TrainedRun
from fedcl.sites.transport import authority
from fedcl.testing.federation import Federation, difference
from fedcl.testing.reloading import reloaded_scores
from tests.flower.rig import Mirror
from tests.objectives import kinds
from tests.objectives.kinds import ARRAYS, KINDS, TEXTS
from tests.sites.conftest import federation  # noqa: F401
from tests.sites.rig import assert_same_run, finish
from tests.strategies.test_contract import CASES

pytestmark = pytest.mark.slow

MAIN = ["fedavg", "fedprox", "fedcurv", "fedweit", "ewc", "replay", "lwf"]
EXACT = {"training.dtype": "float64", "training.optimizer": "sgd", "training.lr": 0.1}
OBJECTIVES = {"labels": "multi-label", "survival": "survival", "masks": "segmentation"}
PUBLIC = {"rows": 50, "tasks": ["2026-01", "2026-02"]}
RANGES = {"u": [-2, 2], "v": [-2, 2]}
PUBLICS = {
    "labels": {"ranges": RANGES},
    "survival": {"ranges": RANGES | {"days": [0, 200]}},
    "own": {"ranges": RANGES | {"size": [30, 70]}},
    "masks": {"masks": True, "labels": [0, 1, 2], "shape": [1, 8, 8]},
    "text": {"labels": ["early", "late"]},
    "tokens": {},
}


@pytest.fixture
def scenario(files):
    def load(kind, overrides=None):
        return fedcl.load_scenario(kinds.scenario(kind, files), overrides=overrides or {})

    return load


def method(name):
    return {"strategy": CASES[name].strategy, "learner": CASES[name].learner}


@pytest.mark.parametrize("name", MAIN)
@pytest.mark.parametrize("kind", KINDS)
def test_a_main_method_learns_resumes_and_reloads(scenario, kind, name):
    run = Federation(scenario(kind, method(name)))
    saved = run.play(3).save()
    resumed = Federation(scenario(kind, method(name)), saved=saved).play()
    assert difference(run.play(), resumed)[0] == 0
    first, second, *_ = (row["train_loss"] for row in run.tables["rounds"])
    assert second < first
    for which, recorded, reloaded in reloaded_scores(run):
        assert reloaded == pytest.approx(recorded, rel=1e-3), which


@pytest.mark.parametrize("kind", ["survival", "masks", "tokens"])
def test_every_other_method_runs_or_is_refused_up_front(scenario, kind):
    ran = 0
    for name in CASES.keys() - set(MAIN):
        try:
            run = Federation(scenario(kind, method(name) | {"schedule.rounds_per_task": 1}))
        except fedcl.InputError as refusal:
            assert refusal.key, name
        else:
            assert all(np.isfinite(row["score"]) for row in run.play().tables["evaluations"]), name
            ran += 1
    assert ran >= 15


@pytest.mark.parametrize("kind", KINDS)
def test_real_sites_end_as_a_simulation_does(scenario, kind, federation, tmp_path):  # noqa: F811
    settings = EXACT | method("fedcurv") | {"compression": {"bits": 4}, "clients.count": 2}
    simulated = fedcl.run(scenario(kind, settings), tmp_path / "local", device="cpu")
    authority.update(federation.certs, ["north", "south"])
    joined = []
    for first, name in enumerate(["north", "south"]):
        file = kinds.save(kind, tmp_path / name, slice(first, None, 2))
        site = federation.site(scenario(kind, settings | {"data.path": str(file)}), name)
        joined.append(federation.join(site))
    server = scenario(kind, settings | {"data.path": str(tmp_path / f"nowhere{file.suffix}")})
    result = finish(federation.serve(server), *joined)
    assert_same_run(tmp_path / "local", federation.out, sorted(tmp_path.glob("site-*")))
    assert result.metrics["pooled"] == pytest.approx(simulated.metrics["pooled"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_month_goes_on_from_the_first(scenario, kind, tmp_path):
    file = kinds.save(kind, tmp_path / "rows", slice(kinds.ROWS // 2))
    settings = method("replay") | {"data.path": str(file)}
    fedcl.run(scenario(kind, settings), tmp_path / "run")
    kinds.save(kind, file)
    later = fedcl.resume(tmp_path / "run", extend=scenario(kind, settings))
    whole = fedcl.run(scenario(kind, settings), tmp_path / "whole")
    assert later.summary["rounds"] == whole.summary["rounds"]
    assert later.metrics["pooled"] == pytest.approx(whole.metrics["pooled"], rel=0.3)


@pytest.mark.parametrize("kind", KINDS)
def test_a_flower_app_ends_as_a_simulation_does(scenario, kind):
    settings = EXACT | method("fedcurv") | {"evaluation.every": "round"}
    if kind in OBJECTIVES:
        settings["objective"] = OBJECTIVES[kind]
    if kind == "masks":
        settings["tasks.setting"] = "class"
    run = Federation(scenario(kind, settings)).play()
    mirror = Mirror(run)
    result = mirror.start()
    mirror.assert_same_model(result)
    scores = [each[run.resolved.score] for each in result.evaluate_metrics_clientapp.values()]
    assert scores == pytest.approx([row["score"] for row in run.tables["rounds"]])


@pytest.mark.parametrize("unit", ["example", "client"])
@pytest.mark.parametrize("kind", PUBLICS)
def test_it_learns_under_privacy(scenario, kind, unit, tmp_path):
    settings = {"data.public": PUBLIC | PUBLICS[kind]}
    settings["privacy"] = {"unit": unit, "epsilon": 1000, "delta": 1e-5}
    result = fedcl.run(scenario(kind, settings), tmp_path / "run")
    assert 0 < result.summary["privacy"]["epsilon"] <= 1000
    assert np.isfinite(result.metrics["pooled"])


@pytest.mark.parametrize("kind", PUBLICS)
def test_private_sites_need_no_row_of_it(scenario, kind, federation, tmp_path):  # noqa: F811
    settings = {"data.public": PUBLIC | PUBLICS[kind], "clients.count": 2}
    settings["privacy"] = {"unit": "example", "noise_multiplier": 0.1}
    authority.update(federation.certs, ["north", "south"])
    joined = []
    for name, rows in {"south": slice(0), "north": slice(None, None, 2)}.items():
        file = kinds.save(kind, tmp_path / name, rows)
        site = federation.site(scenario(kind, settings | {"data.path": str(file)}), name)
        joined.append(federation.join(site))
    server = scenario(kind, settings | {"data.path": str(tmp_path / f"nowhere{file.suffix}")})
    result = finish(federation.serve(server), *joined)
    assert result.rounds["clients"].tolist() == [2] * 4
    assert len(result.model().predict(file)) == kinds.ROWS // 2


@pytest.mark.parametrize("kind", KINDS)
def test_the_commands_agree_with_the_model(scenario, kind, files, tmp_path, capsys):
    result = fedcl.run(scenario(kind), tmp_path / "run")
    [rows] = files.glob(f"{kind}.*")
    out = tmp_path / ("out.npz" if kind in ARRAYS else "out.csv")
    assert main(["predict", str(result.path), str(rows), "--out", str(out)]) == 0
    written = np.load(out)["prediction"] if kind in ARRAYS else pd.read_csv(out)
    answers = result.model().predict(rows)
    if kind in ARRAYS:
        assert written == pytest.approx(np.stack(answers))
    elif kind == "labels":
        likely = written.filter(like="probability of") > 0.5
        assert likely.sum(axis=1).tolist() == list(map(len, answers))
    elif kind == "survival":
        assert written[["risk", "median_duration"]].to_numpy() == pytest.approx(np.array(answers))
    else:
        assert written.prediction.tolist() == (answers if kind in TEXTS else pytest.approx(answers))

    capsys.readouterr()
    assert main(["evaluate", str(result.path), str(rows), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["metrics"]["pooled"] == pytest.approx(result.metrics["pooled"], rel=0.2)
    assert main(["report", str(result.path)]) == 0

    for name in ("model.pt2", "model.onnx"):
        assert main(["export", str(result.path), "--out", str(tmp_path / name)]) == 0
    x = torch.ones(3, *TrainedRun(result.path).catalog.input_shape)
    exported = torch.export.load(tmp_path / "model.pt2").module()
    torch.testing.assert_close(exported(x), result.model()(x))
