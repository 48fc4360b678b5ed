"""A forecast at sites that each hold their own series."""

import numpy as np
import pandas as pd
import pytest

import fedcl
from fedcl.inference.trained import TrainedRun
from fedcl.sites.transport import authority
from tests.sites.rig import assert_same_run, finish

NAMES = ["north", "south"]


def write(folder, name, months):
    days = pd.date_range("2026-01-01", pd.Timestamp(2026, months + 1, 1), inclusive="left")
    level = 50 * (1 + NAMES.index(name)) + 9 * np.sin(np.arange(len(days)))
    folder.mkdir(exist_ok=True)
    pd.DataFrame({"day": days, "level": level}).to_csv(folder / f"{name}.csv", index=False)
    return folder


def scenario(path):
    data = {"kind": "files", "path": str(path), "client": "file", "task": "day", "period": "month"}
    return fedcl.load_scenario(
        {
            "data": data | {"target": "level", "window": 2, "horizon": 1},
            "clients": {"count": 2},
            "model": "linear",
            "learner": "ewc",
            "training": {"lr": 0.01, "dtype": "float64"},
            "schedule": {"rounds_per_task": 2},
        }
    )


def test_sites_give_the_simulations_forecast_also_after_an_extension(federation, tmp_path):
    authority.update(federation.certs, NAMES)
    pooled, server = scenario(tmp_path / "all"), scenario(tmp_path / "absent.csv")
    for months in (2, 3):
        files = [write(tmp_path / "all", name, months) / f"{name}.csv" for name in NAMES]
        sites = [federation.join(federation.site(scenario(file), file.stem)) for file in files]
        deployed = finish(federation.serve(server, extend=months == 3), *sites)
        if months == 2:
            simulated = fedcl.run(pooled, tmp_path / "local", device="cpu")
        else:
            simulated = fedcl.resume(tmp_path / "local", extend=pooled, device="cpu")
        assert_same_run(simulated.path, deployed.path, [tmp_path / f"site-{n}" for n in NAMES])
        for name in ("final", "baseline", "mae", "r2"):
            assert deployed.metrics[name] == pytest.approx(simulated.metrics[name])
    own = TrainedRun(tmp_path / "site-north").model(None, None)
    assert own.predict(files[0])[1:] == pytest.approx(simulated.model().predict(files[0])[1:])
