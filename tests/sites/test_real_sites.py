"""What happens in a year of a study, with a process for the server and for each hospital."""

import json
import os
import re
import shutil
import urllib.request
from contextlib import closing
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fedcl.cli import main
from fedcl.report import write_report
from tests.report.chromium import browser, needs_chromium, smallest_text
from tests.report.folders import Report
from tests.server.interruptions import table
from tests.sites.hospitals import RARE_LACTATE, ROWS, Hospitals
from tests.sites.processes import Processes
from tests.sites.rig import Proxy, free_port

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(os.name != "posix", reason="it sends signals, and reads files' modes"),
]


@pytest.fixture(scope="module")
def two_months(tmp_path_factory):
    """A study that nothing has disturbed: two months, of three rounds each."""
    with closing(Processes(tmp_path_factory.mktemp("study"))) as processes:
        study = Hospitals(processes)
        study.export(2)
        study.run()
        yield study


@pytest.fixture
def study(processes):
    study = Hospitals(processes)
    study.export(2)
    return study


@pytest.fixture
def finished(two_months, processes):
    shutil.copytree(
        two_months.folder,
        processes.folder,
        ignore=shutil.ignore_patterns("*.log"),
        dirs_exist_ok=True,
    )
    return Hospitals(processes)


def merged(study):
    return [int(row["clients"]) for row in table(study.out, "rounds")]


def test_no_name_and_no_single_value_leaves_a_site(two_months):
    folder = two_months.folder
    files = [f for top in ("out", *folder.glob("site-*")) for f in (folder / top).rglob("*")]
    assert {"data.json", "site.json", "audit.jsonl", "state.safetensors"} < {f.name for f in files}
    for secret in (b"Surname", str(RARE_LACTATE).encode()[:6]):
        assert secret in (folder / "a.csv").read_bytes()
        assert [file for file in files if file.is_file() and secret in file.read_bytes()] == []
    own = [folder / "site-a", *(folder / "site-a").rglob("*")]
    assert [path for path in own if path.stat().st_mode & 0o077] == []


def test_the_preview_is_what_the_audit_log_shows_was_sent(two_months, capsys):
    folder = two_months.folder
    sent = list(map(json.loads, (folder / "site-a/audit.jsonl").read_text().splitlines()))
    before = set(folder.rglob("*"))
    command = ["join", folder / "study.yaml", "--set", f"data.path={folder / 'a.csv'}"]
    assert main([*map(str, command), "--client", "a", "--preview"]) == 0
    shown = json.loads(capsys.readouterr().out)
    for message in (shown, sent[0]):
        del message["header"]["process"]
    assert shown["kind"] == "data_summary" and shown.items() <= sent[0].items()
    assert set(folder.rglob("*")) == before
    uploads = [message for message in sent if message["kind"] == "train_reply"]
    assert [message["round"] for message in uploads] == [1, 2, 3, 4, 5, 6]
    assert [8] in [array["shape"] for array in uploads[0]["arrays"].values()]


def test_the_log_has_times_and_a_line_for_each_round(two_months):
    log = two_months.processes.started[0].output
    line = r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\S* round (\d)/6"
    assert re.findall(line, log, re.MULTILINE) == list("123456")


def test_a_server_without_a_majority_waits_and_says_for_whom(study, two_months, capsys):
    metrics = f"127.0.0.1:{free_port()}"
    with Proxy(study.port) as link:
        server = study.serve("--metrics", metrics, timeout="1 s")
        sites = [study.join("a", fault=("pause", 4)), *study.join_all("bcd", address=link.address)]
        study.until_paused("a", server)
        link.part()
        study.until_said(server, "Round 4 waits for client")
        study.go_on()
        study.until_status(server, state="waiting", waiting_for=["b", "c", "d"])
        capsys.readouterr()
        assert main(["status", str(study.out), "--json"]) == 0
        status = json.loads(capsys.readouterr().out)
        assert (status["round"], status["rounds"]) == (3, 6)
        assert status["up_bytes"] == sum(int(r["up_bytes"]) for r in table(study.out, "rounds")) > 0
        assert status["sites"]["a"]["state"] == "connected" and status["sites"]["b"]["last_contact"]
        assert len(list(study.out.glob("checkpoint/*"))) == 2  # of round 0, and of round 3

        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        families = text_string_to_metric_families(opener.open(f"http://{metrics}").read().decode())
        found = {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}
        assert (found["fedcl_round",], found["fedcl_waiting",]) == (3, 1)
        assert [found["fedcl_site_up", name] for name in "abcd"] == [1, 0, 0, 0]

        link.heal()
        study.finish(server, *sites)
    assert merged(study) == [4] * 6 and study.model() == two_months.model()


