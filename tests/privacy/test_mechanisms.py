"""What each mechanism clips and adds, against Opacus and arithmetic."""

import math

import pytest
import torch
from opacus import GradSampleModule
from torch.nn.functional import cross_entropy, normalize

from fedcl import InputError
from fedcl.data import Streams
from fedcl.learners import LEARNERS
from fedcl.privacy.randomness import SeededRandomness
from fedcl.strategies import KINDS, FedAvg
from tests.training.rig import Federation, assert_agree, counted, play, scenario

CLIP, LR = 0.3, 0.5
EXAMPLE = {"unit": "example", "noise_multiplier": 2.0, "clip": CLIP}
CLIENT = EXAMPLE | {"unit": "client"}
MODELS = {
    "dense": {"kind": "mlp", "hidden": [12]},
    "convolutions": {"kind": "cnn"},
    "a user's own": {"kind": "private:normalised"},
}


@pytest.fixture
def noiseless(monkeypatch):
    monkeypatch.setattr(SeededRandomness, "add_noise", lambda *_: None)


def one_step(**sections):
    """One client, whose only step draws all of its 18 rows."""
    usual = {"training": {"batch_size": "full", "lr": LR}, "schedule": {"rounds_per_task": 1}}
    chosen = scenario(privacy=EXAMPLE, data={"test_fraction": 0.99}, **usual | sections)
    return chosen | {"tasks": "single", "clients": {"count": 1}}


def change(run, rounds=None):
    before = dict(run.weights)
    return torch.cat(
        [(own - before[name]).flatten() for name, own in run.play(rounds).weights.items()]
    )


@pytest.mark.parametrize("cohort", [None, 1])
@pytest.mark.parametrize("model", MODELS)
def test_a_step_follows_the_per_example_gradients_of_opacus_clipped(model, cohort, noiseless):
    chosen = one_step() | {"model": MODELS[model]}
    run = Federation(chosen)
    (x, y), module = run.data(0, 0), run.resolved.layout.copy(copied=True).module
    cross_entropy(GradSampleModule(module.train())(x), y).backward()
    rows = torch.cat([own.grad_sample.flatten(1) for own in module.parameters()], 1)
    clip = float(rows.norm(dim=1).median())  # so that half of them are clipped
    clipped = rows * (clip / (rows.norm(dim=1, keepdim=True) + 1e-6)).clamp_max(1)
    run = Federation(chosen | {"privacy": EXAMPLE | {"clip": clip}}, cohort)
    torch.testing.assert_close(change(run), -LR * clipped.mean(0), rtol=0, atol=1e-12)


def noise_in(chosen, monkeypatch):
    noisy = change(Federation(chosen))
    monkeypatch.setattr(SeededRandomness, "add_noise", lambda *_: None)
    return noisy - change(Federation(chosen))


def test_each_step_has_noise_of_the_stated_deviation(monkeypatch):
    noise = noise_in(one_step(model={"kind": "mlp", "hidden": [300]}), monkeypatch)
    assert float(noise.std()) == pytest.approx(LR * 2.0 * CLIP / 18, rel=0.02)


def test_the_servers_noise_is_over_the_expected_clients_whoever_is_drawn(monkeypatch):
    chosen = one_step(model={"kind": "mlp", "hidden": [300]})
    chosen |= {"privacy": CLIENT, "clients": {"count": 9, "sampling": {"per_round": 3}}}
    assert float(noise_in(chosen, monkeypatch).std()) == pytest.approx(2.0 * CLIP / 3, rel=0.02)


@pytest.mark.parametrize("secure", [False, True])
def test_the_server_adds_up_clipped_updates_with_equal_weights(secure, noiseless):
    chosen = scenario(tasks={"order": [0]}, schedule={"rounds_per_task": 1})
    plain = play(chosen)
    start = plain.resolved.layout.initial()
    updates = [
        torch.cat([(t - start[n]).flatten() for n, t in reply.payload["weights"].entries.items()])
        for _, reply in plain.exchanges()
    ]
    clip = float(torch.stack(updates).norm(dim=1).median())
    expected = sum(own * min(1, clip / own.norm()) for own in updates) / 3
    chosen |= {"privacy": CLIENT | {"clip": clip}, "secure_aggregation": secure}
    torch.testing.assert_close(change(Federation(chosen)), expected)


def test_clients_are_drawn_independently_and_a_round_without_any_still_gets_noise():
    chosen = one_step() | {"privacy": CLIENT, "schedule": {"rounds_per_task": 30}}
    run = Federation(chosen | {"clients": {"count": 18, "sampling": {"per_round": 1}}})
    assert all(change(run, round + 1).abs().min() > 0 for round in range(30))
    assert {0, 1, 2} <= {row["clients"] for row in run.tables["rounds"]}


@pytest.mark.parametrize("setting", ["task", "class"])
@pytest.mark.parametrize(
    "method",
    [
        *({"learner": kind} for kind in ("finetune", "lwf", "si", "imm", "stable-sgd")),
        {"strategy": "fedprox"},
        {"strategy": "scaffold"},
    ],
    ids=str,
)
def test_one_row_however_wild_moves_a_step_by_no_more_than_its_clip(method, setting, monkeypatch):
    """The row is in the second task, where the methods are at work."""
    chosen = counted(
        [8, 8], [[0, 1]], privacy=EXAMPLE, training={"batch_size": 8, "lr": LR}, **method
    )
    chosen["tasks"]["setting"], chosen["schedule"]["rounds_per_task"] = setting, 1
    run, fetch = Federation(chosen), Streams.fetch
    usual, row = change(run), run.streams.rows(0, 1, "train")[0]
    for value in (1e6, math.nan):

        def wild(streams, rows, *rest, value=value):
            x, y = fetch(streams, rows, *rest)
            return x.masked_fill(torch.from_numpy(rows == row)[:, None], value), y

        monkeypatch.setattr(Streams, "fetch", wild)
        assert 0 < (change(Federation(chosen)) - usual).norm() <= LR * 2 * CLIP / 8


