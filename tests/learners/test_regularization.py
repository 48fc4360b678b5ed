"""Each method's defining step, against arithmetic or a plain loop in torch."""

import math
from dataclasses import replace

import pytest
import torch
from torch.func import functional_call
from torch.nn import functional

from fedcl import InputError, load_scenario
from fedcl.learners.shared.gates import gated, units
from fedcl.methods import Client, Step
from tests.training.rig import Federation, assert_agree, play, scenario

CNN = {"kind": "cnn", "channels": [3], "kernel": 3, "hidden": [8], "batch_norm": True}
MADE = {"data": {"binarize": True}, "model": {"kind": "made", "hidden": 12}}
BIAS = "head.bias"


def alone(learner, order=(0, 1), setting="task", **sections):
    """One client, for one full-batch step of SGD at 0.5 in each round."""
    return scenario(
        learner=learner,
        tasks={"order": [list(order)], "setting": setting},
        clients={"count": 1, "partition": "iid"},
        training={"batch_size": "full", "lr": 0.5},
        **sections,
    )


def view(run, position=0, client=0):
    """A client with the untrained weights, as a hook sees it."""
    weights = run.resolved.layout.initial()
    return Client(
        client, 0, position, weights, {}, weights, 1, 0.5, True, run.context, lambda: None
    )


def outputs(run, weights, x):
    return functional_call(run.resolved.layout.module.eval(), weights, (x,))


def filled(client, value):
    return {n: torch.full_like(client.weights[n], value) for n in client.layout.trainable}


def test_si_equals_a_plain_loop_over_three_tasks():
    run = play(alone({"kind": "si", "strength": 0.3}, order=(0, 1, 2)))
    theta = anchor = dict(run.resolved.layout.initial())
    omega = {n: torch.zeros_like(t) for n, t in theta.items()}

    def loss(w, task, omega, anchor):
        x, y = data[task]
        own = outputs(run, w, x)[:, 2 * task : 2 * task + 2]
        pull = sum((omega[n] * (w[n] - anchor[n]) ** 2).sum() for n in w)
        return functional.cross_entropy(own, y - 2 * task) + 0.3 * pull

    data = [run.data(0, task) for task in range(3)]
    for task in range(3):
        path = dict.fromkeys(theta, 0)
        for _ in range(2):
            g = torch.func.grad(loss)(theta, task, omega, anchor)
            theta = {n: theta[n] - 0.5 * g[n] for n in g}
            path = {n: path[n] + 0.5 * g[n] ** 2 for n in g}
        omega = {n: omega[n] + path[n] / ((theta[n] - anchor[n]) ** 2 + 0.1) for n in theta}
        anchor = theta
    torch.testing.assert_close(run.weights, theta)
    torch.testing.assert_close(run.state(0).methods[1]["importance"], omega)


@pytest.mark.parametrize(("path", "importance"), [(7, 7 / (3**2 + 1)), (-7, 0)])
def test_si_counts_a_clients_own_steps_and_not_its_downloads(path, importance):
    run = Federation(alone({"kind": "si", "strength": 1, "damping": 1}))
    si, client = run.resolved.learner, view(run)
    for start, end in ((0, 1), (10, 12)):  # the download moves each weight from 1 to 10
        client = replace(client, received=filled(client, start), weights=filled(client, end))
        client = si.end_round(client, filled(client, path))
    penalty = si.penalty(si.end_task(client))
    torch.testing.assert_close(penalty.weight, filled(client, importance))
    torch.testing.assert_close(penalty.anchor, filled(client, 12))


