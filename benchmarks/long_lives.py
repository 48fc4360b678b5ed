"""What a run of 500 tasks costs, against one of 50.

    python -m benchmarks.long_lives [--tasks 50 500] [--setting domain|task] [--methods fedavg ...]

Three clients learn permutations of the digits, with one round of two steps for each task, so that
little hides what grows with the tasks. The tasks are scored only at the end, because scoring them
all after each one takes the square of their number. In the `task` setting the model itself grows
with the tasks, by ten outputs for each.

A time is the CPU time of a whole run, from its data to its report, without Python's start. The
short run counts with the least of three.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import fedcl
from fedcl.core.machine import claim_process


class Cost(NamedTuple):
    """What one run takes."""

    cpu_s: float
    checkpoint_mb: float


def measure(method: str, tasks: int, setting: str) -> Cost:
    """The time of a whole run, and the size of its last checkpoint."""
    scenario = {
        "data": "digits",
        "tasks": {"kind": "permuted", "count": tasks, "setting": setting},
        "clients": {"count": 3},
        "model": {"kind": "mlp", "hidden": [32]},
        "training": {"batch_size": 32, "steps": 2},
        "schedule": {"rounds_per_task": 1},
        "evaluation": {"every": "end"},
    }
    with tempfile.TemporaryDirectory() as out:
        began = time.process_time()
        fedcl.run(scenario, out, method=method, device="cpu")
        seconds = time.process_time() - began
        last = max(Path(out, "checkpoint").iterdir())
        return Cost(seconds, sum(file.stat().st_size for file in last.iterdir()) / 1e6)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tasks", type=int, nargs=2, default=[50, 500])
    parser.add_argument("--setting", choices=["domain", "task"], default="domain")
    parser.add_argument("--methods", nargs="+", default=["fedavg", "replay", "fedweit"])
    args = parser.parse_args()
    few, many = args.tasks
    claim_process()  # as the command does
    print(f"Each cell has the cost at {few} tasks, the cost at {many}, and their ratio.\n")
    print("| method | CPU time, s | checkpoint, MB |\n|---|---|---|")
    for method in args.methods:
        short = min(measure(method, few, args.setting) for _ in range(3))
        long = measure(method, many, args.setting)
        cells = [f"{a:.2f}, {b:.2f}: {b / a:.1f}" for a, b in zip(short, long, strict=True)]
        print(f"| `{method}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
