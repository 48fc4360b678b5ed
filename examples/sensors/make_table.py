"""Writes made-up readings of machines at twelve sites: six months to learn, and a seventh.

python make_table.py [FOLDER]
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd

SITES = [
    "Aberdeen",
    "Bergen",
    "Cadiz",
    "Dresden",
    "Evora",
    "Faro",
    "Gdansk",
    "Haarlem",
    "Izmir",
    "Jena",
    "Kaunas",
    "Linz",
]
CONDITIONS = np.array(["ok", "worn", "overheating"])


def readings(site: int, month: int, rows: int = 100) -> pd.DataFrame:
    rng = np.random.default_rng([site, month])
    # Each site has its own mix of faults and its own climate, and the year warms up.
    condition = rng.choice(3, rows, p=np.random.default_rng(site).dirichlet([6, 3, 3]))
    pump = rng.random(rows) < 0.5
    load = rng.uniform(20, 100, rows)
    warmth = 40 + site / 3 + 3 * month + load / 10 + 12 * (condition == 2)
    shaking = 2 + 1.5 * pump + 2 * (condition == 1)
    return pd.DataFrame(
        {
            "site": SITES[site],
            "date": [f"2025-{month:02}-{day:02}" for day in np.sort(rng.integers(1, 29, rows))],
            "machine": np.where(pump, "pump", "fan"),
            "load": load.round(),
            "temperature": rng.normal(warmth, 2.5).round(1),
            "vibration": rng.normal(shaking, 0.5).round(2),
            "condition": CONDITIONS[condition],
        }
    )


def main(folder: Path) -> None:
    # The last site opened in March.
    months = [(s, m) for m in range(1, 7) for s in range(len(SITES)) if s < 11 or m > 2]
    pd.concat(readings(*each) for each in months).to_csv(folder / "readings.csv", index=False)
    july = pd.concat(readings(site, 7) for site in range(len(SITES)))
    july.to_csv(folder / "july.csv", index=False)


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "."))
