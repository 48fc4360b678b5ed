"""What `compression.bits` adds to the CPU time of a round.

    python -m benchmarks.coding [--bits 0.3] [--method fedavg fedprox fedcurv fedweit]

Both runs of `communication` play in one process on one thread, and take their rounds in turn, so
that both meet the same state of the machine. No scores are taken.
"""

import argparse
import time

import torch

import fedcl
from fedcl.core.machine import claim_process
from fedcl.testing.federation import Federation

ROUNDS = 12


def seconds_per_round(method: str, settings: list[float]) -> list[float]:
    runs = []
    for bits in settings:
        keys = {"compression.bits": bits, "evaluation.every": "end"}
        scenario = fedcl.load_scenario("communication", method=method, overrides=keys)
        runs.append(Federation(scenario).play(2))
    seconds = [0.0] * len(runs)
    for _ in range(ROUNDS):
        for place, run in enumerate(runs):
            started = time.process_time()
            run.coordinator.step()
            seconds[place] += (time.process_time() - started) / ROUNDS
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bits", type=float, default=0.3)
    parser.add_argument("--method", nargs="+", default=["fedavg", "fedprox", "fedcurv", "fedweit"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    claim_process()
    print("| method | float32, s | coded, s | coding adds |\n|---|---|---|---|")
    for method in args.method:
        exact, coded = seconds_per_round(method, [32, args.bits])
        print(f"| `{method}` | {exact:.3f} | {coded:.3f} | {coded / exact - 1:.0%} |", flush=True)


if __name__ == "__main__":
    main()
