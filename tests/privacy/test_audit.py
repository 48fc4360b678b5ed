"""An empirical audit: how well can a planted person be detected in what a site releases?

A test with the error rates a and b shows that epsilon is at least log((1 - delta - b) / a). It is
chosen on half of the trials, and its rates on the other half are bounded with 99% confidence.
"""

import math
from contextlib import suppress
from dataclasses import replace
from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import beta

from fedcl import RunError
from fedcl.client.state import ClientState
from fedcl.executor import ClientExecutor
from fedcl.methods import Server, Update
from fedcl.privacy import dp_fedavg, scores
from fedcl.privacy.mechanism import Mechanism
from fedcl.privacy.protection import Unmetered
from fedcl.privacy.randomness import SeededRandomness
from fedcl.privacy.sums import NoisySums
from fedcl.strategies import mean_replay
from fedcl.strategies.shared import closed_form
from fedcl.testing.federation import Federation
from fedcl.training.per_example import RowGradients
from tests.privacy.patients import SHARED, study, visits

pytestmark = pytest.mark.slow

EPSILON = 1
TRIALS = 600
MECHANISMS = {
    "dp-sgd": {},
    "dp-sgd on a sample": {"training.batch_size": 18},
    "closed form": {"strategy": "fed3r"},
    "mean-replay": {"strategy": "mean-replay"},
    "shared dp-sgd": SHARED,
    "shared closed form": SHARED | {"strategy": "fed3r"},
    "one row": {"privacy.unit": "example"},
    "one row in closed form": {"privacy.unit": "example", "strategy": "fed3r"},
    "one client": {"privacy.unit": "client"},
    "scores": {"privacy.score_share": 0.5},
}


def least_epsilon(absent, present):
    (absent, absent_later), (present, present_later) = (
        np.split(np.array(trials), 2) for trials in (absent, present)
    )
    direction = present.mean(0) - absent.mean(0)
    direction /= absent.var(0) + present.var(0) + 1e-12

    def bound(absent, present, threshold):
        errors = (absent @ direction > threshold).sum(), (present @ direction <= threshold).sum()
        rates = [beta.ppf(0.99, n + 1, len(absent) - n) if n < len(absent) else 1 for n in errors]
        return max(math.log(max(1 - 1e-5 - b, 1e-9) / a) for a, b in (rates, rates[::-1]))

    thresholds = np.quantile(np.concatenate([absent, present]) @ direction, np.arange(1, 40) / 40)
    best = max(thresholds, key=lambda threshold: bound(absent, present, threshold))
    return bound(absent_later, present_later, best)


def planted(folder, keys, extreme_rows):
    """A run whose sites are alike, except that the first also has the planted person."""
    usual = visits(["a"], [2025])
    person = usual[:1].assign(patient="planted", pulse=50_000, age=-50_000, label="calm")
    sites = [usual.assign(site=name) for name in "abcd"]
    (folder / "test.csv").write_text(usual[:1].assign(patient="other").to_csv(index=False))
    once = {"training.batch_size": "full", "training.steps": 1, "schedule.rounds_per_task": 1}
    data = {"data.test_path": str(folder / "test.csv"), "data.public.tasks": [2025]}
    privacy = {"privacy.epsilon": EPSILON, "privacy.score_share": 0, "clients.count": 4}
    rows = pd.concat([*sites, *[person] * extreme_rows])
    return Federation(study(folder / "visits.csv", rows, once, data, privacy, keys))


def releases(run, monkeypatch):
    """Many of what the server would see without the person, and with it."""
    jobs = []
    train = ClientExecutor.train
    # Only the jobs are wanted. Without clipping, the server may be unable to merge their uploads.
    with monkeypatch.context() as patch, suppress(RunError):
        patch.setattr(ClientExecutor, "train", lambda self, a: jobs.extend(a) or train(self, a))
        run.play()
    keys = count()
    monkeypatch.setattr(Mechanism, "randomness", lambda *_: SeededRandomness(next(keys)))
    mechanism = run.resolved.privacy

    def uploads(client):
        [job] = (job for job, _ in jobs if job.client == client)
        trials = [(replace(job, serial=trial), ClientState()) for trial in range(TRIALS)]
        return [reply.payload for reply, _ in run.runtime.executor.train(trials)]

    def as_vectors(client):
        by_trial = (
            [t for part in p.values() for t in part.entries.values()] for p in uploads(client)
        )
        return np.stack([torch.cat([t.flatten().double() for t in each]) for each in by_trial])

    def merges(client):
        start = run.resolved.layout.initial()
        for payload in uploads(client):
            server = Server(start, 4, layout=run.resolved.layout)
            merger = run.resolved.protection.aggregator(run.resolved.strategy, server, Unmetered())
            if client == 0:
                merger.add(Update(0, {"weights": payload["weights"].entries}, 1, start=start), 0)
            yield torch.cat([t.flatten() for t in merger.merged().weights.values()]).numpy()

    def noisy_scores(wrong):
        right = np.append(np.ones(200), np.zeros(wrong))
        units = np.append(np.arange(200), np.full(wrong, -1))
        for _ in range(TRIALS):
            yield scores.noisy_score(mechanism, run.resolved.catalog, right, units)

    if mechanism.score_noise:
        return list(noisy_scores(0)), list(noisy_scores(200))
    if mechanism.clips == "client":
        return list(merges(1)), list(merges(0))
    if mechanism.is_distributed:
        return [as_vectors(first) + as_vectors(2) + as_vectors(3) for first in (1, 0)]
    return as_vectors(1), as_vectors(0)


def without_noise(patch):
    patch.setattr(SeededRandomness, "add_noise", lambda *_: None)
    patch.setattr(SeededRandomness, "discrete_gaussian", lambda _, n, s: np.zeros(n, np.int64))


def without_clipping(patch):
    for name in ("add_clipped", "add_clipped_groups"):
        add = getattr(RowGradients, name)
        patch.setattr(RowGradients, name, lambda g, t, rows, _, add=add: add(g, t, rows, math.inf))
    patch.setattr(NoisySums, "bounded", lambda _, features: features)
    for module in (closed_form, mean_replay):
        patch.setattr(module, "row_weights", lambda _, client: torch.ones(len(client.examples())))
    clip = dp_fedavg.clipped_change
    patch.setattr(dp_fedavg, "clipped_change", lambda weights, start, _: clip(weights, start, 1e30))
    score = scores.noisy_score
    patch.setattr(scores, "noisy_score", lambda m, c, s, units: score(m, c, s, np.arange(len(s))))


@pytest.mark.parametrize("fault", [None, without_noise, without_clipping])
@pytest.mark.parametrize("name", MECHANISMS)
def test_the_bound_stays_under_epsilon_unless_a_part_is_removed(name, fault, tmp_path, monkeypatch):
    if fault:
        fault(monkeypatch)
    run = planted(tmp_path, MECHANISMS[name], 1 if name.startswith("one row") else 200)
    assert (least_epsilon(*releases(run, monkeypatch)) > EPSILON) == bool(fault)


def test_privacy_for_rows_does_not_hide_the_person(tmp_path, monkeypatch):
    run = planted(tmp_path, MECHANISMS["one row"], 200)
    assert least_epsilon(*releases(run, monkeypatch)) > EPSILON
