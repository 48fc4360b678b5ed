"""How long private training takes for groups, against the same rows one by one.

    python -m benchmarks.groups

MNIST's rows are dealt to made-up patients. Both units take as many steps, on as many rows in the
mean. The figure is the ratio of the rounds' median times.
"""

import logging
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import fedcl
from fedcl.data import SOURCES

ROWS = 24_000
BATCH = 256
REPEATS = 3
SIZES = {"4 rows each": (4, 4), "16 rows each": (16, 16), "1 to 15 rows": (1, 15)}
CASES: dict[str, dict[str, Any]] = {
    "linear": {"model": "linear"},
    "mlp": {"model": {"kind": "mlp", "hidden": [100]}},
    "cnn": {"model": {"kind": "cnn", "channels": [8, 16], "hidden": [32]}},
    "fed3r": {"model": "linear", "strategy": "fed3r", "schedule": {"rounds_per_task": 1}},
}


def seconds(file: Path, case: dict[str, Any], unit: str, batch: int) -> float:
    scenario = {
        "data": {"kind": "files", "path": file, "label": "y", "group": "patient", "client": "site"},
        "training": {"batch_size": batch, "steps": 10},
        "schedule": {"rounds_per_task": 5},
        "evaluation": {"every": "end"},
        "privacy": {"unit": unit, "noise_multiplier": 1},
    }
    result = fedcl.run(scenario | case, tempfile.mkdtemp(dir=file.parent), device="cpu")
    return statistics.median(result.rounds["wall_s"])


def main() -> None:
    logging.disable(logging.WARNING)
    examples = SOURCES.build("mnist").read()
    arrays = {"x": np.asarray(examples.inputs)[:ROWS], "y": examples.labels[:ROWS]}
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "patients.npz")
        for name, (least, most) in SIZES.items():
            sizes = np.random.default_rng(0).integers(least, most + 1, ROWS)
            patients = np.repeat(np.arange(ROWS), sizes)[:ROWS]
            np.savez(file, **arrays, patient=patients, site=patients % 4)
            groups = 2 * BATCH // (least + most)
            for model, case in CASES.items():
                units = ("group", groups), ("example", BATCH)
                pairs = ([seconds(file, case, *unit) for unit in units] for _ in range(REPEATS))
                ratio = statistics.median(of_groups / of_rows for of_groups, of_rows in pairs)
                print(f"{model}, {name}: {ratio:.2f} times as long")


if __name__ == "__main__":
    main()
