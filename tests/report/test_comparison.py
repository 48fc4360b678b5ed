import json
import shutil

import pytest

from fedcl import load_run
from fedcl.report import write_report
from tests.report.folders import HOSTILE, Report


def test_the_figures_are_those_of_the_runs(comparison):
    report = Report(write_report(comparison))
    plain, small = (
        [load_run(run).metrics["final"] for run in sorted(comparison.glob(f"*up-{codec}_*"))]
        for codec in ("none", "int8")
    )
    # Two seeds: t is 12.706, and the standard error is half of their distance.
    mean, margin = sum(plain) / 2, 12.7062 * abs(plain[0] - plain[1]) / 2
    assert report.rows("score", "low", "high")[0] == pytest.approx(
        (mean - margin, mean + margin), abs=1e-4
    )
    paired = [seed for (seed,) in report.rows("differences", "mean", layer=1)]
    assert paired == pytest.approx([b - a for a, b in zip(plain, small, strict=True)], abs=1e-6)
    assert ("up=int8",) in report.rows("pareto-bytes", "row", layer=1)
    assert report.text[report.text.index("Fewest bytes") + 2] == "up=int8"


def test_it_links_to_the_reports_of_its_runs(comparison):
    write_report(run := next(comparison.glob("*up-none_*")))
    links = [a["href"] for tag, a in Report(write_report(comparison)).elements if tag == "a"]
    assert f"./{run.name}/report.html" in links


def test_the_table_alone_is_enough_and_may_hold_failures_and_two_kinds_of_score(
    comparison, tmp_path
):
    saved = json.loads((comparison / "comparison.json").read_text())
    first, second = saved["rows"]
    second |= {"method": HOSTILE[0], "scored_by": "nll"}
    nothing = dict.fromkeys(first) | {"variation": first["variation"], "seeds": 1}
    run = {"seed": 0, "status": "refused", "folder": None, "figures": {}, "notes": []}
    refusal = {"method": "odd", "status": "refused", "error": "no use", "seeds_finished": 0}
    saved["rows"].append(nothing | refusal | {"runs": [run]})
    (tmp_path / "comparison.json").write_text(json.dumps(saved))
    report = Report(write_report(tmp_path))
    assert "odd, up=none: no use" in report.text
    assert report.rows("score-nll", "row") == [(f"{HOSTILE[0]}, up=int8",)]
    assert len(report.rows("score-accuracy", "row")) == 1
    assert "img" not in dict(report.elements)


def test_a_later_format_is_refused(comparison, tmp_path):
    file = shutil.copyfile(comparison / "comparison.json", tmp_path / "comparison.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match="Upgrade fedcl"):
        write_report(tmp_path)
