"""An objective of a user's own, which no other module knows."""

import numpy as np
import pytest
import torch
from sklearn.metrics import brier_score_loss, r2_score
from torch import nn

import fedcl
from fedcl.extend import Classification, Objective
from fedcl.testing import check_objective
from tests.objectives import kinds


class Brier(Classification):
    score = "brier_loss"

    def scores(self, outputs, x, y):
        return (outputs.softmax(1)[:, 1] - y).square()


class Explained(Objective):
    """R squared, which is no mean over rows."""

    score = "r2_score"

    def losses(self, outputs, x, y):
        return (outputs - y).square().sum(1)

    def statistics(self, outputs, x, y):
        return torch.stack([torch.ones_like(y), y, y**2, (outputs - y) ** 2]).sum((1, 2))

    def score_of(self, statistics):
        rows, total, squares, errors = statistics
        return float(1 - errors / (squares - total**2 / rows))


class Tags(Objective):
    """A class for each token."""

    @property
    def output_shape(self):
        return (4, 3)

    def losses(self, outputs, x, y):
        return -outputs.log_softmax(2).gather(2, y[..., None]).mean((1, 2))


def tagger(input_shape, outputs):
    return nn.Embedding(9, 3)


def run(files, out, objective, **data):
    values = kinds.scenario("own", files) | {"objective": f"{__name__}:{objective}"}
    values["data"] |= {"test_path": values["data"]["path"], **data}
    return fedcl.run(values, out)


def test_a_score_of_labels_is_a_subclass_of_classification(files, tmp_path):
    result = run(files, tmp_path, "Brier", target=None, label="fever")
    p = result.model().probabilities(files / "own.csv")[:, 1]
    assert result.summary["score"] == "brier_loss"
    assert result.metrics["pooled"] == pytest.approx(brier_score_loss(kinds.table().fever, p))


def test_a_score_from_statistics_is_that_of_all_sites_rows(files, tmp_path):
    result = run(files, tmp_path, "Explained", target="days")
    expected = r2_score(kinds.table().days, result.model().predict(files / "own.csv"))
    assert result.metrics["pooled"] == pytest.approx(expected, abs=1e-5)
    assert result.metrics["final"] != pytest.approx(expected, abs=1e-3)


def test_inputs_and_targets_may_be_whole_numbers(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 9, (200, 4))
    np.savez(tmp_path / "rows.npz", x=tokens, tags=tokens % 3)
    data = {"kind": "files", "path": tmp_path / "rows.npz", "target": "tags", "standardize": False}
    values = {"data": data, "model": f"{__name__}:tagger", "objective": f"{__name__}:Tags"}
    result = fedcl.run(values | {"training": {"lr": 1}, "clients": {"count": 2}}, tmp_path / "run")
    assert (np.argmax(result.model().predict(tmp_path / "rows.npz"), 2) == tokens % 3).all()


class Backwards(kinds.Median):
    score = "absolute_score"


class Nameless(kinds.Median):
    score = "quality"


class Averaged(kinds.Median):
    def losses(self, outputs, x, y):
        return super().losses(outputs, x, y).mean()


class Centred(kinds.Median):
    def losses(self, outputs, x, y):
        return super().losses(outputs - outputs.mean(), x, y)


class Means(Explained):
    def statistics(self, outputs, x, y):
        return super().statistics(outputs, x, y) / len(y)


@pytest.mark.parametrize(
    ("objective", "cause"),
    [
        (Backwards, "as the loss falls"),
        (Nameless, "must end in _loss"),
        (Averaged, r"gives the shape \(\)"),
        (Centred, "depends on the other rows"),
        (Means, "do not add up"),
    ],
)
def test_the_check_finds_a_mistake(objective, cause):
    with pytest.raises((AssertionError, fedcl.InputError), match=cause):
        check_objective(objective())


@pytest.mark.parametrize("objective", [Averaged, Nameless])
def test_a_run_refuses_a_mistake_up_front(files, tmp_path, objective):
    with pytest.raises(fedcl.InputError) as refusal:
        run(files, tmp_path / "run", objective.__name__)
    assert refusal.value.key == "objective"
    assert not (tmp_path / "run").exists()
