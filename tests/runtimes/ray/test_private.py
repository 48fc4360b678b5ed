"""All of these share one private Ray, on loopback."""

from importlib.util import find_spec
from pathlib import Path

import pytest

import fedcl
from fedcl.cli import main
from fedcl.core.errors import InputError
from fedcl.runtimes import launch
from fedcl.runtimes.ray import RayOptions, connect
from fedcl.scenario import dump_scenario
from tests.server.interruptions import Watch, assert_same, shipped, stateful

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")]
TWO = {"kind": "ray", "workers": 2, "cpus": 0.5}


@pytest.fixture(scope="module", autouse=True)
def session():
    with connect(RayOptions()) as session:
        yield session


def exact(schedule="sync", **changes):
    return stateful(schedule, training__dtype="float64", **changes)


def mortal(folder, **changes):
    learner = {"kind": "mortal:Mortal", "folder": str(folder)}
    return exact(base=str(Path(__file__).parent), learner=learner, **changes)


def assert_as_local(scenario, out):
    assert_same(out, launch(scenario, out.with_name("local"), device="cpu").path, 1e-8)


def test_a_private_ray_stays_on_loopback(session):
    assert [node["NodeManagerAddress"] for node in session.ray.nodes()] == ["127.0.0.1"]


SCENARIOS = {
    "fedprox": lambda: exact("async", strategy="fedprox"),
    "fedcurv": exact,
    "fedweit": lambda: shipped("fedweit-digits", tasks__per_client=2, model__hidden=[16]),
    "confedmade": lambda: shipped("confedmade-digits", model__hidden=16),
}


@pytest.mark.parametrize("name", SCENARIOS)
def test_ray_gives_the_local_weights_ledger_and_scores(name, tmp_path):
    result = fedcl.run(SCENARIOS[name](), tmp_path / "ray", device="cpu", runtime=TWO)
    assert result.summary["environment"]["workers"] == 2
    assert_as_local(SCENARIOS[name](), result.path)


def test_fedavg_with_a_worker_that_dies_in_the_middle_of_a_job(tmp_path):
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
