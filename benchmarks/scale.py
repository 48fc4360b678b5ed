"""How fedcl's speed and memory hold up with uneven clients, asynchrony and size.

    python -m benchmarks.scale [uneven] [population] [peak] [--device cuda]

Each run has a process of its own, and every figure stands beside its baseline from the same call.
"""

import argparse
import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.contenders.ours import simulate
from benchmarks.workloads import WORKLOADS, Problem
from fedcl.data import Examples, Source
from fedcl.runtimes.local import LocalRuntime

PLAIN = {name: WORKLOADS[name] for name in ("silo", "device", "conv")}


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


def measure(workload: str, rounds: int, overrides: dict[str, Any], device: str) -> dict[str, float]:
    watch = Stopwatch(device)
    trained = [0]
    totals = []
    train = LocalRuntime.train

    def counted(runtime: LocalRuntime, jobs: Any) -> Any:
        replies = train(runtime, jobs)
        trained[0] += sum(reply.trained for reply in replies)
        return replies

    def tick() -> None:
        watch.tick()
        totals.append(trained[0])

    LocalRuntime.train = counted
    with tempfile.TemporaryDirectory() as out:
        simulate(WORKLOADS[workload].scenario(rounds), overrides, device, tick, out)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    warm = max(1, rounds // 4)
    return {
        "round_s": statistics.median(watch.rounds()),
        "examples_per_s": (totals[-2] - totals[warm]) / (watch.stamps[-2] - watch.stamps[warm]),
        "cpu_s": time.process_time(),
        "peak_mb": peak / (1e6 if sys.platform == "darwin" else 1e6 / 1024),
    }


def run(workload: str, rounds: int, device: str, **overrides: Any) -> dict[str, float]:
    dotted = {key.replace("__", "."): value for key, value in overrides.items()}
    return in_own_process("benchmarks.scale", workload, rounds, dotted, device)


def uneven(device: str) -> None:
    """Examples per second, as a share of those with equal clients under `sync`. The three take
    turns, and each counts with the best of its three runs."""
    speeds = {"examples_per_s": {"kind": "lognormal", "median": 1000, "sigma": 0.5}}
    for name, work in PLAIN.items():
        rounds = 20 if name == "device" else 5
        schedule = {"kind": "async", "buffer": work.per_round // 10, "rounds_per_task": rounds * 10}
        cases = (
            (rounds, {}),
            (rounds, {"clients__partition": {"kind": "quantity", "alpha": 0.3}}),
            (
                rounds * 10,
                {"strategy": "fedbuff", "schedule": schedule, "clients__compute": speeds},
            ),
        )
        turns = [
            [run(name, length, device, **keys)["examples_per_s"] for length, keys in cases]
            for _ in range(3)
        ]
        base, skewed, rolling = map(max, zip(*turns, strict=True))
        shares = f"Dirichlet(0.3) {skewed / base:.0%}, async {rolling / base:.0%}"
        print(f"{name}: {base:,.0f} examples/s; {shares}", flush=True)


class Points(Source):
    """Four clouds of points in eight dimensions. Every third row is a test row."""

    rows: int

    def read(self) -> Examples:
        draw = np.random.default_rng(0)
        labels = draw.integers(0, 4, self.rows)
        inputs = draw.standard_normal((self.rows, 8), "f")
        inputs[np.arange(self.rows), labels] += 2
        return Examples(inputs, labels, tuple("abcd"), np.arange(self.rows) % 3 == 0, {})


def population(device: str) -> None:
    """Whole runs of five rounds, with their reports. Each client has three rows, and 100 train in
    a round."""

    def of(clients: int) -> dict[str, float]:
        data = {"kind": "benchmarks.scale:Points", "rows": 3 * clients}
        keys = {"data": data, "clients__count": clients, "evaluation__every": "task"}
        return run("device", 5, device, model="linear", checkpoint__every="auto", **keys)

    few = of(10_000)
    many = of(1_000_000)
    for name, used in (("10,000", few), ("1,000,000", many)):
        cost = f"{used['cpu_s']:.1f} s of CPU, {used['peak_mb']:,.0f} MB"
        print(f"{name} clients: {cost}, {used['round_s']:.3f} s per round")
    print(f"ratio of CPU: {many['cpu_s'] / few['cpu_s']:.1f}")


def peak(device: str) -> None:
    """The operations of a plain loop, done per second, as a share of a large product's."""
    square = torch.randn(2048, 2048, device=device)
    rates = []
    for _ in range(10):
        started = time.perf_counter()
        (square @ square)[0, 0].item()
        rates.append(2 * 2048**3 / (time.perf_counter() - started))
    print(f"matrix products: {max(rates) / 1e9:.0f} GFLOP/s")
    for name, work in PLAIN.items():
        problem = Problem(work, "cpu")
        with FlopCounterMode(display=False) as counter:
            problem.train(0)
        rate = counter.get_total_flops() * work.per_round / run(name, 9, device)["round_s"]
        print(f"{name}: {rate / 1e9:.0f} GFLOP/s, {rate / max(rates):.0%}")


def main() -> None:
    parts = {part.__name__: part for part in (uneven, population, peak)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", choices=[[], *parts], metavar="|".join(parts))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--one", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        print(json.dumps(measure(*json.loads(args.one))))
        return
    for name in args.parts or parts:
        parts[name](args.device)


if __name__ == "__main__":
    main()
