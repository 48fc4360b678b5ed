"""`fedcl run`, `fedcl serve` and `Strategy.start` are three doors into one engine.

Each door plays the same federation into a run folder, and the folders are compared.
"""

import math
from dataclasses import replace

import pytest
import torch
from flwr.app import ConfigRecord

import fedcl
from fedcl.client.worker import Worker
from fedcl.core.tensors import map_tensors
from fedcl.testing.federation import Federation as InMemory
from tests.flower.rig import Mirror
from tests.server.interruptions import table
from tests.sites.rig import LONG_S, finish, until

ROUNDS = 2
STUDY = {
    "data": {"kind": "digits", "test_fraction": 0.75},
    "tasks": {"kind": "split", "count": 2, "setting": "task"},
    "clients": {"count": 3},
    "model": {"kind": "mlp", "hidden": [12]},
    "training": {"batch_size": 32, "dtype": "float64"},
    "schedule": {"rounds_per_task": ROUNDS},
    "evaluation": {"every": "round"},
}
METHODS = {
    "fedavg": {},
    "fedcurv": {"strategy": "fedcurv"},
    "fedweit": {"strategy": "fedweit"},
    "fedprox": {"strategy": "fedprox", "learner": "replay", "compression": {"up": "int8"}},
    "balanced": {"training.class_weights": "balanced", "clients.partition": "dirichlet"},
    "coded fedavg": {"compression": {"bits": 2}},
    "coded fedweit": {"strategy": "fedweit", "compression": {"bits": 2}},
    "confedmade": {
        "strategy": "confedmade",
        "model": {"kind": "made", "hidden": 8},
        "data.binarize": True,
    },
}


def study(tasks=2, **keys):
    return fedcl.load_scenario(STUDY, overrides={"tasks.per_client": tasks} | keys)


class Simulation:
    def __init__(self, federation):
        self.out = federation.folder / "simulated"

    def play(self, scenario, extend=False):
        if extend:
            return fedcl.resume(self.out, extend=scenario, device="cpu")
        return fedcl.run(scenario, self.out, device="cpu")


class Served:
    def __init__(self, federation):
        self.federation = federation
        self.out = federation.out

    def play(self, scenario, extend=False):
        return self.federation.run(scenario, extend=extend)


class FlowerApp:
    """Each call has a new server, and nodes that hold only the scenario's tasks."""

    def __init__(self, federation):
        self.out = federation.folder / "app"
        self.contexts = None

    def play(self, scenario, extend=False):
        mirror = Mirror(InMemory(scenario))
        self.contexts = mirror.grid.contexts = self.contexts or mirror.grid.contexts
        rounds = ROUNDS if extend else mirror.resolved.rounds
        config = ConfigRecord({"rounds-per-task": ROUNDS})
        mirror.strategy.start(
            mirror.grid, mirror.initial, rounds, train_config=config, out=self.out
        )
        return fedcl.load_run(self.out)


@pytest.fixture(params=[Served, FlowerApp])
def door(request, federation):
    """A door whose clients are real, to hold beside the simulation."""
    return request.param(federation)


def assert_same(result, simulated):
    assert result.summary["status"] == "finished"
    if (simulated.path / "model.safetensors").exists():
        torch.testing.assert_close(result.weights(), simulated.weights(), rtol=0, atol=1e-8)
    for name, columns in {
        "messages": ("round", "client", "direction", "part", "bytes", "outcome"),
        "evaluations": ("round", "client", "position", "model", "examples"),
    }.items():
        found, expected = (
            [[row[column] for column in columns] for row in table(run.path, name)]
            for run in (result, simulated)
        )
        assert found == expected
    scores = [run.evaluations["score"].tolist() for run in (result, simulated)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-7)
    for metric in ("final", "forgetting"):
        assert result.metrics[metric] == pytest.approx(simulated.metrics[metric], abs=1e-7)


@pytest.mark.parametrize("method", METHODS)
def test_the_same_weights_bytes_and_scores(method, door, federation):
    scenario = study(**METHODS[method])
    assert_same(door.play(scenario), Simulation(federation).play(scenario))


@pytest.mark.parametrize("method", ["fedcurv", "fedweit"])
@pytest.mark.slow
def test_a_next_month_whose_rows_the_first_did_not_have(method, door, federation):
    results = []
    for each in (door, Simulation(federation)):
        assert each.play(study(1, **METHODS[method])).summary["rounds"] == ROUNDS
        results.append(each.play(study(2, **METHODS[method]), extend=True))
    assert results[0].summary["rounds"] == 2 * ROUNDS
    assert_same(*results)


def spoil_uploads(patch, factor):
    """Client 1 multiplies its upload of round 2 by this factor."""
    train = Worker.train

    def spoiled(worker, assignments):
        done = train(worker, assignments)
        for place, (job, _) in enumerate(assignments):
            if (job.client, job.round) == (1, 2):
                reply, state = done[place]
                payload = map_tensors(lambda tensor: tensor * factor, reply.payload)
                done[place] = replace(reply, payload=payload), state
        return done

    patch.setattr(Worker, "train", spoiled)


def test_a_wild_update_is_rejected_as_one_that_is_not_finite_is(door, federation, monkeypatch):
    """A simulation has no guard against finite updates, so that it can show what they do."""
    with monkeypatch.context() as patch:
        spoil_uploads(patch, math.nan)
        simulated = Simulation(federation).play(study())
    spoil_uploads(monkeypatch, -1e6)
    result = door.play(study())
    assert result.rounds["clients"].tolist() == [3, 2, 3, 3]
    assert_same(result, simulated)


def test_a_round_that_has_lost_its_majority_is_not_merged_and_is_played_when_it_is_back(
    door, federation, monkeypatch
):
    train, broken = Worker.train, {1, 2}

    def failing(worker, assignments):
        if any(job.round == 2 and job.client in broken for job, _ in assignments):
            raise fedcl.RunError("the disk has failed")
        return train(worker, assignments)

    simulated = Simulation(federation).play(study())
    monkeypatch.setattr(Worker, "train", failing)
    if isinstance(door, Served):
        sites = federation.join_all(study())
        server = federation.serve(study())
        until(lambda: any("waits for clients 1, 2" in note for note in federation.log.notes))
        assert all(site.exception(LONG_S) for site in sites[1:])
    else:
        with pytest.raises(fedcl.RunError, match="round 2 needs 2 of its 3 clients"):
            door.play(study())
    assert [row["clients"] for row in table(door.out, "rounds")] == ["3"]

    broken.clear()
    if isinstance(door, Served):
        result = finish(server, sites[0], *federation.join_all(study(), [1, 2]))
    else:
        result = door.play(study())
    assert_same(result, simulated)
