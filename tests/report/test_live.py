"""The report and `fedcl status` of a run that is going on, or that did not reach its end."""

import json
import shlex

import pytest

import fedcl
from fedcl.cli import main
from fedcl.core.errors import RunError
from fedcl.core.formatting import size
from fedcl.report import live, write_report
from fedcl.results.status import read_status
from fedcl.runner.simulation import launch
from tests.report.folders import Report
from tests.server.interruptions import Crash, Watch, crash

SCENARIO = {
    "data": "digits",
    "tasks": {"kind": "split", "count": 3, "setting": "class"},
    "clients": {"count": 2},
    "model": "linear",
    "training": {"batch_size": "full"},
    "schedule": {"rounds_per_task": 3},
}
ROUND_BYTES = 2 * 2 * 4 * 65 * 10
"""Two clients, both ways, and float32 weights with a bias for each of ten digits."""


def play(folder, after, **sections):
    return launch(
        fedcl.load_scenario(SCENARIO | sections), folder, device="cpu", watch=Watch(after)
    )


def interrupt():
    raise KeyboardInterrupt


def said(folder):
    return " ".join(Report(folder / "report.html").text)


@pytest.fixture
def eager(monkeypatch):
    monkeypatch.setattr(live, "WORK_PER_UPDATE", 0)
    monkeypatch.setattr(live, "SOONEST_S", 0)


def test_a_running_run_says_how_far_it_has_come(tmp_path, eager):
    seen = {}

    def look():
        seen.update(page=Report(tmp_path / "report.html"), status=read_status(tmp_path))

    result = play(tmp_path, {5: look})
    sent = result.rounds.head(5)[["up_bytes", "down_bytes"]].sum().sum()
    assert sent == pytest.approx(5 * ROUND_BYTES, rel=0.1)
    text = " ".join(seen["page"].text)
    assert f"Running: round 5 of 9, task 2 of 3, {size(sent)} sent, about " in text
    assert "3 tasks in the class setting, 9 rounds" in text and "2 clients exchange updates" in text
    assert "Final" not in text and "final" not in seen["page"].text
    assert seen["page"].after("Latest accuracy") == f"{result.rounds.score[2]:.1%}"
    assert seen["page"].rows("loss", "round") == [(1,), (2,), (3,), (4,), (5,)]
    status = seen["status"]
    assert (status["state"], status["task"], status["tasks"]) == ("running", 2, 3)
    assert status["left_s"] == pytest.approx(4 * result.rounds.wall_s[:5].mean())
    assert "Running" not in said(tmp_path) and "Final accuracy" in said(tmp_path)


def test_the_page_is_there_from_the_first_round_and_is_not_written_in_each(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "SOONEST_S", 3600)
    seen = []
    play(tmp_path, dict.fromkeys((1, 8), lambda: seen.append(said(tmp_path))))
    assert seen[0] == seen[1] and "Running: round 0 of 9, task 1 of 3" in seen[0]


def test_a_page_that_cannot_be_made_does_not_stop_the_run(tmp_path, eager, monkeypatch):
    monkeypatch.setattr(live, "render", lambda page: 1 / 0)
    assert play(tmp_path, {}).summary["status"] == "finished"


def test_a_killed_run_is_reported_from_its_tables(tmp_path, capsys):
    with pytest.raises(Crash):
        play(folder := tmp_path / "my run", {7: crash})
    before = (folder / "summary.json").read_bytes()
    write_report(folder)
    text, command = said(folder), f"fedcl resume {shlex.quote(str(folder))}"
    assert "This run was killed at round 7 of 9, task 3 of 3" in text and command in text
    assert "Final" not in text and "in round 6: global model" in text
    assert (folder / "summary.json").read_bytes() == before
    assert main(["status", str(folder)]) == 0
    shown = capsys.readouterr().out
    assert "its process was killed" in shown and "Task: 3 of 3" in shown and "fedcl resume" in shown
    assert main(shlex.split(command)[1:]) == 0
    assert "Final accuracy" in said(folder) and not read_status(folder)["killed"]


def test_an_interrupted_run_says_so_at_once(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        play(tmp_path, {4: interrupt})
    assert "This run was interrupted at round 4 of 9, task 2 of 3" in said(tmp_path)
    assert "fedcl resume" in said(tmp_path) and "Running" not in said(tmp_path)


def test_a_diverged_run_has_no_final_score(tmp_path):
    with pytest.raises(RunError, match="diverged"):
        play(tmp_path, {}, model="mlp", training={"lr": 1e30})
    assert "The cause: training has diverged" in said(tmp_path) and "Final" not in said(tmp_path)


def test_a_killed_private_run_shows_all_that_it_has_spent(tmp_path):
    private = {"privacy": {"unit": "example", "epsilon": 3}, "training": {"batch_size": 64}}
    with pytest.raises(KeyboardInterrupt):
        play(tmp_path / "stopped", {2: interrupt}, **private)
    with pytest.raises(Crash):
        play(tmp_path / "killed", {2: crash}, **private)
    spent = fedcl.load_run(tmp_path / "stopped").summary["privacy"]["epsilon"]
    assert 0 < spent < 3
    assert Report(write_report(tmp_path / "killed")).after("Epsilon") == f"{spent:.3g}"


def test_an_interrupted_comparison_reports_its_finished_runs(tmp_path, monkeypatch):
    (tmp_path / "mine.yaml").write_text(json.dumps(SCENARIO))
    monkeypatch.chdir(tmp_path)
    command = ["compare", "mine.yaml", "--method", "fedavg", "fedprox", "--jobs", "1"]
    with monkeypatch.context() as patch:
        patch.setattr("fedcl.comparing.progress.ComparisonLog.ended", lambda *_: interrupt())
        assert main(command) == 130
    (out,) = (tmp_path / "runs").iterdir()
    rows = json.loads((out / "comparison.json").read_text())["rows"]
    assert [row["status"] for row in rows] == ["finished", "unfinished"]
    assert Report(out / "report.html").rows("score", "row") == [("fedavg",)]
    assert "fedprox: unfinished" in said(out)
    assert "Back to the comparison" in said(out / rows[0]["runs"][0]["folder"])
    assert main([*command, "--out", str(out), "--target", "0.999"]) == 0
    assert "unfinished" not in said(out) and "No row reached the target of 0.999" in said(out)
