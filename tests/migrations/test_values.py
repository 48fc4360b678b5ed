"""Values that format 1 stored in another way than today's."""

import json
import shutil
from pathlib import Path

import pytest

import fedcl
from fedcl.cli import main
from fedcl.migrations.comparisons import read_comparison
from fedcl.migrations.scenarios import checkpoint_settings, formerly_hashed
from fedcl.scenario import portable
from fedcl.scenario.comparison import changes

STORED = Path(__file__).parents[1] / "promises" / "stored-1b508e7"


@pytest.mark.parametrize(("quorum", "other"), [(None, 1), (1, None)])
def test_a_quorum_of_one_is_told_from_one_that_was_unset(quorum, other):
    def with_quorum(value):
        return fedcl.load_scenario({"data": "digits", "schedule": {"quorum": value}})

    [written] = formerly_hashed(portable(with_quorum(quorum)))
    assert written["schedule"]["quorum"] == 1
    stored = checkpoint_settings(written, {"schedule": {"quorum": quorum}})
    assert changes(stored, with_quorum(quorum)) == []
    assert changes(stored, with_quorum(other)) == [("schedule.quorum", quorum, other)]


def test_ranks_between_global_and_personal_models_are_withdrawn(tmp_path):
    folder = shutil.copytree(STORED / "comparison", tmp_path / "comparison")
    rows = read_comparison(folder)["rows"]
    assert [(row["scored_model"], row["scored_rows"]) for row in rows] == [("global", "own")] * 2
    assert rows[1]["pareto_bytes"] is not None

    file = folder / rows[1]["runs"][0]["folder"] / "summary.json"
    summary = json.loads(file.read_text())
    summary["scored"]["model"] = "local"
    file.write_text(json.dumps(summary))
    rows = read_comparison(folder)["rows"]
    assert [(row["scored_rows"], row["pareto_bytes"]) for row in rows] == [("unlike", None)] * 2
    assert "not ranked" in rows[0]["caution"]


@pytest.mark.parametrize("name", ["ewc", "deployment/server", "comparison"])
def test_a_folder_of_the_first_release_has_a_report(tmp_path, name):
    folder = shutil.copytree(STORED / name, tmp_path / "folder")
    assert main(["report", str(folder)]) == 0
    assert (folder / "report.html").is_file()


def test_a_finished_run_of_the_first_release_was_scored_in_its_last_round():
    summary = fedcl.load_run(STORED / "ewc").summary
    assert (summary["scored"]["round"], summary["scored"]["missing"]) == (summary["rounds"], [])
