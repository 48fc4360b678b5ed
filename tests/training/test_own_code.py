"""Users' own networks and learners."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from fedcl import InputError
from fedcl.client.round import ClientRound
from fedcl.client.state import ClientState
from tests.training.rig import Federation, assert_agree, distance, play, scenario

BATCHED = [
    *("Embedded", "Unused", "tied", "twice", "frozen", "biases_only"),
    *("layer_norm", "in_place", "normed", "convolutional", "BareParameter", "Centred"),
]
APART = {
    "Recurrent": "layer `lstm` is recurrent",
    "FunctionalDropout": "the model draws its own random numbers",
}


def own(net, **sections):
    return scenario(model=f"nets:{net}", **sections)


@pytest.mark.slow
@pytest.mark.parametrize("net", [*BATCHED, *APART])
@pytest.mark.parametrize("training", [{}, {"momentum": 0.5}], ids=["plain", "momentum"])
def test_it_trains_as_a_batch_or_says_why_not(net, training):
    chosen = own(net, training=training, learner={"kind": "ewc", "strength": 1, "examples": 4})
    run = play(chosen)
    if net in APART:
        assert "one at a time" in run.notes
        assert APART[net] in run.notes
    else:
        assert not run.notes
        assert run.runtime.facts()["cohort"] >= 3
    torch.manual_seed(1)  # a model's own draws follow from the scenario's seed, not from this one
    assert_agree(run, play(chosen, cohort=1), 1e-9)
    assert distance(run, Federation(chosen)) > 1e-3


def test_frozen_tensors_stay_and_do_not_travel():
    run = play(own("frozen", training={"weight_decay": 0.1}))
    assert run.weights.keys() == {"3.weight", "3.bias"}
    assert run.models()["global"]["1.weight"].equal(
        Federation(own("frozen")).models()["global"]["1.weight"]
    )


def test_a_tied_tensor_travels_once_and_is_saved_under_both_names():
    run = play(own("tied"))
    assert "4.weight" not in run.weights
    assert run.models()["global"]["4.weight"].equal(run.weights["2.weight"])


def test_logits_of_the_wrong_width_are_refused():
    with pytest.raises(InputError, match=r"logits of the shape \(8, 10\), not \(8, 11\)"):
        Federation(own("wrong_width"))


def fisher_by_loop(module, x, y, among, labels, noise):
    parameters = {name: p for name, p in module.named_parameters() if p.requires_grad}
    total = {name: torch.zeros_like(p) for name, p in parameters.items()}
    for row, label, u in zip(x, y.tolist(), noise, strict=True):
        logits = module(row[None])[0, among]
        p = logits.detach().softmax(0)
        shares = {
            "true": {among.index(label): 1},
            "predicted": {int(p.argmax()): 1},
            "sampled": {int((p.cumsum(0) <= u).sum()): 1},
            "exact": dict(enumerate(p.tolist())),
        }[labels]
        for target, share in shares.items():
            module.zero_grad()
            cross_entropy(logits, torch.tensor(target)).backward(retain_graph=True)
            for name, parameter in parameters.items():
                if parameter.grad is not None:
                    total[name] += share * parameter.grad**2 / len(x)
    return total


@pytest.mark.parametrize("net", [*BATCHED, *APART])
@pytest.mark.parametrize(("setting", "among"), [("task", [2, 3]), ("class", [0, 1, 2, 3])])
def test_the_fisher_matches_a_loop_over_examples(net, setting, among):
    run = Federation(own(net, tasks={"setting": setting})).play(1)
    site, weights = run.context, run.resolved.layout.initial() | run.weights
    before = {name: value.clone() for name, value in weights.items()}
    module = run.resolved.scenario.model.build((1, 8, 8), 10).double().eval()
    module.load_state_dict(run.models()["global"])
    client = replace(ClientRound(site, 0, ClientState(1)).view(1), weights=weights)
    x, y, _ = site.fetch(client.rows(7, draw := client.generator("fisher")))
    noise = draw.random(len(x))
    for labels in ("true", "predicted", "sampled", "exact"):
        found = client.fisher(labels, 7)
        expected = fisher_by_loop(module, x, y, among, labels, noise)
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-15)
    torch.testing.assert_close(weights, before, rtol=0, atol=0)


@pytest.mark.parametrize("cohort", [None, 1])
@pytest.mark.parametrize(
    ("learner", "same_as"),
    [
        ({"kind": "methods:Ridge", "strength": 0.1}, {"weight_decay": 0.1}),
        ("methods:Doubled", {"lr": 0.1}),
        ("methods:Halved", {"lr": 0.025}),
    ],
    ids=["loss of weights", "loss of rows", "gradient"],
)
def test_a_learners_hooks_do_what_an_option_would(learner, same_as, cohort):
    hooked = play(scenario(learner=learner, training={"lr": 0.05}), cohort)
    assert_agree(hooked, play(scenario(training={"lr": 0.05} | same_as)), 1e-12)
