"""Rehearsal from released class means."""

import pytest
import torch

import fedcl
from fedcl.methods import Draws
from fedcl.privacy.randomness import SeededRandomness
from fedcl.strategies import MeanReplay
from fedcl.testing.federation import Federation

RUN = {
    "data": "digits",
    "tasks": {"kind": "split", "count": 5, "setting": "class"},
    "clients": {"count": 2},
    "method": "mean-replay",
    "model": "linear",
    "training": {"lr": 0.5, "batch_size": 64, "steps": 10},
    "schedule": {"rounds_per_task": 4},
    "evaluation": {"every": "end"},
}


def test_a_row_stands_in_for_an_old_class_with_its_own_deviation():
    means = torch.tensor([[10.0, 0], [0, 20], [-5, -5]])
    inputs = {"origin": means, "current": means, "past": means, "radius": torch.tensor(1.0)}
    inputs |= {"chances": torch.tensor([0.2, 0.5, 0.5]), "has_mean": torch.ones(3, dtype=bool)}
    deviations = torch.arange(8000.0).view(4000, 2) / 8000
    random = Draws(torch.tensor(0, dtype=torch.int32), torch.float32)
    x, y = MeanReplay().recast(inputs, means[2] + deviations, torch.full((4000,), 2), random)
    torch.testing.assert_close(x, means[y] + deviations)
    assert (y.bincount() / 4000).tolist() == pytest.approx([0.2, 0.3, 0.5], abs=0.02)


def test_the_server_has_the_means_of_all_clients_rows():
    run = Federation(fedcl.load_scenario(RUN)).play(9)
    totals = run.coordinator.state.strategy_state["past"]
    x, y = run.streams.pooled("train")
    expected = torch.stack([x[y == label].flatten(1).mean(0) for label in range(4)])
    torch.testing.assert_close(
        totals[:4, :-3] / totals[:4, -3:-2], expected.double(), atol=1e-3, rtol=0
    )
    assert not totals[4:].any()


@pytest.mark.slow
def test_a_private_run_gains_classes_for_no_further_budget(tmp_path):
    private = {"privacy": {"unit": "example", "epsilon": 50}, "training.lr": 1}
    first = fedcl.run(RUN, tmp_path / "run", overrides=private | {"tasks.per_client": 2})
    later = fedcl.resume(tmp_path / "run", extend=fedcl.load_scenario(RUN, overrides=private))
    plain = fedcl.run(RUN, tmp_path / "plain", overrides=private, method="fedavg")
    assert later.summary["privacy"]["epsilon"] == pytest.approx(
        first.summary["privacy"]["epsilon"], rel=0.01
    )
    assert later.summary["privacy"]["epsilon"] <= 50
    assert later.metrics["final"] > 0.7 > 0.4 > plain.metrics["final"]


def test_the_means_get_the_noise_of_their_share(monkeypatch):
    deviations = []
    monkeypatch.setattr(SeededRandomness, "add_noise", lambda _, t, noise: deviations.append(noise))
    keys = {"strategy": {"kind": "mean-replay", "share": 0.25}, "training.batch_size": "full"}
    keys["privacy"] = {"unit": "example", "epsilon": 3}
    Federation(fedcl.load_scenario(RUN, overrides=keys)).play(1)
    # One Gaussian with a deviation of 1.3906 has an epsilon of 3, and a task has four rounds.
    assert deviations[-1] == pytest.approx(1.3906 * (4 / 0.25) ** 0.5, rel=0.002)