def test_sites_that_die_in_the_last_task_are_waited_for_or_named(study):
    server = study.serve(timeout="1 s")
    sites, _ = study.join_all("a"), study.join_all("bcd", fault=("die", 5))
    assert study.until_status(server, state="waiting", waiting_for=["b", "c", "d"])["round"] < 5
    sites += study.join_all("bc")
    summary = study.finish(server, *sites).summary
    assert merged(study) == [4, 4, 4, 4, 3, 3]
    assert (summary["scored"]["clients"], summary["scored"]["missing"]) == (3, ["d"])
    assert summary["sites"]["absent"] == {"d": [[5, 6]]}
    said = "Client d was absent for 2 of 6 rounds: 5 to 6."
    assert said in summary["notes"] and said in Report(study.out / "report.html").text


@needs_chromium
def test_a_deployed_runs_report_is_true_in_a_browser_while_it_runs_and_afterwards(study):
    server = study.serve(timeout="1 s")
    sites, _ = study.join_all("a"), study.join_all("bcd", fault=("die", 5))
    # The server may also wait for these three before its first round.
    study.until_status(server, state="waiting", round=4, waiting_for=["b", "c", "d"])
    with browser() as show:
        assert "Running: round" in show(study.out).inner_text("body")
        write_report(study.out)
        assert "Running: round 4 of 6, task 2 of 2" in show(study.out).inner_text("body")
        study.finish(server, *sites, *study.join_all("bc"))
        page = show(study.out, width=390, theme="dark")
        text = page.inner_text("body")
        assert "Client d was absent for 2 of 6 rounds" in text and "Running" not in text
        assert page.locator("#confusion svg.marks").is_visible() and smallest_text(page) >= 10


def test_a_stuck_site_is_named_then_left_out_and_a_stop_writes_its_checkpoint(study):
    server = study.serve()
    sites, _ = study.join_all("abc"), study.join("d", fault=("pause", 3))
    study.until_said(server, "Client d is connected and has not answered")
    study.until_status(server, round=2, waiting_for=["d"])
    server.terminate()
    assert server.wait() == 130
    study.processes.started[-1].kill()

    study.until_said(study.join("d", fault=("pause", 4)), "does not answer")
    server = study.serve(timeout="5 s")
    study.finish(server, *sites)
    assert "with 2 of 6 rounds done" in server.output
    assert study.events("stuck") == ["d"] and merged(study)[3:] == [3, 3, 3]


def test_a_hospital_that_has_left_is_retired_and_sites_start_in_any_order(finished):
    finished.export(3, "ab")
    idle = finished.join("c")  # It has no new rows, and is there before the server.
    finished.until_said(idle, "does not answer")
    server, sites = finished.serve(extend=True), finished.join_all("ab")
    finished.until_status(server, state="waiting", waiting_for=["d"])
    assert main(["retire", str(finished.out), "d"]) == 0
    summary = finished.finish(server, idle, *sites).summary
    assert merged(finished)[6:] == [2, 2, 2]
    assert summary["sites"]["retired"] == ["d"] and "Client d is retired." in summary["notes"]
    assert finished.model("site-c") == finished.model()

    finished.export(4)
    server, gone = finished.serve(extend=True), finished.join("d")
    assert gone.wait() == 2 and "it has been retired" in gone.output
    assert finished.finish(server, *finished.join_all("abc")).summary["rounds"] == 12


def test_lost_and_old_states_and_an_old_backup_of_the_server(finished):
    folder = finished.folder
    for name in ("out", "site-b"):
        shutil.copytree(folder / name, folder / f"backup-{name}")
    finished.export(4)
    server, sites = finished.serve(extend=True), finished.join_all("cd")
    sites.append(finished.join("a", fault=("pause", 8)))
    sites.append(finished.join("b", fault=("pause", 11)))
    finished.until_paused("a", server)
    sites.pop(2).kill()
    shutil.rmtree(folder / "site-a")
    shutil.copytree(finished.out, folder / "backup-midway", ignore=shutil.ignore_patterns(".*"))
    sites.append(finished.join("a"))
    finished.until_paused("b", server)
    sites.pop(2).kill()
    shutil.rmtree(folder / "site-b")
    shutil.copytree(folder / "backup-site-b", folder / "site-b")
    finished.finish(server, *sites, finished.join("b"))
    assert finished.events("started_afresh") == ["a", "b"] and merged(finished) == [4] * 12

    shutil.rmtree(finished.out)
    (folder / "backup-midway").rename(finished.out)
    assert finished.run().metrics["final"] > 0.8
    assert finished.events("started_afresh") == ["a"] and merged(finished) == [4] * 12


