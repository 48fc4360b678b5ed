"""Taking an extension back, moving a project, and a run's status."""

import json
import shutil

import pytest

import fedcl
from fedcl.cli import main
from fedcl.core.errors import InputError, RunError
from fedcl.report import reporting
from fedcl.results import RunFolder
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


def test_a_rollback_that_is_cut_short_must_be_redone(project, monkeypatch):
    run = project / "runs" / "a"
    before, copy = own_files(run), rollback._copy
    extend(run, 3)

    def failing(source, target, names):
        copy(source, target, names[:2] if target == run else names)
        if target == run:
            raise OSError("no room")

    with monkeypatch.context() as patch, pytest.raises(RunError, match="no room"):
        patch.setattr(rollback, "_copy", failing)
        rollback.roll_back(run)
    with pytest.raises(InputError, match="was cut short"):
        extend(run, 4)
    assert rollback.roll_back(run) == 2 and own_files(run) == before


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
