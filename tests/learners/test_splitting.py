"""The learners that split units, against autograd and the networks that they grow."""

from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from fedcl.learners.growth.base import lowest
from fedcl.learners.growth.firefly import apply_changes, gate_gradients, trial_loss
from fedcl.learners.growth.splitting import splitting_matrices
from tests.learners.test_growth import digits, growth, view


def trained(learner):
    run = digits(learner, strategy="local").play(2)
    client = view(run)
    return (
        run.resolved.learner,
        client,
        run.resolved.learner.chain(client.layout),
        client.examples(),
    )


@pytest.mark.parametrize("layer", ["fc1", "fc2"])
def test_a_splitting_index_is_the_lowest_curvature_of_the_loss_in_a_split(layer):
    _, client, chain, rows = trained("splitting")
    weights, unit = client.weights, 3
    inputs, sums = chain.run(weights, rows.x)
    x, z = functional.pad(inputs[layer], (0, 1), value=1), sums[layer][:, unit]

    def loss(offset):
        """With the change that a split makes to a softplus, added to the unit's ReLU."""
        up, down, whole = (functional.softplus(z + k * x @ offset, 3, 99) for k in (1, -1, 0))
        h = (
            sums[layer]
            .relu()
            .index_add(1, torch.tensor([unit]), ((up + down) / 2 - whole)[:, None])
        )
        above = replace(chain, layers=chain.layers[chain.layers.index(layer) + 1 :])
        return above.losses(weights, replace(rows, x=h)).mean()

    hessian = torch.autograd.functional.hessian(loss, torch.zeros_like(x[0]))
    values, vectors = torch.linalg.eigh(hessian)
    matrices = splitting_matrices(chain, weights, rows)[layer]
    [direction] = matrices.directions(torch.tensor([unit]))
    assert values[0] < 0
    torch.testing.assert_close(matrices.indices()[unit], values[0])
    assert abs(direction @ vectors[:, 0]) == pytest.approx(1)


def test_a_split_without_an_offset_changes_no_output():
    _, client, chain, rows = trained("splitting")
    grown = chain.split(client.weights, "fc1", torch.tensor([5, 2]), torch.zeros(2, 65).double())
    assert chain.widths(grown) == [14, 8]
    torch.testing.assert_close(chain.losses(grown, rows), chain.losses(client.weights, rows))


def test_the_lowest_scores_are_taken_across_layers_within_their_room():
    scores = {"a": torch.tensor([-1.0, -5, -4, 2]), "b": torch.tensor([3.0, -2])}
    taken = [lowest(scores, *args) for args in ((3, {"a": 9, "b": 9}), (9, {"a": 1, "b": 9}))]
    assert [{n: t.tolist() for n, t in own.items()} for own in taken] == [
        {"a": [1, 2], "b": [1]},
        {"a": [1], "b": [1]},
    ]


def test_firefly_grows_the_trial_network_that_has_only_the_chosen_gates_open():
    learner, client, chain, rows = trained({"kind": "firefly", "candidates": 3})
    changes = learner.train_changes(client, rows)
    assert max(changes[f"fc1.{part}"].norm(dim=1).max() for part in ("offset", "outgoing")) < 0.5001
    # A new unit of one layer does not reach the next layer's trial changes, so take them apart.
    for chosen in ({"fc1": [1, 13, 4], "fc2": []}, {"fc1": [2], "fc2": [9, 0, 5]}):
        chosen = {layer: torch.tensor(own, dtype=torch.int64) for layer, own in chosen.items()}
        gates = {
            layer: torch.zeros(size).double().index_fill(0, chosen[layer], 1)
            for layer, size in (("fc1", 15), ("fc2", 11))
        }
        grown = apply_changes(chain, client.weights, changes, chosen)
        assert chain.widths(grown) == [12 + len(chosen["fc1"]), 8 + len(chosen["fc2"])]
        expected = trial_loss(chain, client.weights, changes, gates, rows)
        torch.testing.assert_close(chain.losses(grown, rows).mean(), expected)


def test_fireflys_scores_add_up_to_the_trial_networks_gain():
    learner, client, chain, rows = trained({"kind": "firefly", "candidates": 3, "step": 0.1})
    changes = learner.train_changes(client, rows)
    scores = gate_gradients(chain, client.weights, changes, rows)
    opened = {layer: torch.ones_like(own) for layer, own in scores.items()}
    gain = trial_loss(chain, client.weights, changes, opened, rows)
    gain -= chain.losses(client.weights, rows).mean()
    assert gain < -0.01
    assert sum(own.sum() for own in scores.values()).item() == pytest.approx(gain.item(), rel=0.05)


@pytest.mark.parametrize("kind", ["splitting", "firefly"])
def test_a_chosen_growth_lowers_the_loss_more_than_any_of_ten_at_random(kind):
    learner, client, chain, rows = trained(kind)
    control = trained("random-growth")[0]
    at_random = [control.grow(replace(client, round=round), 4) for round in range(10)]
    losses = [chain.losses(w, rows).mean() for w in (learner.grow(client, 4), *at_random)]
    assert losses[0] < min(losses[1:])


@pytest.mark.parametrize(
    "learner", ["splitting", "firefly", "random-growth", {"kind": "random-growth", "by": "adding"}]
)
def test_growth_follows_the_schedule(learner):
    keys = {"learner.units": 3, "learner.every": 2, "learner.times": 2}
    sizes = [
        (r["round"], sum(map(int, r["widths"].split())))
        for r in growth(digits(learner, keys).play())
    ]
    assert sizes == [(1, 20), (3, 23), (5, 26)]
