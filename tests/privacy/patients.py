"""Tables in which each patient has several rows, and private scenarios on them."""

import numpy as np
import pandas as pd

import fedcl

SITES = ("east", "north", "south")
PUBLIC = {"rows": 60, "groups": 20, "labels": ["calm", "fast"]}
PUBLIC["ranges"] = {"pulse": [40, 160], "age": [0, 100]}
SHARED = {
    "privacy.noise": "distributed",
    "secure_aggregation": True,
    "training.batch_size": "full",
}


def visits(sites=SITES, years=(2025, 2026), patients=20):
    """Patient number n has 1 + n % 5 rows in each year."""
    draw = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"site": site, "year": year, "patient": f"{site}-{patient}"}
        for year in years
        for site in sites
        for patient in range(patients)
        for _ in range(1 + patient % 5)
    )
    rows["pulse"] = draw.uniform(40, 160, len(rows)).round(1)
    rows["age"] = draw.integers(0, 100, len(rows))
    return rows.assign(label=np.where(rows.pulse > 100, "fast", "calm"))


def study(file, rows, *layers):
    """Saves the rows, if any are given. Each layer has dotted keys."""
    if rows is not None:
        rows.to_csv(file, index=False)
    data = {"kind": "files", "path": str(file), "client": "site", "task": "year"}
    values = {
        "data": data | {"group": "patient", "public": PUBLIC | {"tasks": [2025, 2026]}},
        "clients": {"count": 3},
        "model": "linear",
        "training": {"batch_size": 10, "lr": 0.5, "dtype": "float64"},
        "schedule": {"rounds_per_task": 2},
        "privacy": {"epsilon": 3},
    }
    return fedcl.load_scenario(values, overrides={k: v for keys in layers for k, v in keys.items()})
