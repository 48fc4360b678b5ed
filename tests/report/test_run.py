import json
import math
import subprocess
import sys
import tracemalloc
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file

from fedcl.executor import prepare
from fedcl.report import read_page, try_report, write_report
from fedcl.results import RunFolder, write_holdings
from fedcl.results.tables import read_rows
from fedcl.scenario import load_scenario
from tests.report.folders import HOSTILE, Report, a_round, crowd, hostile, two_clients, write_run


@pytest.fixture(scope="module")
def paper(tmp_path_factory):
    return Report(write_report(two_clients(tmp_path_factory.mktemp("paper"))))


def test_it_opens_with_the_answer(paper):
    # The clients end on (0.4 + 0.6) / 2 and (0.8 + 1) / 2, and forget 0.4 and 0.2.
    assert paper.after("Final accuracy") == "70.0%"
    assert paper.after("Forgetting") == "30.0 pp"
    assert paper.after("Worst client") == "50.0%"
    assert paper.after("Sent") == "800 bytes"


def test_the_matrix_and_the_curves_are_means_over_clients(paper):
    assert paper.rows("matrix", "when", "task", "score") == [
        ("untrained", "x", 0.2),
        ("untrained", "y", 0.1),
        ("after x", "x", 0.9),
        ("after x", "y", 0.3),
        ("at the end", "x", 0.6),
        ("at the end", "y", 0.8),
    ]
    assert paper.rows("scores", "task", "round", "score") == [
        ("x", 0, 0.2),
        ("x", 1, 0.9),
        ("y", 1, 0.3),
        ("x", 2, 0.6),
        ("y", 2, 0.8),
    ]
    assert paper.rows("score-bytes", "bytes", "score") == [(400, 0.9), (800, 0.7)]


def test_the_timeline_has_stragglers_drop_outs_and_task_changes(paper):
    assert sorted(paper.rows("timeline", "client", "from", "to", "outcome")) == [
        ("a", 0, 4, "merged"),
        ("a", 4, 8, "late"),
        ("b", 4, 5, "merged"),
        ("b", 5, 6, "merged"),
    ]
    assert paper.rows("timeline", "client", "outcome", layer=1) == [("a", "late"), ("b", "dropped")]
    assert paper.rows("timeline", "client", "from", layer=2) == [("a", 4), ("b", 4)]
    assert paper.specs["timeline"]["layer"][0]["encoding"]["y"]["scale"]["domain"] == ["b", "a"]
    lengths = paper.rows("job-times", "from", "outcome", "jobs")
    assert sorted(lengths) == [(1, "merged", 2), (4, "late", 1), (4, "merged", 1)]
    assert "Over all clients, 2 of 5 jobs were not merged." in paper.text


def test_under_a_loss_the_worst_client_is_the_highest(tmp_path):
    evaluations = [(1, "a", 1, 1, "x", 10.0), (1, "b", 1, 1, "x", 30.0)]
    report = Report(write_report(write_run(tmp_path, evaluations, score="nll")))
    assert (report.after("Final NLL"), report.after("Worst client")) == ("20.00", "30.00")


def test_a_client_that_diverged_leaves_a_gap_and_no_flattering_mean(tmp_path):
    evaluations = [
        (r, client, 1, 1, "x", math.nan if (r, client) == (2, "b") else r)
        for r in (1, 2, 3)
        for client in "ab"
    ]
    write_run(tmp_path, evaluations, rounds=[a_round(r, 0) for r in (1, 2, 3)], score="nll")
    assert Report(write_report(tmp_path)).rows("scores", "round", "score") == [(1, 1), (3, 3)]


def test_a_run_that_failed_at_once_says_so(tmp_path):
    report = Report(write_report(write_run(tmp_path, [], status="failed", error="it diverged")))
    assert "This run failed at round 0, 0 bytes sent. The cause: it diverged" in report.text
    assert list(report.specs) == ["compass"]


def test_metrics_that_it_has_never_heard_of_are_shown(tmp_path):
    file = two_clients(tmp_path, resources={"cache": {"peak_bytes": 2000}}) / "summary.json"
    summary = json.loads(file.read_text())
    summary["metrics"] |= {"new_measure": 0.125, "other_measure": None}
    file.write_text(json.dumps(summary))
    report = Report(write_report(tmp_path))
    assert (report.after("new measure"), report.after("cache peak bytes")) == ("0.125", "2.0 kB")
    assert "rows at once: pooled, pooled incremental. Not measured:" in " ".join(report.text)
    assert "other measure" not in report.text


def test_the_spread_is_shown_in_the_units_of_the_score(tmp_path):
    spread = {"final": {"std": 0.2, "worst": 0.5, "worst_client": "a"}}
    text = Report(write_report(two_clients(tmp_path, spread=spread))).text
    assert text[text.index("worst client") + 1 :][:4] == ["final", "20.0 pp", "50.0%", "a"]


