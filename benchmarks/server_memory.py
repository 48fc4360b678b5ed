"""The peak memory of `fedcl serve` with two sites and with twelve, under FedAvg.

    python -m benchmarks.server_memory [--hidden 1500 1500] [--sites 2 12]

The server is a new process, and the figure is its peak resident memory. It needs Linux or macOS.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import fedcl
from fedcl.sites.transport import authority
from tests.sites.processes import Processes
from tests.sites.rig import free_port


def measure(hidden: list[int], sites: int, processes: Processes) -> tuple[int, float]:
    """The model's parameters, and the server's peak in MB."""
    folder = processes.folder
    scenario = {
        "data": "digits",
        "clients": {"count": sites},
        "model": {"kind": "mlp", "hidden": hidden},
        "training": {"lr": 0.05, "batch_size": 32, "steps": 1},
        "schedule": {"rounds_per_task": 3},
    }
    (folder / "study.yaml").write_text(json.dumps(scenario))
    authority.update(folder / "certs", list(map(str, range(sites))))
    both = ["study.yaml", "--certs=certs", f"--address=127.0.0.1:{free_port()}", "--device=cpu"]
    for n in range(sites):
        processes.start(
            "fedcl", "join", *both, f"--client={n}", "--wait=2 min", f"--state=site-{n}"
        )
    serve = [sys.executable, "-m", "fedcl", "serve", *both, "--out=out"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(serve, cwd=folder, env=processes.env, **quiet) as server:
        usage = os.wait4(server.pid, 0)[2]
    result = fedcl.load_run(folder / "out")
    assert result.rounds["clients"].tolist() == [sites] * 3
    assert [site.wait() for site in processes.started] == [0] * sites
    processes.started.clear()  # Their logs are shown only after a failure.
    unit = 1 if sys.platform == "darwin" else 1024
    return result.summary["parameters"], usage.ru_maxrss * unit / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hidden", nargs="+", type=int, default=[1500, 1500])
    parser.add_argument("--sites", nargs="+", type=int, default=[2, 12])
    args = parser.parse_args()
    peaks = []
    print("| parameters | sites | server's peak, MB | ratio |\n|---|---|---|---|")
    for sites in args.sites:
        with tempfile.TemporaryDirectory() as folder, closing(Processes(Path(folder))) as processes:
            parameters, peak = measure(args.hidden, sites, processes)
        peaks.append(peak)
        print(f"| {parameters:,} | {sites} | {peak:,.0f} | {peak / peaks[0]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
