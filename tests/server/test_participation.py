"""Who trains in which round, and on which task."""

import csv

import pytest

from fedcl.core.errors import RunError
from tests.server.federation import MODEL, column, holdings, jobs, merged, recording, taking

TWO_TASKS = {"kind": "split", "count": 2}


def boundaries(result, client):
    rows = column(result.evaluations, "round", client=str(client), boundary=1, position=1)
    return rows[1:]


def positions(record, client):
    return [pending.job.position for pending in record.in_flight if pending.client == client]


def diaries(result):
    with (result.path / "diary.csv").open() as file:
        return [row["entries"] for row in csv.DictReader(file)]


def test_tasks_of_different_lengths(run):
    result = run(tasks=TWO_TASKS, schedule={"rounds_per_task": [1, 3]})
    assert boundaries(result, 0) == [1, 4]


def test_listed_boundaries(run):
    listed = {"kind": "listed", "rounds": [[1, 1], [3, 1], [1, 2]]}
    with recording() as record:
        result = run(tasks=TWO_TASKS, schedule={"boundaries": listed})
    assert [positions(record, c) for c in range(3)] == [[0, 1], [0, 0, 0, 1], [0, 1, 1]]
    assert [boundaries(result, c) for c in range(3)] == [[1, 2], [3, 4], [1, 3]]
    # A round has a score only if everyone was scored, and at the end everyone is.
    assert [score is not None for score in column(result.rounds, "score")] == [0, 0, 0, 1]
    assert result.rounds.iloc[-1]["score"] == pytest.approx(result.metrics["final"])


def test_drawn_boundaries_differ_between_clients(run):
    drawn = {"kind": "drawn", "spread": 0.5}
    with recording() as record:
        result = run(tasks=TWO_TASKS, schedule={"boundaries": drawn, "rounds_per_task": 6})
    ends = [boundaries(result, client) for client in range(3)]
    assert len(set(map(tuple, ends))) > 1
    for client, (first, second) in enumerate(ends):
        assert positions(record, client) == [0] * first + [1] * (second - first)


def test_by_progress_a_fast_client_finishes_first(run):
    # Client 0 arrives at 1, 2, 3, 4 and client 1 at 2.5, 5, 7.5, 10.
    schedule = {"kind": "async", "rounds_per_task": 2, "boundaries": "progress"}
    result = run(tasks=TWO_TASKS, clients=taking(1, 2.5), schedule=schedule)
    assert column(result.rounds, "simulated_s") == [1, 2, 2.5, 3, 4, 5, 7.5, 10]
    assert [boundaries(result, c) for c in range(2)] == [[2, 5], [6, 8]]


def test_by_progress_the_last_buffer_may_be_short(run):
    schedule = {"kind": "async", "rounds_per_task": 1, "boundaries": "progress", "buffer": 2}
    assert merged(run(schedule=schedule)) == [[0, 1], [2]]


def test_by_progress_a_dropped_round_does_not_count(run):
    result = run(clients={"dropout": 0.5}, schedule={"boundaries": "progress"})
    assert "dropped" in column(result.messages, "outcome")
    assert sorted(c for clients in merged(result) for c in clients) == [0] * 3 + [1] * 3 + [2] * 3


def test_an_update_from_a_task_that_has_ended_is_merged(run):
    schedule = {"kind": "async", "rounds_per_task": 2}
    with recording() as record:
        result = run(tasks=TWO_TASKS, clients=taking(1, 2.5), schedule=schedule)
    assert merged(result) == [[0], [0], [1], [0]]
    assert positions(record, 1) == [0, 1]


def test_clients_join_and_leave(run):
    clients = {"join": [1, 2, 5], "leave": [2, 3, 5]}
    result = run(clients=clients, schedule={"rounds_per_task": 9})
    assert merged(result) == [[0], [0, 1], [1], [], [2]]
    assert result.summary["scored"]["clients"] == 3


