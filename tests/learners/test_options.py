"""What the learners' less common options change."""

from dataclasses import replace
from math import inf, log
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import one_hot, pad
from torch.testing import assert_close

from fedcl.learners.shared.memory import Memory
from fedcl.methods import Client, Step
from tests.learners.test_regularization import alone, filled, outputs, view
from tests.strategies.test_prompts_and_adapters import federation as vit_federation
from tests.training.rig import Federation, counted, play

TASK_LOSS = 6.0
DEEP = {"kind": "mlp", "hidden": [10, 7]}
VAE = {"data": {"binarize": True}, "model": {"kind": "vae", "hidden": [], "latents": 2}}


def untrained(learner, setting="task", position=0, **sections):
    """The learner, and an untrained client with three tasks as its hooks see it."""
    run = Federation(alone(learner, (0, 1, 2), setting, **sections))
    return run.resolved.learner, view(run, position)


def step_of(method, client, logits=(0,), run=None):
    """A step on one row, whose task loss is `TASK_LOSS`. By default every pass gives `logits`."""
    row = client.examples()[:1]
    given = row.x.new_tensor([logits])
    given = pad(given, (0, max(0, client.layout.catalog.outputs - len(logits))), value=-inf)
    return Step(
        weights=client.weights,
        inputs=method.step_inputs(client),
        x=row.x,
        y=row.y,
        outputs=given,
        share=row.x.new_ones(1),
        loss=row.x.new_tensor(TASK_LOSS),
        number=row.x.new_zeros(()),
        net=client.net(),
        _whole=run or (lambda net, weights, x: given),
    )


def loss_of(method, client, logits=(0,)):
    return method.loss(step_of(method, client, logits)).item()


def with_undecided_teacher(method, client):
    """The client in a task that began with a model whose logits are all 0."""
    return method.start_task(client.with_weights(filled(client, 0)))


def largest_gap(left, right):
    return (left - right).abs().max().item()


# Regularisation


@pytest.mark.parametrize("labels", ["true", "exact"])
def test_online_ewcs_fisher_is_of_the_chosen_labels(labels):
    run = Federation(alone({"kind": "online-ewc", "labels": labels}, setting="domain"))
    client = view(run)
    x, y = run.data(0, 0)
    p = outputs(run, client.weights, x).softmax(1)
    by_row = {"true": (p - one_hot(y)).square(), "exact": p * (1 - p)}[labels]
    fisher = run.resolved.learner.end_task(client).state["fisher"]
    assert_close(fisher["head.bias"], by_row.mean(0))


@pytest.mark.parametrize("kind", ["lwf", "ebll"])
def test_distillation_is_softened_by_the_temperature_and_weighted_by_the_strength(kind):
    method, client = untrained({"kind": kind, "strength": 1.5, "temperature": 5}, "domain", 2)
    client = with_undecided_teacher(method, client)
    kl = (log(0.5 / 0.75) + log(0.5 / 0.25)) / 2
    # Two past tasks count 1.5 each beside the current one.
    expected = (TASK_LOSS + 3 * 5**2 * kl) / 4
    assert loss_of(method, client, [5 * log(3), 0]) == pytest.approx(expected)


@pytest.mark.parametrize(("among", "kl"), [("old", 0), ("seen", log(6 / 4))])
def test_ebll_holds_the_new_classes_down_only_among_the_seen_ones(among, kl):
    method, client = untrained({"kind": "ebll", "among": among}, "class", 2)
    client = with_undecided_teacher(method, client)
    assert loss_of(method, client, [0] * 6) == pytest.approx((TASK_LOSS + 2 * 4 * kl) / 3)


def encoder_of(learner):
    method, client = untrained(learner, model=DEEP)
    return client, method.end_task(client).state["encoders"][0]


@pytest.mark.parametrize(("layer", "features"), [("fc2", 10), ("head", 7)])
def test_ebll_encodes_the_inputs_of_the_chosen_layer(layer, features):
    _, encoder = encoder_of({"kind": "ebll", "layer": layer, "code": 3, "steps": 1})
    assert encoder["encoder"].shape == (3, features)


def test_adams_first_step_moves_eblls_encoder_by_its_lr():
    _, encoder = encoder_of({"kind": "ebll", "lr": 0.3, "steps": 1})
    assert largest_gap(encoder["encoder_bias"], 0) == pytest.approx(0.3, rel=1e-3)


def test_eblls_code_keeps_more_of_the_features_when_reconstruction_counts():
    def unexplained(weight):
        client, encoder = encoder_of(
            {"kind": "ebll", "layer": "head", "reconstruction": weight, "lr": 0.05, "steps": 100}
        )
        features = client.net().features(client.weights, client.examples().x)[1]
        code = (features @ encoder["encoder"].T + encoder["encoder_bias"]).sigmoid()
        code = pad(code, (0, 1), value=1)
        return (features - code @ code.pinverse() @ features).square().sum()

    assert unexplained(100) < unexplained(0)


