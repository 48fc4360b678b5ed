"""A site puts a model into use only if it is no worse than the one that it has."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from scipy.stats import binomtest

import fedcl
from fedcl.evaluation.evaluator import FinalModels
from fedcl.inference.in_use import read_verdicts
from fedcl.inference.trained import TrainedRun
from fedcl.inference.versions import version_of
from fedcl.metrics.names import SCORES
from fedcl.metrics.paired import chance_of_rise
from fedcl.sites.client import gate
from fedcl.sites.client.gate import Evidence, judge
from fedcl.sites.client.held_out import OwnRows
from fedcl.sites.client.model_shelf import ModelShelf
from tests.sites.ward import Ward, month_of, rule

DOSE = {"target": "dose", "features": ["pulse", "weight"]}


def in_use(ward):
    return TrainedRun(ward.state).model(None, None)


def swapped(month):
    return month.assign(state=month["state"].map({"high": "low", "low": "high"}))


def test_the_p_value_is_that_of_mcnemars_exact_test():
    rises = np.array([1.0] * 9 + [-1.0] * 2 + [0.0] * 50)
    exact = binomtest(9, 11, alternative="greater").pvalue
    assert chance_of_rise(rises, np.arange(61)) == pytest.approx(exact, abs=0.006)


def test_copies_of_a_row_are_no_further_evidence():
    rises = np.repeat([1.0, 1.0, 1.0], 100)
    assert chance_of_rise(rises, np.repeat([7, 8, 9], 100)) == pytest.approx(1 / 8, abs=0.015)


def verdicts_of(score, errors_of, months, units_per_month, copies=1):
    """The gate's verdicts on a model for each month. Each unit is so many `copies` of one row."""
    units = np.repeat(np.arange(months * units_per_month), copies)
    old = best = errors_of(0)[units]
    reasons = []
    for month in range(1, months):
        new = errors_of(month)[units]
        rows = slice((month + 1) * units_per_month * copies)
        evidence = Evidence(
            new=new[rows],
            in_use=old[rows],
            best=best[rows],
            units=units[rows],
            periods=units[rows] // units_per_month,
            kind=SCORES[score],
        )
        reasons.append(judge(evidence.tamed()))
        if reasons[-1] == "no_worse":
            old = new
            best = new if new[rows].mean() <= best[rows].mean() else best
    return reasons


@pytest.mark.parametrize(
    ("score", "units", "copies"), [("accuracy", 12, 1), ("accuracy", 60, 5), ("rmse", 60, 1)]
)
def test_at_most_one_honest_month_in_twenty_is_held_back(score, units, copies):
    draw = np.random.default_rng(0)
    reasons = []
    for _ in range(20):
        hardness = draw.normal(size=24 * units)

        def errors_of(_month, hardness=hardness):
            miss = hardness + 0.5 * draw.normal(size=len(hardness))
            return (miss > 0.8).astype(float) if score == "accuracy" else miss**2

        reasons += verdicts_of(score, errors_of, 24, units, copies)
    held_back = np.mean(np.array(reasons) != "no_worse")
    print(score, units, copies, held_back)
    assert held_back <= 0.05 / 3  # so that it holds for three sites together


def test_a_slow_decline_is_stopped():
    hardness = np.random.default_rng(0).uniform(size=24 * 60)
    reasons = verdicts_of("accuracy", lambda m: 1.0 * (hardness < 0.2 + 0.004 * m), 24, 60)
    first_refusal = next(reason for reason in reasons if reason != "no_worse")
    assert first_refusal == "declined"
    assert set(reasons[10:]) <= {"declined", "worse"}


def test_a_few_wild_rows_hide_no_fall():
    draw = np.random.default_rng(0)
    old = draw.normal(size=300) ** 2
    new = 3 * old
    old[-3:] = 1e9
    periods = np.arange(300) // 100
    evidence = Evidence(
        new=new, in_use=old, best=old, units=np.arange(300), periods=periods, kind=SCORES["rmse"]
    )
    assert judge(evidence.tamed()) == "worse"