@pytest.mark.parametrize("learner", ["lwf", "cumulative"])
def test_a_private_cohort_equals_one_client_at_a_time(learner):
    chosen = scenario(
        privacy=EXAMPLE, learner=learner, model={"kind": "mlp", "hidden": [6], "dropout": 0.2}
    )
    assert_agree(play(chosen), play(chosen, cohort=1), 1e-9)


def test_a_head_is_released_once_for_each_task_from_rows_of_length_one(monkeypatch):
    chosen = scenario(privacy=EXAMPLE, strategy="fed3r", model="linear", tasks={"order": [0, 1, 0]})
    noisy = play(chosen)
    assert [job.round for job, _ in noisy.exchanges()] == [1, 1, 1, 3, 3, 3]
    assert noisy.resolved.privacy.releases(noisy.resolved.privacy.planned_steps) == (2.0, 1, 1)
    monkeypatch.setattr(SeededRandomness, "add_noise", lambda *_: None)
    exact, noise = play(chosen), []
    for (job, reply), (_, other) in zip(exact.exchanges(), noisy.exchanges(), strict=True):
        x, y = exact.data(job.client, job.position)
        h = normalize(torch.cat([x.flatten(1), torch.ones(len(x), 1)], 1))
        sent = reply.payload["class_sums"].entries
        torch.testing.assert_close(sent["sums"], torch.eye(10).double()[y].T @ h)
        assert sent["rows"].tolist() == [1] * 10
        for part, name in (("class_sums", "sums"), ("gram", "gram")):
            noise.append(
                (other.payload[part].entries[name] - reply.payload[part].entries[name]).flatten()
            )
    for own in (noise[::2], noise[1::2]):
        assert float(torch.cat(own).std()) == pytest.approx(2.0 * math.sqrt(2), rel=0.04)


@pytest.mark.parametrize("model", ["private:centred", "private:centred_and_counting"])
def test_one_row_moves_a_heads_release_by_its_own_length_even_if_the_model_mixes_rows(
    model, noiseless, monkeypatch
):
    def class_sums(run):
        return run.play().exchanges()[0][1].payload["class_sums"].entries["sums"]

    chosen = one_step(strategy="fedncm") | {"model": model}
    run, fetch = Federation(chosen), Streams.fetch
    usual, row = class_sums(run), run.streams.rows(0, 0, "train")[-1]

    def wild(streams, rows, *rest):
        x, y = fetch(streams, rows, *rest)
        x[torch.from_numpy(rows == row)] = 1e4
        return x, y

    monkeypatch.setattr(Streams, "fetch", wild)
    assert 0 < (class_sums(Federation(chosen)) - usual).norm() <= 2  # One row is replaced.


def test_a_strategy_is_shown_no_loss_in_a_private_simulation(monkeypatch):
    losses, contribution = [], FedAvg.contribution

    def watched(strategy, server, update):
        losses.append(update.loss)
        return contribution(strategy, server, update)

    monkeypatch.setattr(FedAvg, "contribution", watched)
    play(one_step())
    assert losses == [0]


def test_every_built_in_method_says_which_guarantees_it_keeps():
    for kind in (*KINDS.values(), *LEARNERS.kinds.values()):
        assert "privacy_units" in vars(kind), kind


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"learner": "ewc"}, "from rows in a way that is not clipped"),
        ({"learner": {"kind": "imm", "merge": "mode"}}, "not clipped"),
        ({"learner": "replay"}, "comes from raw rows"),
        ({"strategy": "fedcurv"}, "without clipping and noise"),
        ({"strategy": "ccvr"}, "without clipping and noise"),
        ({"model": {"kind": "mlp", "batch_norm": True}}, "BatchNorm"),
        ({"training": {"class_weights": "balanced"}}, "counts of labels"),
        ({"schedule": {"kind": "async"}}, "Use 'sync'"),
        ({"tasks": {"setting": "domain", "drift": 1}}, "which others are trained on"),
        ({"privacy": EXAMPLE | {"epsilon": 0.1}}, "would spend"),
        ({"privacy": {"unit": "example"}}, "give a budget"),
        ({"clients": {"partition": "replicated"}}, "a whole budget on the same rows"),
        (
            {"strategy": {"kind": "flower:QFedAvg", "client_learning_rate": 1}},
            "clients' losses",
        ),
        ({"strategy": "fedncm", "model": "private:batch_statistics"}, "by the others of its batch"),
        ({"learner": "private:Undeclared"}, "cannot tell what"),
        ({"privacy": CLIENT, "strategy": "scaffold"}, "plain mean of weights"),
        ({"privacy": CLIENT, "model": {"kind": "mlp", "batch_norm": True}}, "BatchNorm"),
    ],
)
def test_what_the_budget_would_not_cover_is_refused_up_front(sections, words):
    with pytest.raises(InputError, match=words):
        Federation(scenario(**{"privacy": EXAMPLE} | sections))
