"""Reading a folder of format 1 leaves it alone, and an upgrade can be killed at any moment."""

import json
import os
import shutil
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch

import fedcl
from fedcl.client.state import STORED
from fedcl.core import archive
from fedcl.migrations.archives import read_archive
from fedcl.migrations.folders import upgrade_site
from fedcl.migrations.records import read_data_record, read_owner
from fedcl.server import checkpoint, rollback
from tests.server.interruptions import Crash, contents

PROMISES = Path(__file__).parents[1] / "promises"
CPU = torch.device("cpu")


def what_a_run_holds(run):
    saved, _ = checkpoint.load(run, CPU, pytest.fail)
    result = fedcl.load_run(run)
    return archive.digest(saved), result.summary, read_data_record(run / "data.json")


def what_a_site_holds(site):
    states = [read_archive(file, STORED, CPU) for file in sorted(site.glob("states/*.safetensors"))]
    return archive.digest(states), read_owner(site / "site.json")


RUN = checkpoint.upgrade, what_a_run_holds
SITE = lambda folder: upgrade_site(folder, STORED), what_a_site_holds
FOLDERS = {
    "stored-1b508e7/deployment/server": RUN,
    "stored-6aaa6ce/private/server": RUN,
    "stored-1b508e7/finished-site": SITE,
    "stored-6aaa6ce/private/east": SITE,
}


def fail_at(patch, moment, failure):
    """Make one of the operations that change a file raise, counting from 0."""
    moments = count()

    def operate(real, *arguments, **options):
        if next(moments) == moment:
            raise failure
        return real(*arguments, **options)

    for name in ("open", "fsync", "replace", "unlink"):
        patch.setattr(os, name, partial(operate, getattr(os, name)))
    return moments


@pytest.mark.slow
@pytest.mark.parametrize("failure", [Crash(), OSError(28, "No space left")], ids=["kill", "full"])
@pytest.mark.parametrize("name", FOLDERS)
def test_an_upgrade_that_fails_at_any_moment_loses_nothing(tmp_path, monkeypatch, name, failure):
    upgrade, held = FOLDERS[name]
    whole = shutil.copytree(PROMISES / name, tmp_path / "whole")
    before = held(whole)
    with monkeypatch.context() as patch:
        moments = fail_at(patch, None, failure)
        upgrade(whole)
    operations = next(moments)
    assert operations >= 12
    for moment in range(operations):
        folder = shutil.copytree(PROMISES / name, tmp_path / str(moment))
        with monkeypatch.context() as patch:
            fail_at(patch, moment, failure)
            with suppress(Crash, fedcl.RunError):
                upgrade(folder)
        assert held(folder) == before, moment
        upgrade(folder)
        assert contents(folder) == contents(whole), moment


@pytest.mark.parametrize("name", FOLDERS)
def test_an_upgrade_writes_todays_names_and_leaves_the_logs_alone(tmp_path, name):
    upgrade, _ = FOLDERS[name]
    folder = shutil.copytree(PROMISES / name, tmp_path / "folder")
    upgrade(folder)
    [head] = [*folder.glob("summary.json"), *folder.glob("site.json")]
    assert json.loads(head.read_text())["format"] == 2
    for file in [*folder.glob("states/*"), *folder.glob("checkpoint/*/*")]:
        archive.read(file, checkpoint.TYPES, CPU)
    for log in folder.glob("*.jsonl"):
        assert log.read_bytes() == (PROMISES / name / log.name).read_bytes()


def test_reading_leaves_a_run_as_it_is(tmp_path):
    run = shutil.copytree(PROMISES / "stored-1b508e7" / "ewc", tmp_path / "run")
    before = contents(run)
    assert fedcl.load_run(run).metrics["baseline"] is None
    fedcl.load_run(run).model()
    fedcl.resume(run, device="cpu")
    assert contents(run) == before


def test_a_rollback_restores_the_tables_that_methods_wrote_under_format_1(tmp_path):
    run = shutil.copytree(PROMISES / "stored-1b508e7" / "ewc", tmp_path / "run")
    (run / "growth.csv").write_text("units\n4\n")
    longer = fedcl.load_scenario(run / "scenario.yaml", overrides={"tasks.per_client": 3})
    fedcl.resume(run, extend=longer, device="cpu")
    (run / "growth.csv").unlink(missing_ok=True)
    rollback.roll_back(run)
    assert (run / "growth.csv").read_text() == "units\n4\n"


def test_a_scenario_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "scenario.yaml").write_text("format: 3\ndata: digits\n")
    with pytest.raises(fedcl.InputError, match=r"has format 3.*Upgrade fedcl"):
        fedcl.load_scenario(tmp_path / "scenario.yaml")
