"""How much longer than `import torch` the short commands take.

    python -m benchmarks.startup [--repeats 5]

Each figure is the least CPU time of a new process, over repeats that take turns. Python may keep
its bytecode, as it does for an installed package.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

BASELINE = "import torch"
COMMANDS = {
    BASELINE: (["-c", BASELINE], 0),
    "fedcl --help": (["-m", "fedcl", "--help"], 0),
    "fedcl list": (["-m", "fedcl", "list"], 0),
    "a misspelt key": (["-m", "fedcl", "run", "quickstart", "--set", "training.rate=1"], 2),
    "fedcl run quickstart": (["-m", "fedcl", "run", "quickstart", "--out", "{out}"], 0),
}
"""Python's arguments for each command, and the exit status that it must have."""


def cpu_seconds(arguments: list[str], status: int) -> float:
    """The user and system time of one Python process."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, *(word.format(out=Path(folder, "run")) for word in arguments)]
        before = resource.getrusage(resource.RUSAGE_CHILDREN)
        done = subprocess.run(command, capture_output=True, text=True)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode != status:
        sys.exit(done.stderr)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--repeats", type=int, default=5)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    turns = [
        {name: cpu_seconds(*command) for name, command in COMMANDS.items()}
        for _ in range(parser.parse_args().repeats)
    ]
    least = {name: min(turn[name] for turn in turns) for name in COMMANDS}
    print(f"| command | CPU seconds | against `{BASELINE}` |\n|---|---|---|")
    for name, seconds in least.items():
        print(f"| {name} | {seconds:.2f} | {seconds / least[BASELINE]:.2f}x |")


if __name__ == "__main__":
    main()
