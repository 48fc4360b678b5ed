"""Balanced class weights are those of the pooled rows, wherever the rare label lies."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score

import fedcl
from fedcl.client.class_weights import federation_weights
from fedcl.data.own.disclosures import Disclosures
from fedcl.testing.federation import Federation

SENSORS = ["heat", "hum"]


def machines(seed):
    """Faults occur only at the workshop, which is the smallest site."""
    draw = np.random.default_rng(seed)
    site = np.repeat(["hall", "mill", "yard", "workshop"], [500, 500, 500, 100])
    fault = (site == "workshop") & (np.arange(len(site)) % 100 < 75)
    readings = draw.normal(size=(len(site), 2)) + 1.3 * fault[:, None]
    return pd.DataFrame(readings, columns=SENSORS).assign(site=site, label=fault)


def federation(tmp_path, training, **more):
    machines(0).to_csv(tmp_path / "t.csv", index=False)
    scenario = {
        "data": {"kind": "files", "path": str(tmp_path / "t.csv"), "client": "site"},
        "model": "linear",
        "training": {"class_weights": "balanced", "dtype": "float64"} | training,
        "schedule": {"rounds_per_task": 12},
    }
    return Federation(fedcl.load_scenario(scenario | more))


def training_rows(run, clients=range(4)):
    rows = np.concatenate([run.streams.rows(client, 0, "train") for client in clients])
    return run.streams.to(torch.device("cpu"), torch.float64).fetch(rows, np.zeros_like(rows))


def after_a_step(run, weights, x, y):
    module = run.resolved.layout.copy(weights, copied=True).module
    label_weights = 1 / y.bincount(minlength=2).double().clamp(min=1)
    torch.nn.functional.cross_entropy(module(x), y, weight=label_weights).backward()
    return {name: (p - 0.5 * p.grad).detach() for name, p in module.named_parameters()}


@pytest.mark.parametrize("secure", [False, True])
def test_a_step_is_torchs_on_the_pooled_rows(tmp_path, secure):
    run = federation(tmp_path, {"lr": 0.5, "batch_size": "full"}, secure_aggregation=secure)
    expected = after_a_step(run, run.play(1).weights, *training_rows(run))
    torch.testing.assert_close(run.play(2).weights, expected, rtol=0, atol=0.01)


def test_per_client_weights_are_torchs_on_each_clients_rows(tmp_path):
    run = federation(tmp_path, {"lr": 0.5, "batch_size": "full", "class_weights": "per-client"})
    start = run.play(1).weights
    parts = [training_rows(run, [client]) for client in range(4)]
    steps = [(len(y) / 1280, after_a_step(run, start, x, y)) for x, y in parts]
    expected = {name: sum(share * step[name] for share, step in steps) for name in start}
    torch.testing.assert_close(run.play(2).weights, expected)


@pytest.mark.parametrize(
    "training",
    [{"lr": 0.1}, {"optimizer": "adamw", "lr": 0.02, "steps": 8, "optimizer_state": "run"}],
)
def test_a_label_that_one_small_site_holds_is_found_as_on_pooled_rows(tmp_path, training):
    run = federation(tmp_path, training)
    x, y = training_rows(run)
    model = run.resolved.layout.copy(run.play().weights).module
    pooled = LogisticRegression(class_weight="balanced").fit(x, y)
    expected = balanced_accuracy_score(y, pooled.predict(x))
    assert expected > 0.78
    assert balanced_accuracy_score(y, model(x).argmax(1)) > expected - 0.05


def test_clients_are_sent_two_digits_of_each_weight():
    assert federation_weights([(700, 3), (290, 0, 0, 7)]) == (0.34, 110, 0, 48)


def test_a_site_repeats_its_counts_until_ten_rows_have_changed():
    told = Disclosures()
    assert told.tell_labels("May", (90, 10), 100) == (90, 10)
    assert told.tell_labels("May", (90, 9), 100) == (90, 10)
    assert told.tell_labels("May", (90, 30), 120) == (90, 30)
