"""Each isolating method's defining step, against arithmetic or plain torch."""

import csv
from dataclasses import replace

import torch
from torch.nn.functional import cross_entropy, linear
from torch.testing import assert_close

import fedcl
from fedcl.client.round import ClientRound
from fedcl.client.state import ClientState
from fedcl.inference.predictor import Predictor
from fedcl.methods import Step
from tests.training.rig import Federation, play, scenario

KERNELS = ("fc1.weight", "fc2.weight")


def alone(learner, tasks=1, rounds=1, steps=1, **sections):
    """One client, with full-batch steps of SGD at 0.5."""
    return scenario(
        learner=learner,
        model={"kind": "mlp", "hidden": [8, 8]},
        tasks={"order": [list(range(tasks))]},
        clients={"count": 1, "partition": "iid"},
        training={"batch_size": "full", "lr": 0.5, "steps": steps},
        schedule={"rounds_per_task": rounds},
        **sections,
    )


def leaves(weights):
    return {n: t.clone().requires_grad_() for n, t in weights.items() if t.is_floating_point()}


def layer(weights, name, x):
    return linear(x.flatten(1), weights[f"{name}.weight"], weights[f"{name}.bias"])


def saved(run, model):
    return Predictor(run.resolved.layout, run.resolved.methods, run.models()[model])


def test_hat_steps_by_the_papers_compensated_gradient_as_its_gates_sharpen():
    run = Federation(alone({"kind": "hat", "scale": 4, "sparsity": 0.3}, steps=2))
    weights, (x, y) = run.resolved.layout.initial(), run.data(0, 0)
    for s in (4, 1 / 4):  # a round opens at s_max, and the next epoch at its inverse
        own, h, gates = leaves(weights), x, []
        for name in ("fc1", "fc2"):
            gates.append((s * own[f"{name}.weight:embedding"]).sigmoid())
            h = layer(own, name, h).relu() * gates[-1]
        loss = cross_entropy(layer(own, "head", h)[:, :2], y) + 0.3 * torch.cat(gates).mean()
        loss.backward()
        for e in (own[f"{kernel}:embedding"] for kernel in KERNELS):
            e.grad *= 4 * ((s * e.detach()).cosh() + 1) / (s * (e.detach().cosh() + 1))
        weights = {name: (t - 0.5 * t.grad).detach() for name, t in own.items()}
    got = run.play().weights
    assert_close({name: got[name] for name in weights}, weights, rtol=0, atol=1e-10)


def test_hat_freezes_just_the_weights_between_two_used_units():
    run = Federation(alone({"kind": "hat", "scale": 2}, tasks=2, steps=3)).play(1)
    before, task = run.weights, run.models()["0/0"]
    below, above = (task[f"gate/{kernel}"] > 0 for kernel in KERNELS)
    moved = {kernel: run.play().weights[kernel] != before[kernel] for kernel in KERNELS}
    assert not moved["fc1.weight"][below].any()
    assert not moved["fc2.weight"][above][:, below].any()
    assert moved["fc2.weight"][above][:, ~below].any()


def test_packnet_keeps_the_largest_share_of_the_free_weights():
    learner = {"kind": "packnet", "fraction": 0.75, "retraining_steps": 0}
    dense = play(alone("finetune")).weights["fc1.weight"]
    run = Federation(alone(learner, tasks=2)).play(1)
    least = dense.abs().flatten().sort().values[-128]
    assert_close(run.weights["fc1.weight"], dense * (dense.abs() >= least))
    owners = run.play().weights["fc1.weight:owner"]
    assert owners.flatten().bincount().tolist() == [512 - 128 - 96, 128, 96]


def test_packnets_retraining_moves_only_what_it_keeps_and_lowers_the_loss():
    def after(steps):
        run = play(alone({"kind": "packnet", "retraining_steps": steps}, steps=5))
        x, y = run.data(0, 0)
        return run.weights["fc1.weight"] != 0, cross_entropy(saved(run, "0/0")(x)[:, :2], y)

    (kept, pruned), (kept_after, retrained) = after(0), after(20)
    assert torch.equal(kept, kept_after)
    assert retrained < pruned


def test_pathnet_sums_the_outputs_of_its_paths_modules():
    run = play(alone({"kind": "pathnet", "modules": 4, "active": 2}, steps=2))
    weights, x = run.weights, run.data(0, 0)[0]
    h = x.flatten(1)
    for name, modules in zip(("fc1", "fc2"), weights["pathnet:paths"][0].tolist(), strict=True):
        kernel, bias = weights[f"{name}.weight"][:, : h.shape[1]], weights[f"{name}.bias"]
        h = sum(linear(h, kernel.chunk(4)[m], bias.chunk(4)[m]).relu() for m in set(modules))
    assert_close(
        saved(run, "0/0")(x), linear(h, weights["head.weight"][:, :2], weights["head.bias"])
    )


