"""Seconds per round of fedcl and its peers, as ratios within one run.

    python -m benchmarks.speed [--workloads silo ...] [--peers flower loop pfl] [--device cuda]

Each run has a process of its own. fedcl runs again before each peer, since a shared machine's speed
drifts. A figure is the median round without the first, which holds start-up work, and the last,
which holds fedcl's evaluation.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from importlib import import_module
from itertools import pairwise, product

import torch

from benchmarks.workloads import WORKLOADS


class Stopwatch:
    def __init__(self, device: str) -> None:
        self.device = device
        self.stamps: list[float] = []

    def tick(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()
        self.stamps.append(time.perf_counter())

    def rounds(self) -> list[float]:
        return [end - start for start, end in pairwise(self.stamps)][1:-1]


def in_own_process(module: str, *arguments: object) -> dict[str, float]:
    command = [sys.executable, "-m", module, "--one", json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{done.stderr[-3000:]}")
    return json.loads(done.stdout.splitlines()[-1])


def measure(contender: str, workload: str, rounds: int, device: str) -> dict[str, float]:
    watch = Stopwatch(device)
    run = import_module(f"benchmarks.contenders.{contender}").run
    accuracy = run(WORKLOADS[workload], rounds, device, watch.tick)
    return {"round_s": statistics.median(watch.rounds()), "accuracy": accuracy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--peers", nargs="*", choices=["flower", "loop", "pfl"], default=["flower", "loop"]
    )
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(measure(*json.loads(args.one))))
        return
    print("| workload | peer | its round, s | fedcl's, s | ratio | its accuracy | fedcl's |")
    print("|---|---|---|---|---|---|---|")
    for workload, peer in product(args.workloads, args.peers):
        ours, theirs = (
            in_own_process("benchmarks.speed", contender, workload, args.rounds, args.device)
            for contender in ("ours", peer)
        )
        times = f"{theirs['round_s']:.3f} | {ours['round_s']:.3f}"
        ratio = f"{theirs['round_s'] / ours['round_s']:.1f}x"
        scores = f"{theirs['accuracy']:.3f} | {ours['accuracy']:.3f}"
        print(f"| `{workload}` | {peer} | {times} | {ratio} | {scores} |", flush=True)


if __name__ == "__main__":
    main()
