"""Faults that tools of this kind are known for, each with an answer that fits on paper."""

import pytest
import torch

from fedcl import RunError
from fedcl.methods import Penalty, Server, Update
from fedcl.strategies import FedAvg
from tests.training.rig import Federation, assert_agree, counted, distance, play, scenario

NORMED = {"kind": "mlp", "hidden": [4], "batch_norm": True}


def values(run):
    return torch.cat([w.flatten() for w in run.weights.values()]).unique().tolist()


def constant(*values, **options):
    return {"kind": "methods:Constant", "values": [str(v) for v in values], **options}


def test_clients_weigh_by_examples_not_by_batches():
    run = play(counted([1, 32], [[0], [1]], strategy=constant(0, 33), training={"batch_size": 32}))
    assert values(run) == pytest.approx([32])


def test_buffers_are_merged_too_and_counters_take_the_largest():
    run = play(counted([10, 30], [[0], [1]], strategy=constant(0, 4), model=NORMED))
    assert run.weights["fc1_norm.running_mean"].tolist() == [3] * 4
    assert run.weights["fc1_norm.num_batches_tracked"] == 4


@pytest.mark.parametrize("staleness", [0, 2])
def test_a_counter_stays_a_0d_int64(staleness):
    updates = [
        Update(c, {"weights": {"n": torch.tensor(n)}}, 5, staleness) for c, n in ((0, 8), (1, 3))
    ]
    merged = FedAvg().merge(Server({"n": torch.tensor(1)}, 2), updates).weights["n"]
    assert (merged.shape, merged.dtype, merged.item()) == ((), torch.int64, 8)


def test_a_round_of_empty_clients_is_skipped():
    sizes = Federation(counted([1], [[0], [0]])).resolved.roster.sizes[:, 0].tolist()
    run = Federation(counted([1], [[0], [0]], clients={"leave": [n or None for n in sizes]}))
    before = {name: w.clone() for name, w in run.play(1).weights.items()}
    torch.testing.assert_close(run.play().weights, before, rtol=0, atol=0)
    assert [(r["clients"], r["outcome"]) for r in run.tables["rounds"]] == [
        (1, "merged"),
        (0, "skipped"),
    ]


@pytest.mark.parametrize(
    ("strategy", "reason"),
    [
        (constant(2, "nan", 4), "NaN or inf"),
        (constant(2, "inf", 4), "NaN or inf"),
        (constant(2, 9, 4, misshapen=1), "has the shape (1,)"),
    ],
)
def test_a_bad_update_is_rejected_by_name_and_the_run_goes_on(strategy, reason):
    run = play(counted([12], [[0]] * 3, strategy=strategy))
    assert values(run) == [3]
    assert "Client 1's update was rejected" in run.notes
    assert reason in run.notes


def test_a_run_in_which_all_diverge_fails_with_advice():
    with pytest.raises(RunError, match=r"diverged.*Lower training\.lr"):
        play(counted([12], [[0]] * 2, strategy=constant("nan", "inf")))


@pytest.mark.parametrize("cohort", [None, 1])
@pytest.mark.parametrize("amounts", [[2, 4], [4, 2]])
def test_no_client_sees_anothers_weights(amounts, cohort):
    learner = {"kind": "methods:Adds", "amounts": amounts}
    run = Federation(counted([8], [[0], [0]], model="nets:zeros", learner=learner), cohort)
    assert values(run.play(1)) == pytest.approx([3])


def test_the_proximal_term():
    penalty = Penalty.quadratic(0.1 / 2, {"w": torch.tensor([1.0, 1.0])})
    theta = torch.tensor([4.0, 5.0])
    assert penalty.value({"w": theta}).item() == pytest.approx(1.25)
    assert penalty.add_gradient("w", theta, torch.zeros(2)).tolist() == pytest.approx([0.3, 0.4])


