"""All that leaves a site is in its audit log as it was sent, and no error carries a row."""

import pandas as pd
import pytest
import torch
from flwr.app import Context, RecordDict
from ruamel.yaml import YAML

import fedcl
from fedcl.runtimes.flower import build_apps
from fedcl.sites import protocol
from fedcl.sites.client.door import disclosure
from fedcl.sites.client.site import Site
from fedcl.sites.protocol import Packet
from tests.sites.clinics import LoneSite, as_message, clinic, greeting, lines, training

SECRET = "4711"
DESCRIBE = Packet(protocol.JoinRequest(run="run", wants="data_summary"))
WEIGHTS = {"head.weight": torch.zeros(2, 1), "head.bias": torch.zeros(2)}


class SuperNode:
    """The site `north` on Flower's runtime, with a scenario of its own."""

    def __init__(self, folder, values):
        self.folder = folder
        YAML(typ="safe").dump(values, folder / "north.yaml")
        self.app = build_apps(folder)[1]

    def ask(self, packet, out="runs/study", node=None, **run):
        node = {"client": "north", "scenario": "north.yaml"} | (node or {})
        context = Context(1, 1, node, RecordDict(), {"scenario": "none", "out": out} | run)
        return Packet.read(self.app(as_message(packet), context))

    def audited(self, run="study"):
        last = lines(self.folder / "fedcl-state" / run / "north" / "audit.jsonl")[-1]
        return {key: last[key] for key in ("kind", "header", "arrays")}


@pytest.fixture(autouse=True)
def in_its_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def without_privacy(values):
    values["data"].pop("public")
    return values | {"privacy": None}


@pytest.mark.parametrize("private", [True, False])
@pytest.mark.parametrize(
    "error",
    [
        fedcl.InputError(f"it fails on [{SECRET}]", "model"),
        fedcl.RunError(f"a hook fails on [{SECRET}]"),
        KeyError(SECRET),
    ],
    ids=lambda error: type(error).__name__,
)
@pytest.mark.parametrize("where", ["__init__", "_answer"])
def test_no_error_takes_its_text_out(where, error, private, tmp_path, monkeypatch, caplog):
    def fail(*_):
        raise error

    monkeypatch.setattr(Site, where, fail)
    values = clinic(tmp_path, "north")
    node = SuperNode(tmp_path, values if private else without_privacy(values))
    sent = node.ask(DESCRIBE)
    assert sent.header.kind == "refusal"
    assert SECRET not in sent.header.reason
    assert node.audited() == disclosure(sent)
    assert SECRET in caplog.text


def test_a_cell_that_cannot_be_read_is_named_at_its_site_alone(tmp_path, caplog):
    node = SuperNode(tmp_path, without_privacy(clinic(tmp_path, "north")))
    table = pd.read_csv("north.csv").astype(str)
    table.loc[3, "pulse"] = f"{SECRET} bpm?"
    table.to_csv("north.csv", index=False)
    sent = node.ask(DESCRIBE)
    assert sent.header.reason == "its data cannot be used. Its own log says why."
    assert SECRET in caplog.text


def test_a_site_that_cannot_write_its_audit_log_sends_nothing(tmp_path):
    north = LoneSite(tmp_path)
    (north.state / "audit.jsonl").mkdir(parents=True)
    with pytest.raises(fedcl.RunError, match=r"cannot write .*audit\.jsonl"):
        north.greet()
    node = SuperNode(tmp_path, clinic(tmp_path, "north"))
    with pytest.raises(fedcl.RunError, match="cannot write its audit log") as raised:
        node.ask(DESCRIBE, node={"state": str(north.state)})
    assert raised.value.__context__ is None


def test_whoever_submits_a_run_cannot_change_a_sites_own_scenario(tmp_path):
    node = SuperNode(tmp_path, clinic(tmp_path, "north"))
    sent = node.ask(DESCRIBE, set="privacy=null; data.public=null", method="fedcurv").header
    assert sent.scenario == node.ask(DESCRIBE).header.scenario
    assert sent.scenario["privacy"]["unit"] == "example"
    assert node.ask(DESCRIBE, node={"set": "seed=7"}).header.scenario["seed"] == 7


def test_a_new_name_for_the_run_gets_no_new_budget(tmp_path, caplog):
    values = clinic(tmp_path, "north")
    node = SuperNode(tmp_path, values)
    hello = greeting(fedcl.load_scenario(values), ["north", "south", "west"])
    node.ask(hello)
    upload = node.ask(training(1, 1, 0, WEIGHTS))
    assert upload.parts
    assert node.audited() == disclosure(upload)
    assert node.ask(hello, out="runs/again").header.kind == "refusal"
    assert "name a new folder as `state`" in caplog.text
    assert node.ask(hello, out="runs/again", node={"state": "new"}).header.kind == "site_catalog"
