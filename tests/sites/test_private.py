"""Real sites under `privacy`: all that they send, and what they do when a server asks for more."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

import fedcl
from fedcl.cli.run import show_summary
from fedcl.client.messages import Job, ResourceRequest
from fedcl.network import Encoded
from fedcl.network.records import to_record
from fedcl.report import write_report
from fedcl.sites import protocol
from fedcl.sites.client.preview import later_messages
from tests.sites.rig import Federation, finish, small

PUBLIC = {
    "rows": 40,
    "labels": ["ill", "well"],
    "tasks": [2025, 2026],
    "ranges": {"age": [0, 100]},
    "categories": {"ward": ["east", "west"]},
}


def hospital(folder, client, rows, **sections):
    """The scenario of a site whose file has so many rows."""
    draw = np.random.default_rng(rows)
    table = {"age": draw.uniform(0, rows, rows), "site": client}
    table |= {"ward": draw.choice(["east", "west", "secret"], rows)}
    table |= {"year": draw.choice([2025, 2026][:rows], rows)}
    table |= {"label": draw.choice(["ill", "well"][:rows], rows)}
    pd.DataFrame(table).to_csv(path := folder / f"{client}.csv", index=False)
    data = {"kind": "files", "path": str(path), "client": "site", "task": "year", "public": PUBLIC}
    return fedcl.load_scenario(
        {
            "data": data,
            "clients": {"count": 3},
            "model": "linear",
            "learner": "lwf",
            "training": {"batch_size": 20},
            "schedule": {"rounds_per_task": 1},
            "privacy": {"unit": "example", "epsilon": 2},
        }
        | sections
    )


def run(federation, sizes, **sections):
    """The result, and all that site 0 has sent."""
    scenarios = [hospital(federation.folder, c, rows, **sections) for c, rows in enumerate(sizes)]
    sites = [federation.join(federation.site(own, c)) for c, own in enumerate(scenarios)]
    result = finish(federation.serve(scenarios[0]), *sites)
    lines = (federation.folder / "site-0" / "audit.jsonl").read_text().splitlines()
    return result, [json.loads(line) for line in lines]


def without_noise(messages):
    """Without what is drawn at random: the process's id, the arrays' values and the scores."""
    for message in messages:
        message["header"].pop("process", None)
        for array in message["arrays"].values():
            del array["sha256"]
        for score in message["header"].get("scores", ()):
            del score["score"], score["examples"]
    return [(m["kind"], m["header"], m["arrays"]) for m in messages if m["kind"] != "receipt"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sections", "arrays"),
    [
        ({}, {"weights/head.weight", "weights/head.bias"}),
        (
            {"privacy": {"unit": "client", "epsilon": 2}, "learner": "replay"},
            {"weights/head.weight", "weights/head.bias"},
        ),
        (
            {"strategy": "fed3r", "learner": "finetune"},
            {"class_sums/outputs", "class_sums/rows", "class_sums/sums", "gram/gram"},
        ),
    ],
)
def test_all_that_a_site_sends_but_its_paid_uploads_is_the_same_whatever_its_rows(
    sections, arrays, federation, tmp_path
):
    """The second time it has a single row, and so lacks a label and a whole task."""
    result, sent = run(federation, [90, 40, 50], **sections)
    (tmp_path / "again").mkdir()
    _, again = run(Federation(tmp_path / "again"), [1, 40, 50], **sections)
    assert without_noise(sent) == without_noise(again)
    kinds = {m["kind"] for m in sent} - {"score_reply"}
    assert kinds == {"data_summary", "site_catalog", "train_reply", "receipt"}
    uploads = [m for m in sent if m["arrays"]]
    assert [set(m["arrays"]) for m in uploads] == [arrays] * 2
    paid = (tmp_path / "site-0" / "privacy.jsonl").read_text().splitlines()
    assert len(paid) == len(uploads) + sum(len(m["header"].get("scores", ())) for m in sent)
    privacy = result.summary["privacy"]
    assert (privacy["simulated"], round(privacy["epsilon"], 1)) == (False, 2)
    assert result.rounds["train_loss"].isna().all()
    said = "scores with noise" if privacy["score_share"] else "no score, loss or count"
    assert said in write_report(result.path).read_text("utf-8")


def test_private_sites_can_also_mask_their_uploads(federation, capsys):
    result, sent = run(federation, [1, 40, 50], secure_aggregation=True)
    assert result.rounds["clients"].tolist() == [3, 3]
    assert not any(name.startswith("weights") for m in sent for name in m["arrays"])
    show_summary("study", result.summary, result.path)
    page = write_report(result.path).read_text("utf-8")
    for text in (capsys.readouterr().out, page):
        assert "epsilon" in text
        assert not any(words in text for words in ("0 tasks", "0 clients", "figures leave out"))


def test_a_site_keeps_its_own_budget_and_draws_noise_that_no_seed_repeats(federation):
    scenario = small(method="fedavg", privacy={"unit": "example", "epsilon": 2})

    def upload(serial):
        site = federation.site(scenario, 0)  # a new process each time
        download = {"weights": to_record(Encoded(site.resolved.layout.initial()))}
        job = Job(serial, 0, serial + 1, 0, 0, False, {})
        asked = protocol.TrainRequest(start=None, keep=(), job=job)
        with site.folder.claim():
            site.folder.enter("run", None)
            return site._answer(protocol.Packet(asked, download)).weights(torch.device("cpu"))

    uploads = [upload(serial) for serial in range(5)]  # The scenario has four rounds.
    assert [bool(own) for own in uploads] == [True] * 4 + [False]
    assert (uploads[0]["head.bias"] != uploads[1]["head.bias"]).all()

    asked = protocol.MeasureRequest(start=None, request=ResourceRequest(0, 0, None, {}))
    with pytest.raises(fedcl.RunError, match="privacy does not cover"):
        federation.sites[0]._answer(protocol.Packet(asked))


def test_a_preview_lists_only_what_a_private_site_sends_and_what_it_has_spent(federation):
    run(federation, [90, 40, 50])
    said = later_messages(federation.site(hospital(federation.folder, 0, 90), 0))
    assert "no exact count, loss or score" in said
    assert not any(words in said for words in ("numbers of rows", "its scores", "sizes"))
    assert "spent epsilon 2 of its 2" in said
    plain = later_messages(federation.site(small(), 0, federation.folder / "plain"))
    assert all(words in plain for words in ("numbers of rows", "its scores", "sizes"))


def test_real_sites_must_declare_what_they_would_otherwise_describe(federation, tmp_path):
    scenario = hospital(tmp_path, 0, 40)
    data = scenario.data.model_copy(update={"public": None})
    with pytest.raises(fedcl.InputError, match=r"data\.public.*cannot describe its rows"):
        federation.site(scenario.model_copy(update={"data": data}), 0)
