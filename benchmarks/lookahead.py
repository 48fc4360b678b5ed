"""Times the workloads that take the lookahead, with it and without it.

    python -m benchmarks.lookahead [--rounds N] [--threads N] [WORKLOAD ...]

The two runs take turns in this process. Each has the cohort width that the usual rule then gives,
and counts with its fastest round. The time is the CPU time of the process, so other work on the
machine disturbs it little.
"""

import argparse
import time
from contextlib import AbstractContextManager, nullcontext
from unittest.mock import patch

import torch

import fedcl
from benchmarks.workloads import WORKLOADS, Workload
from fedcl.core.machine import claim_process
from fedcl.testing.federation import Federation
from fedcl.training import lookahead


def switched(on: bool) -> AbstractContextManager[object]:
    return nullcontext() if on else patch.object(lookahead, "pays", return_value=False)


def fastest_rounds(work: Workload, rounds: int) -> tuple[float, float]:
    """The CPU seconds of the fastest round with the lookahead, and of the fastest without it."""
    # The last round is never played, because it scores the model.
    scenario = fedcl.load_scenario(work.scenario(rounds + 1))
    runs = {}
    for on in (True, False):
        with switched(on):
            runs[on] = Federation(scenario)
    seconds: dict[bool, list[float]] = {True: [], False: []}
    for number in range(1, rounds + 1):
        for on, run in runs.items():
            with switched(on):
                started = time.process_time()
                run.play(number)
                seconds[on].append(time.process_time() - started)
            run.runtime.replies.clear()  # It would keep every upload of every round.
            run.runtime.merged.clear()
    return min(seconds[True]), min(seconds[False])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["silo", "device"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    claim_process()
    torch.set_num_threads(args.threads)
    print("| workload | a round, CPU s | without the lookahead |")
    print("|---|---|---|")
    for name in args.workloads:
        with_it, without = fastest_rounds(WORKLOADS[name], args.rounds)
        print(f"| `{name}` | {with_it:.3f} | {without / with_it:.2f}x |", flush=True)


if __name__ == "__main__":
    main()
