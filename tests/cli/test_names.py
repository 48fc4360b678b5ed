"""Names that look like markup, formulas or terminal commands are shown and saved as text."""

import csv
import json
from pathlib import Path

import pytest

import fedcl
from fedcl.cli import main
from fedcl.cli.terminal import show_table

NAME = "=A1<b>[red]x[/blue]:smile:"
OWN = f"""\
from dataclasses import replace
from fedcl.data.sources.digits import Digits

class Named(Digits):
    def read(self):
        return replace(super().read(), label_names=({NAME!r}, *"123456789"))
"""


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    Path("named.py").write_text(OWN)
    scenario = {
        "name": f"{NAME}\x1b[2J",
        "data": "named:Named",
        "tasks": {"kind": "split", "count": 2},
        "clients": {"count": 2},
        "model": {"hidden": []},
        "training": {"steps": 1},
        "schedule": {"rounds_per_task": 1},
        "methods": {NAME: {"strategy": "local"}},
    }
    Path("mine.yaml").write_text(json.dumps(scenario))

    def command(verb, *words):
        status = main([verb, "mine.yaml", *words])
        out, err = capsys.readouterr()
        assert status == 0, err
        assert "\x1b[2J" not in out + err
        assert f"{NAME}\\x1b[2J" in out
        return out

    return command


def test_describe_shows_a_label_as_it_is(command):
    assert f"{NAME}: " in command("describe")


def test_run_keeps_the_name(command):
    command("run", "--out", "run", "--device", "cpu")
    assert fedcl.load_run("run").summary["name"] == f"{NAME}\x1b[2J"


def test_compare_keeps_a_methods_name_in_every_form(command):
    out = command("compare", "--method", NAME, "--jobs", "1", "--device", "cpu", "--out", "out")
    assert f"\n{NAME} " in out
    with Path("out/comparison.csv").open(newline="") as file:
        assert [row["method"] for row in csv.DictReader(file)] == [f"'{NAME}"]
    latex = Path("out/comparison.tex").read_text("utf-8")
    assert r"=A1\textless{}b\textgreater{}{[}red{]}x{[}/blue{]}:smile: &" in latex


def test_a_table_shows_a_client_as_it_is(capsys):
    show_table(["client"], [[NAME]])
    assert NAME in capsys.readouterr().out
