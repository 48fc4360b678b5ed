"""No two disclosures of a site differ by fewer than ten rows, whatever a server asks."""

import json
import os
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from flwr.app import Message

import fedcl
from fedcl.client.messages import EvalRequest
from fedcl.data.own import sites
from fedcl.network.records import ensure_identity
from fedcl.sites import protocol
from fedcl.sites.client.site import open_site
from fedcl.sites.transport import authority
from tests.sites.rig import finish


def visits(rows, month="2026-01", seed=0):
    draw = np.random.default_rng([rows, seed])
    return pd.DataFrame(
        {
            "month": month,
            "age": draw.normal(55, 15, rows).round(3),
            "lab": draw.normal(5, 1, rows).round(3),
            "label": draw.choice(["ill", "well"], rows),
        }
    )


JANUARY = visits(100)
CHANGES = {
    "erased": JANUARY.drop(3),
    "nine erased": JANUARY[9:],
    "corrected": JANUARY.assign(age=JANUARY.age.mask(JANUARY.index == 3, 99)),
    "added": pd.concat([JANUARY, visits(1)]),
    "added with a new label": pd.concat([JANUARY, visits(1).assign(label="rare")]),
    "added in a new month": pd.concat([JANUARY, visits(9, "2026-02")]),
    "reordered": JANUARY[::-1].drop(3),
}


def study(path, frame=None, count=1, **sections):
    if frame is not None:
        frame.to_csv(path, index=False)
    data = {"kind": "files", "path": str(path), "client": "site", "task": "month"}
    schedule = {"rounds_per_task": 1}
    given = {"data": data, "clients": {"count": count}, "model": "linear", "schedule": schedule}
    return fedcl.load_scenario(given | sections)


@pytest.fixture
def ask(tmp_path):
    """Start the site anew on these rows, and return its answer to a greeting."""
    ensure_identity()

    def ask(frame, wants="data_summary", agreement=None):
        scenario = study(tmp_path / "north.csv", frame)
        site = open_site(scenario, "north", tmp_path / "state", torch.device("cpu"), str)
        asked = protocol.Packet(protocol.JoinRequest(run="run", wants=wants, agreement=agreement))
        with site.folder.claim():
            reply = site.answer(Message(asked.records(), 1, asked.message_type))
        if site.fault:
            raise site.fault
        header = protocol.Packet.read(reply).header
        return header.summary if wants == "data_summary" else (header.catalog, header.sizes)

    return ask


@pytest.fixture
def agreed(ask, tmp_path):
    summary = ask(JANUARY)
    agreement = sites.agree(study(tmp_path / "north.csv").data, {"north": summary})
    ask(JANUARY, "site_catalog", agreement)
    return agreement


@pytest.mark.parametrize("change", CHANGES)
def test_a_few_changed_rows_change_nothing_that_is_said(change, ask, agreed):
    def everything(frame):
        return ask(frame), ask(frame, agreement=agreed), ask(frame, "site_catalog", agreed)

    before = everything(JANUARY)
    assert before[0]["parts"]["north"]["count"] == [80, 80]
    assert before[1]["parts"]["north"]["mean"] == [0, 0]
    assert before[2][1] == (80,)
    assert everything(CHANGES[change]) == before


def test_an_erasure_between_the_summary_and_the_catalog_does_not_show(ask, tmp_path):
    agreement = sites.agree(study(tmp_path / "north.csv").data, {"north": ask(JANUARY)})
    ask(JANUARY[5:])
    assert ask(JANUARY[5:], "site_catalog", agreement)[1] == (80,)


def test_a_site_that_missed_an_extension_trains_on_its_month_if_it_has_ten_rows(ask, agreed):
    [january] = agreed["tasks"]
    extended = agreed | {"tasks": [january, january | {"name": "2026-02"}]}
    february = visits(50, "2026-02")
    assert ask(pd.concat([JANUARY, february[:9]]), "site_catalog", extended)[1] == (80, 0)
    assert ask(pd.concat([JANUARY, february]), "site_catalog", extended)[1] == (80, 40)
    later = ask(pd.concat([JANUARY, february[5:]]), agreement=extended)
    assert later["parts"]["north"]["cells"]["2026-02"]["train"] == 40


def test_ten_rows_are_told_and_the_way_back_is_hidden_too(ask):
    def counts(frame):
        return ask(frame)["parts"]["north"]["cells"]["2026-01"]["train"]

    assert [counts(JANUARY[:rows]) for rows in (100, 95, 85, 99, 86)] == [80, 80, 68, 80, 68]


def test_each_column_needs_ten_values_of_its_own(ask):
    before = ask(JANUARY)["parts"]["north"]
    more = visits(50).assign(lab=[7.5] + [None] * 49)
    after = ask(pd.concat([JANUARY, more]))["parts"]["north"]
    assert after["count"] == [120, 80]
    assert after["mean"][1] == before["mean"][1]


def test_a_unit_and_a_misspelled_label_can_be_mended_before_the_sites_agree(ask):
    wrong = JANUARY.assign(
        age=JANUARY.age * 1000, label=JANUARY.label.mask(JANUARY.index == 0, "x")
    )
    before = ask(wrong)["parts"]["north"]
    after = ask(JANUARY.drop(7))["parts"]["north"]
    assert after["cells"]["2026-01"]["labels"] == ["ill", "well"]
    assert after["mean"] == [pytest.approx(55, abs=5), before["mean"][1]]


