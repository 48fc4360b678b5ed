"""Simulated time and bytes against paper arithmetic."""

import pytest
import torch

from fedcl.core.errors import InputError, RunError
from tests.server.federation import (
    MODEL,
    column,
    holdings,
    jobs,
    merged,
    recording,
    records,
    taking,
)

# A model comes down in 1 s and goes up in 2 s, each after 0.25 s of latency.
LINK = {"down": f"{MODEL} B/s", "up": f"{MODEL / 2} B/s", "latency": "250 ms"}


def clock(result):
    return column(result.rounds, "simulated_s")


def asynchronous(rounds, **options):
    return {"kind": "async", "rounds_per_task": rounds, **options}


def test_a_round_waits_for_its_slowest_client(run):
    result = run(clients=taking(1, 2, 4), network=LINK)
    assert clock(result) == [7.5, 15, 22.5]  # 1.25 + 4 + 2.25
    first = [m for m in records(result.messages) if m["round"] == 1]
    assert [(m["client"], m["direction"], m["sent_s"], m["arrived_s"]) for m in first] == [
        ("0", "down", 0, 1.25),
        ("0", "up", 2.25, 4.5),
        ("1", "down", 0, 1.25),
        ("1", "up", 3.25, 5.5),
        ("2", "down", 0, 1.25),
        ("2", "up", 5.25, 7.5),
    ]
    assert column(result.rounds, "up_bytes") == [3 * MODEL] * 3
    assert column(result.rounds, "down_bytes") == [3 * MODEL] * 3


def test_every_epoch_takes_time(run):
    rows = max(tasks[0]["train"] for tasks in holdings())
    result = run(
        clients={"compute": {"examples_per_s": 100}},
        training={"steps": None, "epochs": 2, "batch_size": 200},
        schedule={"rounds_per_task": 1},
    )
    assert clock(result) == [2 * rows / 100]


def test_a_deadline_wastes_the_late_update(run):
    result = run(clients=taking(1, 2, 4), network=LINK, schedule={"deadline": "6 s"})
    assert clock(result) == [6, 12, 18]
    assert merged(result) == [[0, 1]] * 3
    assert column(result.messages, "arrived_s", outcome="late", direction="up") == [7.5, 13.5, 19.5]
    assert column(result.rounds, "up_bytes") == [3 * MODEL] * 3
    assert column(result.rounds, "wasted_bytes") == [2 * MODEL] * 3


def test_an_update_on_the_deadline_is_in_time_whatever_the_rounding(run):
    # In floats 0.1 + 0.1 + 0.1 is more than 0.3.
    schedule = {"deadline": "300 ms", "rounds_per_task": 10}
    result = run(clients=taking(0.1, 0.2), network={"latency": "100 ms"}, schedule=schedule)
    assert merged(result) == [[0]] * 10
    assert clock(result)[-1] == 3


def test_a_round_ends_before_its_deadline_when_all_have_answered(run):
    assert clock(run(clients=taking(1, 2), schedule={"deadline": "1 h"})) == [2, 4, 6]


def test_over_selection_merges_the_first_to_answer(run):
    clients = taking(4, 2, 1, 2) | {"sampling": {"kind": "uniform", "per_round": 2}}
    result = run(clients=clients, schedule={"over_selection": 2})
    assert merged(result) == [[1, 2]] * 3  # client 3 ties with client 1, and loses
    assert clock(result) == [2, 4, 6]
    assert column(result.rounds, "wasted_bytes") == [4 * MODEL] * 3


def test_a_round_under_its_quorum_changes_nothing(run):
    result = run(
        clients=taking(1, 1, 4) | {"join": [1, 2, 1]},
        schedule={"deadline": 2, "quorum": 2},
        strategy={"kind": "probes:Adding", "adds": [2, 4, 100], "weighting": "uniform"},
    )
    assert column(result.rounds, "outcome") == ["skipped", "merged", "merged"]
    assert jobs(result, "client", "outcome")[:2] == [(2, "late"), (0, "abandoned")]
    assert column(result.rounds, "wasted_bytes") == [4 * MODEL, 2 * MODEL, 2 * MODEL]
    assert clock(result) == [2, 4, 6]
    assert result.weights()["head.bias"].tolist() == [6] * 10


@pytest.mark.parametrize(("rounds", "played"), [(3, 3 + 20), (80, 50)])
def test_a_deadline_that_no_one_meets_stops_the_run(run, rounds, played):
    with pytest.raises(RunError, match=f"In round {played}, its jobs ended 2 late.*deadline"):
        run(clients=taking(2, 4), schedule={"deadline": 1, "rounds_per_task": rounds})


