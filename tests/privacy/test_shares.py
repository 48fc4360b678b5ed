"""Shares of noise under a secure sum."""

from datetime import date

import numpy as np
import pytest
import torch
from opacus.accountants import RDPAccountant
from scipy.stats import chisquare
from torch import nn

import fedcl
from fedcl.data.own import calendar
from fedcl.privacy import shares
from fedcl.privacy.randomness import SeededRandomness
from fedcl.privacy.secure.quantization import Contribution, dequantize
from fedcl.report import write_report
from fedcl.sites.transport import authority
from fedcl.testing.federation import Federation, difference
from tests.privacy.patients import SHARED, SITES, study, visits
from tests.sites.conftest import federation  # noqa: F401
from tests.sites.rig import finish

ROWS = {"privacy.unit": "example", "tasks.per_client": 1}


@pytest.mark.parametrize("deviation", [0.8, 3.5])
def test_the_discrete_gaussian_has_its_probabilities(deviation):
    drawn = SeededRandomness(0).discrete_gaussian(200_000, deviation)
    values = np.arange(-int(3.9 * deviation), int(3.9 * deviation) + 1)
    found = np.array([(drawn == value).sum() for value in values])
    expected = np.exp(-(values**2) / (2 * deviation**2))
    assert chisquare(found, expected * found.sum() / expected.sum()).pvalue > 0.01


def test_a_wide_discrete_gaussian_uses_its_last_bits():
    drawn = SeededRandomness(0).discrete_gaussian(100_000, 3e9)
    assert drawn.std() == pytest.approx(3e9, rel=0.01)
    assert chisquare(np.bincount(drawn % 16)).pvalue > 0.01


def test_values_on_the_grid_add_up_exactly_in_a_range_that_tells_nothing():
    steps = torch.tensor([[1, -3, 2**48 + 1], [0, 0, 1]], dtype=torch.float64)
    large, small = (
        Contribution({"sums": values * shares.GRID}, 1, 1, 0, {}, bound=shares.LARGEST)
        for values in steps
    )
    assert large.levels == small.levels
    levels = bytes(large.levels)
    total = large.quantize(levels, 100)
    total.add(bytes(small.quantize(levels, 100).data))
    mean = dequantize(total, large.form, large.form.shifts(levels, 100), {}, torch.device("cpu"))
    assert (2 * mean.tensors["sums"] / shares.GRID).equal(steps.sum(0))


@pytest.mark.parametrize("least", [3, 4])
def test_the_fewest_honest_sites_of_a_sum_add_the_whole_noise(tmp_path, least, monkeypatch):
    keys = ROWS | {"model": {"kind": "mlp", "hidden": [4000]}, "schedule.rounds_per_task": 1}
    keys |= {"secure_aggregation": {"min_clients": least, "colluders": 1, "threshold": 1}}
    scenario = study(tmp_path / "visits.csv", visits("abcde"), SHARED, keys)
    noisy = Federation(scenario).play()
    monkeypatch.setattr(SeededRandomness, "discrete_gaussian", lambda _, n, s: np.zeros(n, int))
    plain = Federation(scenario).play()
    noise = torch.cat([(noisy.weights[n] - plain.weights[n]).flatten() for n in plain.weights])
    on_the_sum = float(noise.std()) * 5 * 60 / 0.5
    whole = noisy.resolved.privacy.noise_multiplier
    assert on_the_sum == pytest.approx(whole * (5 / least) ** 0.5, rel=0.02)


@pytest.mark.parametrize(
    ("training", "optimizer"),
    [
        ({"momentum": 0.5, "weight_decay": 0.1}, torch.optim.SGD),
        ({"optimizer": "adam", "weight_decay": 0.1}, torch.optim.Adam),
        ({"optimizer": "adamw", "weight_decay": 0.1}, torch.optim.AdamW),
    ],
)
def test_the_server_takes_the_steps_of_a_plain_loop(tmp_path, training, optimizer, monkeypatch):
    monkeypatch.setattr(SeededRandomness, "discrete_gaussian", lambda _, n, s: np.zeros(n, int))
    keys = ROWS | {f"training.{key}": value for key, value in training.items()}
    keys |= {"privacy.clip": 10, "schedule.rounds_per_task": 3}
    run = Federation(study(tmp_path / "visits.csv", visits(), SHARED, keys))
    module = nn.ModuleDict({"head": nn.Linear(2, 2, dtype=torch.float64)})
    module.load_state_dict(run.resolved.layout.initial())
    options = {key: value for key, value in training.items() if key != "optimizer"}
    plain = optimizer(module.parameters(), lr=0.5, **options)
    rows = run.streams.shares(0, "train").rows
    x, y = run.streams.to(torch.device("cpu"), torch.float64).fetch(rows, 0 * rows)
    for _ in range(3):
        plain.zero_grad()
        (nn.functional.cross_entropy(module.head(x), y, reduction="sum") / (3 * 60)).backward()
        plain.step()
    torch.testing.assert_close(run.play().weights, dict(module.state_dict()), rtol=0, atol=1e-5)