def test_what_a_client_holds_has_a_row_for_each_task(tmp_path):
    sizes = {"parameters": [1200.0, 1500.0], "stored_bytes": [0.0, 2500.0]}
    text = Report(write_report(two_clients(tmp_path, resources={"after_each_task": sizes}))).text
    assert text[text.index("after its") + 1 :][:8] == [
        *("parameters", "stored"),
        *("1st task", "1,200", "0 bytes"),
        *("2nd task", "1,500", "2.5 kB"),
    ]


def test_names_stay_text(tmp_path):
    report, (html, formula, template, builtin) = Report(write_report(hostile(tmp_path))), HOSTILE
    tags = Counter(tag for tag, _ in report.elements)
    assert (tags["img"], tags["script"]) == (0, 2)
    assert {html, formula, template, r"\x00\ud800"} <= set(report.text)
    assert (html, template, 3) in report.rows("holdings", "client", "label", "rows")
    assert set(report.rows("clients", "client")) == {(html,), (builtin,)}
    assert (formula, html, -0.25) in report.rows("attention", "borrower", "lender", "attention")


def test_the_clock_of_real_sites_is_not_called_simulated(tmp_path):
    file = two_clients(tmp_path) / "summary.json"
    summary = json.loads(file.read_text())
    summary["communication"]["wire"] = {"training": {"up_bytes": 9}}
    file.write_text(json.dumps(summary))
    report = Report(write_report(tmp_path))
    assert report.after("Real time") == "8 s"
    assert "simulated time" not in f"{report.text} {report.specs}".lower()


def test_a_small_run_has_a_report_of_about_half_a_megabyte(tmp_path):
    assert write_report(hostile(tmp_path)).stat().st_size < 550_000


def test_ten_thousand_clients_stay_readable_and_small(tmp_path):
    path = write_report(crowd(tmp_path, 10_000, 1))
    report = Report(path)
    assert path.stat().st_size < 2_000_000
    assert len(set(report.rows("timeline", "client"))) == 24
    assert len(set(report.rows("holdings", "client"))) == 20
    for histogram in ("clients", "sizes"):
        assert sum(clients for (clients,) in report.rows(histogram, "clients")) == 10_000


def test_memory_does_not_grow_with_the_tables(tmp_path):
    peaks = []
    for rounds in (250, 2500):
        folder = crowd(tmp_path / str(rounds), 2, rounds)
        tracemalloc.start()
        read_page(folder)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_it_needs_no_torch_no_pandas_and_none_of_the_runs_own_code(tmp_path):
    file = two_clients(tmp_path) / "scenario.yaml"
    file.write_text(file.read_text().replace("kind: mlp", "kind: long_gone:Net"))
    program = (
        "import sys; from fedcl.cli import main; code = main(['report', sys.argv[1]]); "
        "sys.exit(code or ', '.join({'torch', 'pandas'} & set(sys.modules)) or 0)"
    )
    subprocess.run([sys.executable, "-c", program, str(tmp_path)], check=True)
    assert "long_gone:Net" in Report(tmp_path / "report.html").after("model")


def test_a_failing_report_is_only_a_note(tmp_path):
    (two_clients(tmp_path) / "messages.csv").write_text("round\n")
    notes = []
    try_report(tmp_path, notes.append)
    assert "messages.csv is damaged" in notes[0]
    assert not (tmp_path / "report.html").exists()


def test_holdings_count_each_label_or_without_the_data_each_task(tmp_path):
    scenario = load_scenario("fedweit-digits")
    _, streams = prepare(scenario, torch.device("cpu"))
    write_holdings(RunFolder(tmp_path), streams.catalog, streams.roster, streams)
    totals = Counter()
    columns = ("client", "position", "task", "label", "rows")
    for client, position, task, label, rows in read_rows(tmp_path, "holdings", *columns):
        assert int(label) // 2 == int(task)
        totals[client, position, ""] += rows
    assert totals["3", 2, ""] == len(streams.rows(3, 1, "train"))
    write_holdings(RunFolder(tmp_path), streams.catalog, streams.roster)
    blind = read_rows(tmp_path, "holdings", "client", "position", "label", "rows")
    assert {tuple(row[:3]): row[3] for row in blind} == totals


def test_attention_is_the_mean_of_the_table(made_run):
    rows = read_rows(made_run.path, "attention", "task", "source_task", "attention")
    values = [value for task, source, value in rows if (task, source) == ("2", "2")]
    shown = Report(write_report(made_run.path)).rows("attention", "borrower", "lender", "attention")
    assert ("2", "2", pytest.approx(sum(values) / len(values), rel=1e-5)) in shown


def test_samples_come_from_the_saved_model(made_run, tmp_path):
    state = load_file(made_run.path / "clients" / "0.safetensors")
    state["decoder.bias"] = torch.where(torch.arange(64) < 8, 1e4, -1e4)  # only the top row is on
    two_clients(tmp_path, settings=["model={kind: made, hidden: 8}"])
    RunFolder(tmp_path).write_tensors("model.safetensors", state)
    before = torch.get_rng_state()
    outlines = set(Report(write_report(tmp_path)).rows("samples", "outline"))
    assert outlines == {("M0 0M-1 -1H1V-0.75H-1Z",)}
    assert torch.equal(before, torch.get_rng_state())
