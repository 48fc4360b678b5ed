"""Federated MADEs stay distributions, and ConFedMADE sends only what its masks leave alive."""

import math
from itertools import product

import pytest
import torch

from fedcl import InputError
from tests.training.rig import Federation, distance, play, scenario

EVERY_INPUT = torch.tensor(list(product([0.0, 1.0], repeat=8)), dtype=torch.float64)


def bits(strategy, **model):
    return scenario(
        strategy=strategy,
        model={"kind": "made", "hidden": 16, **model},
        tasks={"count": 4},
        clients={"partition": "iid"},
        training={"optimizer": "adam", "lr": 0.05},
    ) | {"data": {"kind": "sources:Bits"}}


@pytest.mark.parametrize("options", [{}, {"direct": False}, {"orders": 3}], ids=str)
@pytest.mark.parametrize(
    ("strategy", "masks"),
    [
        ("fedavg", "shared"),
        ("fedavg", "per-client"),
        ("fedweit-made", "per-client"),
        ("fedweit-made-star", "shared"),
        ("confedmade", "shared"),
    ],
)
def test_the_probabilities_of_all_inputs_sum_to_one(strategy, masks, options):
    chosen = bits(strategy, masks=masks, **options)
    run = play(chosen)
    assert run.tables["rounds"][-1]["train_loss"] < 8 * math.log(2)  # better than fair coins
    module = run.resolved.scenario.model.build((8,), 0).double()
    assert len(run.models()) == (1 if strategy == "fedavg" else 3 * 3)
    for model, variant in product(run.models().values(), range(options.get("orders", 1))):
        module.load_state_dict(model)
        for layer in module.children():
            layer.variant = variant
        ones = module(EVERY_INPUT).sigmoid()
        p = torch.where(EVERY_INPUT == 1, ones, 1 - ones).prod(1)
        assert p.sum().item() == pytest.approx(1, abs=1e-12)


def test_confedmade_sends_the_live_entries_and_learns_what_the_starred_variant_does():
    lean, full = play(bits("confedmade")), play(bits("fedweit-made-star"))
    masks = lean.models()["0"]
    for _, reply in lean.exchanges():
        for name, sent in reply.payload["weights"].entries.items():
            assert len(sent.values) == masks[name.replace("weight", "mask")][0, sent.index].sum()
        for name, sent in (
            reply.payload["knowledge"].entries.items() if len(reply.payload) > 1 else ()
        ):
            assert masks[name[2:].replace("weight", "mask")].flatten()[sent.index].all()
    ours, theirs = (sum(row["up_bytes"] for row in run.tables["rounds"]) for run in (lean, full))
    assert ours < 0.7 * theirs
    assert lean.scores() == pytest.approx(full.scores(), abs=1e-6)
    assert distance(lean, full) > 0  # in entries that no mask lets through


@pytest.mark.parametrize(("strategy", "same"), [("fedweit-made", False), ("confedmade", True)])
def test_whose_masks_are_alike(strategy, same):
    models = play(bits(strategy, masks="shared" if same else "per-client")).models()
    assert models["0"]["encoder.mask"].equal(models["1"]["encoder.mask"]) == same


@pytest.mark.parametrize(
    "chosen", [bits("confedmade", masks="per-client"), scenario(strategy="confedmade")]
)
def test_another_model_is_refused(chosen):
    with pytest.raises(InputError, match="needs the model"):
        Federation(chosen)