def test_a_column_in_the_wrong_unit_stops_its_site_and_a_month_can_be_taken_back(finished):
    def wrong_unit(rows):
        return [[*r[:4], r[4] * 1000, *r[5:]] if r[0] == "2026-03" else r for r in rows]

    before = finished.model()
    finished.export(3)
    finished.export(3, "d", wrong_unit)
    bad = finished.join("d")
    result = finished.finish(finished.serve(extend=True), *finished.join_all("abc"))
    assert bad.wait() == 2 and "'glucose'" in bad.output
    [stop] = [own for own in result.summary["sites"]["events"] if own["event"] == "stopped"]
    assert stop["client"] == "d" and "'glucose'" in stop["detail"]
    assert result.metrics["final"] > 0.8 and finished.model("site-a") != before

    assert main(["rollback", str(finished.out)]) == 0
    assert finished.run().summary["rounds"] == 6
    assert [finished.model(party) for party in ("out", "site-a", "site-d")] == [before] * 3
    finished.export(3)
    finished.run(extend=True)
    assert merged(finished) == [4] * 9 and finished.events("started_afresh") == []


def test_corrected_erased_and_late_rows_are_accepted_and_recorded(finished):
    finished.export(3, "abc")
    finished.run(extend=True)
    finished.export(4)  # d's March comes with its April
    finished.export(4, "a", lambda rows: [[*rows[0][:2], 99, *rows[0][3:]], *rows[1:]])
    erased = {"Surnameb3", "Surnameb4", "Surnameb5"}  # Each has five rows in a month.
    finished.export(4, "b", lambda rows: [row for row in rows if row[1] not in erased])
    finished.export(4, "c", lambda rows: [[*row[:2], row[2] + 0.5, *row[3:]] for row in rows])
    events = finished.run(extend=True).summary["sites"]["events"]
    changes = " ".join(own["detail"] for own in events if own["event"] == "data_changed")
    assert set(re.findall(r"[Cc]lient '?(\w)\b", changes)) == {"b", "c", "d"}, (
        changes
    )  # a's is one row
    assert merged(finished) == [4] * 6 + [3] * 3 + [4] * 3


def test_a_second_join_and_a_restart_with_next_months_rows_harm_no_one(study, two_months):
    server, sites = study.serve(), study.join_all("ab")
    sites += [study.join("c", fault=("pause", 2)), study.join("d", fault=("die", 4))]
    study.until_paused("c", server)
    second = study.join("a", state="another")
    assert second.wait() == 2 and "another process has joined as this client" in second.output
    study.go_on()
    assert sites.pop().wait() != 0
    study.export(3, "d")
    study.finish(server, *sites, study.join("d"))
    assert study.model() == two_months.model()


def peak_memory(party) -> int:
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{party.pid}/status").read_text())[1]) << 10


def test_a_huge_update_row_count_or_message_is_rejected_by_name(processes):
    study = Hospitals(processes, "abcde")
    study.export(2)
    server, liar = study.serve(), study.join("e", fault=("overstate", 0))
    sites = [study.join("a", fault=("pause", 5)), study.join("b")]
    sites += [study.join("c", fault=("explode", 1))]
    bloated = study.join("d", fault=("bloat", 3))
    assert liar.wait() == 2
    claim = r"client e is turned away: it claims 1,000,000,000 rows of task 2026-01, .* had (\d+)"
    assert (
        int(re.search(claim, server.output)[1]) < 2 * ROWS
    )  # A task may take the other's late rows.
    before = peak_memory(server) if Path("/proc").is_dir() else None
    sites.append(study.join("e"))
    study.until_paused("a", server)
    assert before is None or peak_memory(server) - before < 150e6  # the message has 300 MB
    study.go_on()
    result = study.finish(server, *sites)
    assert bloated.wait() == 2 and "300,000," in bloated.output
    assert study.events("rejected") == ["c"] and study.events("turned_away") == ["d", "e"]
    assert merged(study) == [4, 5, 4, 4, 4, 4] and result.metrics["final"] > 0.8
    assert any("Client c's update was rejected" in note for note in result.summary["notes"])


def test_fedweit_knowledge_of_a_task_that_a_site_has_not_reached_is_rejected(processes):
    study = Hospitals(processes, "abc", rounds=2, method="fedweit")
    study.export(3)
    sites = [*study.join_all("ab"), study.join("c", fault=("misname", 2))]
    notes = study.finish(study.serve(), *sites).summary["notes"]
    assert any("Client c's update was rejected: its knowledge" in note for note in notes)
    assert merged(study) == [3, 2, 3, 3, 3, 3]
