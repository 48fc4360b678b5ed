"""No run finishes with a task untrained, or without a client's one upload for a task."""

from collections import Counter

import pandas as pd
import pytest

import fedcl
from fedcl import InputError, RunError
from fedcl.server import coverage
from fedcl.testing.federation import Federation, difference

BASE = {
    "data": "digits",
    "tasks": {"kind": "split", "count": 2},
    "clients": {"count": 7},
    "model": "linear",
    "strategy": "fed3r",
    "training": {"dtype": "float64"},
    "schedule": {"rounds_per_task": 1},
}
SECURE = {"secure_aggregation": True}
PRIVATE = {"privacy": {"unit": "example", "epsilon": 4}}
FEDAVG = {"strategy": "fedavg"}


def scenario(keys):
    return fedcl.load_scenario(BASE, overrides=keys)


def play(keys):
    return Federation(scenario(keys)).play()


def merged(run):
    return sorted((job.position, job.client) for job in run.runtime.merged)


@pytest.mark.parametrize(
    "keys",
    [
        {"clients.sampling.per_round": 2},
        {"clients.dropout": 0.4, "schedule.quorum": 3},
        {"clients.availability": 0.3},
        {"clients.dropout": 0.3, "schedule.boundaries": "drawn", "schedule.rounds_per_task": 2},
        {"clients.sampling.per_round": 2, "schedule.boundaries": "progress"},
        SECURE | {"clients.sampling.per_round": 3},
        SECURE | {"clients.sampling.per_round": 5, "schedule.over_selection": 1.2},
        SECURE | {"clients.dropout": 0.2},
        SECURE | {"clients.availability": 0.5},
        SECURE | {"clients.join": [1] * 6 + [2], "schedule.rounds_per_task": 2},
        {"secure_aggregation": {"group_size": 3}, "clients.dropout": 0.2},
    ],
)
def test_the_head_is_that_of_all_rows_whoever_misses_a_round(keys):
    run = play(keys)
    assert merged(run) == [(position, client) for position in range(2) for client in range(7)]
    assert difference(run, play({}))[0] < 1e-9
    if "secure_aggregation" in keys:
        assert min(Counter(job.round for job in run.runtime.merged).values()) >= 3


def test_private_clients_are_all_merged_at_no_further_cost(tmp_path):
    keys = PRIVATE | SECURE | {"clients.sampling.per_round": 3, "clients.dropout": 0.1}
    result = fedcl.run(scenario(keys), tmp_path)
    assert result.rounds["clients"].sum() == 2 * 7
    assert result.summary["privacy"]["epsilon"] <= 4


def test_a_round_takes_more_than_its_sample_rather_than_leave_too_few_for_a_sum():
    run = play(SECURE | {"clients.count": 5, "clients.sampling.per_round": 3})
    assert [row["clients"] for row in run.tables["rounds"]] == [5, 5]


@pytest.mark.parametrize("schedule", [{}, {"schedule.boundaries": "progress"}])
def test_a_task_whose_rounds_were_all_wasted_is_played_again(schedule):
    keys = {"clients.count": 2, "clients.dropout": 0.6, "schedule.quorum": 2, "tasks.count": 5}
    run = play(FEDAVG | keys | schedule)
    assert {position for position, _ in merged(run)} == set(range(5))
    assert len(run.tables["rounds"]) > 5


def test_a_resumed_run_plays_the_same_further_rounds():
    keys = FEDAVG | {"clients.count": 2, "clients.dropout": 0.6, "schedule.quorum": 2}
    whole = play(keys)
    for rounds in range(1, len(whole.tables["rounds"]))[:3]:
        saved = Federation(scenario(keys)).play(rounds).save()
        assert difference(Federation(scenario(keys), saved=saved).play(), whole)[0] == 0


def test_a_client_that_is_always_late_stops_the_run_by_name():
    speeds = {"clients.compute": {"examples_per_s": [1e6] * 6 + [1]}, "schedule.deadline": 1}
    with pytest.raises(RunError, match=r"task '.*' cannot end: .* from client 6, .*deadline"):
        play(speeds)


def test_a_run_that_was_stopped_for_a_task_can_be_resumed(tmp_path, monkeypatch):
    keys = {"clients.dropout": 0.8}
    with monkeypatch.context() as patch:
        patch.setattr(coverage, "MOST_ATTEMPTS", 1)
        with pytest.raises(RunError, match="cannot end"):
            fedcl.run(scenario(keys), tmp_path)
    assert fedcl.load_run(tmp_path).summary["status"] == "failed"
    assert fedcl.resume(tmp_path).rounds["clients"].sum() == 2 * 7


@pytest.mark.parametrize("keys", [{}, SECURE])
def test_a_client_that_has_left_is_named_and_not_waited_for(keys):
    run = play(keys | {"clients.leave": [None] * 6 + [1]})
    assert [row["clients"] for row in run.tables["rounds"]] == [7, 6]
    assert "was merged from client 6" in run.notes


def test_a_client_that_is_about_to_leave_is_not_counted_on_for_a_later_sum():
    sampling = {"kind": "round-robin", "per_round": 4}
    run = play(SECURE | {"clients.leave": [None] * 6 + [1], "clients.sampling": sampling})
    assert merged(run) == [(position, client) for position in range(2) for client in range(6)]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (FEDAVG | {"clients.join": [2] * 7}, "join before it is over"),
        (SECURE | {"clients.join": [1, 1] + [2] * 5}, "join before it is over"),
        (SECURE | {"schedule.boundaries": "progress"}, "others to upload with it"),
    ],
)
def test_a_plan_that_must_leave_a_task_untrained_is_refused(keys, words):
    with pytest.raises(InputError, match=words):
        Federation(scenario(keys))


@pytest.mark.parametrize("keys", [SECURE, {"schedule": {"quorum": 3}}])
def test_a_month_that_too_few_sites_have_is_refused(tmp_path, keys):
    months = [("north", 1), ("south", 1), ("west", 1), ("north", 2), ("west", 2)]
    rows = [(site, month, k, k % 2) for site, month in months for k in range(30)]
    path = tmp_path / "rows.csv"
    pd.DataFrame(rows, columns=["site", "month", "x", "label"]).to_csv(path, index=False)
    data = {"kind": "files", "path": str(path), "client": "site", "task": "month"}
    with pytest.raises(InputError, match="only clients north, west can upload in task '2'"):
        Federation(fedcl.load_scenario({"data": data, "model": "linear"} | keys))
