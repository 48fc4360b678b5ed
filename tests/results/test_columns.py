"""Tables read by column, and the figures of a run with more tasks than a chart shows."""

import numpy as np
import pytest

import fedcl
from fedcl.core.errors import InputError
from fedcl.report.saved_run import SavedRun
from fedcl.report.scores import MOST_TASKS, ScoreHistory
from fedcl.results import RunFolder, columns
from fedcl.results.tables import TABLES

TASKS = MOST_TASKS + 5
ROWS = [
    (1, "=north", 0, 1, 1, 'a "task",\non two lines', "global", "test", 0.1, 7),
    (2, "007", 1, 0, 2, "NA", "global", "test", None, 0),
]


@pytest.mark.parametrize("large_bytes", [0, 1 << 20])
def test_both_readers_give_the_cells_as_written_and_name_damage(tmp_path, monkeypatch, large_bytes):
    monkeypatch.setattr(columns, "LARGE_BYTES", large_bytes)
    RunFolder(tmp_path).write_table("evaluations.csv", list(TABLES["evaluations"]), ROWS)
    read = columns.read_columns(tmp_path, "evaluations")
    assert list(zip(*(column.tolist() for column in read.values()), strict=True)) == ROWS
    with (tmp_path / "evaluations.csv").open("a") as file:
        file.write("x,a,1,0,2,b,global,test,0.5,3\n")
    with pytest.raises(InputError, match="damaged at line 5"):
        columns.read_columns(tmp_path, "evaluations")


def test_tasks_that_no_chart_shows_still_count_in_each_clients_final_score(tmp_path):
    scenario = {
        "data": "digits",
        "tasks": {"kind": "permuted", "count": TASKS},
        "clients": {"count": 2},
        "model": "linear",
        "training": {"steps": 1},
        "schedule": {"rounds_per_task": 1},
    }
    result = fedcl.run(scenario, tmp_path, device="cpu")
    scores = result.evaluations
    history = ScoreHistory(SavedRun.read(tmp_path))
    last = scores[scores["round"] == TASKS]
    assert history.last[0] == pytest.approx(last.groupby("client")["score"].mean().to_dict())
    shown, note = history.shown()
    assert f"{MOST_TASKS} of {TASKS} tasks" in note
    means = scores.groupby(["stage", "position"])["score"].mean()
    cells = [cell for cell in means.index if cell[1] in shown]
    np.testing.assert_allclose([history.matrix[cell].value for cell in cells], means[cells])
