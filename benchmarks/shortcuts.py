"""Times the lookahead and the deferred weight apart, on the workloads that use plain SGD.

    python -m benchmarks.shortcuts [--rounds N] [--threads N] [WORKLOAD ...]

Four runs of a workload take turns in this process: with both shortcuts, without one, without the
other, and with neither. Each has the cohort width that the usual rule then gives, and counts with
its fastest round. The time is the CPU time of the process, so other work disturbs it little.
"""

import argparse
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import ModuleType
from unittest.mock import patch

import torch

import fedcl
from benchmarks.workloads import WORKLOADS, Workload
from fedcl.core.machine import reuse_freed_memory
from fedcl.testing.federation import Federation
from fedcl.training import deferred, lookahead

SWITCHED_OFF = {
    "both": [],
    "no lookahead": [lookahead],
    "no deferred weight": [deferred],
    "neither": [lookahead, deferred],
}


@contextmanager
def switched_off(shortcuts: Sequence[ModuleType]) -> Iterator[None]:
    with ExitStack() as patches:
        for shortcut in shortcuts:
            patches.enter_context(patch.object(shortcut, "pays", return_value=False))
        yield


def fastest_rounds(work: Workload, rounds: int) -> dict[str, float]:
    """The CPU seconds of each variant's fastest round."""
    # The last round is never played, because it scores the model.
    scenario = fedcl.load_scenario(work.scenario(rounds + 1))
    runs = {}
    for variant, shortcuts in SWITCHED_OFF.items():
        with switched_off(shortcuts):
            runs[variant] = Federation(scenario)
    seconds = defaultdict(list)
    for number in range(1, rounds + 1):
        for variant, run in runs.items():
            with switched_off(SWITCHED_OFF[variant]):
                started = time.process_time()
                run.play(number)
                seconds[variant].append(time.process_time() - started)
            run.runtime.replies.clear()  # It would keep every upload of every round.
            run.runtime.merged.clear()
    return {variant: min(taken) for variant, taken in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", default=["silo", "device", "conv"])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    reuse_freed_memory()
    torch.set_num_threads(args.threads)
    print("| workload | a round with both, CPU s | no lookahead | no deferred weight | neither |")
    print("|---|---|---|---|---|")
    for name in args.workloads:
        seconds = fastest_rounds(WORKLOADS[name], args.rounds)
        both = seconds.pop("both")
        ratios = " | ".join(f"{taken / both:.2f}x" for taken in seconds.values())
        print(f"| `{name}` | {both:.3f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
