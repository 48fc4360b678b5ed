"""A Flower app's nodes keep a budget as any private site does."""

import json
from itertools import cycle

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, ConfigRecord
from opacus.accountants import PRVAccountant
from torch import nn
from torch.utils.data import TensorDataset

import fedcl
from fedcl.flower import client_app
from fedcl.strategies import FedAvg
from tests.flower.rig import Grid

pytestmark = pytest.mark.slow

PRIVACY = {"unit": "example", "epsilon": 2}


def model():
    return nn.Linear(3, 2)


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class Study:
    """Two nodes with 17 and 47 rows a month, which both declare 40."""

    def __init__(self, folder, disjoint=True, **options):
        self.folder = folder
        self.months = 1
        usual = {"privacy": PRIVACY, "public": {"rows": 40, "disjoint_tasks": disjoint}}
        usual |= {"state": folder / "state", "training": {"batch_size": 10}, "device": "cpu"}
        # As in Flower's simulation, several processes take turns in answering for a node.
        apps = cycle(
            [client_app("fedavg", model=model, tasks=self.tasks, **usual | options) for _ in "abc"]
        )
        self.grid = Grid(*[lambda message, context: next(apps)(message, context)] * 2)
        self.strategy = FedAvg()
        self.arrays = ArrayRecord(model().state_dict())

    def tasks(self, context):
        x = torch.randn(17 + 30 * context.node_config["partition-id"], 3)
        return [(TensorDataset(x, (x[:, 0] > 0).long()), None)] * self.months

    def start(self, rounds=2, **options):
        result = self.strategy.start(self.grid, self.arrays, rounds, **options)
        self.arrays = result.arrays
        return result


def test_nodes_tell_no_figure_and_spend_their_epsilon_on_each_month(tmp_path):
    study = Study(tmp_path)
    result = study.start(out=tmp_path / "out")
    study.months = 2
    study.start()
    assert result.evaluate_metrics_clientapp == {}
    assert set(result.train_metrics_clientapp[1]) == {"up_bytes", "down_bytes"}
    for node in "01":
        ledger = lines(tmp_path / "state" / node / "privacy.jsonl")
        assert [entry["account"]["task"] for entry in ledger] == [*"000111"]
        owner = json.loads((tmp_path / "state" / node / "site.json").read_text())
        assert owner["payments"] == len(ledger)
        accountant = PRVAccountant()
        training, _, score = (entry["account"]["noise_multiplier"] for entry in ledger[:3])
        accountant.history = [(training, 10 / 40, 2 * 4), (score, 1, 1)]
        with np.errstate(all="ignore"):
            assert 1.98 < accountant.get_epsilon(1e-5, eps_error=0.005) <= 2
        sent = lines(tmp_path / "state" / node / "audit.jsonl")
        kinds = {"data_summary", "site_catalog", "train_reply", "score_reply"}
        assert {line["kind"] for line in sent} == kinds
        replies = [line["header"]["reply"] for line in sent if line["kind"] == "train_reply"]
        assert {(reply["examples"], reply["loss"]) for reply in replies} == {(40, 0)}
        assert {size for line in sent for size in line["header"].get("sizes", ())} == {40}
    privacy = fedcl.load_run(tmp_path / "out").summary["privacy"]
    assert (privacy["simulated"], round(privacy["epsilon"], 1)) == (False, 2)


def test_tasks_share_one_budget_unless_they_are_declared_disjoint(tmp_path):
    study = Study(tmp_path, disjoint=False)
    study.start()
    study.months = 2
    with pytest.raises(fedcl.InputError, match="would bring that to"):
        study.start()


def test_a_refused_call_leaves_the_run_as_it_was(tmp_path):
    study = Study(tmp_path)
    study.start(out=tmp_path / "out")
    with pytest.raises(fedcl.InputError, match="would bring that to"):
        study.start()
    assert fedcl.load_run(tmp_path / "out").summary["status"] == "finished"
    study.months = 2
    study.start()
    assert fedcl.load_run(tmp_path / "out").summary["rounds"] == 4


def test_a_node_that_a_restart_would_rename_gets_no_budget(tmp_path, caplog):
    study = Study(tmp_path)
    for context in study.grid.contexts.values():
        context.node_config.clear()
    with pytest.raises(fedcl.RunError, match="0 of 2 nodes"):
        study.start()
    assert "Give the node a 'partition-id'" in caplog.text


def test_a_server_that_has_forgotten_the_spending_gets_nothing_more(tmp_path):
    study = Study(tmp_path)
    study.start(out=tmp_path / "out")
    (tmp_path / "out" / "privacy.jsonl").unlink()
    study.strategy = FedAvg()
    with pytest.raises(fedcl.RunError, match="budget is spent"):
        study.start(2, out=tmp_path / "out", train_config=ConfigRecord({"rounds-per-task": 2}))
    assert len(lines(tmp_path / "state" / "0" / "privacy.jsonl")) == 3


def test_the_server_adds_the_noise_for_whole_clients(tmp_path):
    privacy = {"unit": "client", "epsilon": 2, "clip": 1e-3}
    study = Study(tmp_path, privacy=privacy, training={"lr": 1e-30})
    before = study.arrays["weight"].numpy()
    assert (study.start(1).arrays["weight"].numpy() != before).all()
    with pytest.raises(fedcl.InputError, match="Let all nodes train"):
        Study(tmp_path / "sampled", privacy=privacy).start(fraction_train=0.5)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"state": None}, "folder for its ledger"),
        ({"public": None}, "Declare a typical one"),
        ({"privacy": None}, "only for a node with `privacy`"),
        ({"privacy": {"unit": "example", "noise_multiplier": 2}}, "a limit of its own"),
        ({"learner": "replay"}, "comes from raw rows"),
    ],
)
def test_what_a_node_could_not_keep_is_refused_up_front(options, words, tmp_path):
    with pytest.raises(fedcl.InputError, match=words):
        Study(tmp_path, **options)
