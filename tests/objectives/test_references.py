"""Each loss and score against another library's."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from torch.nn import functional

import fedcl
from fedcl.objectives.multi_label import MultiLabel
from fedcl.objectives.segmentation import Segmentation
from fedcl.objectives.survival import Survival
from fedcl.testing import check_objective
from fedcl.testing.federation import Federation
from tests.objectives import kinds


@pytest.fixture
def bound(files):
    def objective(kind, **overrides):
        scenario = fedcl.load_scenario(kinds.scenario(kind, files), overrides=overrides)
        return Federation(scenario).resolved.layout.objective

    return objective


def normal(*shape):
    return torch.from_numpy(np.random.default_rng(shape).normal(size=shape))


def pooled(objective, outputs, y):
    """The score from the statistics of three unlike clients."""
    parts = zip(outputs.tensor_split([5, 40]), y.tensor_split([5, 40]), strict=True)
    return objective.score_of(sum(objective.statistics(o, None, t) for o, t in parts).double())


def test_several_labels_have_scikit_learns_loss_and_areas(bound):
    objective = bound("labels")
    logits = (normal(300, 2) * 8).round() / 4  # with many ties, and no two values in one bin
    y = (logits + 3 * normal(2, 300).T > 1).double()
    losses = [metrics.log_loss(y[:, n], logits[:, n].sigmoid()) for n in range(2)]
    assert float(objective.losses(logits, None, y).mean()) == pytest.approx(sum(losses))
    assert pooled(objective, logits, y) == pytest.approx(metrics.roc_auc_score(y, logits))
    figures = objective.figures_of(objective.statistics(logits, None, y))
    assert figures["auprc"] == pytest.approx(metrics.average_precision_score(y, logits))


def test_a_label_that_no_row_has_is_left_out_of_the_mean(bound):
    logits = normal(300, 2)
    y = torch.stack([logits.sum(1) > 0, torch.zeros(300)], 1)
    expected = metrics.roc_auc_score(y[:, 0], logits[:, 0])
    assert pooled(bound("labels"), logits, y) == pytest.approx(expected, abs=1e-3)
    assert pooled(bound("labels"), logits, 0 * y) is None


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifiers_areas_are_those_of_all_sites_rows(tmp_path, classes):
    rows = kinds.table(1200)
    rows["label"] = np.digitize(rows.u + rows.days.rank(pct=True) * 3, [2.5, 1][: classes - 1])
    rows[::2].assign(site=rows.month).to_csv(tmp_path / "train.csv", index=False)
    test = rows[1::2].assign(site=rows.month)
    test.to_csv(tmp_path / "test.csv", index=False)
    data = {"kind": "files", "path": "train.csv", "test_path": "test.csv", "client": "site"}
    scenario = {"base": str(tmp_path), "data": data | {"features": ["u", "v"]}, "model": "linear"}
    result = fedcl.run(scenario, tmp_path / "run")

    p = result.model().probabilities(tmp_path / "test.csv").numpy()
    y = np.eye(classes)[test.label]
    chosen = [y.sum(0).argmin()] if classes == 2 else slice(None)
    y, p = y[:, chosen], p[:, chosen]
    assert result.metrics["auroc"] == pytest.approx(metrics.roc_auc_score(y, p), abs=0.002)
    assert result.metrics["auprc"] == pytest.approx(metrics.average_precision_score(y, p), abs=0.01)


def lives(rows=300):
    """Risks, and each row's event and duration. No two of their values share a bin."""
    risk = (normal(rows) * 4).round() / 4
    duration = 2 ** ((normal(rows, 1)[:, 0] - risk) * 2).round().div(4)
    duration = duration.round(decimals=6)  # Equal powers can differ in their last bit.
    return risk[:, None], torch.stack([normal(1, rows)[0] > -0.5, duration], 1)


def test_the_c_index_is_that_of_lifelines(bound):
    from lifelines.utils import concordance_index

    risk, y = lives()
    expected = concordance_index(y[:, 1], -risk[:, 0], y[:, 0])
    assert pooled(bound("survival"), risk, y) == pytest.approx(expected)


@pytest.mark.parametrize("is_learned", [False, True])
def test_the_survival_loss_is_the_weibull_likelihood_of_lifelines(bound, is_learned):
    from lifelines import WeibullAFTFitter

    risk, y = lives()
    rows = pd.DataFrame({"risk": risk[:, 0], "event": y[:, 0], "duration": y[:, 1]})
    fit = WeibullAFTFitter().fit(rows, "duration", "event")
    shape = float(np.exp(fit.params_["rho_"].iloc[0]))
    log_scale = fit.params_["lambda_"]["Intercept"] + fit.params_["lambda_"]["risk"] * risk
    outputs = -shape * log_scale
    if is_learned:
        outputs = functional.pad(outputs, (0, 1), value=2 * np.arctanh(np.log(shape) / 2))
    survival = {"kind": "survival", "shape": "learned" if is_learned else shape}
    objective = bound("survival", objective=survival)

    assert float(objective.losses(outputs, None, y).sum()) == pytest.approx(-fit.log_likelihood_)
    medians = objective.in_user_units(outputs)[:, 1] / objective.record["std"][1]
    assert medians.numpy() == pytest.approx(fit.predict_median(rows).to_numpy())


def test_survival_over_two_sites_takes_the_steps_of_pooled_training(files):
    def weights(**overrides):
        overrides |= {"training": {"optimizer": "sgd", "batch_size": "full", "steps": 1}}
        scenario = fedcl.load_scenario(kinds.scenario("survival", files), overrides=overrides)
        return Federation(scenario).play().weights

    held_out = {"data.test_path": str(files / "survival.csv"), "training.dtype": "float64"}
    together = weights(**held_out, clients={"count": 1, "partition": "iid"})
    torch.testing.assert_close(weights(**held_out), together, rtol=0, atol=1e-9)


def test_dice_is_that_of_torchmetrics_without_the_ignored_pixels(bound):
    from torchmetrics.functional.classification import multiclass_f1_score

    logits = normal(50, 3, 8, 8)
    y = (logits + normal(50, 1, 3, 8, 8)[:, 0]).argmax(1)
    y[:, :2] = -1
    by_class = multiclass_f1_score(logits, y, 3, average=None, ignore_index=-1)
    assert pooled(bound("masks"), logits, y) == pytest.approx(float(by_class[1:].mean()))
    y[y == 2] = 0
    by_class = multiclass_f1_score(logits, y, 3, average=None, ignore_index=-1)
    assert pooled(bound("masks"), logits, y) == pytest.approx(float(by_class[1]))


def test_the_loss_of_a_mask_is_cross_entropy_and_soft_dice(bound):
    logits = normal(1, 3, 8, 8)
    y = normal(1, 8, 8, 3).argmax(3)
    y[:, :2] = -1
    p = logits.softmax(1)[0, 1:, 2:]
    truth = functional.one_hot(y[0, 2:]).movedim(-1, 0)[1:]
    dice = (2 * (p * truth).sum() + 1) / (p.sum() + truth.sum() + 1)
    expected = functional.cross_entropy(logits, y, ignore_index=-1) + 1 - dice
    assert float(bound("masks").losses(logits, None, y)) == pytest.approx(float(expected))
    assert float(bound("masks").losses(logits, None, torch.full_like(y, -1))) == 0


@pytest.mark.parametrize("objective", [MultiLabel, Segmentation, Survival, kinds.Median])
def test_it_passes_the_public_check(objective):
    check_objective(objective())
