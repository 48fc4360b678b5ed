"""The manual is true: its commands run, its scenarios load and its links lead somewhere."""

import csv
import json
import re
import shlex
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from fedcl.cli import main
from fedcl.scenario import load_scenario
from fedcl.scenario.shipped import shipped_presets, shipped_scenarios
from fedcl.testing import check_method
from tests.promises import hooks

ROOT = Path(__file__).parents[1]
README, TUTORIAL = ROOT / "README.md", ROOT / "docs/tutorial.md"
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
PAGES = sorted(ROOT.glob("*.md")) + sorted(
    page
    for folder in ROOT.iterdir()
    if not folder.name.startswith(".") and not (folder / "pyvenv.cfg").exists()
    if folder.name not in ("runs", "shared", "build", "dist")
    for page in folder.rglob("*.md")
)


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def blocks(page, language):
    found = FENCED.findall(page.read_text(encoding="utf-8"))
    return [text for kind, text in found if kind == language]


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    """As GitHub makes them from headings."""
    found = []
    for heading in re.findall(r"^#+ (.*)", prose(page), re.MULTILINE):
        words = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", heading).strip().lower()
        found.append(re.sub(r"[^\w -]", "", words).replace(" ", "-"))
    return {f"{a}-{n}" if (n := found[:at].count(a)) else a for at, a in enumerate(found)}


def broken_links(page):
    text = re.sub(r"`[^`]*`", "code", prose(page))
    for link in re.findall(r"\]\(([^)\s]+)", text):
        parts = urlsplit(link)
        target = page.parent / unquote(parts.path) if parts.path else page
        if parts.scheme:
            continue
        if not target.exists() or (parts.fragment and parts.fragment not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_broken_link_would_be_found(tmp_path):
    page = tmp_path / "a.md"
    links = "[a](#the---set-flag) [b](a.md#gone) [c](b.md) `[d](c.md)` [e](#comment)"
    page.write_text(f"# The `--set` flag\n{links}\n```sh\n# comment\n```\n", encoding="utf-8")
    assert list(broken_links(page)) == ["a.md#gone", "b.md", "#comment"]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=name_of(page))
        for page in PAGES
        for text in blocks(page, "yaml")
        if re.search(r"^data:", text, re.MULTILINE)  # the one key without a default
    ],
)
def test_scenarios_in_the_manual_load(text, tmp_path):
    (tmp_path / "shown.yaml").write_text(text, encoding="utf-8")
    scenario = load_scenario(tmp_path / "shown.yaml")
    for method in (None, *scenario.methods):
        assert load_scenario(tmp_path / "shown.yaml", method=method).data.kind in text


@pytest.mark.parametrize("name", shipped_scenarios())
def test_shipped_scenarios_load_with_each_of_their_methods(name):
    scenario = load_scenario(name)
    assert scenario.description, "`fedcl list` shows it"
    for method in scenario.methods:
        assert load_scenario(name, method=method).method == method


@pytest.mark.parametrize("name", shipped_presets())
def test_shipped_presets_load(name):
    assert load_scenario({"data": "digits"}, method=name).method == name
    assert shipped_presets()[name].read_text(encoding="utf-8").startswith("# "), "for `fedcl list`"


def test_the_page_of_hooks_is_current():
    current = (ROOT / "docs/hooks.md").read_text(encoding="utf-8") == hooks.page()
    assert current, "Run: python -m tests.promises.hooks > docs/hooks.md"


def test_the_strategy_with_a_part_of_its_own_keeps_the_contract(tmp_path):
    (code,) = (own for own in blocks(ROOT / "docs/extending.md", "python") if "ByProgress" in own)
    (tmp_path / "by_progress.py").write_text(code, encoding="utf-8")
    kind = "by_progress:ByProgress"
    check_method(strategy=kind, base=tmp_path, off={"strategy.power": 0})
    scenario = tmp_path / "mine.yaml"
    scenario.write_text(f"data: digits\nstrategy: {kind}\nschedule: {{rounds_per_task: 1}}\n")
    assert main(["run", str(scenario), "--out", str(tmp_path / "run")]) == 0
    assert list(summary(tmp_path / "run")["communication"]["parts"]["up"]) == ["weights", "moved"]


def test_a_run_writes_a_report(tmp_path):
    short = "--set schedule.rounds_per_task=1"
    assert main(["run", "quickstart", *short.split(), "--out", str(tmp_path)]) == 0
    assert "Task matrix" in (tmp_path / "report.html").read_text(encoding="utf-8")


def follow(page):
    """Carry out the page's `fedcl` commands, all in this process."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        program, *arguments = shlex.split(line, comments=True) or [""]
        if program == "fedcl":
            jobs = ["--jobs", "1"] if arguments[0] == "compare" else []
            assert main([*arguments, *jobs]) == 0, line
            if "--out" in arguments:
                assert Path(arguments[arguments.index("--out") + 1], "report.html").is_file()


def summary(folder):
    return json.loads((folder / "summary.json").read_text(encoding="utf-8"))


def final(folder):
    return summary(folder)["metrics"]["final"]


def seconds(folder):
    return summary(folder)["time"]["simulated_s"]


def rows(folder, table):
    with (folder / f"{table}.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def run_in(comparison, prefix):
    (folder,) = Path("runs", comparison).glob(f"{prefix}_*")
    return folder


@pytest.mark.slow
def test_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow(README)
    plain, ewc, replay = (final(run_in("methods", name)) for name in ("fedavg", "ewc", "replay"))
    assert final(Path("runs/plain")) == plain
    assert min(ewc, replay) > plain + 0.05


@pytest.mark.slow
def test_the_tutorial(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("pairs.yaml").write_text(blocks(TUTORIAL, "yaml")[0], encoding="utf-8")
    follow(TUTORIAL)

    fedavg, replay = Path("runs/fedavg"), Path("runs/replay")
    *earlier, last = summary(fedavg)["tasks"].values()
    assert max(earlier) < 0.1 and last > 0.9
    assert summary(fedavg)["metrics"]["forgetting"] > 0.9  # each was learned first
    assert (final(fedavg), final(replay)) == pytest.approx((0.2, 0.9), abs=0.05)
    assert summary(replay)["communication"] == summary(fedavg)["communication"]

    for method in ("fedavg", "replay"):
        exact, small = (run_in("table", f"{method}_up-{codec}") for codec in ("none", "int8"))
        assert rows(exact, "holdings") == rows(small, "holdings") == rows(fedavg, "holdings")
        sent = [summary(run)["communication"]["up_bytes"] for run in (exact, small)]
        assert sent[1] / sent[0] == pytest.approx(1 / 5, abs=0.03)
        assert final(small) == pytest.approx(final(exact), abs=0.02)
        assert 0.7 < seconds(small) / seconds(exact) < 1

    waiting, buffered = run_in("slow", "fedavg"), run_in("slow", "fedbuff")
    assert seconds(buffered) / seconds(waiting) == pytest.approx(0.1, abs=0.02)
    assert (final(waiting), final(buffered)) == pytest.approx((0.2, 0.2), abs=0.05)
    assert summary(buffered)["rounds"] == 30
    sent = [summary(run)["communication"]["up_bytes"] for run in (waiting, buffered)]
    assert sent[1] / sent[0] == pytest.approx(1 / 2, abs=0.05)

    (comparing,) = (text for text in blocks(TUTORIAL, "sh") if "runs/table" in text)
    capsys.readouterr()
    assert main(shlex.split(comparing)[1:]) == 0
    assert "0 runs to do, 4 finished already" in capsys.readouterr().err
