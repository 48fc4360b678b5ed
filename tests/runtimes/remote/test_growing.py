"""Tensors that change their shapes and names cross a real link as they do in a simulation."""

import pytest

from tests.runtimes.remote.rig import rows, small

LEARNERS = {
    "pnn": "pnn",
    "den": {"kind": "den", "units": 2, "steps": 2},
    "gradmax": {"kind": "gradmax", "every": 1, "units": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_grpc_gives_the_local_run(name, federation, matches_simulation, tmp_path):
    scenario = small(method="fedavg", learner=LEARNERS[name], tasks__setting="task")
    federation.run(scenario)
    matches_simulation(scenario)
    assert len({row["widths"] for row in rows(tmp_path / "local", "growth")}) > 1