def test_a_client_that_was_away_catches_up(run, trace):
    result = run(
        tasks={"kind": "split", "count": 4},
        clients=taking(1, 1, 1)
        | {"availability": trace("0,0,8", "1,0,1", "1,6,8", "2,0,8"), "join": [1, 1, 6]},
        learner="probes:Diary",
        schedule={"rounds_per_task": 2},
        evaluation={"model": "local"},
    )
    assert diaries(result) == [
        "start 0 @1, end 0 @2, start 1 @3, end 1 @4, start 2 @5, end 2 @6, start 3 @7, end 3 @8",
        "start 0 @1, end 0 @7, start 1 @7, miss 1 @7, start 2 @7, miss 2 @7, start 3 @7, end 3 @8",
        "start 0 @6, miss 0 @6, start 1 @6, miss 1 @6, start 2 @6, end 2 @6, start 3 @7, end 3 @8",
    ]


def test_round_robin_takes_turns(run):
    result = run(clients={"count": 5, "sampling": {"kind": "round-robin", "per_round": 2}})
    assert merged(result) == [[0, 1], [2, 3], [0, 4]]


def test_sampling_by_size_passes_over_empty_clients(run):
    clients = {"count": 12, "partition": {"kind": "dirichlet", "alpha": 0.001}}
    holders = [c for c, tasks in enumerate(holdings(clients=clients)) if tasks[0]["train"]]
    result = run(clients=clients | {"sampling": {"kind": "size", "per_round": len(holders)}})
    assert merged(result) == [holders] * 3


def test_power_of_choice_tries_everyone_and_then_the_highest_loss(run):
    sampling = {"kind": "power-of-choice", "per_round": 1, "shortlist": 3}
    result = run(clients={"sampling": sampling}, schedule={"rounds_per_task": 4})
    *first, fourth = (client for (client,) in merged(result))
    losses = dict(zip(first, column(result.rounds, "train_loss"), strict=False))
    assert sorted(losses) == [0, 1, 2]
    assert fourth == max(losses, key=losses.get)


def test_every_method_meets_the_same_sampling(run):
    sampling = {"kind": "uniform", "fraction": 0.5}
    clients = {"count": 6, "sampling": sampling, "availability": 0.8, "dropout": 0.3}

    def met(**sections):
        result = run(clients=clients, model={"hidden": [4]}, **sections)
        return jobs(result, "round", "client", "outcome")

    plain = met()
    assert {outcome for *_, outcome in plain} == {"merged", "dropped"}
    for method in ("fedcurv", "scaffold", "fedweit", "ewc"):
        assert met(method=method) == plain
    assert met(seed=1) != plain


def test_a_client_that_drops_out_uploads_nothing(run):
    result = run(clients=taking(1) | {"dropout": 0.5}, schedule={"rounds_per_task": 40})
    lost = column(result.rounds, "round", outcome="skipped")
    assert 10 < len(lost) < 30
    assert column(result.messages, "direction", outcome="dropped") == ["down"] * len(lost)
    assert result.summary["communication"]["wasted_bytes"] == len(lost) * MODEL
    # It drops out part of the way through its second of training.
    assert 40 - len(lost) < result.summary["time"]["simulated_s"] < 40


def test_a_buffer_that_cannot_fill_stops_the_run(run):
    with pytest.raises(RunError, match=r"round 1 cannot fill its buffer.*dropped"):
        run(clients={"count": 1, "dropout": 1 - 1e-9}, schedule={"kind": "async"})


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_the_server_waits_for_someone_to_come_online(run, trace, kind):
    online = trace("0,100,101", "1,200,201", "0,1e9,2e9")
    result = run(clients=taking(1, 2) | {"availability": online}, schedule={"kind": kind})
    assert jobs(result, "client", "sent_s") == [(0, 100), (1, 200), (0, 1e9)]


def test_a_trace_that_runs_out_stops_the_run(run, trace):
    with pytest.raises(RunError, match=r"round 3 cannot start.*after 2 s.*clients\.availability"):
        run(clients=taking(1, 1) | {"availability": trace("0,0,2")})


@pytest.mark.parametrize("period", [86400, 3.3e9])
def test_a_daily_client_trains_once_a_day(run, period):
    daily = {"kind": "daily", "online": 0.5, "period": period}
    result = run(clients=taking(1) | {"availability": daily}, schedule={"rounds_per_task": 20})
    times = column(result.rounds, "simulated_s")
    assert [t - times[0] for t in times] == pytest.approx([day * period for day in range(20)])