def test_a_server_cannot_have_the_rows_counted_by_other_periods(ask, agreed):
    with pytest.raises(fedcl.InputError, match="other periods"):
        ask(JANUARY, agreement=agreed | {"period": "day"})


def test_a_state_folder_without_the_record_goes_by_its_audit_log(ask, agreed, tmp_path):
    before = ask(JANUARY), ask(JANUARY, "site_catalog", agreed)
    record = tmp_path / "state" / "disclosed.json"
    assert os.name != "posix" or record.stat().st_mode & 0o777 == 0o600
    record.unlink()
    assert (ask(JANUARY[2:]), ask(JANUARY[2:], "site_catalog", agreed)) == before
    record.write_text("{")
    with pytest.raises(fedcl.InputError, match=r"disclosed\.json is damaged"):
        ask(JANUARY)


def test_a_site_that_has_trained_and_has_no_record_sends_no_moments(ask, agreed, tmp_path):
    for name in ("disclosed.json", "audit.jsonl"):
        (tmp_path / "state" / name).unlink()
    (tmp_path / "state" / "states").mkdir()
    (tmp_path / "state" / "states" / "1.safetensors").touch()
    assert [ask(JANUARY)["parts"]["north"]["count"] for _ in range(2)] == [[0, 0]] * 2


def test_a_preview_is_not_remembered(ask, tmp_path):
    scenario = study(tmp_path / "north.csv", JANUARY)
    open_site(scenario, "north", tmp_path / "state", torch.device("cpu"), str).preview()
    assert not (tmp_path / "state").exists()
    assert ask(JANUARY[5:])["parts"]["north"]["cells"]["2026-01"]["train"] == 76


def test_an_extension_hides_an_erasure_and_no_site_sees_anothers_counts(federation, tmp_path):
    def run(files, extend):
        scenarios = {
            name: study(tmp_path / f"{name}.csv", frame, 2, learner="cumulative")
            for name, frame in files.items()
        }
        joined = [federation.join(federation.site(scenarios[name], name)) for name in files]
        finish(federation.serve(scenarios["north"], extend=extend), *joined)

    authority.update(federation.certs, ["north", "south"])
    run({"north": JANUARY, "south": visits(555)}, extend=False)
    north = pd.concat([JANUARY[2:], visits(50, "2026-02")])
    run(
        {"north": north, "south": pd.concat([visits(555)[:-55], visits(200, "2026-02")])},
        extend=True,
    )

    kept = json.loads((federation.out / "data.json").read_text())["agreement"]
    assert kept["rows"]["north"] == {"2026-01": 80, "2026-02": 40}
    fewer = 444 - kept["rows"]["south"]["2026-01"]
    assert 30 < fewer <= 55
    [change] = kept["changes"]
    assert f"client south in task 2026-01 have changed, with {fewer} training rows fewer" in change
    lines = (tmp_path / "site-north" / "audit.jsonl").read_text().splitlines()
    sent = [entry["header"] for entry in map(json.loads, lines) if entry["kind"] == "train_reply"]
    assert [header["reply"]["examples"] for header in sent] == [80, 120]
    for name in ("site.json", "data.json"):
        seen = json.loads((tmp_path / "site-north" / name).read_text())["agreement"]
        assert json.dumps(seen).count("south") == seen["clients"].count("south") == 1
        assert {task["digest"] for task in seen["tasks"]} == {0}


@pytest.mark.parametrize("erased", [0, 1, 9])
def test_scores_cover_the_same_rows_as_before_or_differ_by_ten(erased, tmp_path):
    ensure_identity()
    frame = visits(300)

    def scored_labels(held_out):
        held_out.to_csv(tmp_path / "test.csv", index=False)
        values = study(tmp_path / "north.csv", JANUARY)
        scenario = fedcl.load_scenario(
            values, overrides={"data.test_path": str(tmp_path / "test.csv")}
        )
        site = open_site(scenario, "north", tmp_path / "state", torch.device("cpu"), str)

        def answer(header):
            packet = protocol.Packet(header)
            reply = site.answer(Message(packet.records(), 1, packet.message_type))
            assert site.fault is None, site.fault
            return protocol.Packet.read(reply).header

        with site.folder.claim():
            earlier = site.folder.agreement
            greeting = protocol.JoinRequest(run="run", wants="data_summary", agreement=earlier)
            agreement = sites.agree(scenario.data, {"north": answer(greeting).summary}, earlier)
            answer(protocol.JoinRequest(run="run", agreement=agreement))
            request = EvalRequest(0, 1, 1, ("global",), {}, (0,), counted=1)
            counts, histograms = answer(protocol.ScoreRequest(start=None, request=request)).counts
        classes = histograms.shape[0]
        assert sum(histograms.values) == classes * sum(rows for *_, rows in counts.confusion)
        return sum((Counter({label: rows}) for label, _, rows in counts.confusion), Counter())

    before = scored_labels(frame)
    assert before.total() == 300
    after = scored_labels(frame[erased:])
    assert (before - after).total() == (erased and erased + 10)
    assert scored_labels(frame[erased:]) == after
