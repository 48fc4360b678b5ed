"""An objective that no other module knows gets its own figures, and refuses the others."""

from dataclasses import dataclass

import pytest

import fedcl
from fedcl.metrics import names
from fedcl.metrics.totals import FinalFigures
from fedcl.models import model
from fedcl.objectives.classification import Classification
from fedcl.objectives.tally import Tally
from fedcl.results.captions import baseline_rule


@dataclass(frozen=True)
class Misses:
    model: str
    rows: int
    wrong: int


class MissTally(Tally):
    counts = Misses

    def count(self, model, answers, owners, catalog, task_known=False):
        _, label, predicted = answers[:, owners[answers[0]] >= 0]
        return Misses(model, len(label), int((label != predicted).sum()))

    def check(self, counts, scores, catalog):
        raise AssertionError("only real sites' counts are checked")

    def add_up(self, parts, clients, catalog):
        share = sum(part.wrong for part in parts) / sum(part.rows for part in parts)
        return {"confusion": [], "baseline": 0.9, "wrong": share}

    def figures(self, totals):
        return FinalFigures({"mae": totals["wrong"], "baseline": totals["baseline"]})


class ErrorRate(Classification):
    score = "error_rate"
    tally = MissTally()
    metrics = ("mae", "baseline")

    def scores(self, outputs, x, y):
        return ~super().scores(outputs, x, y)


def test_a_new_objective_needs_only_its_choice_and_its_score(tmp_path, monkeypatch):
    kind = names.ScoreKind(lower_is_better=True, is_fraction=True, baseline="guessing")
    monkeypatch.setitem(names.SCORES, "error_rate", kind)
    monkeypatch.setattr(model, "for_data", lambda *_: ErrorRate())
    overrides = ["schedule.rounds_per_task=1", "evaluation.metrics=[mae, macro_f1]"]
    result = fedcl.run("quickstart", tmp_path / "run", overrides=overrides)

    assert result.summary["score"] == "error_rate"
    assert 0 < result.metrics["mae"] == pytest.approx(result.metrics["pooled"])
    assert (result.metrics["baseline"], baseline_rule(result.summary)) == (0.9, "guessing")
    assert list(result.summary["unmeasured"]) == ["macro_f1"]
    assert "confusion" not in result.tables
