import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import fedcl
from fedcl.cli import main
from fedcl.comparing.grid import Variant
from fedcl.tuning import search
from fedcl.tuning.protocol import TuningProtocol
from fedcl.tuning.sampling import explore
from fedcl.tuning.space import SearchRange, search_space

SCENARIO = """\
data: digits
tasks: {kind: split, count: 3, setting: task}
clients: {count: 2}
model: {hidden: []}
training: {batch_size: full, weight_decay: 0.01}
schedule: {rounds_per_task: [1, 2, 3]}
checkpoint: {every: never}
"""


@pytest.fixture
def tune(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(SCENARIO)

    def tune(line, out="out"):
        return main(f"tune mine.yaml --device cpu --out {out} {line}".split()), *capsys.readouterr()

    return tune


def trials(out="out"):
    with Path(out, "trials.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_it_tunes_on_the_first_tasks_and_reports_on_the_rest(tune):
    status, out, _ = tune("--search training.lr=1e-6,3e38,0.5")
    idle, diverged, best = trials()
    assert status == 0
    assert "Best: trial 3, training.lr=0.5" in out
    assert (diverged["validation_score"], bool(diverged["error"])) == ("", True)
    assert float(best["validation_score"]) > float(idle["validation_score"])
    head = json.loads(Path("out/search.json").read_text())
    assert (head["format"], head["first_tasks"], list(head["space"])) == (2, 2, ["training.lr"])
    seen = fedcl.load_run(Path("out", best["folder"]))
    assert set(zip(seen.evaluations["task"], seen.evaluations["split"], strict=True)) == {
        ("0", "validation"),
        ("1", "validation"),
    }
    (final,) = map(fedcl.load_run, Path("out/final").iterdir())
    assert (list(final.summary["tasks"]), final.summary["scored"]["split"]) == (["2"], "test")
    assert (seen.summary["rounds"], final.summary["rounds"]) == (1 + 2, 3)
    again = fedcl.run("out/best.yaml", "again", device="cpu")
    assert (again.scenario.training.lr, again.metrics) == (0.5, final.metrics)


def test_the_test_rows_cannot_change_the_choice(tune, monkeypatch):
    shutil.copy(Path(__file__).with_name("exams.py"), ".")

    def choice(wrong, out):
        data = f"--set data=exams:Examined --set data.wrong={wrong} --set tasks.kind=single"
        plain = "--set tasks.count=1 --set schedule.rounds_per_task=4"
        status, _, err = tune(f"{data} {plain} --search training.lr=1e-6,1", out)
        assert status == 0, err
        scores = [trial["validation_score"] for trial in trials(out)]
        return fedcl.load_scenario(f"{out}/best.yaml").training.lr, scores

    honest = choice("false", "right")
    assert honest == choice("true", "wrong")
    # A search that did look at these test rows would choose otherwise.
    monkeypatch.setattr(TuningProtocol, "for_trial", TuningProtocol.for_report)
    assert (honest[0], choice("true", "wrong")[0]) == (1, 1e-6)


def test_an_interrupted_search_goes_on_as_if_unbroken(tune, monkeypatch):
    run, started = search.run_locally, []

    def counted(orders, *args, **options):
        started.append(orders)
        if len(started) == 2:
            raise KeyboardInterrupt
        run(orders, *args, **options)

    monkeypatch.setattr(search, "run_locally", counted)
    assert tune("--trials 2")[0] == 130
    assert tune("--trials 2")[0] == 0
    assert len(started) == 2 + 2  # then the second trial and the winner, and not the first again
    assert tune("--trials 2", "unbroken")[0] == 0
    assert trials() == trials("unbroken")
    assert trials()[0]["training.lr"] == "0.05"


def test_a_search_in_which_every_trial_fails_has_no_winner(tune):
    status, _, err = tune("--search training.lr=2e38,3e38")
    assert (status, "every trial failed" in err, Path("out/best.yaml").exists()) == (1, True, False)


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("--search training.lrr=0.1..1", "Did you mean 'lr'"),
        ("--search training.lr=1..0.1", "from a lower number"),
        ("--search training.momentum=log:0..0.9", "start above 0"),
        ("--search training.lr=0.1", "expected KEY=LOW..HIGH"),
        ("--search evaluation.split=test,validation", "only keys under"),
        ("--first-tasks 3", "has 3 in all"),
        ("--first-tasks two", "expected a number"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tune, line, said):
    status, _, err = tune(line)
    assert (status, said in err, Path("out").exists()) == (2, True, False), err


def test_a_file_of_the_users_is_not_overwritten(tune):
    Path("best.yaml").write_text("mine")
    assert (tune("", ".")[0], Path("best.yaml").read_text()) == (2, "mine")


def test_a_later_format_is_refused(tune):
    Path("search.json").write_text('{"format": 3}')
    status, _, err = tune("", ".")
    assert (status, "Upgrade fedcl" in err, Path("trials").exists()) == (2, True, False)


def test_the_space_follows_the_method_and_the_types_of_its_keys():
    scenario = fedcl.load_scenario({"data": "digits", "strategy": "fedprox", "learner": "ewc"})
    assert {key: str(axis) for key, axis in search_space(scenario, ()).items()} == {
        "training.lr": "log:0.005..0.5",
        "strategy.mu": "log:0.0001..1",
        "learner.strength": "log:1..10000",
    }
    given = search_space(scenario, ["training.epochs=1..5", "learner.strength=1..5"])
    assert [(axis.whole, axis.start) for axis in given.values()] == [(True, 1), (False, None)]


def test_proposals_follow_the_seed_and_move_away_from_failures():
    def proposals(seed, fails):
        tried = []

        def loss_of(settings):
            tried.append(x := float(settings.variation[0][1]))
            return np.inf if fails(x) else 0.0

        explore({"x": SearchRange(0, 10, log=False)}, 30, seed, loss_of)
        return tried

    low = proposals(1, lambda x: x > 3)
    assert low == proposals(1, lambda x: x > 3) != proposals(2, lambda x: x > 3)
    assert np.median(low[10:]) < 5 < np.median(proposals(1, lambda x: x < 7)[10:])


def test_a_lower_score_wins_unless_it_is_an_accuracy():
    for scored_by, winner in (("accuracy", 0.9), ("nll", 0.1), ("negative_elbo", 0.1)):
        results = [search.TrialResult(1, Variant(None), scored_by, x) for x in (0.1, None, 0.9)]
        assert min(results, key=lambda trial: trial.loss).score == winner


def test_each_clients_own_order_and_task_lengths_are_cut():
    scenario = fedcl.load_scenario(
        {
            "data": "digits",
            "tasks": {"kind": "split", "count": 3, "order": [[0, 1, 2], [2, 0]]},
            "clients": {"count": 2},
            "schedule": {"boundaries": {"kind": "listed", "rounds": [[1, 2, 3], [4, 5]]}},
        }
    )
    stages = TuningProtocol.of(scenario.tasks.order, None)
    trial, report = stages.for_trial(scenario), stages.for_report(scenario)
    assert (trial.tasks.per_client, trial.schedule.boundaries.rounds) == (1, ((1,), (4,)))
    assert report.tasks.order == ((1, 2), (0,))
    assert report.schedule.boundaries.rounds == ((2, 3), (5,))
    assert "others tuned on" in stages.notes[-1]
