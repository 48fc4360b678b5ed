"""The time and memory from a table on the disk to streams that are ready to train on.

    python -m benchmarks.table [--rows 1000000]

The table has 20 columns: a site, a date, a text label, a category and 16 numbers. Each size is
read in a process of its own, after its imports.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv, parquet

FORMS = {"CSV": "plain.csv", "CSV, decimal commas": "commas.csv", "Parquet": "table.parquet"}
FORMS |= {"CSV, by the minute": "minutes.csv", "the same, in windows of 24": "minutes-windows.csv"}


def write(folder: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    days = pd.date_range("2025-01-01", "2025-06-30").strftime("%Y-%m-%d").tolist()
    names = {
        "site": [f"site {n}" for n in range(12)],
        "date": days,
        "state": ["ok", "worn", "hot"],
        "machine": ["pump", "fan"],
    }
    text = {k: pa.array(v).take(rng.integers(len(v), size=rows)) for k, v in names.items()}
    numbers = {f"x{n}": pa.array(rng.normal(50, 20, rows).round(4)) for n in range(16)}
    parquet.write_table(pa.table(text | numbers), folder / FORMS["Parquet"])
    csv.write_csv(pa.table(text | numbers), folder / FORMS["CSV"])
    minutes = pa.array(np.datetime64("2025-01-01T00:00:00") + 60 * (np.arange(rows) // 12))
    series = {"site": pa.array(names["site"]).take(np.arange(rows) % 12), "date": minutes}
    for name in list(FORMS.values())[3:]:
        csv.write_csv(pa.table(text | series | numbers), folder / name)
    commas = {k: pc.replace_substring(v.cast(pa.string()), ".", ",") for k, v in numbers.items()}
    options = csv.WriteOptions(delimiter=";", quoting_style="none")
    csv.write_csv(pa.table(text | commas), folder / FORMS["CSV, decimal commas"], options)


def peak_mb() -> float | None:
    """Linux only. Unlike `ru_maxrss`, it does not begin at the parent's peak."""
    status = Path("/proc/self/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1e3 if status.exists() else None


def measure(path: str) -> dict[str, float | None]:
    import fedcl.data.own.loading  # noqa: F401
    from fedcl.data import build_streams
    from fedcl.scenario import load_scenario

    columns = {"label": "state", "client": "site", "task": "date", "period": "month"}
    columns |= {"window": 24} if path.endswith("windows.csv") else {}
    scenario = load_scenario({"data": {"kind": "files", "path": path, **columns}})
    before = peak_mb()
    cpu = time.process_time()
    wall = time.perf_counter()
    build_streams(scenario.data, scenario.tasks, scenario.clients.partition, 12, 0)
    cpu = time.process_time() - cpu
    wall = time.perf_counter() - wall
    after = peak_mb()
    return {"cpu_s": cpu, "wall_s": wall, "mb": after - before if after and before else None}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.measure:
        print(json.dumps(measure(given.measure)))
        return
    print("| file | rows | CPU s | wall s | added memory, MB |\n|---|---|---|---|---|")
    for rows in (given.rows // 10, given.rows):
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), rows)
            for form, name in FORMS.items():
                line = [sys.executable, "-m", "benchmarks.table", "--measure", Path(folder, name)]
                got = json.loads(subprocess.run(line, check=True, stdout=subprocess.PIPE).stdout)
                memory = "n/a" if got["mb"] is None else f"{got['mb']:.0f}"
                times = f"{got['cpu_s']:.2f} | {got['wall_s']:.2f}"
                print(f"| {form} | {rows:,} | {times} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
