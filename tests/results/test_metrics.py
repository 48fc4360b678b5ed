import doctest
import math

import numpy as np
import pytest

from fedcl import metrics
from fedcl.results import mean_score
from fedcl.results import metrics as definitions

MATRIX = [[0.6], [0.8, 0.9], [0.5, 0.7, 0.9]]


def test_the_metrics_of_three_tasks():
    assert metrics.final(MATRIX) == pytest.approx((0.5 + 0.7 + 0.9) / 3)
    assert metrics.forgetting(MATRIX) == pytest.approx(((0.8 - 0.5) + (0.9 - 0.7)) / 2)
    assert metrics.backward_transfer(MATRIX) == pytest.approx(((0.5 - 0.6) + (0.7 - 0.9)) / 2)


def test_one_task_leaves_all_but_final_undefined():
    assert metrics.final([[0.6]]) == 0.6
    assert metrics.forgetting([[0.6]]) is None
    assert metrics.backward_transfer([[0.6]]) is None
    assert metrics.forward_transfer([[0.6]], [0.1]) is None


def test_a_loss_that_rises_is_forgetting():
    nll = [[10, 30], [8, 20, 42], [14, 23, 5]]
    assert metrics.forgetting(nll, lower_is_better=True) == ((14 - 8) + (23 - 20)) / 2
    assert metrics.backward_transfer(nll, lower_is_better=True) == ((10 - 14) + (20 - 23)) / 2
    forward = metrics.forward_transfer(nll, [40, 40, 40], lower_is_better=True)
    assert forward == ((40 - 30) + (40 - 42)) / 2


def test_a_score_from_before_a_task_was_learnt_is_not_its_best():
    square = np.array([[0.5, 1.0, 0.0], [0.5, 0.75, 0.0], [0.5, 0.25, 1.0]])
    assert metrics.forgetting(square) == (0 + (0.75 - 0.25)) / 2


def test_improving_is_negative_forgetting():
    assert metrics.forgetting([[0.5], [0.75, 1.0]]) == -0.25


def test_every_client_weighs_the_same_and_gaps_are_left_out():
    rows = [("a", 1.0), ("a", 0.5), ("a", None), ("b", 0.25), ("c", None)]
    assert mean_score(rows) == (0.75 + 0.25) / 2
    assert mean_score([("c", None)]) is None
    assert math.isnan(mean_score([("a", 1.0), ("b", math.nan)]))


def test_the_docstring_examples():
    outcome = doctest.testmod(definitions)
    assert outcome.attempted
    assert not outcome.failed
