from importlib.util import find_spec

import pandas as pd
import pytest

import fedcl
from tests.server.interruptions import stateful

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("ray"), reason="needs Ray")]


def test_ray_measures_as_the_local_runtime_does(tmp_path):
    metered = ["learning_curve_area", "compute_efficiency", "trace_overlap"]
    scenario = stateful(strategy="fedavg", training__dtype="float64", evaluation__metrics=metered)
    ray = fedcl.run(scenario, tmp_path / "ray", device="cpu", runtime={"kind": "ray", "workers": 1})
    local = fedcl.run(scenario, tmp_path / "local", device="cpu")
    assert not ray.summary["unmeasured"]
    pd.testing.assert_frame_equal(ray.table("resources"), local.table("resources"))
