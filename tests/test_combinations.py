"""Any combination of the run's choices runs and resumes exactly, or is refused before it starts.

`FEDCL_DRAWS=500 pytest tests/test_combinations.py` tries more of them. A failure names its seed.
"""

import os
import random

import pytest

from fedcl import InputError
from fedcl.testing import Contract
from fedcl.testing.federation import Federation, difference
from fedcl.testing.reloading import reloaded_scores
from tests.server.interruptions import Crash, Watch, crash, table
from tests.sites.conftest import federation, matches_simulation  # noqa: F401
from tests.sites.rig import LONG_S, finish
from tests.strategies.test_contract import CASES

DRAWS = int(os.environ.get("FEDCL_DRAWS", "50"))

STRATEGIES = [case for case in CASES.values() if case.learner == "finetune"]
LEARNERS = [case for case in CASES.values() if case.learner != "finetune"]
TOLERANT = [CASES[name] for name in ("fedavg", "fedprox", "local")]

MLP = {"kind": "mlp", "hidden": [12]}
MODELS = [
    *[{"model": MLP}] * 3,
    {"model": MLP | {"hidden": [8, 8], "dropout": 0.2}},
    {"model": MLP | {"hidden": [8, 8], "freeze": ["fc1"]}},
    {"model": MLP | {"batch_norm": True}},
    {"model": MLP | {"hidden": []}},
    {"model": {"kind": "cnn", "channels": [2], "kernel": 3, "hidden": [6], "batch_norm": True}},
    {"model": {"kind": "made", "hidden": 8, "orders": 2}, "data.binarize": True},
    {"model": {"kind": "vae", "hidden": [8], "latents": 2, "score": "probe"}},
]
TASKS = [
    *[{"tasks.setting": "task"}] * 3,
    {"tasks.setting": "task", "tasks.order": [[0, 1, 2], [0, 1], [0, 3, 1]]},
    {"tasks.setting": "class"},
    {"tasks.setting": "class", "tasks.order": [[0, 1, 2]] * 3},
    {"tasks.setting": "domain"},
    {"tasks": {"kind": "permuted", "count": 2, "order": "per-client", "setting": "domain"}},
]
TRAININGS = [
    {},
    {"training": {"optimizer": "adam", "optimizer_state": "run"}},
    {"training": {"lr": 0.02, "momentum": 0.5, "optimizer_state": "task", "weight_decay": 0.01}},
    {"training.batch_size": "full"},
]
ROUNDING = [
    {},
    {"training.dtype": "float32"},
    {"training": {"dtype": "float32", "precision": "bfloat16"}},
]
# The second leaves clients with no row of a task, or with one.
PARTITIONS = [{}, {"clients.partition": {"kind": "dirichlet", "alpha": 0.05, "min_size": 0}}]
SPEEDS = {"clients.compute.examples_per_s": [100, 130, 5]}
IN_TURN = [
    {},
    {"schedule.rounds_per_task": 1},
    {"schedule.boundaries": {"kind": "drawn", "spread": 0.6}},
    {"schedule.boundaries": "progress", "clients.sampling": {"per_round": 2}},
    {"clients.sampling": {"per_round": 1}},
    {"clients.sampling": {"kind": "power-of-choice", "per_round": 2}},
    {"clients.join": [1, 1, 4], "clients.leave": [3, None, None]},
]
"""Schedules that no clock enters, so that real sites play them as a simulation does."""
TIMED = [
    {"clients.dropout": 0.3},
    {"schedule.deadline": 2, **SPEEDS},
    {"schedule.over_selection": 1.5, "clients.sampling": {"per_round": 2}, **SPEEDS},
    {"schedule": {"kind": "async", "rounds_per_task": 3}, **SPEEDS},
    {"schedule": {"kind": "async", "rounds_per_task": 2, "buffer": 2}, "clients.dropout": 0.2},
    {"schedule": {"kind": "async", "rounds_per_task": 2, "boundaries": "progress"}, **SPEEDS},
]
TOPK = {"kind": "topk", "fraction": 0.2}
PARTS = (
    "fisher",
    "pull",
    "control",
    "knowledge",
    "teacher",
    "synthetic",
    "gradients",
    "prototypes",
)
LOWRANK = {"kind": "lowrank", "rank": 2}
CODECS = [
    *[{}] * 2,
    {"compression": {"up": "float16"}},
    {"compression": {"up": "int8", "down": "int8", "parts": dict.fromkeys(PARTS, "int8")}},
    {"compression": {"up": [TOPK, "int4"]}},
    {"compression": {"up": TOPK, "down": TOPK}},
    {"compression": {"up": [LOWRANK, "int8"], "down": ["difference", "int4"]}},
    *[{"compression": {"bits": 2}}] * 2,
]
SCORING = [
    {"evaluation.metrics": ["learning_curve_area", "trace_overlap"]},
    {"evaluation.also": []},
    {"evaluation": {"every": "task", "also": ["local", "latest"]}},
]


