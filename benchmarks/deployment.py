"""What a gRPC round costs over its training, and the bytes on the wire beside the ledger's.

    python -m benchmarks.deployment [--models small large] [--sites 2] [--rounds 22]

The server is this process and each site has its own, on loopback with mutual TLS. A round's cost is
its time at the server less its slowest site's training: sending, both ends' encoding, each site's
write of its state, merging and the run folder's tables. A figure is the median round without the
first, which holds start-up work, and the last, which holds the evaluation. Give each site a core.
"""

import argparse
import json
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

import fedcl
from benchmarks.contenders.ours import Ticker
from benchmarks.speed import Stopwatch
from fedcl.core.machine import claim_process
from fedcl.runtimes.grpc import join, serve
from fedcl.scenario import Scenario
from fedcl.sites.client.site import open_site
from fedcl.sites.server.rendezvous import Timeouts
from fedcl.sites.transport import authority
from fedcl.sites.transport.credentials import Credentials

HIDDEN = {"small": [100], "medium": [1000, 1000], "large": [3000, 3000]}
WAIT_S = 120


def scenario(model: str, sites: int, rounds: int) -> Scenario:
    return fedcl.load_scenario(
        {
            "data": "digits",
            "clients": {"count": sites},
            "model": {"kind": "mlp", "hidden": HIDDEN[model]},
            "training": {"lr": 0.05, "batch_size": 128},
            "schedule": {"rounds_per_task": rounds},
            "evaluation": {"every": "end"},
        }
    )


def run_site(work: list[Any], name: str, folder: str, address: str) -> list[float]:
    """Be one site. Returns the seconds of each round's training."""
    site = open_site(scenario(*work), name, Path(folder, name), torch.device("cpu"), str)
    train = site.executor.worker.train
    seconds = []

    def timed(assignments: Any) -> Any:
        began = time.perf_counter()
        done = train(assignments)
        seconds.append(time.perf_counter() - began)
        return done

    site.executor.worker.train = timed
    join(site, Credentials.of_client(Path(folder, "certs"), name), address, str, WAIT_S)
    return seconds


def measure(model: str, sites: int, rounds: int, folder: Path) -> str:
    work = [model, sites, rounds]
    names = list(map(str, range(sites)))
    watch = Stopwatch("cpu")
    authority.update(folder / "certs", names)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    with ExitStack() as stack:
        started = []
        for name in names:
            arguments = json.dumps([work, name, str(folder), address])
            command = [sys.executable, "-m", "benchmarks.deployment", "--site", arguments]
            started.append(stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)))
            stack.callback(started[-1].kill)
        summary = serve(
            scenario(*work),
            folder / "out",
            Credentials.of_server(folder / "certs"),
            address,
            Ticker(watch.tick),
            device="cpu",
            timeouts=Timeouts(WAIT_S, WAIT_S),
        ).summary
        trained = [json.loads(site.communicate()[0].splitlines()[-1]) for site in started]

    slowest = [max(times) for times in zip(*trained, strict=True)][1:-1]
    over = [whole - part for whole, part in zip(watch.rounds(), slowest, strict=True)]
    times = [f"{statistics.median(seconds):.3f}" for seconds in (watch.rounds(), slowest, over)]
    sizes = summary["communication"]
    ledger = (sizes["up_bytes"] + sizes["down_bytes"]) / rounds
    wire = (sizes["wire"]["training_up_bytes"] + sizes["wire"]["training_down_bytes"]) / rounds
    cells = [model, f"{summary['parameters']:,}", *times, f"{ledger:,.0f}", f"{wire:,.0f}"]
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=HIDDEN, default=list(HIDDEN))
    parser.add_argument("--sites", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=22)
    parser.add_argument("--site", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rounds < 3:
        parser.error("--rounds must be 3 or more: the first and the last are left out")
    torch.set_num_threads(1)
    claim_process()  # as the command does
    if args.site:
        print(json.dumps(run_site(*json.loads(args.site))))
        return
    print("| model | parameters | round, s | training, s | the rest, s | ledger, B | wire, B |")
    print("|---|---|---|---|---|---|---|")
    for model in args.models:
        with tempfile.TemporaryDirectory() as folder:
            print(measure(model, args.sites, args.rounds, Path(folder)), flush=True)


if __name__ == "__main__":
    main()
