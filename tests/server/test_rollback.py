"""Taking an extension back, moving a project, and a run's status."""

import json
import shutil

import pytest

import fedcl
from fedcl.cli import main
from fedcl.core.errors import InputError, RunError
from fedcl.report import reporting, write_report
from fedcl.results import RunFolder
from fedcl.results.tables import TABLES, read_rows
from fedcl.server import rollback
from tests.server.interruptions import contents

NET = """from torch import nn
def net(input_shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(input_shape[0], outputs))
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.setattr(reporting, "try_report", lambda *_: None)
    (folder := tmp_path / "project" / "data").mkdir(parents=True)
    rows = (f"{n * 7 % 11},{n * 5 % 13},{'ab'[n * 3 % 7 > 3]}\n" for n in range(60))
    (folder / "t.csv").write_text("x,z,y\n" + "".join(rows))
    (folder.parent / "moved_net.py").write_text(NET)
    scenario = {
        "data": {"kind": "files", "path": "data/t.csv", "label": "y"},
        "clients": {"count": 2},
        "model": {"kind": "moved_net.py:net"},
        "schedule": {"rounds_per_task": 2},
    }
    (folder.parent / "s.yaml").write_text(json.dumps(scenario))
    fedcl.run(folder.parent / "s.yaml", folder.parent / "runs" / "a", device="cpu")
    return folder.parent


def extend(run, rounds):
    longer = {"schedule.rounds_per_task": rounds}
    return fedcl.resume(run, extend=fedcl.load_scenario(run / "scenario.yaml", overrides=longer))


def own_files(run):
    apart = (rollback.EARLIER, rollback.UNDONE, "checkpoint")
    return {name: data for name, data in contents(run).items() if not name.startswith(apart)}


def test_each_extension_can_be_taken_back_and_made_again(project, capsys):
    run = project / "runs" / "a"
    endings = [own_files(run)]
    for rounds in (3, 5):
        extend(run, rounds)
        endings.append(own_files(run))
    for expected in (endings[1], endings[0]):
        assert main(["rollback", str(run)]) == 0
        assert own_files(run) == expected
    assert fedcl.load_run(run / rollback.UNDONE).summary["rounds"] == 3
    assert main(["rollback", str(run)]) == 2 and "nothing to go back to" in capsys.readouterr().err
    extend(run, 3)
    assert own_files(run)["model.safetensors"] == endings[1]["model.safetensors"]


@pytest.mark.parametrize("step", ["clear", "sync_folder", "discard"])
def test_a_rollback_that_is_cut_short_must_be_redone(project, monkeypatch, step):
    run = project / "runs" / "a"
    before = own_files(run)
    extend(run, 3)
    whole_step = getattr(rollback, step)

    def failing(path):
        if step != "discard":
            whole_step(path)
        raise OSError("no room")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="no room"):
        patch.setattr(rollback, step, failing)
        rollback.roll_back(run)
    with pytest.raises(InputError, match="was cut short"):
        rollback.check_whole(run)
    assert rollback.roll_back(run) == 2 and own_files(run) == before


def tables_of(run):
    return {table: list(read_rows(run, table, *columns)) for table, columns in TABLES.items()}


def test_an_ending_copies_no_table_and_still_reads_as_the_run_did(project):
    run = project / "runs" / "a"
    before = tables_of(run)
    had = {file.stat().st_ino for file in run.rglob("*") if file.is_file()}
    extend(run, 3)
    ending = run / "earlier/000002"
    files = [file for file in ending.rglob("*") if file.is_file()]
    assert [file.name for file in files if file.stat().st_ino not in had] == ["lengths.json"]
    assert not (ending / "evaluations.csv").exists()
    assert tables_of(ending) == before != tables_of(run)
    assert fedcl.load_run(ending).rounds["round"].tolist() == [1, 2]
    assert write_report(ending).is_file()


def test_endings_keep_their_tables_when_the_run_starts_over(project):
    run = project / "runs" / "a"
    first = own_files(run)
    extend(run, 3)
    second = own_files(run)
    extend(run, 4)
    shutil.rmtree(run / "checkpoint")
    (run / "summary.json").unlink()
    fedcl.resume(run)
    for expected in (second, first):
        rollback.roll_back(run)
        assert own_files(run) == expected


def test_an_ending_with_copies_of_the_tables_is_restored_under_a_later_one_without(project):
    run = project / "runs" / "a"
    first = own_files(run)
    extend(run, 3)
    (run / "earlier/000002/lengths.json").unlink()
    for name in (f"{table}.csv" for table in TABLES):
        (run / "earlier/000002" / name).write_bytes(first[name])
    extend(run, 4)
    assert [rollback.roll_back(run), rollback.roll_back(run)] == [3, 2]
    assert own_files(run) == first


def test_a_run_that_has_lost_shared_rows_is_not_rolled_back(project):
    run = project / "runs" / "a"
    extend(run, 3)
    (run / "messages.csv").write_text("round\n")
    before = contents(run)
    with pytest.raises(InputError, match=r"messages\.csv, which has lost them"):
        rollback.roll_back(run)
    assert contents(run) == before


def test_a_moved_project_finds_its_data_and_its_own_code(project, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    moved = shutil.move(project, tmp_path / "elsewhere" / "renamed")
    result = extend(moved / "runs" / "a", 3)
    assert result.summary["rounds"] == 3
    assert result.scenario.data.path == (moved / "data" / "t.csv").resolve()


def test_status_tells_a_running_run_from_a_finished_one(project, capsys):
    run = project / "runs" / "a"
    assert main(["status", str(run)]) == 0
    assert "State: finished\nRound: 2 of 2\n" in capsys.readouterr().out
    with RunFolder(run).claim(resume=True):
        assert main(["status", str(run), "--json"]) == 0
    status, sent = json.loads(capsys.readouterr().out), fedcl.load_run(run).summary["communication"]
    assert (status["state"], status["up_bytes"]) == ("running", sent["up_bytes"])
    assert main(["status", str(project)]) == main(["retire", str(run), "0"]) == 2
