"""Any module ends with the weights that a plain PyTorch loop gives it."""

import random

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

import fedcl
from fedcl import InputError
from fedcl.core.randomness import address, generator
from fedcl.core.seeding import seeded
from fedcl.training.batches import plan_batches
from fedcl.training.paths import BatchedLayersPath, VmapPath
from tests.own_code.parts import PARTS
from tests.training.rig import OWN, Federation, assert_agree, play, scenario

ROUNDS = 2
OPTIMIZERS = [
    {"lr": 0.1},
    {"lr": 0.05, "momentum": 0.5, "weight_decay": 0.05},
    {"optimizer": "adam", "lr": 0.003, "weight_decay": 0.05},
]


def alone(parts, training=None, **sections):
    """Three uneven clients who each keep their own model."""
    return scenario(
        strategy="local",
        training={"optimizer_state": "run"} | (training or {}),
        schedule={"rounds_per_task": ROUNDS},
        **sections,
    ) | {"model": {"kind": "parts:Assembled", "parts": parts}, "tasks": {"kind": "single"}}


def plain_loop(run, client):
    site, training = run.context, run.context.training
    with seeded(address(site.seed, "initial weights")):
        module = run.resolved.scenario.model.build((1, 8, 8), 10)
    module.double().train()
    rule = torch.optim.Adam if training.optimizer == "adam" else torch.optim.SGD
    options = {"momentum": training.momentum} if rule is torch.optim.SGD else {}
    optimizer = rule(
        module.parameters(), training.lr, weight_decay=training.weight_decay, **options
    )
    for number in range(1, ROUNDS + 1):
        draw = generator(site.seed, "batches", client, number, 0)
        batches = plan_batches(site.rows(client, [0], "train"), training, site.net.least_rows, draw)
        for step, count in enumerate(batches.counts):
            x, y, _ = site.fetch(batches.rows[step][:count])
            optimizer.zero_grad()
            cross_entropy(module(x), y).backward()
            optimizer.step()
    return module


def assert_as_in_a_plain_loop(parts, training):
    run = play(alone(parts, training))
    for client in range(3):
        module, found = plain_loop(run, client), run.state(client).weights
        wanted = {n: t for n, t in module.state_dict().items() if isinstance(t, torch.Tensor)}
        found = run.context.layout.state_dict(found)
        torch.testing.assert_close({n: found[n] for n in wanted}, wanted, rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("part", PARTS)
def test_each_kind_of_part_trains_as_in_a_plain_loop(part):
    assert_as_in_a_plain_loop([part], OPTIMIZERS[list(PARTS).index(part) % 3])


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 12))]
)
def test_a_random_model_trains_as_in_a_plain_loop_and_keeps_clients_apart(seed):
    draw = random.Random(seed)
    quiet = ["dense", "batch_norm", "layer_norm", "Shared", "Unused", "TimeFirst", "ZeroGate"]
    quiet += ["Bare", "Attention", "Chunked"]
    parts = draw.choices(quiet if seed % 2 else list(PARTS), k=3)
    training = draw.choice(OPTIMIZERS[:2])
    assert_as_in_a_plain_loop(parts, training)
    assert_clients_stay_apart(parts, training)


@pytest.mark.parametrize("part", ["TimeFirst", "ZeroGate", "LateMixing", "Cached", "Noisy"])
def test_no_clients_weights_depend_on_anothers_rows(part):
    assert_clients_stay_apart([part], OPTIMIZERS[2])


def assert_clients_stay_apart(parts, training):
    usual, changed = play(alone(parts, training)), Federation(alone(parts, training))
    site, fetch = changed.context, changed.context.fetch
    theirs = site.rows(1, [0], "train").index

    def with_other_rows(rows, step_keys=None):
        x, y, closed = fetch(rows, step_keys)
        other = torch.from_numpy(np.isin(rows.index, theirs))
        return torch.where(other[:, None, None, None], 50 - x, x), (y + other) % 10, closed

    site.fetch = with_other_rows
    changed.play()
    for client in (0, 2):
        torch.testing.assert_close(
            changed.state(client).weights, usual.state(client).weights, rtol=0, atol=0
        )
    assert not changed.state(1).weights["head.bias"].equal(usual.state(1).weights["head.bias"])


