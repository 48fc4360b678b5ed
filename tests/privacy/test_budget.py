"""One budget over tasks, resumes, extensions and rollbacks, and how results state it."""

import numpy as np
import pytest
import torch
from opacus.accountants import PRVAccountant

import fedcl
from fedcl.client.worker import Worker
from fedcl.privacy.mechanisms import MECHANISMS
from fedcl.server.rollback import roll_back

RUN = {
    "data": {"kind": "digits", "test_fraction": 0.8},
    "tasks": {"kind": "split", "count": 2, "per_client": 1},
    "clients": {"count": 2},
    "model": "linear",
    "training": {"batch_size": 30, "steps": 3},
    "schedule": {"rounds_per_task": 2},
    "privacy": {"unit": "example", "epsilon": 3},
}
BOTH = {"tasks.per_client": 2}


def load(*layers):
    return fedcl.load_scenario(RUN, overrides={k: v for own in layers for k, v in own.items()})


def recomputed(privacy):
    accountant = PRVAccountant()
    parts = [privacy, *privacy.get("beside", ())]
    accountant.history = [(p["noise_multiplier"], p["sampling_rate"], p["steps"]) for p in parts]
    with np.errstate(all="ignore"):
        return accountant.get_epsilon(privacy["delta"])


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({}, 6),  # Each row is in one task.
        ({"tasks": {"kind": "permuted", "count": 2, "per_client": 2}}, 12),
        ({"learner": "cumulative"}, 12),
        ({"tasks": {"order": [0, 1, 0], "per_client": 3}}, 12),
        ({"privacy.unit": "client", "learner": "ewc"}, 4),
    ],
)
def test_the_run_spends_its_epsilon_on_every_step_that_a_row_or_client_is_in(keys, steps, tmp_path):
    privacy = fedcl.run(load(BOTH, keys), tmp_path).summary["privacy"]
    assert privacy["steps"] == steps
    assert 2.99 < privacy["epsilon"] <= 3
    assert privacy["epsilon"] == pytest.approx(recomputed(privacy), rel=0.005)
    assert "You must trust" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("unit", sorted(MECHANISMS.keys() - {"group"}))
def test_every_mechanism_pays_for_what_it_releases(unit, tmp_path):
    privacy = fedcl.run(load({"privacy.unit": unit}), tmp_path).summary["privacy"]
    assert 2.99 < privacy["epsilon"] <= 3


def test_a_new_task_of_new_rows_is_free_and_more_rounds_on_old_rows_are_refused(tmp_path):
    spent = fedcl.run(load(), tmp_path).summary["privacy"]
    with pytest.raises(fedcl.InputError, match="would bring that to"):
        fedcl.resume(tmp_path, extend=load({"schedule.rounds_per_task": 3}))
    assert fedcl.resume(tmp_path, extend=load(BOTH)).summary["privacy"] == spent


def test_a_rollback_does_not_rewind_what_was_spent(tmp_path):
    room = {"privacy": {"epsilon": 2.5, "noise_multiplier": 2.5, "accountant": "rdp"}}
    fedcl.run(load(room), tmp_path)
    longer = fedcl.resume(tmp_path, extend=load(room, {"schedule.rounds_per_task": 4}))
    assert longer.summary["privacy"]["steps"] == 12
    roll_back(tmp_path)
    assert fedcl.load_run(tmp_path).summary["privacy"] == longer.summary["privacy"]
    with pytest.raises(fedcl.InputError, match="would bring that to"):
        fedcl.resume(tmp_path, extend=load(room, {"schedule.rounds_per_task": 3}))


def test_spending_is_on_the_disk_before_a_client_trains_and_a_replay_is_free(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Worker, "train", lambda *_: 1 / 0)
        fedcl.run(load(), tmp_path / "stopped")
    assert fedcl.load_run(tmp_path / "stopped").summary["privacy"]["steps"] == 3
    resumed, whole = fedcl.resume(tmp_path / "stopped"), fedcl.run(load(), tmp_path / "whole")
    assert resumed.summary["privacy"] == whole.summary["privacy"]
    torch.testing.assert_close(resumed.weights(), whole.weights(), rtol=0, atol=0)


def test_a_damaged_record_stops_the_run(tmp_path):
    fedcl.run(load(), tmp_path)
    record = tmp_path / "privacy.jsonl"
    record.write_bytes(b"x" + record.read_bytes())
    with pytest.raises(fedcl.InputError, match="what has been spent is not known"):
        fedcl.resume(tmp_path, extend=load(BOTH))
