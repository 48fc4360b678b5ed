"""Real actors under a stand-in for Ray, which can lose nodes and answers the last call first."""

import importlib
import json
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedcl.core.errors import InputError, RunError
from fedcl.runner.simulation import launch, relaunch
from fedcl.runtimes.ray import RaySession
from fedcl.scenario import portable
from tests.server.interruptions import Watch, assert_same, stateful


class DeathError(Exception):
    pass


class StandIn:
    exceptions = SimpleNamespace(RayError=DeathError)

    def __init__(self):
        self.alive, self.started, self.deadly, self.changed_config = [True] * 4, 0, False, {}

    def nodes(self):
        return [{"Alive": alive, "Resources": {"CPU": 1}} for alive in self.alive]

    def remote(self, **needs):
        return lambda cls: SimpleNamespace(remote=lambda config: self.start_actor(cls, config))

    def start_actor(self, cls, config):
        actor, node = cls(json.dumps(json.loads(config) | self.changed_config)), self.started % 4
        self.started += 1

        def answer(*request):
            if self.deadly or not self.alive[node]:
                raise DeathError
            return actor.answer(*request)

        return SimpleNamespace(answer=SimpleNamespace(remote=lambda *r: lambda: answer(*r)))

    def wait(self, calls, timeout):
        return calls[-1:], calls[:-1]

    def get(self, call):
        return call()

    def kill(self, handle):
        pass

    def lose(self, *nodes):
        self.alive = [alive and node not in nodes for node, alive in enumerate(self.alive)]


@pytest.fixture
def ray(monkeypatch):
    ray, module = StandIn(), importlib.import_module("fedcl.runner.simulation")
    monkeypatch.setattr(
        module, "connect", lambda asked: nullcontext(RaySession(ray, asked, False, {}))
    )
    return ray


def exact(**changes):
    return stateful(training__dtype="float64", **changes)


@pytest.fixture(scope="module")
def local(tmp_path_factory):
    return launch(exact(), tmp_path_factory.mktemp("local"), device="cpu").path


def run(out, watch=None, scenario=None, **options):
    runtime = {"kind": "ray"} | options
    return launch(scenario or exact(), out, device="cpu", runtime=runtime, watch=watch)


@pytest.mark.parametrize("workers", [1, 4])
def test_neither_the_workers_nor_the_order_of_replies_matter(workers, ray, local, tmp_path):
    run(tmp_path, workers=workers)
    assert ray.started == workers
    assert_same(tmp_path, local, 1e-8)


def test_the_shares_of_lost_nodes_go_to_other_workers(ray, local, tmp_path):
    watch = Watch({1: lambda: ray.lose(0, 1), 3: lambda: ray.lose(2)})
    run(tmp_path, watch)
    assert watch.said("Another takes over")
    assert_same(tmp_path, local, 1e-8)


@pytest.mark.parametrize(
    ("blow", "message"),
    [
        (lambda ray: ray.lose(0, 1, 2, 3), "no node of the Ray cluster has room"),
        (lambda ray: setattr(ray, "deadly", True), "4 Ray workers in a row died"),
    ],
)
def test_a_run_that_loses_all_workers_resumes_without_ray(blow, message, ray, local, tmp_path):
    with pytest.raises(RunError, match=message):
        run(tmp_path, Watch({2: lambda: blow(ray)}), workers=1)
    relaunch(tmp_path, device="cpu", watch=(watch := Watch()))
    assert watch.began_at == 2
    assert watch.said("runtime changed from ray to local")
    assert_same(tmp_path, local, 1e-8)


def test_a_worker_that_has_all_it_needs_makes_no_folder(ray, tmp_path, monkeypatch):
    """Ray kills its workers, so the folder would stay."""
    monkeypatch.setattr(tempfile, "TemporaryDirectory", lambda **_: pytest.fail("it made one"))
    run(tmp_path, scenario=exact(schedule__rounds_per_task=1), workers=1)


def test_a_slip_in_own_code_shows_where_it_is(ray, tmp_path):
    learner = {"kind": "mortal:Mortal", "folder": str(tmp_path)}
    own = exact(base=str(Path(__file__).parent), learner=learner, clients__sampling="uniform")
    with pytest.raises(RunError, match=r"(?s)on a Ray worker.*mortal\.py.*a slip in own code"):
        run(tmp_path / "out", Watch({1: (tmp_path / "1-raise").touch}), own)


@pytest.mark.parametrize(
    ("changed_config", "message"),
    [({"release": "0.0"}, "not 0.0"), ({"files": {"rows.csv": "0"}}, "not the driver's.*rows.csv")],
)
def test_a_worker_that_differs_is_refused_before_the_run(changed_config, message, ray, tmp_path):
    ray.changed_config = changed_config
    with pytest.raises(InputError, match=message):
        run(tmp_path)
    assert not list(tmp_path.iterdir())


LATE = """
from fedcl import Learner

class Late(Learner):
    def loss(self, step):
        from imported_late import FACTOR
        return FACTOR * step.loss
"""


def test_a_node_without_the_folder_finds_what_a_function_imports(ray, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "late.py").write_text(LATE)
    (tmp_path / "imported_late.py").write_text("FACTOR = 0")
    scenario = exact(base=str(tmp_path), learner="late:Late")
    ray.changed_config = {"scenario": portable(scenario) | {"base": str(tmp_path / "missing")}}
    assert run(tmp_path / "out", scenario=scenario, workers=1).summary["status"] == "finished"
    assert not sys.modules.pop("imported_late").__file__.startswith(str(tmp_path))
