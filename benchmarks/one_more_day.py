"""What one more day costs a run of 500 daily tasks, against one of 50.

    python -m benchmarks.one_more_day [--days 50 500] [--model mlp] [--only simulation]

Three sites have 30 rows a day each. The simulation is extended by `fedcl resume --extend`, and the
deployment by `fedcl serve --extend` and `fedcl join`, each party in a process of its own.

Times are CPU seconds, so that they hold on a machine which is shared. A party's process is given
two days. The first is the whole command, with Python's start. The second is without it, as for a
party that stays up. Disk is what the second day adds to the party's folder, with each hard-linked
file counted once.
"""

import argparse
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np

SITES = ("east", "north", "west")
ROWS = 30
FIRST_DAY = date(2020, 1, 1)

Commands = dict[str, list[str]]
"""By the name of its folder, the command of each party."""


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What a day costs one party."""

    command_s: float
    running_s: float
    added_bytes: int
    bytes_without_reports: int


def export(folder: Path, days: int) -> None:
    """Write each site's file, and one with all sites' rows."""
    lines: dict[str, list[str]] = {site: [] for site in SITES}
    for day in range(days):
        for number, site in enumerate(SITES):
            for values in np.random.default_rng([day, number]).normal(size=(ROWS, 5)).round(3):
                outcome = "ill" if values[0] + values[1] + values[4] / 3 > 0 else "well"
                cells = [FIRST_DAY + timedelta(day), site, *values[:4], outcome]
                lines[site].append(",".join(map(str, cells)) + "\n")
    lines["all"] = [line for site in SITES for line in lines[site]]
    for name, rows in lines.items():
        (folder / f"{name}.csv").write_text("day,site,a,b,c,d,outcome\n" + "".join(rows))


def disk(folder: Path, leave_out: str = "") -> int:
    """The bytes in a folder, without the files of one name."""
    files = [path for path in folder.rglob("*") if path.is_file() and path.name != leave_out]
    return sum({path.stat().st_ino: path.stat().st_size for path in files}.values())


def be_party() -> None:
    """Run each command that is sent, and answer with this process's CPU seconds so far."""
    from fedcl.cli import main

    for line in sys.stdin:
        with redirect_stdout(sys.stderr):
            status = main(json.loads(line))
        if status not in (0, 3):  # 3 is a model that was held back.
            sys.exit(status)
        print(time.process_time(), flush=True)


def play(
    folder: Path, commands: Commands, days: list[int], after_day: Callable[[], None]
) -> list[dict[str, float]]:
    """Start the parties, and have them run once for each of these numbers of days."""
    seconds = []
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log.txt").open("w"))
        parties = {}
        for name in commands:
            party = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.one_more_day", "--party"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
            parties[name] = stack.enter_context(party)
            stack.callback(party.kill)
        for count in days:
            export(folder, count)
            for name, party in parties.items():
                print(json.dumps(commands[name]), file=party.stdin, flush=True)
            seconds.append({name: _answer(party, folder) for name, party in parties.items()})
            after_day()
    return seconds


def _answer(party: "subprocess.Popen[str]", folder: Path) -> float:
    assert party.stdout is not None
    if not (line := party.stdout.readline()):
        sys.exit((folder / "log.txt").read_text()[-3000:])
    return float(line)


def measure(folder: Path, days: int, first: Commands, later: Commands) -> dict[str, Cost]:
    """Learn so many days by the `first` commands, and two more by the `later` ones."""
    sizes = []

    def note_sizes() -> None:
        sizes.append({n: (disk(folder / n), disk(folder / n, "report.html")) for n in later})

    play(folder, first, [days], lambda: None)
    cold, warm = play(folder, later, [days + 1, days + 2], note_sizes)
    before, after = sizes
    return {
        name: Cost(
            command_s=cold[name],
            running_s=warm[name] - cold[name],
            added_bytes=after[name][0] - before[name][0],
            bytes_without_reports=after[name][1] - before[name][1],
        )
        for name in later
    }


def write_scenario(folder: Path, model: str) -> str:
    data = {"kind": "files", "path": "all.csv", "label": "outcome", "client": "site"}
    scenario = {
        "data": data | {"task": "day", "period": "day"},
        "clients": {"count": len(SITES)},
        "model": model,
        "schedule": {"rounds_per_task": 1},
    }
    (folder / "study.yaml").write_text(json.dumps(scenario))
    return str(folder / "study.yaml")


def simulation(folder: Path, days: int, model: str) -> dict[str, Cost]:
    scenario = write_scenario(folder, model)
    out = str(folder / "simulation")
    first = ["run", scenario, f"--out={out}", "--device=cpu"]
    later = ["resume", out, f"--extend={scenario}", "--device=cpu"]
    return measure(folder, days, {"simulation": first}, {"simulation": later})


def deployment(folder: Path, days: int, model: str) -> dict[str, Cost]:
    from fedcl.sites.transport import authority

    scenario = write_scenario(folder, model)
    authority.update(folder / "certs", SITES)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    common = [scenario, f"--certs={folder / 'certs'}", f"--address={address}", "--device=cpu"]
    serve = ["serve", *common, f"--out={folder / 'server'}"]
    joins = {
        site: [
            "join",
            *common,
            f"--client={site}",
            f"--state={folder / site}",
            f"--set=data.path={folder / site}.csv",
        ]
        for site in SITES
    }
    extend = [*serve, f"--extend={scenario}"]
    costs = measure(folder, days, {"server": serve} | joins, {"server": extend} | joins)
    return {"server": costs["server"], "a site": costs[SITES[0]]}


def row(party: str, few: Cost, many: Cost) -> str:
    cells = [party]
    for field in ("command_s", "running_s"):
        short, long = getattr(few, field), getattr(many, field)
        cells.append(f"{short:.2f} s, {long:.2f} s: {long / short:.1f}x")
    for field in ("added_bytes", "bytes_without_reports"):
        short, long = getattr(few, field), getattr(many, field)
        cells.append(f"{short / 1e3:,.0f} kB, {long / 1e3:,.0f} kB: {long / short:.1f}x")
    return f"| {' | '.join(cells)} |"


def main() -> None:
    runs = {"simulation": simulation, "deployment": deployment}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--days", type=int, nargs=2, default=[50, 500])
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--only", choices=list(runs))
    parser.add_argument("--party", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.party:
        be_party()
        return
    print("| party | CPU of the command | CPU once running | disk | disk without reports |")
    print("|---|---|---|---|---|")
    for name in [arguments.only] if arguments.only else runs:
        costs = []
        for days in arguments.days:
            with tempfile.TemporaryDirectory() as folder:
                costs.append(runs[name](Path(folder), days, arguments.model))
        few, many = costs
        for party in few:
            print(row(party, few[party], many[party]), flush=True)


if __name__ == "__main__":
    main()