def test_no_step_without_noise_stays_in_a_clients_model(tmp_path):
    keys = {"learner": "lwf", "evaluation.also": ["latest"]}
    scenario = study(tmp_path / "visits.csv", visits(), SHARED, keys)
    run = Federation(scenario)
    saved = run.play(3).save()
    sent = run.weights
    run.play()
    for _, models in run.coordinator.final_models():
        torch.testing.assert_close(models.model, sent, rtol=0, atol=0)
    assert difference(run, Federation(scenario, saved=saved).play())[0] == 0


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedprox", "fed3r"])
def test_real_sites_learn_and_say_whom_one_must_trust(federation, method):  # noqa: F811
    authority.update(federation.certs, list(SITES))
    rows = visits(patients=300)
    keys = {"method": method, "data.public.groups": 300, "training.lr": 3}
    joined = []
    for name in SITES:
        scenario = study(federation.folder / f"{name}.csv", rows[rows.site == name], SHARED, keys)
        joined.append(federation.join(federation.site(scenario, name)))
    result = finish(federation.serve(scenario), *joined)
    assert np.mean(result.model().predict(rows) == rows.label) > 0.9
    privacy = result.summary["privacy"]
    assert "trust 3 sites in each secure sum" in privacy["statement"]
    accountant = RDPAccountant()
    accountant.history = [
        (p["noise_multiplier"], 1, p["steps"]) for p in (privacy, *privacy["beside"])
    ]
    assert accountant.get_epsilon(1e-5) == pytest.approx(privacy["epsilon"])


@pytest.mark.slow
def test_real_sites_follow_a_calendar_with_groups_shares_and_scores(federation, monkeypatch):  # noqa: F811
    authority.update(federation.certs, list(SITES))
    rows = visits(years=(2024, 2025, 2026), patients=800)
    rows["patient"] += np.where(rows.year == 2026, "-new", "")
    rows["year"] = rows.year.astype(str) + "-06-15"
    keys = {"data.public.groups": 640, "training.lr": 3, "privacy.tasks_per_group": 2}
    keys |= {"data.period": "year", "data.public.tasks": [], "data.public.calendar.first": 2024}
    for year in (2024, 2025, 2026):
        monkeypatch.setattr(calendar, "today", lambda year=year: date(year + 1, 2, 1))
        joined = []
        for name in SITES:
            known = rows[(rows.site == name) & (rows.year < str(year + 1))]
            scenario = study(federation.folder / f"{name}.csv", known, SHARED, keys)
            joined.append(federation.join(federation.site(scenario, name)))
        result = finish(federation.serve(scenario, extend=year > 2024), *joined)
        assert result.metrics["pooled"] > 0.75
        assert result.evaluations.task.astype(str).tolist()[-3:] == [str(year)] * 3
        assert result.summary["privacy"]["epsilon"] <= 3
    assert "The scores have noise" in write_report(result.path).read_text("utf-8")


@pytest.mark.parametrize(
    ("keys", "key"),
    [
        ({"secure_aggregation": False}, "secure_aggregation"),
        ({"training.batch_size": 10}, "training.batch_size"),
        ({"training.epochs": 2}, "training.batch_size"),
        ({"strategy": "scaffold"}, "strategy"),
        ({"learner": "si"}, "learner"),
        ({"privacy.unit": "client"}, "privacy.noise"),
    ],
)
def test_what_the_proof_does_not_cover_is_refused(tmp_path, keys, key):
    with pytest.raises(fedcl.InputError) as refusal:
        Federation(study(tmp_path / "visits.csv", visits(), SHARED, keys))
    assert refusal.value.key == key