def test_pathnets_tournament_goes_to_the_lower_mean_loss_of_all_clients():
    learner = {"kind": "pathnet", "modules": 4, "active": 2}
    run, winners = Federation(scenario(learner=learner, schedule={"rounds_per_task": 8})), set()
    for round_ in range(1, 8):
        paths, losses = (run.play(round_).weights[f"pathnet:{n}"] for n in ("paths", "losses"))
        sent = [reply for job, reply in run.exchanges() if job.round == round_]
        total = sum(r.examples * r.payload["weights"].entries["pathnet:losses"] for r in sent)
        assert_close(losses, total / sum(reply.examples for reply in sent))
        winners.add(winner := int(losses.argmin()))
        run.play(round_ + 1)
        for client in range(3):
            assert torch.equal(run.state(client).weights["pathnet:paths"][0], paths[winner])
    assert winners == {0, 1}


def test_pathnet_resets_the_modules_that_it_has_not_frozen():
    run = play(alone({"kind": "pathnet", "modules": 8, "active": 4}, steps=4))
    trained, first = run.weights["fc1.weight"], run.resolved.layout.initial()["fc1.weight"]
    frozen = run.weights["fc1.weight:owner"] > 0
    client = ClientRound(run.context, 0, run.state(0))
    client.receive({"weights": run.weights}, 1)
    assert (trained != first)[~frozen].any()
    assert torch.equal(client.weights["fc1.weight"], trained.where(frozen[:, None], first))


def test_lora_trains_a_low_rank_change_to_the_base_and_the_head():
    run = Federation(alone({"kind": "lora", "rank": 2, "alpha": 6}, tasks=2, steps=2)).play(1)
    client = ClientRound(run.context, 0, run.state(0))
    client.receive({"weights": run.weights}, 1)
    weights, (x, y) = client.weights, run.data(0, 1)
    for _ in range(2):
        own, h = leaves({n: t for n, t in weights.items() if n[:4] in ("lora", "head")}), x
        for name in ("fc1", "fc2"):
            a, b = (own[f"lora_{side}/{name}.weight"] for side in "ab")
            h = (layer(weights, name, h) + 3 * h.flatten(1) @ a.T @ b.T).relu()
        cross_entropy(layer(own, "head", h)[:, 2:4], y - 2).backward()
        weights = weights | {name: (t - 0.5 * t.grad).detach() for name, t in own.items()}
    assert weights["lora_b/fc1.weight"].any()
    assert_close(run.play().weights, weights)


def test_sharpening_pulls_the_most_active_units_up_and_the_others_down():
    class Given:
        def eval(self):
            return self

        def features(self, weights, x):
            return None, x.atanh()

    active = torch.tensor([[0.2, 0.1, 0.9, 0.1]], requires_grad=True)
    learner = fedcl.load_scenario(alone({"kind": "sharpening", "factor": 0.5})).learner
    step = Step({}, {}, active, None, None, torch.ones(1), torch.zeros(()), None, Given(), None)
    learner.loss(step).backward()
    assert_close(active.detach() - active.grad, torch.tensor([[0.1, 0.05, 0.95, 0.05]]))


def test_expert_gate_tells_classes_apart_with_no_task_label(tmp_path):
    sections = scenario(
        learner={"kind": "expert-gate", "code": 8, "steps": 40, "lr": 0.03},
        tasks={"setting": "class", "order": [[0, 1, 2]] * 2},
        clients={"count": 2, "partition": "iid"},
        training={"optimizer": "adam", "lr": 0.03, "steps": 8},
    )
    result = fedcl.run(sections, out=tmp_path / "run")
    with (tmp_path / "run" / "routing.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    routed = sum(float(row["accuracy"]) for row in rows) / len(rows)
    assert [(row["client"], row["task"]) for row in rows] == [(c, t) for c in "01" for t in "012"]
    # Only the right expert has a row's class among its outputs.
    assert 0.8 < result.metrics["final"] <= routed + 1e-12


def test_expert_gate_starts_an_expert_from_the_most_related_one():
    run = Federation(alone({"kind": "expert-gate", "code": 8, "steps": 40}, tasks=2)).play()
    weights, learner = run.state(0).weights, run.resolved.learner
    client_round = ClientRound(run.context, 0, ClientState(1, weights=weights))
    for position in (0, 1):
        start = learner.set_up_task(replace(client_round.view(1), position=position))
        assert start["fc1.weight"] is weights[f"expert{position}/fc1.weight"]