def test_vcl_starts_from_the_given_variances():
    method, client = untrained({"kind": "vcl", "prior_variance": 0.5, "start_variance": 0.1})
    client = method.start_task(client)
    prior = client.state["log_variance"]["fc1.bias"]
    start = method.log_variances(client.weights)["fc1.bias"]
    assert prior.exp().tolist() == pytest.approx([0.5] * 12)
    assert start.exp().tolist() == pytest.approx([0.1] * 12)


def test_sgd_moves_vcls_log_variances_by_the_square_of_their_speed():
    def first_change(speed):
        run = Federation(alone({"kind": "vcl", "variance_speed": speed})).play(1)
        return run.resolved.learner.log_variances(run.state(0).weights)["fc1.bias"] + 6

    slow = first_change(1)
    assert slow.abs().min() > 1e-4
    assert_close(first_change(3), 9 * slow)


# Rehearsal


@pytest.mark.parametrize(("selection", "kept"), [("balanced", [10]), ("reservoir", range(4))])
def test_replays_selection_says_how_much_of_a_small_task_is_kept(selection, kept):
    learner = {"kind": "replay", "size": 20, "selection": selection}
    run = Federation(counted([500, 20], [[0, 1]], learner=learner))
    method = run.resolved.learner
    client = method.end_task(view(run))
    memory = Memory.kept(method.end_task(replace(client, position=1)))
    assert len(memory) == 20
    assert (memory.position == 1).sum().item() in kept


def test_replay_runs_batch_size_old_rows_in_a_step():
    method, client = untrained({"kind": "replay", "batch_size": 5})
    client = replace(method.end_task(client), position=1)
    replayed = []

    def run(net, weights, x):
        replayed.append(len(x))
        return net(weights, x)

    method.loss(step_of(method, client, run=run))
    assert replayed == [5]


def test_dgr_distils_at_its_temperature():
    learner = {"kind": "dgr", "distill": True, "temperature": 5, "hidden": [4], "steps": 1}
    method, client = untrained(learner, "domain", 1)
    client = with_undecided_teacher(method, client)
    replayed = -(5**2) * (log(0.75) + log(0.25)) / 2
    assert loss_of(method, client, [5 * log(3), 0]) == pytest.approx((TASK_LOSS + replayed) / 2)


# Isolation and prompts


def test_adams_first_step_after_pruning_moves_by_packnets_retraining_lr():
    def head_bias(steps):
        learner = {"kind": "packnet", "retraining_steps": steps, "retraining_lr": 0.3}
        return play(alone(learner, strategy="local")).models()["0/0"]["head.bias"]

    assert largest_gap(head_bias(1), head_bias(0)) == pytest.approx(0.3, rel=1e-3)


@pytest.mark.parametrize(("fraction", "units"), [(0.01, 1), (0.25, 3)])
def test_sharpening_pulls_its_fraction_of_the_units_up(fraction, units):
    method, client = untrained({"kind": "sharpening", "fraction": fraction, "factor": 1})
    active = client.net().features(client.weights, client.examples().x[:1])[1][0].tanh()
    ranked = active.sort(descending=True).values
    error = (1 - ranked[:units]).square().sum() + ranked[units:].square().sum()
    assert loss_of(method, client) == pytest.approx(TASK_LOSS + error.item() / 2)


BLOCKS = {"general_blocks": [0], "expert_blocks": [1]}


@pytest.mark.parametrize(
    ("kind", "needs", "keys"), [("l2p", {}, "pool/keys"), ("dualprompt", BLOCKS, "task0/key")]
)
def test_sgd_moves_the_keys_in_proportion_to_the_key_weight(kind, needs, keys):
    def first_change(weight):
        run = vit_federation(learner={"kind": kind, "key_weight": weight, **needs})
        return run.play(1).weights[keys] - run.resolved.layout.initial()[keys]

    slow = first_change(0.2)
    assert slow.abs().max() > 1e-4
    assert_close(first_change(0.6), 3 * slow)


def test_dualprompts_shared_prefix_has_general_length_tokens_and_all_are_trained():
    run = vit_federation(learner={"kind": "dualprompt", "general_length": 4, **BLOCKS})
    first = run.resolved.layout.initial()["general/prefixes"]
    moved = run.play(1).weights["general/prefixes"] != first
    assert moved.any(2).tolist() == [[True] * 4]


# Growth