def test_two_parabolas_add_up_even_where_one_or_both_are_flat():
    def parabola(anchor, weight):
        return Penalty.quadratic(1, {"w": torch.full((4,), anchor)}, {"w": torch.tensor(weight)})

    both = parabola(1.0, [1.0, 0.0, 1.0, 0.0]) + parabola(5.0, [3.0, 3.0, 0.0, 0.0])
    # At 0 the gradient is -2 (1 x the first weight + 5 x the second).
    assert both.add_gradient("w", torch.zeros(4), torch.zeros(4)).tolist() == [-32, -30, -2, 0]


@pytest.mark.parametrize("training", [{}, {"momentum": 0.5}], ids=["plain", "momentum"])
def test_under_sgd_a_pull_is_capped_where_one_step_reaches_the_anchor(training):
    def fedprox(mu):
        return play(scenario(strategy={"kind": "fedprox", "mu": mu}, training=training))

    at_the_cap = fedprox(1 / 0.05)
    assert_agree(fedprox(1e9), at_the_cap, 1e-12)
    assert distance(fedprox(0.9 / 0.05), at_the_cap) > 1e-5


@pytest.mark.parametrize("cohort", [None, 1])
@pytest.mark.parametrize("rows", [2, 10])
def test_the_fisher_squares_each_examples_gradient(rows, cohort):
    # The labels balance, so the weights stay 0. Each example's gradient is +-0.5.
    chosen = counted([0], [[0]], model="nets:zeros", strategy="fedcurv")
    run = Federation(chosen | {"data": {"kind": "sources:Ones", "rows": rows}}, cohort).play(1)
    assert run.coordinator.state.strategy_state["u"]["weight"].flatten().tolist() == pytest.approx(
        [0.25] * 2
    )


@pytest.mark.parametrize("cohort", [None, 1])
def test_a_client_that_sits_out_returns_with_its_own_state(tmp_path, cohort):
    def client_0(rounds, **clients):
        chosen = counted(
            [12, 12],
            [[0], [1]],
            strategy="local",
            clients={"compute": {"examples_per_s": 12}, **clients},
            training={"optimizer": "adam", "optimizer_state": "task", "batch_size": "full"},
            schedule={"rounds_per_task": rounds},
        )
        return play(chosen, cohort)

    trace = tmp_path / "online.csv"
    trace.write_text("client,start_s,end_s\n0,0,0.5\n0,3.5,9\n1,0,9\n")
    away = client_0(5, availability={"kind": "trace", "path": str(trace)})
    assert [row["clients"] for row in away.tables["rounds"]] == [2, 1, 1, 1, 2]
    torch.testing.assert_close(away.models()["0"], client_0(2).models()["0"], rtol=0, atol=1e-12)


@pytest.mark.parametrize("learner", ["ewc", "online-ewc"])
def test_ewc_warns_of_collapse_in_the_class_setting_only(learner):
    assert "collapse" in play(scenario(learner=learner, tasks={"setting": "class"})).notes
    assert not Federation(scenario(learner=learner)).notes


@pytest.mark.parametrize(
    "method",
    [{"strategy": "fedcurv", "learner": "ewc"}, {"learner": "cumulative"}, {"learner": "joint"}],
    ids=str,
)
def test_no_test_row_reaches_the_weights(method):
    def spoilt(rows):
        chosen = counted([21, 30], [[0, 1], [1, 0]], model=NORMED, **method)
        chosen["data"] |= {"spoil": rows, "standardize": True}
        return play(chosen)

    clean = spoilt("nothing")
    assert distance(spoilt("test"), clean) == 0
    assert distance(spoilt("train"), clean) > 1e-3


def test_batch_norm_with_clients_of_0_1_5_and_33_rows():
    chosen = counted([1, 5, 33], [[0], [0], [1], [2]], model=NORMED, training={"batch_size": 32})
    run = play(chosen)
    assert sorted(run.resolved.roster.sizes[:, 0]) == [0, 1, 5, 33]
    assert [row["clients"] for row in run.tables["rounds"]] == [2, 2]
    assert "skipped: BatchNorm needs two" in run.notes
    assert run.weights["fc1_norm.num_batches_tracked"] == 2  # one step in each round
    assert sum(row["examples"] for row in run.tables["evaluations"] if row["round"] == 2) == 3 * 6
    assert_agree(run, play(chosen, cohort=1), 1e-12)