@pytest.mark.parametrize("model", [{"kind": "mlp", "hidden": [12]}, CNN], ids=["mlp", "cnn"])
@pytest.mark.parametrize(("setting", "first"), [("task", 2), ("class", 0)])
def test_mas_sums_the_mean_absolute_gradient_of_the_open_outputs(model, setting, first):
    run = Federation(alone({"kind": "mas", "strength": 3}, setting=setting, model=model))
    mas, client = run.resolved.learner, view(run, position=1)
    theta = {name: client.weights[name] for name in client.layout.trainable}
    length = torch.func.grad(lambda w, row: outputs(run, w, row[None])[0, first:4].square().sum())
    each = [length(theta, row) for row in run.data(0, 1)[0]]
    expected = {n: 3 * (2 + torch.stack([g[n] for g in each]).abs().mean(0)) for n in theta}
    ended = mas.end_task(client.remember(importance=filled(client, 2)))
    torch.testing.assert_close(mas.penalty(ended).weight, expected)


def imm_task(imm, client, trained):
    client = imm.start_task(client).with_weights(filled(client, trained))
    return imm.end_round(client, {})


def imm_tasks(learner, ends):
    run = Federation(alone(learner, order=range(len(ends))))
    imm, client = run.resolved.learner, view(run)
    for position, end in enumerate(ends):
        client = imm.end_task(imm_task(imm, replace(client, position=position), end))
    return client.weights[BIAS].tolist()[:6]


def test_mean_imm_is_the_mean_of_the_tasks_weights():
    assert imm_tasks("imm", [3, 6, 12]) == pytest.approx([7] * 6)
    assert imm_tasks({"kind": "imm", "alpha": 0.25}, [4, 8]) == pytest.approx([5] * 6)


def test_mode_imm_weighs_by_the_fisher_and_takes_the_mean_where_there_is_none(monkeypatch):
    by_task = [[1, 0, 1, 0, 0, 2], [2, 0, 0, 1, 0, 2], [5, 0, 0, 0, 1, 2]]

    def fisher(client, labels, limit):
        found = filled(client, 1)
        found[BIAS][:6] = torch.tensor(by_task[client.position])
        return found

    monkeypatch.setattr(Client, "fisher", fisher)
    merged = imm_tasks({"kind": "imm", "merge": "mode"}, [3, 6, 12])
    assert merged == pytest.approx([(3 + 2 * 6 + 5 * 12) / 8, 7, 3, 6, 12, 7])


def test_imm_pulls_towards_the_tasks_start_and_does_not_merge_a_later_download():
    run = Federation(alone({"kind": "imm", "l2": 0.5}))
    imm, client = run.resolved.learner, view(run, position=1)
    client = imm_task(imm, client.with_weights(filled(client, 1)), 3)
    assert imm.penalty(client).value(client.weights) == pytest.approx(client.layout.parameters)
    late = imm.end_task(client.with_weights(filled(client, 5)))
    torch.testing.assert_close(late.weights, filled(client, 5))


def lwf_loss(setting, logits, **options):
    """The loss in the third task, of a task loss of 6. The teacher's logits are all 0."""
    run = Federation(alone({"kind": "lwf", **options}, order=(0, 1, 2), setting=setting))
    lwf, client = run.resolved.learner, view(run, position=2)
    client = lwf.start_task(client.with_weights(filled(client, 0)))
    x, y = (rows[:1] for rows in run.data(0, 2))
    closed = [-math.inf] * (run.resolved.catalog.outputs - len(logits))
    given, one = torch.tensor([logits + closed], dtype=x.dtype), x.new_ones(1)
    step = Step(
        client.weights,
        lwf.step_inputs(client),
        x,
        y,
        given,
        one,
        6 * one[0],
        0 * one[0],
        client.net(),
        lambda *_: given,
    )
    return lwf.loss(step).item()


@pytest.mark.parametrize("new", [[0, 0], [9, -4]])
def test_lwf_has_no_old_class_kl_for_equal_old_logits_whatever_the_new_ones(new):
    assert lwf_loss("class", [5, 5, 5, 5, *new]) == pytest.approx(6 / 3)


