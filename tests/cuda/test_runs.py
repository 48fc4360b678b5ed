"""Graphs, memory and switches of the CUDA path."""

from typing import ClassVar

import numpy as np
import pytest
import torch

import fedcl
from fedcl.executor import choose_device
from fedcl.methods import Learner
from fedcl.strategies import FedAvg
from fedcl.testing import Contract
from fedcl.testing.federation import Federation, difference
from fedcl.training import cuda_graphs
from tests.cuda import stand_in
from tests.training.rig import USUAL_PROTOCOL

STEPS = {"training.steps": 9, "schedule.rounds_per_task": 1}


def test_the_stand_in_refuses_what_cuda_refuses(small_card):
    with small_card():
        there, here = torch.ones(3, device="cuda"), torch.ones(3)
        for mistake in (
            lambda: there + here,
            lambda: np.asarray(there),
            lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
        ):
            with pytest.raises((RuntimeError, TypeError), match="cuda"):
                mistake()


@pytest.mark.parametrize(
    "keys",
    [
        {"model": {"dropout": 0.2, "batch_norm": True}, "training": {"batch_size": 2}},
        {"model": {"kind": "cnn", "channels": [2]}, "training": {"momentum": 0.9, "steps": 9}},
        {"training": USUAL_PROTOCOL | {"steps": 9}},
    ],
    ids=["uneven clients", "convolutions", "the usual protocol"],
)
def test_replayed_steps_give_the_cpus_weights(keys, cuda, replays):
    scenario = Contract().scenario({"schedule.rounds_per_task": 1} | keys)
    on_cpu = Federation(scenario).play(1)
    with cuda():
        assert difference(Federation(scenario, device="cuda").play(1), on_cpu)[0] < 1e-8
    assert replays


class Counting(Learner):
    calls: ClassVar[list] = []

    def loss(self, step):
        self.calls.append(step.x.device.type)
        return step.loss


class Unbatched(Counting):
    batchable: ClassVar[bool] = False


class Reading(Counting):
    def loss(self, step):
        step.loss.item()
        return super().loss(step)


@pytest.mark.parametrize("learner", [Unbatched, Reading])
def test_a_hook_that_cannot_be_replayed_runs_in_every_step(learner, cuda, caplog):
    scenario = Contract(learner=learner()).scenario(
        STEPS, {"clients.count": 1, "tasks.order": [0, 1]}
    )
    Counting.calls.clear()
    with cuda():
        Federation(scenario, device="cuda").play()
    assert Counting.calls == ["cuda"] * 2 * 9
    assert caplog.text.count("cannot be replayed") == (learner is Reading)


def test_a_step_that_reads_from_the_card_is_not_recorded_and_spoils_nothing(cuda):
    with cuda():
        count = torch.zeros(1, device="cuda")
        with cuda_graphs.recordable(count.device):
            assert cuda_graphs.record_graph(lambda: count.add_(1).item()) is None
            assert torch.rand(1, device="cuda").item() < 1
            cuda_graphs.record_graph(lambda: count.add_(1))()
        assert count.item() == 1


def test_the_servers_passes_have_the_runs_precision_and_the_process_gets_its_own_back(cuda):
    def switches():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.deterministic

    class Watching(FedAvg):
        def apply_total(self, server, total):
            seen.append(switches())
            return super().apply_total(server, total)

    seen, before = [], switches()
    keys = {"training": {"dtype": "float32", "precision": "tf32", "steps": 1}}
    with cuda():
        Federation(Contract(strategy=Watching()).scenario(keys), device="cuda").play(1)
    assert seen == [(True, True)] != [before]
    assert switches() == before


@pytest.mark.slow
def test_clients_that_overfill_the_card_are_trained_scored_and_resumed(small_card, tmp_path):
    scenario = {
        "data": {"kind": "digits", "test_fraction": 0.5},
        "clients": {"count": 60, "sampling": {"kind": "round-robin", "per_round": 6}},
        "model": {"kind": "mlp", "hidden": [1500]},  # 60 x 450 kB
        "strategy": "local",
        "training": {"steps": 1, "batch_size": 2},
        "schedule": {"rounds_per_task": 10},
        "evaluation": {"every": "end"},
    }
    with small_card(memory=24 << 20):
        fedcl.run(scenario, tmp_path, device="cuda")
        longer = scenario | {"schedule": {"rounds_per_task": 11}}
        assert fedcl.resume(tmp_path, extend=longer, device="cuda").summary["rounds"] == 11


def test_a_card_without_kernels_is_passed_over_or_refused(small_card, monkeypatch, caplog):
    with small_card():
        monkeypatch.setattr(stand_in, "_mark", lambda _: stand_in._fail("no kernel image"))
        assert choose_device("auto").type == "cpu"
        assert "no kernel image" in caplog.text
        with pytest.raises(fedcl.InputError, match="no kernel image"):
            choose_device("cuda")


@pytest.mark.parametrize("keys", [{"unit": "example"}, {"unit": "client"}])
def test_private_runs_give_the_cpus_weights(keys, cuda):
    scenario = Contract().scenario({"privacy": keys | {"noise_multiplier": 1}, "training.steps": 2})
    on_cpu = Federation(scenario).play(1)
    with cuda():
        assert difference(Federation(scenario, device="cuda").play(1), on_cpu)[0] < 1e-8


@pytest.mark.parametrize(
    "keys",
    [
        {"strategy": "fedcurv", "compression.bits": 4},
        {"strategy": "fedweit", "compression.bits": 4},
        {"strategy": "fed3r", "compression.bits": 4},
        {"compression": {"up": ["topk", "int4"], "down": [{"kind": "lowrank", "rank": 2}, "int4"]}},
    ],
    ids=["fedcurv", "fedweit", "fed3r", "chains"],
)
def test_coded_runs_give_the_cpus_weights(keys, cuda):
    scenario = Contract().scenario(keys | {"training.steps": 2, "schedule.rounds_per_task": 1})
    on_cpu = Federation(scenario).play(2)
    with cuda():
        assert difference(Federation(scenario, device="cuda").play(2), on_cpu)[0] < 1e-8