EAGER = {
    "den": {"units": 3, "splits": 0, "steps": 3},
    "firefly": {"steps": 2},
    "senn": {"ratio": 0, "least_gain": 1e-6, "candidates": 4, "steps": 5},
}
"""Options under which a learner grows at once and cheaply."""


def about_to_grow(kind, hidden=(4, 4), **options):
    """The learner, and a client so late in the run that all scheduled growth is due."""
    learner = {"kind": kind} | EAGER.get(kind, {}) | options
    method, client = untrained(learner, model={"kind": "mlp", "hidden": list(hidden)})
    return method, replace(method.start_task(client), round=100)


def grown(kind, hidden=(4, 4), **options):
    """The client's weights before and after the learner's chance to grow them."""
    method, client = about_to_grow(kind, hidden, **options)
    if kind == "den":
        second_task = replace(method.end_task(client), position=1)
        return client.weights, method.end_task(second_task).weights
    return client.weights, method.start_round(client).weights


def widths(weights):
    return [len(weights[name]) for name in ("fc1.bias", "fc2.bias") if name in weights]


@pytest.mark.parametrize(
    "kind", ["den", "gradmax", "senn", "splitting", "firefly", "random-growth"]
)
def test_growth_stops_at_max_width(kind):
    assert max(widths(grown(kind, [8, 8])[1])) > 9
    assert max(widths(grown(kind, [8, 8], max_width=9)[1])) == 9


@pytest.mark.parametrize("kind", ["ebll", "dnc", "gradmax", "senn", "splitting", "firefly"])
def test_a_learner_reads_no_more_rows_than_its_examples(kind):
    options = {"steps": 1} if kind == "ebll" else {}
    method, client = about_to_grow(kind, examples=8, **options)
    examples = Client.examples
    counts = []

    def counting(client, limit=None):
        rows = examples(client, limit)
        counts.append(len(rows))
        return rows

    assert len(client.examples()) > 8
    with patch.object(Client, "examples", counting):
        if kind == "ebll":
            method.end_task(client)
        else:
            method.start_round(replace(client, practised=False))
    assert max(counts) == 8


@pytest.mark.parametrize("times", [0, 2])
def test_gradmax_grows_so_many_times(times):
    _, after = grown("gradmax", [12, 8], units=1, times=times)
    assert widths(after)[0] == 12 + times


def test_gradmaxs_new_outgoing_weights_are_scaled_to_the_layers_mean():
    before, after = grown("gradmax", [12], units=1, times=1, scale=0.2)
    usual = before["head.weight"].norm(dim=0).mean()
    assert_close(after["head.weight"][:, 12].norm(), 0.2 * usual)


@pytest.mark.parametrize("kind", ["splitting", "random-growth"])
def test_each_half_of_a_split_unit_moves_by_the_step(kind):
    before, after = (
        torch.column_stack([weights["fc1.weight"], weights["fc1.bias"]])
        for weights in grown(kind, [12], units=1, times=1, step=0.2)
    )
    (unit,) = (after[:12] != before).any(1).nonzero().flatten().tolist()
    distances = (after[[unit, 12]] - before[unit]).norm(dim=1)
    assert distances.tolist() == pytest.approx([0.2, 0.2])


def test_fireflys_trial_takes_so_many_steps_of_adam_at_its_lr():
    def incoming(steps, lr):
        method, client = about_to_grow("firefly", [12], steps=steps, lr=lr)
        return method.train_changes(client, client.examples())["fc1.incoming"]

    # While the gradient stays as it is, each step of Adam moves a weight by the learning rate.
    moved = (incoming(steps=4, lr=1e-6) - incoming(steps=1, lr=1e-12)).abs()
    assert moved.median().item() == pytest.approx(4e-6, rel=0.01)


@pytest.mark.parametrize(("margin", "width"), [(-0.001, 7), (0.001, 4)])
def test_den_expands_only_when_the_loss_is_above_its_tolerance(margin, width):
    method, client = about_to_grow("den")
    rows = replace(client, position=1).examples()
    loss = method.chain(client.layout).losses(client.weights, rows).mean().item()
    assert widths(grown("den", tolerance=loss + margin)[1]) == [width, width]


def test_dens_group_lasso_shrinks_each_new_unit_by_its_share_of_a_full_step():
    def norms(share):
        # At this rate Adam and the retraining move nothing that counts.
        _, after = grown("den", [4], steps=1, lr=1e-9, sparsity=0, group_sparsity=share / 1e-9)
        return after["fc1.weight"][4:].norm(dim=1).hypot(after["fc1.bias"][4:])

    # A full step moves each of a unit's 64 weights by the learning rate.
    assert (norms(0) - norms(0.01)).tolist() == pytest.approx([0.01 * 64**0.5] * 3)


