import csv
import errno
import json
import math
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedcl import InputError, RunError, load_run
from fedcl.inference.trained import TrainedRun, file_name
from fedcl.results import RunFolder
from fedcl.results.tables import TABLES, encode_rows, read_rows

ROUND = (1, 2, 30, 40, 0.5, 1.5, np.float64(0.25), None, 0, 0, "merged")


@pytest.fixture
def folder(tmp_path):
    with RunFolder(tmp_path / "run").claim() as claimed:
        claimed.write_json("summary.json", {"format": 2, "metrics": {"final": 0.5}})
        yield claimed


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_rows_are_on_disk_as_soon_as_they_are_appended(folder):
    folder.append("rounds", [ROUND])
    assert (folder.path / "rounds.csv").read_text().splitlines() == [
        "round,clients,up_bytes,down_bytes,wall_s,simulated_s,train_loss,score,"
        "peer_bytes,wasted_bytes,outcome",
        "1,2,30,40,0.5,1.5,0.25,,0,0,merged",
    ]
    assert list(read_rows(folder.path, "rounds", *TABLES["rounds"])) == [list(ROUND)]


@pytest.mark.parametrize("name", ["summary.json", "scenario.yaml", "model.safetensors"])
def test_nothing_is_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="another folder"), RunFolder(tmp_path).claim():
        pass
    assert contents(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("work", ["comparison", "search"])
def test_a_run_keeps_out_of_a_folder_of_many(tmp_path, work):
    (tmp_path / f"{work}.json").write_text("{}")
    with pytest.raises(InputError, match=f"holds a {work}"), RunFolder(tmp_path).claim():
        pass


def test_a_later_format_is_neither_resumed_nor_asked_to_predict(tmp_path):
    (tmp_path / "summary.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="Upgrade fedcl"), RunFolder(tmp_path).claim(resume=True):
        pass
    with pytest.raises(InputError, match="Upgrade fedcl"):
        TrainedRun(tmp_path)
    assert list(contents(tmp_path)) == ["summary.json"]


def test_other_files_may_share_the_folder(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with RunFolder(tmp_path).claim():
        assert {"notes.txt", "rounds.csv"} <= set(contents(tmp_path))


def test_a_file_is_no_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="it is a file"), RunFolder(tmp_path / "file").claim():
        pass


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(tmp_path):
    script = (
        "import sys; from fedcl.results import RunFolder\n"
        "with RunFolder(sys.argv[1]).claim(): print(flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], **pipes) as other:
        other.stdout.readline()
        with pytest.raises(InputError, match="another run"), RunFolder(tmp_path).claim(resume=True):
            pass
        other.kill()
    with RunFolder(tmp_path).claim(resume=True) as folder:
        folder.append("rounds", [ROUND])
    assert list(read_rows(tmp_path, "rounds", "round")) == [[1]]


def test_rewinding_drops_later_rows_and_a_torn_one(folder):
    folder.append("rounds", [ROUND])
    marks = folder.marks()
    folder.append("rounds", [(2, *ROUND[1:])])
    with (folder.path / "rounds.csv").open("a") as file:
        file.write("3,2,")
    folder.rewind(marks)
    folder.append("rounds", [(7, *ROUND[1:])])
    assert list(load_run(folder.path).rounds["round"]) == [1, 7]
    with pytest.raises(InputError, match=r"messages\.csv has lost rows"):
        folder.rewind({**marks, "messages": marks["messages"] + 1})


@settings(deadline=None, database=None)
@given(st.text("'=+-@\t\r\n\", 0.1aé"))
@example("'=1")
@example("007")
def test_text_is_read_back_unchanged(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp()
    row = (1, text, "up", text, 4, None, None, None, text)
    (path / "messages.csv").write_bytes(encode_rows([list(TABLES["messages"]), row], 9))
    assert list(read_rows(path, "messages", "client", "outcome")) == [[text, text]]


def test_a_formula_is_text_to_a_spreadsheet_and_a_number_is_not(folder):
    folder.write_table("t.csv", ["=a", "b", "c", "d"], [("=1+1", "@x", "-1", -0.5)])
    rows = list(csv.reader((folder.path / "t.csv").read_text().splitlines()))
    assert rows == [["'=a", "b", "c", "d"], ["'=1+1", "'@x", "-1", "-0.5"]]


def test_json_has_no_nan(folder):
    folder.write_json("x.json", {"a": [math.nan, np.float32("inf"), np.int64(3)]})
    assert json.loads((folder.path / "x.json").read_text()) == {"a": [None, None, 3]}


def test_views_and_tied_tensors_give_the_bytes_of_plain_ones(folder):
    tied = torch.arange(6.0).reshape(2, 3).requires_grad_()
    folder.write_tensors("model.safetensors", {"a": tied, "b": tied, "t": tied.T})
    plain = {"t": torch.tensor([[0.0, 3], [1, 4], [2, 5]]), "b": tied + 0, "a": tied + 0}
    folder.write_tensors("clients/0.safetensors", plain)
    written = (folder.path / "model.safetensors").read_bytes()
    assert written == (folder.path / "clients/0.safetensors").read_bytes()
    assert torch.equal(load_run(folder.path).weights()["t"], plain["t"])


def test_a_full_disk_names_the_file_and_leaves_the_old_one(folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = contents(folder.path)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match=r"summary\.json: No space left"):
        folder.write_json("summary.json", {})
    assert contents(folder.path) == before


@pytest.mark.parametrize(
    ("summary", "message"),
    [
        (None, "is not a run"),
        ('{"format": 1, "met', "is damaged"),
        ("[]", "is damaged"),
        ("{}", "names no format"),
        ('{"format": 1}', "has no metrics"),
        ('{"format": 3}', "Upgrade fedcl"),
    ],
)
def test_what_cannot_be_loaded_says_why(tmp_path, summary, message):
    if summary:
        (tmp_path / "summary.json").write_text(summary)
    with pytest.raises(InputError, match=message):
        load_run(tmp_path)


def test_damaged_tables_and_weights_say_where(folder):
    result = load_run(folder.path)
    with pytest.raises(InputError, match="no global model"):
        result.weights()
    folder.write_text("model.safetensors", "junk")
    with pytest.raises(InputError, match=r"model\.safetensors is damaged"):
        result.weights()
    folder.append("rounds", [ROUND, ("two", *ROUND[1:])])
    with pytest.raises(InputError, match=r"rounds\.csv is damaged at line 3"):
        _ = result.rounds


def test_long_names_get_files_of_their_own(folder):
    for end in "12":
        folder.write_text(f"clients/{file_name('é' * 50 + end)}.safetensors", end)
    assert sorted(contents(folder.path / "clients").values()) == [b"1", b"2"]


def test_no_client_gets_a_file_name_that_windows_keeps_for_a_device():
    names = ["aux", "NUL", "com1", "auxiliary"]
    assert list(map(file_name, names)) == ["%61ux", "%4EUL", "%63om1", "auxiliary"]
