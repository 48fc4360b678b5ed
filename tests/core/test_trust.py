"""Opening someone else's run folder runs none of its code."""

import shutil
import sys
import uuid

import numpy as np
import pytest
import yaml

import fedcl
from fedcl.cli import main
from fedcl.runner.simulation import launch
from tests.server.interruptions import Crash, Watch, crash

MARK = "import pathlib\npathlib.Path(__file__).with_name('ran').touch()\n"
NET = """
from torch import nn

def Net(shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, outputs))
"""
SCENARIO = {
    "data": "digits",
    "clients": {"count": 2},
    "schedule": {"rounds_per_task": 2},
    "checkpoint": {"every": 1},
}
REFUSED = "new to you or has changed.*--trust-code"


@pytest.fixture
def user(tmp_path, monkeypatch):
    """Makes this process another user, who has run nothing. It forgets their modules, too."""

    def become(name):
        monkeypatch.setenv("FEDCL_TRUST", str(tmp_path / "users" / name))
        for key, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(tmp_path)):
                del sys.modules[key]
        for mark in tmp_path.rglob("ran"):
            mark.unlink()

    become("author")
    yield become
    become("nobody")


def own_run(folder, files, model="helper:Net", stopped=False):
    folder.mkdir()
    for name, text in files.items():
        (folder / name).write_text(text)
    scenario = fedcl.load_scenario(SCENARIO | {"model": model, "base": str(folder)})
    if stopped:
        with pytest.raises(Crash):
            launch(scenario, folder / "run", watch=Watch({2: crash}))
    else:
        launch(scenario, folder / "run")
    return folder / "run"


def edit(run, **keys):
    file = run / "scenario.yaml"
    file.write_text(yaml.safe_dump(yaml.safe_load(file.read_text()) | keys))


def exit_status(*words):
    try:
        return main([str(word) for word in words]) or 0
    except SystemExit as stop:
        return stop.code or 0


def test_another_user_runs_the_code_only_by_trusting_it(tmp_path, user, capsys):
    run, ran = own_run(tmp_path / "a", {"helper.py": MARK + NET}), tmp_path / "a" / "ran"
    np.savez(rows := tmp_path / "rows.npz", x=np.zeros((1, 1, 8, 8), dtype=np.float32))
    user("reader")
    result = fedcl.load_run(run)
    assert result.metrics["final"] is not None
    assert exit_status("report", run) == 0
    for opens in (result.model, lambda: result.scenario):
        with pytest.raises(fedcl.InputError, match=REFUSED):
            opens()
    assert exit_status("predict", run, rows) == 2
    assert "helper.py" in capsys.readouterr().err.replace("\n", "")
    assert not ran.exists()

    assert exit_status("predict", run, rows, "--trust-code") == 0
    assert ran.exists()
    assert exit_status("predict", run, rows) == 0
    user("another")
    assert len(fedcl.load_run(run, trust_code=True).model().labels) == 10


def test_resume_asks_for_trust_too(tmp_path, user):
    run = own_run(tmp_path / "a", {"helper.py": MARK + NET}, stopped=True)
    user("reader")
    assert exit_status("resume", run) == 2
    assert not (tmp_path / "a" / "ran").exists()
    assert fedcl.resume(run, trust_code=True).summary["status"] == "finished"


@pytest.mark.parametrize("changed", ["helper.py", "blocks.py"])
def test_files_are_known_by_content_and_not_by_place(tmp_path, user, changed):
    files = {"helper.py": "from blocks import Net\n", "blocks.py": NET}
    own_run(tmp_path / "a", files)
    moved = shutil.copytree(tmp_path / "a", tmp_path / "b")
    edit(moved / "run", base=str(moved))
    user("author")
    assert len(fedcl.load_run(moved / "run").model().labels) == 10

    (moved / changed).write_text(MARK + files[changed])
    user("author")
    with pytest.raises(fedcl.InputError, match=f"has changed: .*{changed}"):
        fedcl.load_run(moved / "run").model()
    assert not (moved / "ran").exists()


def test_a_module_from_the_working_directory_is_known_by_content(tmp_path, user, monkeypatch):
    name, folder = f"net_{uuid.uuid4().hex}", tmp_path / "here"
    folder.mkdir()
    (folder / f"{name}.py").write_text(NET)
    monkeypatch.syspath_prepend(folder)
    run = own_run(tmp_path / "a", {}, f"{name}:Net")
    user("author")
    assert len(fedcl.load_run(run).model().labels) == 10

    (folder / f"{name}.py").write_text(MARK + NET)
    user("author")
    with pytest.raises(fedcl.InputError, match=REFUSED):
        fedcl.load_run(run).model()
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("section", ["model", "data", "learner", "strategy"])
def test_an_installed_callable_is_not_called(tmp_path, user, section):
    run = own_run(tmp_path / "a", {}, "mlp", stopped=True)
    edit(run, **{section: {"kind": "builtins:print"}})
    with pytest.raises(fedcl.InputError, match="has changed: 'builtins:print'"):
        fedcl.resume(run)


def test_a_data_path_that_names_code_is_not_read(tmp_path, user):
    run = own_run(tmp_path / "a", {"rows.py": MARK}, "mlp", stopped=True)
    edit(run, data={"kind": "files", "path": "rows:load"}, base=str(tmp_path / "a"))
    with pytest.raises(fedcl.InputError, match=REFUSED):
        fedcl.resume(run)
    assert not (tmp_path / "a" / "ran").exists()


def test_a_known_file_does_not_vouch_for_what_it_imports(tmp_path, user):
    run = own_run(tmp_path / "a", {"helper.py": "from pprint import pprint\n" + NET})
    edit(run, model="helper:pprint")
    with pytest.raises(fedcl.InputError, match="does not define"):
        fedcl.load_run(run).model()


@pytest.mark.slow
def test_a_comparison_does_not_run_the_code_of_a_run_that_was_put_in_its_folder(tmp_path, user):
    source = tmp_path / "s.yaml"
    source.write_text(yaml.safe_dump(SCENARIO))
    assert exit_status("compare", source, "--out", tmp_path / "table") == 0
    (tmp_path / "helper.py").write_text(MARK + NET)
    [stored] = (tmp_path / "table").rglob("scenario.yaml")
    edit(stored.parent, model="helper:Net", base=str(tmp_path))
    assert exit_status("compare", source, "--out", tmp_path / "table") == 1
    assert not (tmp_path / "ran").exists()