def test_asynchronous_arrivals_and_their_staleness(run):
    # Client 0 arrives at 1, 2, 3, 4 and client 1 at 2.5, having missed two merges.
    result = run(clients=taking(1, 2.5), schedule=asynchronous(5))
    assert clock(result) == [1, 2, 2.5, 3, 4]
    assert jobs(result, "client", "sent_s", "staleness", "outcome") == [
        (0, 0, 0, "merged"),
        (0, 1, 0, "merged"),
        (1, 0, 2, "merged"),
        (0, 2, 1, "merged"),
        (0, 3, 0, "merged"),
        (1, 2.5, 2, "unfinished"),
    ]
    totals = result.summary["communication"]
    assert [totals[f"{n}_bytes"] // MODEL for n in ("down", "up", "wasted")] == [6, 5, 1]


def test_an_upload_under_way_at_the_end_is_counted(run):
    network = {"up": ["unlimited", f"{MODEL / 10} B/s"]}
    result = run(clients=taking(1, 1), network=network, schedule=asynchronous(2))
    assert column(result.messages, "arrived_s", outcome="unfinished") == [0, 11]


def test_equal_clients_tie_by_id_and_then_all_get_the_newest_model(run):
    result = run(clients=taking(1, 1, 1), network=LINK, schedule=asynchronous(6))
    assert jobs(result, "client", "staleness") == [(0, 0), (1, 1), (2, 2)] * 2
    assert clock(result) == [4.5] * 3 + [9] * 3


def test_an_update_beyond_the_staleness_limit_is_wasted(run):
    result = run(clients=taking(1, 2.5), schedule=asynchronous(3, max_staleness=1))
    assert clock(result) == [1, 2, 3]
    assert jobs(result, "round", "client", "staleness", "outcome")[2] == (3, 1, 2, "stale")
    assert column(result.rounds, "wasted_bytes") == [0, 0, 3 * MODEL]  # and its next download
    at_the_limit = run(clients=taking(1, 2.5), schedule=asynchronous(3, max_staleness=2))
    assert merged(at_the_limit) == [[0], [0], [1]]


def test_concurrency_limits_how_many_train(run):
    clients = taking(1, 2, 4) | {"sampling": "round-robin"}
    one = run(clients=clients, schedule=asynchronous(4, concurrency=1))
    assert (merged(one), clock(one)) == ([[0], [1], [2], [0]], [1, 3, 7, 8])
    # 0 and 1 start; 2 takes 0's place at 1, 0 takes 1's at 2, and 1 takes 0's at 3.
    two = run(clients=clients, schedule=asynchronous(5, concurrency=2))
    assert (merged(two), clock(two)) == ([[0], [1], [0], [1], [2]], [1, 2, 3, 5, 5])


def test_a_fast_client_can_fill_the_buffer_alone(run):
    result = run(clients=taking(1, 2.5), schedule=asynchronous(3, buffer=2))
    assert merged(result) == [[0, 0], [1, 0], [0, 0]]
    assert clock(result) == [2, 3, 5]


@pytest.mark.parametrize(
    ("schedule", "key"),
    [
        ({"kind": "async", "buffer": 4}, "buffer"),
        ({"kind": "async", "concurrency": 4}, "concurrency"),
        ({"quorum": 4}, "quorum"),
    ],
)
def test_asking_for_more_clients_than_there_are_is_refused(run, tmp_path, schedule, key):
    with pytest.raises(InputError, match=f"schedule.{key}"):
        run(schedule=schedule)
    assert not (tmp_path / "0").exists()


@pytest.mark.parametrize(("graph", "neighbours"), [("ring", 2), ("complete", 3)])
def test_gossip_pays_for_one_copy_per_neighbour(run, graph, neighbours):
    result = run(
        clients=taking(1, 1, 1, 1), network=LINK, strategy={"kind": "gossip", "graph": graph}
    )
    assert column(result.rounds, "peer_bytes") == [4 * neighbours * MODEL] * 3
    assert set(column(result.messages, "direction")) == {"peer"}
    assert clock(result)[0] == 1 + 0.25 + 2 * neighbours


def test_local_training_uses_no_link(run):
    result = run(clients=taking(1, 2), network=LINK, strategy="local")
    assert (records(result.messages), clock(result)) == ([], [2, 4, 6])


def test_fedbuff_with_a_full_buffer_is_uniform_fedavg(run):
    same = {
        "clients": taking(1, 1, 1) | {"partition": "quantity"},
        "training": {"dtype": "float64"},
    }
    buffered = run(strategy="fedbuff", schedule=asynchronous(3, buffer=3), **same)
    uniform = run(strategy={"kind": "fedavg", "weighting": "uniform"}, **same)
    torch.testing.assert_close(buffered.weights(), uniform.weights(), rtol=0, atol=1e-12)
    assert clock(buffered) == clock(uniform)


def test_asynchronous_arrivals_train_in_batches_and_equal_one_at_a_time(run):
    sections = {
        "clients": taking(1, 1.25, 1.6, 2) | {"partition": "dirichlet"},
        "model": {"hidden": [8], "dropout": 0.2},
        "training": {"dtype": "float64", "optimizer": "adam", "optimizer_state": "run"},
        "schedule": asynchronous(10),
        "strategy": "fedasync",
    }
    with recording() as record:
        batched = run(**sections)
    # At 1 all four are under way. At 2, so are the three that were sent again at 1, 1.25 and 1.6.
    assert record.batches[:2] == [[0, 1, 2, 3], [0, 1, 2]]
    alone = run(cohort=1, **sections)
    torch.testing.assert_close(batched.weights(), alone.weights(), rtol=0, atol=1e-10)
    assert batched.messages.equals(alone.messages)


@pytest.mark.parametrize("method", ["fedprox", "fedcurv", "fedweit", "confedmade"])
@pytest.mark.parametrize("boundaries", ["shared", "progress"])
def test_methods_learn_asynchronously(run, method, boundaries):
    made = method == "confedmade"
    result = run(
        method=method,
        data={"binarize": made},
        model={"kind": "made", "hidden": 16} if made else {"hidden": [16]},
        tasks={"kind": "split", "count": 5, "per_client": 2, "setting": "task"},
        clients={"compute": {"examples_per_s": [100, 70, 40]}},
        training={"optimizer": "adam", "lr": 0.02, "steps": 5},
        schedule=asynchronous(5 if boundaries == "shared" else 3, buffer=2, boundaries=boundaries),
    )
    assert max(column(result.messages, "staleness", outcome="merged")) > 0
    assert "rejected" not in column(result.messages, "outcome")
    # Guessing scores 0.5 on two classes, and 64 ln 2 = 44.4 nats on 64 bits.
    assert result.metrics["final"] < 35 if made else result.metrics["final"] > 0.7
