"""How much longer than `import torch` the short commands take.

    python -m benchmarks.startup [--repeats 5]

Each figure is the least time of a new process, over repeats that take turns. Python may keep its
bytecode, as it does for an installed package. On a busy machine, only the CPU time holds.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

BASELINE = "import torch"
COMMANDS = {
    BASELINE: (["-c", BASELINE], 0),
    "fedcl --help": (["-m", "fedcl", "--help"], 0),
    "fedcl list": (["-m", "fedcl", "list"], 0),
    "a misspelt key": (["-m", "fedcl", "run", "quickstart", "--set", "training.rate=1"], 2),
    "fedcl run quickstart": (["-m", "fedcl", "run", "quickstart", "--out", "{out}"], 0),
}
"""Python's arguments for each command, and the exit status that it must have."""


def seconds(arguments: list[str], status: int) -> tuple[float, float]:
    """The wall time of one Python process, and its user and system time."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *(word.format(out=Path(folder, "run")) for word in arguments)]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        began = time.perf_counter()
        done = subprocess.run(command, capture_output=True, text=True)
        wall = time.perf_counter() - began
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode != status:
        sys.exit(done.stderr)
    return wall, after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=5)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    turns = [
        {name: seconds(*command) for name, command in COMMANDS.items()}
        for _ in range(parser.parse_args().repeats)
    ]
    least = {name: np.min([turn[name] for turn in turns], axis=0) for name in COMMANDS}
    print(f"Each cell has the seconds, and their ratio to those of `{BASELINE}`.\n")
    print("| command | wall time | CPU time |\n|---|---|---|")
    for name, times in least.items():
        pairs = zip(times, least[BASELINE], strict=True)
        cells = [f"{taken:.2f}: {taken / baseline:.2f}x" for taken, baseline in pairs]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