def test_den_moves_each_weight_towards_zero_by_its_sparsity():
    method, _ = about_to_grow("den", sparsity=0.25)
    moved = {"fc1.weight": torch.tensor([-1, 0.125, 0.5])}
    assert method.after_step(None, moved, moved)["fc1.weight"].tolist() == [-0.75, 0, 0.25]


def test_dens_stiffness_holds_the_weights_near_the_last_tasks():
    def drift(stiffness):
        before, after = grown("den", units=0, steps=20, stiffness=stiffness)
        return (after["fc1.weight"] - before["fc1.weight"]).norm()

    assert drift(100) < drift(0) / 5


@pytest.mark.parametrize(("least_gain", "grows"), [(1e-6, True), (1e6, False)])
def test_senn_adds_only_what_reaches_the_least_gain(least_gain, grows):
    _, after = grown("senn", least_gain=least_gain)
    assert (widths(after) != [4, 4]) == grows


@pytest.mark.parametrize(("damping", "grows"), [(0.01, True), (1e9, False)])
def test_damping_lowers_senns_gains(damping, grows):
    _, after = grown("senn", damping=damping)
    assert (widths(after) != [4, 4]) == grows


@pytest.mark.parametrize(
    ("cost", "most", "inserted"), [(1, 0, 0), (1, 1, 1), (1, 2, 2), (1e9, 2, 0)]
)
def test_senn_inserts_up_to_max_layers_if_they_are_worth_their_cost(cost, most, inserted):
    # The layers are as wide as they may be, so the network can only grow deeper.
    method, client = about_to_grow("senn", [12], max_width=12, layer_cost=cost, max_layers=most)
    for number in range(2, 14, 2):
        client = method.start_round(replace(client, round=number))
    assert sum(name.endswith(".activation") for name in client.weights) == inserted


# Learners of a VAE


def after_a_round(learner):
    method, client = untrained(learner, **VAE)
    return method, method.end_round(client, {})


@pytest.mark.parametrize(("share", "components"), [(0.45, 2), (0.55, 1)])
def test_curl_adds_a_component_when_its_share_of_the_rows_is_poorly_modelled(share, components):
    method, client = after_a_round({"kind": "curl", "components": 2, "share": share, "steps": 0})
    bounds = method.forward(client.net(), client.weights, method.rows(client))[:, 0]
    half_are_poor = client.remember(usual=bounds.median().item())
    assert method.start_round(half_are_poor).weights["component.active"].sum() == components


def test_adams_first_step_moves_curls_new_component_by_its_lr():
    method, client = after_a_round({"kind": "curl", "threshold": 1, "steps": 1, "lr": 0.3})
    biases = method.start_round(client).weights["component.bias"]
    assert largest_gap(biases[1], client.weights["component.bias"][0]) == pytest.approx(0.3, 1e-3)


@pytest.mark.parametrize(("ramp", "capacity"), [(40, 1), (5, 4)])
def test_vases_capacity_rises_over_the_ramp_and_is_held_by_gamma(ramp, capacity):
    method, client = untrained({"kind": "vase", "ramp": ramp, "gamma": 3, "capacity": 4}, **VAE)
    # With every latent masked, the KL is 0.
    masked = {"environment.mask": torch.zeros_like(client.weights["environment.mask"])}
    client = client.with_weights(masked).remember(steps=10)
    assert loss_of(method, client) == pytest.approx(TASK_LOSS + 3 * capacity**2)


@pytest.mark.parametrize(("limit", "mask"), [(0.1, [0, 0]), (0.15, [1, 0]), (2.1, [1, 1])])
def test_vase_masks_the_latents_that_are_atypical_in_a_new_environment(limit, mask):
    method, client = untrained({"kind": "vase", "atypicality": limit, "tolerance": 0.01}, **VAE)
    # The posteriors are N(1/2, 1) and N(2, 1), whose KLs from the prior are 1/8 and 2.
    unit = torch.ones(2).expm1().log()
    posterior = {
        "posterior.weight": torch.zeros_like(client.weights["posterior.weight"]),
        "posterior.bias": torch.cat([torch.tensor([0.5, 2]), unit]).double(),
    }
    client = method.end_round(client.with_weights(posterior), {})
    assert method.start_round(client).weights["environment.mask"][1].tolist() == mask


@pytest.mark.parametrize(("refresh", "renewed"), [(10, True), (11, False)])
def test_vase_renews_its_snapshot_after_refresh_steps(refresh, renewed):
    method, client = after_a_round({"kind": "vase", "refresh": refresh})
    assert ("snapshot" in method.start_round(client.remember(steps=10)).state) == renewed