def test_lwf_weighs_the_softened_kl_by_the_share_of_past_tasks():
    odds = 2 * math.log(3)  # 3 to 1 at a temperature of 2
    kl = (math.log(0.5 / 0.75) + math.log(0.5 / 0.25)) / 2
    assert lwf_loss("domain", [odds, 0]) == pytest.approx(6 / 3 + 2 / 3 * 4 * kl)
    assert lwf_loss("domain", [odds, 0], strength=0.5) == pytest.approx(6 / 2 + 4 * kl / 2)
    assert lwf_loss("task", [odds, 0, 7, 7, 1, 9]) == pytest.approx(6 / 3 + 2 / 3 * 4 * kl / 2)
    seen = lwf_loss("class", [0] * 6, among="seen")
    assert seen == pytest.approx(6 / 3 + 2 / 3 * 4 * math.log(6 / 4))


def test_lwf_is_batched_with_closed_classes():
    chosen = scenario(learner={"kind": "lwf", "among": "seen"}, tasks={"setting": "class"})
    together = play(chosen)
    assert "rejected" not in together.notes
    assert_agree(together, play(chosen, cohort=1), 1e-8)


def test_xdg_trains_only_a_tasks_own_units_and_scores_it_with_them():
    run = play(alone({"kind": "xdg", "fraction": 0.75}, schedule={"rounds_per_task": 3}))
    models, first = run.models(), run.resolved.layout.initial()
    on = [models[f"0/{position}"]["gate/fc1.weight"].bool() for position in range(2)]
    assert [gate.sum() for gate in on] == [3, 3]
    assert not torch.equal(*on)
    moved = (models["0"]["fc1.weight"] != first["fc1.weight"]).any(1)
    assert moved.any()
    assert not (moved & ~on[0] & ~on[1]).any()
    x, y, _ = run.context.fetch(run.context.rows(0, [0], "test"))
    w = models["0"]
    hidden = functional.linear(x.flatten(1), w["fc1.weight"], w["fc1.bias"]).relu() * on[0]
    guess = functional.linear(hidden, w["head.weight"], w[BIAS])[:, :2].argmax(1)
    assert run.scores()[0] == pytest.approx((guess == y).double().mean())


def test_xdg_gives_all_clients_the_same_gates_for_a_task():
    run = Federation(scenario(learner="xdg"))  # task 1 is client 0's second, and client 1's first
    gates = run.resolved.learner.task_weights
    torch.testing.assert_close(gates(view(run), 1), gates(view(run, client=1), 0))


def test_beside_xdg_si_protects_only_the_units_that_a_task_used():
    run = play(alone([{"kind": "xdg", "fraction": 0.5}, "si"], order=[0]))
    on = run.models()["0/0"]["gate/fc1.weight"].bool()
    importance = run.state(0).methods[2]["importance"]["fc1.weight"]
    assert importance[on].any()
    assert not importance[~on].any()


@pytest.mark.parametrize("kind", ["online-ewc", "mas"])
def test_beside_xdg_importance_is_that_of_the_gated_network(kind):
    own = {"kind": kind, "labels": "true"} if kind == "online-ewc" else kind
    run = play(alone([{"kind": "xdg", "fraction": 0.5}, own], order=[0]))
    model, (x, y) = run.models()["0/0"], run.data(0, 0)

    def value(kernel, row, label):
        hidden = (kernel @ row.flatten() + model["fc1.bias"]).relu() * model["gate/fc1.weight"]
        logits = (model["head.weight"] @ hidden + model[BIAS])[:2]
        return logits.square().sum() if kind == "mas" else functional.cross_entropy(logits, label)

    each = torch.vmap(torch.func.grad(value), (None, 0, 0))(model["fc1.weight"], x, y)
    expected = (each.abs() if kind == "mas" else each.square()).mean(0)
    found = run.state(0).methods[2]["importance" if kind == "mas" else "fisher"]
    torch.testing.assert_close(found["fc1.weight"], expected)


