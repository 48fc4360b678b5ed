"""What becomes of an update, and of the state of the client that sent it."""

import pytest
import torch

import fedcl
from fedcl.core.errors import RunError
from fedcl.core.tensors import map_tensors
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

TOPK = {"kind": "topk", "fraction": 0.1}
# With this many clients and so much skew, some have no rows.
SKEWED = {"count": 12, "partition": {"kind": "dirichlet", "alpha": 0.001}}


def faulty(adds, culprits, **options):
    fixed = {"kind": "probes:Faulty", "weighting": "uniform"}
    return fixed | {"adds": adds, "culprits": culprits, **options}


def empty_clients():
    return [c for c, tasks in enumerate(holdings(clients=SKEWED)) if not tasks[0]["train"]]


@pytest.mark.parametrize("seconds", [(1, 2), (2, 1)])
def test_no_client_sees_the_weights_of_another(run, seconds):
    strategy = {"kind": "probes:Adding", "adds": [2, 4], "weighting": "uniform"}
    result = run(clients=taking(*seconds), strategy=strategy, schedule={"rounds_per_task": 1})
    assert result.weights()["head.bias"].tolist() == [3] * 10


def test_a_round_of_empty_clients_is_skipped(run):
    empty = empty_clients()
    assert empty
    result = run(
        clients=SKEWED | {"sampling": {"kind": "round-robin", "per_round": 1}},
        strategy={"kind": "probes:Adding", "adds": [1] * 12},
        schedule={"rounds_per_task": 12},
    )
    assert column(result.rounds, "round", outcome="skipped", clients=0) == [c + 1 for c in empty]
    assert column(result.rounds, "train_loss", outcome="skipped") == [None] * len(empty)
    assert column(result.messages, "direction", outcome="empty") == ["down"] * len(empty)
    assert result.weights()["head.bias"].tolist() == [12 - len(empty)] * 10


def test_an_empty_client_does_not_hold_up_an_asynchronous_run(run):
    result = run(clients=SKEWED | {"compute": {"examples_per_s": 20}}, schedule={"kind": "async"})
    assert column(result.rounds, "simulated_s") == [1, 1, 1]
    assert [c for c, o in jobs(result, "client", "outcome") if o == "empty"] == empty_clients()


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ("nan", "NaN"),
        ("inf", "inf"),
        ("shape", "shape (3,)"),
        ("type", "float64"),
        ("missing", "missing"),
    ],
)
def test_a_bad_update_is_rejected_and_its_client_named(run, flaw, reason):
    result = run(strategy=faulty([2, 100, 4], [1], flaw=flaw))
    assert merged(result) == [[0, 2]] * 3
    assert result.weights()["head.bias"].tolist() == [9] * 10
    (note,) = result.summary["notes"]
    assert note.startswith("Client 1's update was rejected")
    assert reason in note
    wasted = column(result.messages, "bytes", client="1")
    assert result.summary["communication"]["wasted_bytes"] == sum(wasted)


@pytest.mark.parametrize("up", ["int8", TOPK])
def test_a_codec_does_not_hide_a_nan(run, up):
    assert merged(run(strategy=faulty([1] * 3, [0]), compression={"up": up})) == [[1, 2]] * 3


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_a_run_in_which_all_diverge_fails_with_advice(run, tmp_path, kind):
    with pytest.raises(RunError, match=r"diverged.*Lower training\.lr"):
        run(training={"lr": 1e38}, model={"hidden": [8]}, schedule={"kind": kind})
    failed = fedcl.load_run(tmp_path / "0")
    assert failed.summary["status"] == "failed"
    assert "diverged" in failed.summary["error"]
    assert column(failed.messages, "client", direction="up", outcome="rejected") == list("012")


def test_divergence_is_seen_when_an_empty_client_answers_last(run):
    latency = ["1 s" if c in empty_clients()[:1] else "0 s" for c in range(12)]
    with pytest.raises(RunError, match="diverged: in round 2"):
        run(
            clients=SKEWED,
            network={"latency": latency},
            strategy=faulty([1] * 12, list(range(12)), since=2),
        )


def test_divergence_is_seen_after_a_client_has_left(run):
    with pytest.raises(RunError, match="diverged: in round 2"):
        run(clients={"leave": [1, None, None]}, strategy=faulty([1] * 3, [1, 2], since=2))


def test_many_bad_clients_do_not_stop_an_asynchronous_run_that_has_a_good_one(run):
    result = run(
        clients={"count": 12},
        strategy=faulty([1] * 12, list(range(11))),
        schedule={"kind": "async"},
    )
    assert merged(result) == [[11]] * 3


