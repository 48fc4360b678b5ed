import numpy as np
import pandas as pd
import pytest

from fedcl.data import build_streams
from fedcl.scenario import load_scenario

COLUMNS = {"label": "state", "client": "site", "task": "date", "period": "month"}


@pytest.fixture
def frame():
    """Three sites over three months. `serial`, rounded down, numbers the rows."""
    rng, rows = np.random.default_rng(0), 180
    return pd.DataFrame(
        {
            "site": rng.choice(["Zürich", "Oslo", "New York"], rows),
            "date": [f"2024-0{1 + at // 60}-{1 + at % 28:02}" for at in range(rows)],
            "serial": np.arange(rows) + 0.5,
            "pressure": rng.normal(1000, 90, rows).round(2),
            "machine": rng.choice(["pump", "fan"], rows),
            "state": rng.choice(["ok", "worn", "failing"], rows),
        }
    )


@pytest.fixture
def scenario_of(tmp_path):
    def scenario_of(data, name="t.csv", sections=None, columns=COLUMNS, **options):
        path = tmp_path / name
        if isinstance(data, pd.DataFrame):
            data = data.to_csv(index=False)
        if data is not None:
            path.write_bytes(data.encode() if isinstance(data, str) else data)
        keys = {"kind": "files", "path": str(path), **columns, **options}
        return load_scenario({"data": keys, **(sections or {})})

    return scenario_of


@pytest.fixture
def read(scenario_of):
    """Streams from a frame, a text or bytes, or with None from the file that is there."""

    def read(*given, agreed=None, site=None, **options):
        s = scenario_of(*given, **options)
        parts = s.data, s.tasks, s.clients.partition, s.clients.count
        return build_streams(*parts, s.seed, agreed=agreed, site=site)

    return read


@pytest.fixture
def everything(delivered):
    """All that each client is handed, by client, task and split."""

    def everything(streams):
        found = {}
        for client, name in enumerate(streams.roster.names):
            for position, task in enumerate(streams.roster.orders[client]):
                for split in ("train", "validation", "test"):
                    x, y = delivered(streams, client, position, split)
                    found[name, streams.catalog.tasks[task].name, split] = x.tolist(), y.tolist()
        return found

    return everything
