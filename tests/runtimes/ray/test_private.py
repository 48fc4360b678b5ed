"""All of these share one private Ray, on loopback."""

from importlib.util import find_spec
from pathlib import Path

import pandas as pd
import pytest

import fedcl
from fedcl.cli import main
from fedcl.core.errors import InputError
from fedcl.report import reporting
from fedcl.runner.simulation import launch
from fedcl.runtimes.ray import RayOptions, connect
from fedcl.runtimes.ray.pool import ActorPool
from fedcl.scenario import dump_scenario
from fedcl.scenario.shipped import shipped_presets
from fedcl.testing.contract import DIGITS, Contract
from tests.server.interruptions import Watch, assert_same, stateful
from tests.strategies.test_contract import CASES

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")]
TWO = {"kind": "ray", "workers": 2, "cpus": 0.5}


@pytest.fixture(scope="module", autouse=True)
def session():
    with connect(RayOptions()) as session:
        yield session


@pytest.fixture(scope="module")
def idle():
    return []


@pytest.fixture
def warm(idle, monkeypatch):
    """A run gets the last one's actors, emptied, because a new one imports torch for seconds."""
    start_new = ActorPool._start_actor

    def renew(actor, config):
        vars(actor).clear()
        actor.__init__(config)

    def start_actor(pool):
        if not idle:
            return start_new(pool)
        idle[-1].handle.__ray_call__.remote(renew, pool.config)
        return idle.pop()

    monkeypatch.setattr(ActorPool, "_start_actor", start_actor)
    monkeypatch.setattr(ActorPool, "close", lambda pool: idle.extend(set(pool._actors)))
    monkeypatch.setattr(reporting, "try_report", lambda *_: None)


def exact(schedule="sync", **changes):
    return stateful(schedule, training__dtype="float64", **changes)


def mortal(folder, **changes):
    learner = {"kind": "mortal:Mortal", "folder": str(folder)}
    return exact(base=str(Path(__file__).parent), learner=learner, **changes)


def assert_as_local(scenario, out):
    assert_same(out, launch(scenario, out.with_name("local"), device="cpu").path, 1e-8)


def test_a_private_ray_stays_on_loopback(session):
    assert [node["NodeManagerAddress"] for node in session.ray.nodes()] == ["127.0.0.1"]


def preset(name):
    """On the contract's tiny federation, with the options that make its method cheap there."""
    case = CASES.get(name, Contract())
    parts = {"strategy": case.strategy, "learner": case.learner}
    options = {key: value for key, value in parts.items() if isinstance(value, dict)}
    return fedcl.load_scenario(DIGITS, method=name, overrides=options | dict(case.overrides))


@pytest.mark.parametrize("name", shipped_presets())
def test_every_preset_gives_the_local_weights_ledger_and_scores(name, warm, tmp_path):
    result = fedcl.run(scenario := preset(name), tmp_path / "ray", device="cpu", runtime=TWO)
    assert result.summary["environment"]["workers"] == 2
    assert set(result.rounds["outcome"]) == {"merged"}
    assert_as_local(scenario, result.path)


@pytest.mark.parametrize(("schedule", "strategy"), [("async", "fedprox"), ("sync", "fedcurv")])
def test_so_does_a_run_with_state_in_every_place(schedule, strategy, warm, tmp_path):
    scenario = exact(schedule, strategy=strategy)
    assert_as_local(scenario, fedcl.run(scenario, tmp_path / "ray", device="cpu", runtime=TWO).path)


def test_ray_measures_as_the_local_runtime_does(warm, tmp_path):
    metered = ["learning_curve_area", "compute_efficiency", "trace_overlap"]
    scenario = exact(strategy="fedavg", evaluation__metrics=metered)
    ray = fedcl.run(scenario, tmp_path / "ray", device="cpu", runtime=TWO | {"workers": 1})
    local = fedcl.run(scenario, tmp_path / "local", device="cpu")
    assert not ray.summary["unmeasured"]
    pd.testing.assert_frame_equal(ray.table("resources"), local.table("resources"))


def test_fedavg_with_a_worker_that_dies_in_the_middle_of_a_job(warm, tmp_path):
    scenario = mortal(tmp_path, strategy="fedavg", clients__sampling="uniform")
    watch = Watch({2: (tmp_path / "1-die-once").touch})
    result = launch(scenario, tmp_path / "ray", device="cpu", runtime=TWO, watch=watch)
    assert result.summary["environment"]["workers_replaced"] == 1
    assert watch.said("A new one is redoing its work")
    assert_as_local(scenario, result.path)


def test_a_worker_that_fits_nowhere_is_refused_before_the_folder_is_made(tmp_path):
    with pytest.raises(InputError, match="no room for a worker with 4096 CPUs"):
        fedcl.run(exact(), tmp_path / "out", runtime={"kind": "ray", "cpus": 4096})
    assert not list(tmp_path.iterdir())


def test_a_comparison_over_ray_gives_the_local_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.yaml").write_text(dump_scenario(exact()))
    line = "compare mine.yaml --seeds 2 --device cpu --out"
    assert main(f"{line} ray --runtime ray --ray-workers 1".split()) == 0
    assert main(f"{line} local --jobs 1".split()) == 0
    runs = [file.parent.relative_to("local") for file in Path("local").glob("*/summary.json")]
    assert len(runs) == 2
    for run in runs:
        assert_same("ray" / run, "local" / run, 1e-8)