def ends(result, record, client):
    """Each of a client's flights, with its outcome in messages.csv."""
    outcomes = [o for c, o in jobs(result, "client", "outcome") if c == client]
    return zip([f for f in record.in_flight if f.client == client], outcomes, strict=True)


def contents(state):
    return map_tensors(torch.clone, [state.methods, state.residual or {}, state.held or {}])


MISHAPS = {
    "late": {
        "clients": taking(1, 2, 4) | {"sampling": {"kind": "uniform", "per_round": 1}},
        "schedule": {"over_selection": 2, "rounds_per_task": 12},
    },
    "abandoned": {
        "clients": {"availability": 0.5},
        "schedule": {"quorum": 2, "rounds_per_task": 12},
    },
    "stale": {
        "clients": taking(1, 1.6, 2.5),
        "schedule": {"kind": "async", "max_staleness": 1, "rounds_per_task": 8},
    },
    "dropped": {"clients": {"dropout": 0.4}, "schedule": {"rounds_per_task": 8}},
    "rejected": {"learner": "probes:Spoiling"},
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_an_update_that_is_not_merged_rolls_back_and_is_waste(run, mishap):
    with recording() as record:
        result = run(strategy="scaffold", compression={"up": TOPK}, **MISHAPS[mishap])
    returns = 0
    for client in range(3):
        accepted, last = [[], {}, {}], None
        for pending, outcome in ends(result, record, client):
            if pending.job.serial in record.trained:
                before, _, after = record.trained[pending.job.serial]
                torch.testing.assert_close(contents(before), accepted, rtol=0, atol=0)
                returns += last == mishap and bool(before.residual and before.methods[0]["own"])
                accepted = contents(after) if outcome == "merged" else accepted
            last = outcome
    assert returns, "no client with controls and a residual came back from this mishap"
    wasted = sum(m["bytes"] for m in records(result.messages) if m["outcome"] != "merged")
    assert result.summary["communication"]["wasted_bytes"] == wasted > 0


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_downward_difference_is_from_what_the_client_holds(run, mishap):
    with recording() as record:
        result = run(compression={"down": TOPK}, **MISHAPS[mishap])
    differences = 0
    for client in range(3):
        holds = False
        for pending, outcome in ends(result, record, client):
            assert (pending.job.payload["weights"].size < MODEL / 2) == holds
            if pending.job.serial in record.trained:
                decoded = record.trained[pending.job.serial][2].held
                torch.testing.assert_close(decoded, pending.download, rtol=0, atol=0)
                differences += holds
            holds |= outcome == "merged"
    assert differences


def test_a_client_that_sits_out_returns_with_its_own_state(run, trace):
    online = trace("0,0,1", "0,4,5", "1,0,5")
    with recording() as record:
        result = run(
            clients=taking(1, 1) | {"availability": online},
            strategy="scaffold",
            schedule={"rounds_per_task": 5},
        )
    assert merged(result) == [[0, 1], [1], [1], [1], [0, 1]]
    first, second = (record.trained[f.job.serial] for f in record.in_flight if f.client == 0)
    assert first[2].methods[0]["own"]["head.bias"].any()
    torch.testing.assert_close(contents(second[0]), contents(first[2]), rtol=0, atol=0)


def test_one_object_sent_as_two_parts_meets_the_codec_of_each(run):
    result = run(strategy="probes:Twice", compression={"down": "float16"})
    assert set(column(result.messages, "bytes", part="anchor")) == {MODEL}
    halved = MODEL - 2 * 650 + 2 * 6  # 6 more bytes of header for each coded tensor
    assert set(column(result.messages, "bytes", part="weights", direction="down")) == {halved}


def test_a_codec_for_a_part_that_is_never_sent_gets_a_note(run):
    parts = {"contrl": "float16", "control": "float16"}
    result = run(strategy="scaffold", compression={"parts": parts})
    assert [note for note in result.summary["notes"] if "compression" in note] == [
        "compression.parts names 'contrl', and no such part was sent. Did you mean 'control'?"
    ]


@pytest.mark.parametrize(
    ("hook", "cause"),
    [
        ("prepare", "changed the weights"),
        ("end_task", "must return the client, and returned nothing"),
        ("reply", "must return the client and its upload"),
        ("merge", "must return the server, and returned a dict"),
    ],
)
def test_a_hook_that_returns_the_wrong_thing_is_named(run, hook, cause):
    with pytest.raises(RunError, match=f"the hook '{hook}' of 'probes:Careless' {cause}"):
        run(strategy={"kind": "probes:Careless", "slip": hook})