@pytest.mark.parametrize("batch_norm", [False, True])
def test_a_gate_scales_what_the_next_layer_sees(batch_norm):
    run = Federation(alone("finetune", model=CNN | {"batch_norm": batch_norm}))
    client, (x, _) = view(run), run.data(0, 0)
    weights = client.weights | {n: client.weights[n] + 0.05 for n in client.layout.trainable}
    gates = {n: torch.linspace(0, 1, width).double() for n, width in units(client.layout).items()}
    convolution, dense = gates
    # Scaling a layer's inputs is the same as scaling the columns of its weight.
    per_column = gates[convolution].repeat_interleave(weights[dense].shape[1] // 3)
    same = {
        dense: weights[dense] * per_column,
        "head.weight": weights["head.weight"] * gates[dense],
    }
    found = gated(client.net(), weights, x, gates)
    torch.testing.assert_close(found, outputs(run, weights | same, x))


@pytest.mark.parametrize("learner", ["ewc", "si", "mas", "imm"])
def test_the_class_setting_runs_with_a_note(learner):
    notes = play(alone(learner, setting="class")).notes
    assert f"'{learner}' is expected to collapse" in notes
    assert "rejected" not in notes


@pytest.mark.parametrize("learner", ["si", "mas", {"kind": "imm", "merge": "mode"}, "lwf", "xdg"])
def test_clients_may_miss_rounds_and_whole_tasks_of_a_partly_frozen_model(learner):
    chosen = scenario(
        learner=learner,
        tasks={"order": "shared", "count": 3},
        clients={"sampling": {"per_round": 1}},
        model={"kind": "mlp", "hidden": [12, 12], "freeze": ["fc1"]},
    )
    run = play(chosen)
    assert "rejected" not in run.notes
    assert all(t.isfinite().all() for model in run.models().values() for t in model.values())


@pytest.mark.parametrize("learner", ["si", "mas", {"kind": "imm", "merge": "mode"}])
def test_the_penalties_act_on_a_density_model(learner):
    found, plain = (play(alone(each, **MADE)).weights for each in (learner, "finetune"))
    assert max((found[name] - plain[name]).abs().max() for name in plain) > 1e-6


@pytest.mark.parametrize(
    ("chosen", "reason"),
    [
        (alone("xdg", setting="domain"), "must be told a row's task"),
        (alone("xdg", model={"kind": "mlp", "hidden": []}), "hidden units"),
        (alone("xdg", **MADE), "hidden units below a head"),
        (alone(["xdg", "cumulative"]), "current task's gates"),
        (alone(["xdg", "lwf"]), "one plain model"),
        (alone(["xdg", "sharpening"]), "other than those that run"),
        (alone(["apd", "dgr"]), "one plain model"),
        (alone("lwf", **MADE), "distils predictions"),
    ],
)
def test_what_has_no_meaning_is_refused(chosen, reason):
    with pytest.raises(InputError, match=f"{reason}.*Use "):
        Federation(chosen)


@pytest.mark.parametrize(("setting", "c"), [("task", 50), ("domain", 500), ("class", 0.5)])
def test_split_mnist_refines_a_preset_for_each_setting(setting, c):
    chosen = load_scenario(f"split-mnist-{setting}", method="si")
    assert (chosen.tasks.setting, chosen.learner.strength) == (setting, c)


@pytest.mark.parametrize("kind", ["ewc", "online-ewc"])
@pytest.mark.parametrize(("sections", "strength"), [({}, 100), (MADE, 600 / 64)])
def test_ewcs_default_strength_follows_the_objective(kind, sections, strength):
    sections = sections | {"strategy": "local"}
    default = play(alone(kind, order=(0, 1, 1), **sections)).state(0).weights
    for factor in (1, 0.01):
        given = play(alone({"kind": kind, "strength": factor * strength}, (0, 1, 1), **sections))
        same = all(torch.equal(t, given.state(0).weights[name]) for name, t in default.items())
        assert same == (factor == 1)