def drawn(seed, schedules, rounding=({},)):
    """A scenario. The methods mostly get what they need, or few draws would run."""
    draw = random.Random(seed)
    strategy = draw.choice(draw.choice([STRATEGIES, STRATEGIES, TOLERANT]))
    learners = draw.sample(LEARNERS, draw.choice([0, 1, 1, 1, 2]))
    keys = {"data.server_fraction": 0.1, "data.test_fraction": 0.8}
    for choices in (MODELS, TASKS, PARTITIONS, TRAININGS, CODECS, SCORING):
        keys |= draw.choice(choices)
    for case in (strategy, *learners) if draw.random() < 0.9 else ():
        keys |= {k: v for k, v in case.overrides.items() if not k.startswith("schedule")}
    if keys["model"]["kind"] != "mlp":
        keys = {key: value for key, value in keys.items() if not key.startswith("model.")}
    learner = [case.learner for case in learners] or "finetune"
    contract = Contract(strategy=strategy.strategy, learner=learner, overrides=keys)
    return contract.scenario(after=draw.choice(schedules) | draw.choice(rounding))


def start(scenario):
    """None if it is refused."""
    try:
        return Federation(scenario)
    except InputError as refusal:
        assert refusal.key
        return None


def runs_and_resumes(seed):
    """Whether it ran. It was refused if not."""
    scenario = drawn(seed, IN_TURN + TIMED, ROUNDING)
    if (run := start(scenario)) is None:
        return False
    stop = 1 + seed % max(1, run.resolved.rounds - 1)
    saved = run.play(stop).save()
    resumed = Federation(scenario, saved=saved).play()
    assert "rejected" not in run.play().notes
    assert all(t.isfinite().all() for model in run.models().values() for t in model.values())
    assert difference(run, resumed)[0] == 0
    for name in ("messages", "evaluations"):
        assert resumed.tables[name] == [row for row in run.tables[name] if row["round"] > stop]
    assert run.scores()
    for which, recorded, reloaded in reloaded_scores(run):
        assert reloaded == pytest.approx(recorded, rel=1e-4, abs=1e-6), which
    return True


@pytest.mark.slow
def test_a_drawn_combination_runs_and_resumes_exactly_or_is_refused_up_front():
    ran, failures = 0, []
    for seed in range(DRAWS):
        try:
            ran += runs_and_resumes(seed)
        except Exception as error:
            error.add_note(f"with the seed {seed}")
            failures.append(error)
    if failures:
        raise ExceptionGroup("some combinations fail", failures)
    assert ran >= DRAWS / 3


@pytest.mark.parametrize("seed", range(max(1, DRAWS // 30)))
def test_a_drawn_combination_resumes_over_grpc_to_the_local_run(
    seed,
    federation,  # noqa: F811
    matches_simulation,  # noqa: F811
):
    draws = (drawn(f"{seed} {attempt}", IN_TURN) for attempt in range(100))
    scenario = next(s for s in draws if s.strategy.topology.has_server and start(s))
    every = scenario.checkpoint.model_copy(update={"every": 1})
    scenario = scenario.model_copy(update={"checkpoint": every})
    sites = federation.join_all(scenario)
    assert isinstance(federation.serve(scenario, Watch({2: crash})).exception(LONG_S), Crash)
    finish(federation.serve(scenario), *sites)
    assert "rejected" not in {row["outcome"] for row in table(federation.out, "messages")}
    matches_simulation(scenario)