def test_a_worse_model_is_held_back_and_a_sound_one_follows(tmp_path):
    ward = Ward(tmp_path)
    first = ward.add(month_of(1)).offer(rule())
    assert (first.reason, first.new_score, first.compared) == ("first", 1, False)
    bad = ward.add(month_of(2)).offer(rule(-1))
    assert (bad.reason, bad.new_score, bad.previous_score, bad.unlike) == ("worse", 0, 1, ())
    assert in_use(ward).version == bad.in_use == first.version
    assert f"{bad.version} is held back" in ward.notes[-1]
    assert load_file(ward.state / "model.safetensors")["head.weight"][0, 0] == 1
    assert ward.offer(rule(-1)) == bad
    good = ward.add(month_of(3)).offer(rule(2))
    assert in_use(ward).version == good.version
    assert load_file(ward.state / "model.safetensors")["head.weight"][0, 0] == 2
    assert ward.offer(rule(2)) == good
    assert [verdict.version[:3] for verdict in read_verdicts(ward.state)] == ["v2-", "v4-", "v6-"]


@pytest.mark.parametrize("rows", [20, 200])
@pytest.mark.slow
def test_a_model_that_fits_only_the_sites_faulty_month_is_held_back(tmp_path, rows):
    ward = Ward(tmp_path)
    ward.add(month_of(1, rows)).offer(rule())
    verdict = ward.add(swapped(month_of(2, 2 * rows))).offer(rule(-1))
    assert verdict.new_score > verdict.previous_score
    assert (verdict.reason, verdict.unlike) == ("forgot", ("m002",))
    assert not ward.offer(rule(2)).held_back
    assert ward.offer(rule(3), outvoted=True).reason == "outvoted"


def test_a_site_with_few_held_out_rows_still_sees_a_collapse(tmp_path):
    ward = Ward(tmp_path)
    ward.add(month_of(1, rows=12)).offer(rule())
    verdict = ward.add(month_of(2, rows=12)).offer(rule(-1))
    assert verdict.rows < 7  # which no test could tell from chance
    assert verdict.held_back


def test_the_old_model_is_wrong_on_a_new_label(tmp_path):
    ward = Ward(tmp_path)
    ward.add(month_of(1)).offer(rule())
    ward.add(month_of(2).assign(state="new", weight=200.0, pulse=100.0))
    weights = torch.tensor([[1.0, 0], [-1, 0], [0, 1]])
    verdict = ward.offer({"head.weight": weights, "head.bias": torch.tensor([0, 0, -6.0])})
    assert (verdict.new_score, verdict.previous_score) == (1, pytest.approx(0.5, abs=0.02))
    assert in_use(ward).labels == ("high", "low", "new")


@pytest.mark.slow
def test_the_old_model_is_not_given_a_new_category(tmp_path):
    ward = Ward(tmp_path, {"label": "state", "features": ["pulse", "bed"]})
    ward.add(month_of(1).assign(bed=["b", "c"] * 100))
    weights = rule()["head.weight"]
    ward.offer(rule() | {"head.weight": torch.cat([weights, torch.zeros(2, 1)], 1)})
    ward.add(month_of(2).assign(bed=["a", "c"] * 100))
    verdict = ward.offer(rule() | {"head.weight": torch.cat([weights, torch.zeros(2, 2)], 1)})
    assert (verdict.reason, verdict.new_score, verdict.previous_score) == ("no_worse", 1, 1)
    assert in_use(ward).columns == ("pulse", "bed=b", "bed=c", "bed=a")


def test_the_rows_of_a_patient_are_one_unit(tmp_path):
    ward = Ward(tmp_path, {"label": "state", "features": ["pulse", "weight"], "group": "patient"})
    ward.add(month_of(1).assign(patient=[f"p{n % 20}" for n in range(200)]))
    held_out = OwnRows.of(ward.context, 0, [0], "test")
    assert set(np.unique(held_out.units, return_counts=True)[1]) == {10}


def test_overlapping_windows_are_one_unit(tmp_path):
    ward = Ward(tmp_path, DOSE | {"window": 4, "horizon": 1}).add(month_of(1))
    held_out = OwnRows.of(ward.context, 0, [0], "test")
    assert len(held_out) == 40 - 4
    assert np.bincount(held_out.units).tolist() == [10, 10, 10, 6]


@pytest.mark.slow
def test_a_model_that_stays_reads_the_files_as_they_are_now(tmp_path):
    ward = Ward(tmp_path)
    ward.add(month_of(1)).offer(rule())
    ward.months[0] = ward.months[0].rename(columns={"pulse": "beats"})
    ward.settings["data"]["rename"] = {"beats": "pulse"}
    assert ward.add(month_of(2).rename(columns={"pulse": "beats"})).offer(rule(-1)).held_back
    assert in_use(ward).predict(ward.file)[:200] == month_of(1)["state"].tolist()


