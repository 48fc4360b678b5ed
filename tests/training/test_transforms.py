"""Augmentation: what each kind does to a row, and which rows it reaches."""

import itertools

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate, pad

from fedcl import InputError
from fedcl.data.transforms import RowKeys
from fedcl.learners.rehearsal import dgr
from fedcl.methods import Passes
from tests.training.rig import Federation, assert_agree, distance, play, scenario

CROP = {"kind": "crop", "padding": 1}
ALL = [CROP, "flip", "resize", {"kind": "augmentations:noise", "std": 0.2}]


def draws(augment, count, **sections):
    """A row of 6 x 8 distinct values, and `count` augmented copies of it."""
    augmenter = Federation(scenario(training={"augment": augment}, **sections)).context.augmenter
    row = torch.rand(1, 6, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    keys = RowKeys(np.zeros(count), np.zeros(count), np.arange(count))
    return row, augmenter(row.expand(count, -1, -1, -1), torch.zeros(count), keys)[0]


def matches(found, candidates):
    """How often each candidate was drawn. Every draw must be one of them."""
    gaps = torch.cdist(found.flatten(1), torch.stack(candidates).flatten(1), p=float("inf"))
    assert gaps.min(1).values.max() < 1e-12
    return gaps.argmin(1).bincount(minlength=len(candidates))


def test_crop_pads_with_what_black_is_after_scaling_and_takes_each_window_as_often():
    data = {"standardize": True}
    scaling = Federation(scenario(data=data)).context.catalog.record["scaling"]
    row, found = draws(CROP, 36_000, data=data)
    padded = pad(row, [1] * 4, value=-scaling["mean"][0] / scaling["std"][0])
    counts = matches(found, [padded[:, y : y + 6, x : x + 8] for y in range(3) for x in range(3)])
    assert (counts - 4000).abs().max() < 200  # The standard deviation is 60.


def test_flip_mirrors_its_share_of_the_rows():
    row, found = draws({"kind": "flip", "probability": 0.25}, 1000)
    assert 210 < matches(found, [row, row[..., range(7, -1, -1)]])[1] < 290


def test_resize_is_torchs_bilinear_resizing_of_a_part():
    row, found = draws({"kind": "resize", "scale": [0.25, 0.25], "ratio": [3, 3]}, 300)
    parts = [row[None, :, y : y + 2, x : x + 6] for y, x in itertools.product(range(5), range(3))]
    assert matches(found, [interpolate(part, (6, 8), mode="bilinear")[0] for part in parts]).all()


def test_a_row_is_augmented_anew_in_each_step_and_never_outside_training():
    context = Federation(scenario(training={"augment": ALL})).context
    rows = context.rows(0, [0], "train")[np.zeros(3, np.int64)]
    x = context.fetch(rows, np.array([1, 2, 1]))[0]
    assert x[0].equal(x[2]) and not x[0].equal(x[1])
    assert context.fetch(rows)[0].equal(Federation(scenario()).context.fetch(rows)[0])


def test_a_cohort_trains_on_the_same_draws_as_clients_alone():
    augmented = scenario(learner="replay", training={"augment": ALL})
    together = play(augmented)
    assert_agree(together, play(augmented, cohort=1), 1e-10)
    assert distance(together, play(scenario(learner="replay"))) > 1e-3


@pytest.mark.parametrize("method", ["replay", "gem", "agem", "icarl", "dgr", "glfc"])
def test_replayed_rows_are_augmented_and_stored_ones_are_not(method, monkeypatch):
    replayed, call = [], Passes.__call__

    def watched(net, weights, x, edit=None):
        replayed.extend([x] * net.training)
        return call(net, weights, x, edit)

    monkeypatch.setattr(Passes, "__call__", watched)
    monkeypatch.setattr(dgr, "_MIN_STEPS", 2)
    glfc = {"strategy": {"kind": "glfc", "iterations": 1}}
    run = play(
        scenario(
            tasks={"setting": "class", "order": [[0, 1]]},
            clients={"count": 1},
            training={"augment": "augmentations:blank", "steps": 1},
            schedule={"rounds_per_task": 1},
            **glfc if method == "glfc" else {"learner": method},
        ),
        cohort=1,
    )
    assert replayed and not torch.cat(replayed).any()
    kept = [own["memory"]["x"] for own in run.state(0).methods if "memory" in own]
    assert method == "dgr" or kept[0].flatten(1).any(1).all()


@pytest.mark.parametrize(
    ("augment", "sections", "cause"),
    [
        ("augmentations:unkeyed", {}, r"augment\.0.*draw from `random` alone"),
        (["flip", "augmentations:halved"], {}, r"augment\.1.*into torch.float64 \(1, 4, 8\)"),
        ({"kind": "augmentations:noise", "sdt": 1}, {}, "unexpected keyword argument 'sdt'"),
        ("crop", {"tasks": {"kind": "permuted"}}, "'permuted' tasks have shuffled"),
        ("crops", {}, "Did you mean 'crop'"),
        ({"kind": "resize", "scale": [1, 0.5]}, {}, "smaller number comes first"),
    ],
)
def test_an_augmentation_that_cannot_work_is_refused(augment, sections, cause):
    with pytest.raises(InputError, match=cause):
        Federation(scenario(training={"augment": augment}, **sections))
