import numpy as np
import pandas as pd
import pytest

import fedcl
from fedcl.report import reporting


def visits(seed=0, rows=240):
    draw = np.random.default_rng(seed)
    pulse = draw.normal(100, 20, rows).round(1)
    ward = draw.choice(["east", "west"], rows)
    return pd.DataFrame(
        {
            "site": draw.choice(["a", "b"], rows),
            "month": draw.choice(["m1", "m2"], rows),
            "pulse": pulse,
            "cost": draw.lognormal(6, 1.5, rows).round(2),
            "ward": ward,
            "state": np.where(pulse + 10 * (ward == "east") + draw.normal(0, 9, rows) > 105, *"yn"),
        }
    )


def train(folder, table, data, **sections):
    table.to_csv(folder / "train.csv", index=False)
    source = {"kind": "files", "path": str(folder / "train.csv")} | data
    settings = {"model": {"kind": "mlp", "hidden": [8]}, "schedule": {"rounds_per_task": 3}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reporting, "try_report", lambda *_: None)
        scenario = fedcl.load_scenario({"data": source} | settings | sections)
        return fedcl.run(scenario, folder / "run", device="cpu")


BY_MONTH = {"label": "state", "client": "site", "task": "month"}


@pytest.fixture(scope="session")
def triage(tmp_path_factory):
    return train(tmp_path_factory.mktemp("triage"), visits(), BY_MONTH, training={"lr": 0.5})