@pytest.mark.parametrize("slope", [0.0, float("nan")])
def test_a_regression_is_judged_by_its_own_error(tmp_path, slope):
    def line(slope):
        return {"head.weight": torch.tensor([[slope, 0.0]]), "head.bias": torch.zeros(1)}

    ward = Ward(tmp_path, DOSE)
    assert ward.add(month_of(1)).offer(line(1.0)).new_score == pytest.approx(0.1, abs=0.03)
    assert ward.add(month_of(2)).offer(line(slope)).held_back


@pytest.mark.slow
def test_each_period_is_answered_by_its_own_model(tmp_path):
    ward = Ward(tmp_path, method="fedweit", model={"kind": "mlp", "hidden": [2]})
    layout = ward.add(month_of(1), swapped(month_of(2))).context.layout
    shared = layout.initial()
    hidden = layout.kernels[0].removesuffix("weight")

    def net(slope):
        below = {name.replace("head.", hidden): values for name, values in rule(slope).items()}
        return below | {"head.weight": torch.eye(2), "head.bias": torch.zeros(2)}

    models = FinalModels(net(-1), {0: net(1), 1: net(-1)}, {})
    first = ward.offer(shared, [(0, models)])
    assert first.new_score == 1
    assert TrainedRun(ward.state).model(None, "m001").version == first.version
    forgetful = FinalModels(net(-1), {0: net(-1), 1: net(-1), 2: net(-1)}, {})
    assert ward.add(swapped(month_of(3))).offer(shared, [(0, forgetful)]).held_back
    assert ward.offer(shared) is None
    assert in_use(ward).version == first.version
    assert ward.offer(shared, replace=True) is None
    assert not list(ward.state.rglob("north*"))


@pytest.mark.parametrize(("owner", "step"), [(gate, "record_verdict"), (ModelShelf, "show")])
@pytest.mark.slow
def test_a_crash_leaves_one_whole_model(tmp_path, monkeypatch, owner, step):
    ward = Ward(tmp_path)
    ward.add(month_of(1)).offer(rule())
    ward.add(month_of(2).replace({"low": "new"}))
    grown = {"head.weight": torch.tensor([[1.0, 0], [-1, 0], [0, 0]]), "head.bias": torch.zeros(3)}
    with monkeypatch.context() as patch:
        patch.setattr(owner, step, lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            ward.offer(grown)
    model = in_use(ward)
    assert model(torch.zeros(1, 2)).shape[1] == len(model.labels) == (3 if step == "show" else 2)
    assert ward.offer(grown).version == in_use(ward).version
    assert len(load_file(ward.state / "model.safetensors")["head.bias"]) == 3
    assert len(read_verdicts(ward.state)) == 2


@pytest.mark.slow
def test_a_rollback_restores_a_model_and_a_withdrawal_leaves_no_other(tmp_path):
    ward = Ward(tmp_path).add(month_of(1))
    poor = ward.offer(rule(-1))
    ward.offer(rule(), rounds=3)
    assert ward.offer(rule(-1)).reason == "restored"
    assert in_use(ward).version == poor.version
    ward.offer(rule(2), rounds=4)
    ordered = ward.offer(rule(-2), replace=True)
    assert read_verdicts(ward.state) == [ordered]
    assert [path.name for path in (ward.state / "models").iterdir()] == [ordered.version]


@pytest.mark.slow
def test_a_model_from_before_the_first_verdict_is_defended(tmp_path):
    ward = Ward(tmp_path)
    first = ward.add(month_of(1)).offer(rule())
    shutil.rmtree(ward.state / "models")
    (ward.state / "gate.jsonl").unlink()
    assert ward.add(month_of(2)).offer(rule(-1)).in_use == first.version == in_use(ward).version


@pytest.mark.parametrize("release", ["1b508e7", "6aaa6ce"])
def test_a_stored_model_gets_a_version_and_is_left_as_it_is(release):
    folder = Path(__file__).parents[1] / f"promises/stored-{release}/finished-site"
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    run = TrainedRun(folder)
    rounds = run.scenario.schedule.rounds_per_task * len(run.tasks)
    weights = load_file(folder / "model.safetensors")
    assert run.model(None, None).version == version_of(rounds, [weights])
    assert fedcl.load_run(folder).summary["version"] == run.version()
    assert before == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
