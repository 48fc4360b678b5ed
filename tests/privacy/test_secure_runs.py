"""Simulated runs under secure aggregation, against the same runs without it."""

import numpy as np
import pandas as pd
import pytest
import torch

from fedcl import InputError, load_scenario
from fedcl.testing import Contract
from fedcl.testing.federation import Federation, difference
from tests.strategies.test_contract import CASES

SECURE = {"secure_aggregation": True}
TOGETHER = {"tasks.order": [0, 1], "clients.partition": "iid"}
SUMMING = [
    "fedavg",
    "fedprox",
    "fedcurv",
    "scaffold",
    "fedspace",
    "target",
    "fot",
    "fedncm",
    "fed3r",
    "ranpac",
    "ccvr",
    "lorm",
    "dualprompt",
]


def federation(keys, contract=None):
    return Federation((contract or Contract()).scenario(after=TOGETHER | keys))


@pytest.mark.parametrize("name", [*SUMMING, "flower:FedAdam"])
def test_each_strategy_that_sums_gives_its_plain_result(name):
    contract = CASES.get(name) or Contract(strategy=name)
    plain, secure = (federation(keys, contract).play() for keys in ({}, SECURE))
    assert difference(plain, secure)[0] < 1e-7
    sent = {row["part"] for row in secure.tables["messages"] if row["direction"] == "up"}
    assert sent == {"keys", "shares", "ranges", "survivors", "unmask", "masked"}


def test_drop_outs_and_several_sums_in_a_round_give_the_plain_result():
    keys = {"clients.count": 9, "clients.dropout": 0.15, "model.batch_norm": True}
    plain = federation(keys).play()
    secure = federation(keys | {"secure_aggregation": {"group_size": 4}}).play()
    assert any(row["outcome"] == "dropped" for row in secure.tables["messages"])
    assert difference(plain, secure)[0] < 1e-7


def test_fedcurv_gives_its_plain_result_where_tensors_rest():
    keys = {"strategy": "fedcurv", "learner": "lora", "schedule.rounds_per_task": 2}
    plain, secure = (federation(keys | more).play() for more in ({}, SECURE))
    assert difference(plain, secure)[0] < 1e-7


@pytest.mark.parametrize("scale", [3e4, 1e10])
def test_ridge_regression_on_unscaled_columns_is_that_of_the_pooled_rows(tmp_path, scale):
    x = np.random.default_rng(2).normal(size=(600, 3)) * [1, 0.01, scale]
    table = pd.DataFrame(x, columns=["dose", "level", "cells"])
    table.assign(label=(x[:, 0] + 100 * x[:, 1] > 0).astype(int)).to_csv(
        tmp_path / "rows.csv", index=False
    )
    scenario = {
        "data": {"kind": "files", "path": str(tmp_path / "rows.csv"), "standardize": False},
        "clients": {"count": 4},
        "model": "linear",
        "strategy": {"kind": "fed3r", "ridge": 0.001, "normalize": False},
        "schedule": {"rounds_per_task": 1},
    }
    plain, secure = (Federation(load_scenario(scenario | more)).play() for more in ({}, SECURE))
    torch.testing.assert_close(secure.weights, plain.weights, rtol=1e-4, atol=0)
    assert min(secure.scores()) > 0.85


def test_for_a_million_parameters_it_adds_under_five_percent_of_bytes_and_takes_time():
    keys = {"model.hidden": [13_400], "clients.count": 10, "network": "4g"}
    keys |= TOGETHER | {"tasks.order": [0]}
    keys |= {"training": {"dtype": "float32", "steps": 1}, "schedule.rounds_per_task": 1}
    runs = [Federation(Contract().scenario(after=keys | more)) for more in ({}, SECURE)]
    assert 1e6 < runs[0].resolved.layout.parameters < 1.01e6
    plain, secure = (run.play().tables["rounds"][0] for run in runs)
    for column in ("up_bytes", "down_bytes"):
        assert plain[column] < secure[column] < 1.05 * plain[column]
    assert secure["simulated_s"] > plain["simulated_s"]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"strategy": "fedweit"}, "reads single uploads"),
        ({"strategy": "flower:FedMedian"}, "reads single uploads"),
        ({"strategy": "local"}, "uploads nothing"),
        ({"compression.up": "int8"}, "cannot be compressed"),
        ({"schedule.kind": "async"}, "wait for each other"),
        ({"clients.sampling.per_round": 2}, "needs 3 clients"),
        ({"clients.count": 4, "secure_aggregation": {"colluders": 2}}, "needs 5 clients"),
        ({"clients.count": 10, "secure_aggregation": {"colluders": 4}}, "Set it to 0.8 or more"),
        ({"learner": "den"}, "shape of its own"),
    ],
)
def test_what_needs_single_clients_is_refused(keys, words):
    with pytest.raises(InputError, match=words):
        federation(SECURE | keys)