@pytest.mark.parametrize(
    ("part", "path"),
    [
        *[(part, BatchedLayersPath) for part in ("dense", "batch_norm", "Shared", "NoTrainValue")],
        *[(part, VmapPath) for part in ("TimeFirst", "ZeroGate", "Chunked", "Bare", "Attention")],
    ],
)
def test_a_model_takes_the_fastest_path_that_is_right(part, path):
    run = Federation(alone([part]))
    assert type(run.context.net._path) is path
    assert not run.context.net.notes


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        ("Noisy", "layer `body.0` draws its own random numbers"),
        ("Assigned", "layer `body.0` changes its tensor `scale`"),
        ("Sometimes", "layer `body.0` changes its attribute `calls`"),
        ("Clamped", "layer `body.0.layer` changes its tensor `weight`"),
        ("Branching", "layer `body.0` reads a tensor's value"),
        ("ClippedBackward", "layer `body.0` puts a hook on a gradient"),
        ("gradient_hook", "layer `body.0` has a hook on the gradient of `bias`"),
        ("Extra", "layer `body.0` keeps extra state"),
    ],
)
def test_the_note_names_the_layer_and_the_cause(part, cause):
    [note] = Federation(alone([part])).context.net.notes
    assert cause in note


def ending(how, **sections):
    return scenario(**sections) | {"model": {"kind": "parts:Ending", "how": how}}


@pytest.mark.parametrize(
    ("how", "cause"),
    [
        ("tuple in training", "in training mode .* not a tuple"),
        ("dict", "not a dict"),
        ("nothing", "not None"),
        ("softmax", "probabilities, not logits. Remove its last softmax"),
        ("sigmoid", "probabilities, not logits. Remove its last sigmoid"),
        ("labels", "not numbers of the type torch.int64"),
        ("detached", "depend on no parameter"),
        ("raises", r"fails at parts.py:\d+ .* RuntimeError: shape"),
        ("breaks backward", "modified by an inplace operation"),
    ],
)
def test_a_model_that_cannot_work_is_refused_with_the_cause(how, cause):
    with pytest.raises(InputError, match=cause):
        Federation(ending(how))


@pytest.mark.parametrize("how", ["log softmax", "squeeze"])
def test_an_ending_that_leaves_the_loss_alone_changes_nothing(how):
    sections = {"training": {"batch_size": 1, "steps": 3}}
    plain = scenario(**sections) | {"model": {"kind": "parts:Assembled"}}
    assert_agree(play(ending(how, **sections)), play(plain), 1e-12)


@pytest.mark.parametrize("method", ["hat", "fedweit"])
def test_the_order_of_assignments_changes_nothing(method):
    first, last = (
        play(scenario(method=method) | {"model": {"kind": "parts:Assembled", "head_first": flag}})
        for flag in (True, False)
    )
    assert first.context.layout.head == "head.weight"
    assert_agree(first, last, 1e-12)


@pytest.mark.parametrize("method", ["agem", "lwf", "fedweit", "ewc"])
def test_a_gradient_hook_holds_under_methods_that_make_their_own_passes(method):
    model = {"kind": "parts:Assembled", "parts": ["gradient_hook", "Listed", "Assigned"]}
    run = play(scenario(method=method) | {"model": model})
    initial = run.context.layout.initial()
    for weights in run.models().values():
        torch.testing.assert_close(weights["body.0.bias"], initial["body.0.bias"])
        assert not weights["body.1.layer.weight"].equal(initial["body.1.layer.weight"])
        assert not weights["body.2.scale"].equal(initial["body.2.scale"])


@pytest.mark.parametrize("learner", ["methods:Brighter", "methods:BrighterLoss"])
def test_padding_stays_out_of_batch_norm_whatever_a_hook_does_to_the_inputs(learner):
    chosen = scenario(model={"kind": "mlp", "batch_norm": True}, learner=learner)
    assert_agree(play(chosen), play(chosen, cohort=1), 1e-10)


def saved_run(tmp_path, model):
    settings = {"base": str(OWN), "data": "digits", "clients": {"count": 3}, "model": model}
    settings |= {"training": {"steps": 2}, "schedule": {"rounds_per_task": 3}}
    return fedcl.run(settings, out=tmp_path / "run")


def test_statistics_and_extra_state_are_averaged_and_come_back_with_the_model(tmp_path):
    result = saved_run(tmp_path, {"kind": "parts:Assembled", "parts": ["Counting", "Extra"]})
    counting, extra = result.model().network.body
    assert counting.steps == 3 * 2
    assert extra.get_extra_state() == {"seen": 3 * 2 * 32, "unit": "rows"}


def test_a_model_that_is_random_in_scoring_gives_each_row_one_answer(tmp_path):
    result = saved_run(tmp_path, {"kind": "parts:Ending", "how": "dropout"})
    assert any("random numbers in evaluation mode" in note for note in result.summary["notes"])
    model, x = result.model(), torch.rand(6, 1, 8, 8, generator=torch.Generator().manual_seed(0))
    assert model(x).equal(result.model()(x.flip(0)).flip(0))
    assert (model(x) == 0).any()
