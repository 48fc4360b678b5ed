"""The scores that private sites release, and those that they keep."""

import numpy as np
import pytest
import torch

from fedcl.client.messages import EvalRequest
from fedcl.evaluation.scoring import ScoringJob, scores_by_row
from fedcl.privacy.scores import noisy_score
from fedcl.sites import protocol
from fedcl.sites.protocol import Packet, pack_weights
from fedcl.sites.transport import authority
from fedcl.testing.federation import Federation
from tests.privacy.patients import SITES, study, visits
from tests.sites.clinics import LoneSite, lines
from tests.sites.conftest import federation  # noqa: F401
from tests.sites.rig import finish

NUMBERS = {"data.target": "pulse", "data.public.labels": []}


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{"privacy.unit": "example"}, {}, NUMBERS])
def test_the_servers_score_is_near_the_exact_one(federation, keys):  # noqa: F811
    authority.update(federation.certs, list(SITES))
    rows = visits(patients=1500)
    rows["label"] = rows.label.where(rows.index % 4 > 0, "calm")
    is_test = rows.patient.str[-1] > "0"
    joined = []
    for name in SITES:
        test = federation.folder / f"{name}-test.csv"
        rows[is_test & (rows.site == name)].to_csv(test, index=False)
        train = rows[~is_test & (rows.site == name)]
        scenario = study(
            federation.folder / f"{name}.csv", train, keys, {"data.test_path": str(test)}
        )
        joined.append(federation.join(federation.site(scenario, name)))
    result = finish(federation.serve(scenario), *joined)
    test = rows[is_test]
    said = np.array(result.model().predict(test))
    if keys == NUMBERS:
        exact = np.sqrt(np.square(said - test.pulse).clip(0, 60**2).mean())
    else:
        exact = np.mean(said == test.label)
    assert exact != result.metrics["pooled"] == pytest.approx(exact, rel=0.05)
    assert result.summary["privacy"]["epsilon"] <= 3


def test_a_task_is_scored_once_and_only_after_it_was_trained(tmp_path):
    north = LoneSite(tmp_path)
    north.greet()

    def scores(bias):
        weights = {"head.weight": torch.zeros(2, 1), "head.bias": torch.tensor([bias, 0.0])}
        request = protocol.ScoreRequest(
            start=None, request=EvalRequest(0, 2, 2, ("global",), {}, ())
        )
        return north.ask(Packet(request, pack_weights(weights))).header.scores

    assert scores(1) == ()
    north.train(round=1)
    [first] = scores(1)
    north.restart()
    north.greet()
    assert (scores(1), scores(-1)) == ((first,), ())
    assert len(lines(north.state / "privacy.jsonl")) == 2


def test_a_score_has_the_stated_noise_and_too_few_rows_have_none(tmp_path, monkeypatch):
    resolved = Federation(study(tmp_path / "visits.csv", visits())).resolved
    mechanism = resolved.privacy
    random = mechanism.randomness()
    monkeypatch.setattr(mechanism, "randomness", lambda *_: random)
    counts = [
        noisy_score(mechanism, resolved.catalog, np.ones(1000), np.arange(1000))[1]
        for _ in range(1000)
    ]
    # One Gaussian with a deviation of 1.3906 has an epsilon of 3. The scores of two tasks get 5%.
    assert np.std(counts) == pytest.approx(2**0.5 * 1.3906 * (2 / 0.05) ** 0.5, rel=0.06)
    assert noisy_score(mechanism, resolved.catalog, np.ones(2), np.arange(2)) == (None, 0)


class Centring(torch.nn.Linear):
    def __init__(self, input_shape, outputs):
        super().__init__(2, outputs)

    def forward(self, x):
        return super().forward(x - x.mean(0))


def test_no_row_changes_anothers_score_in_a_model_that_mixes_them(tmp_path):
    run = Federation(study(tmp_path / "visits.csv", visits(), {"model": f"{__name__}:Centring"}))
    context = run.runtime.executor.context
    job = ScoringJob(run.resolved.layout.initial(), context.rows(0, [0], "train"), None)
    by_bias = job.weights["bias"].argmax() == context.fetch(job.rows)[1]
    assert scores_by_row(context, job).tolist() == by_bias.tolist()
