"""Round times across links with delay and loss, beside the simulator's for the same links.

    sudo python -m benchmarks.links [--delay-ms 25] [--mbit 20] [--loss 0 1]

The server and three sites each have a network namespace, with no route out. Each site has a link
of its own to the server, through `wirefilter`. It needs Linux, root, and Debian's iproute2,
vde-switch and vde-wirefilter. A figure is the mean round, without the first three and the last
three. The simulator is told the delay and the rate. It knows nothing of loss.

With `--bits B` it runs FedAvg with and without that compression, and counts the bytes that cross
the server's interfaces from the first handshake to the final models.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import fedcl
from fedcl.sites.transport import authority

SITES = 3
PORT = 9092
LONGEST_S = 300
SCHEDULES = {
    "sync": {"method": "fedavg", "schedule": {"rounds_per_task": 20}},
    "async": {"method": "fedasync", "schedule": {"rounds_per_task": 60}},
}


class Hosts(ExitStack):
    """The namespaces and their processes. Leaving the block ends and deletes them all."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder

    def name(self, host: object) -> str:
        return f"fedcl-links-{os.getpid()}-{host}"

    def add(self, host: object) -> None:
        subprocess.run(["ip", "netns", "add", self.name(host)], check=True)
        self.callback(subprocess.run, ["ip", "netns", "delete", self.name(host)])
        self.run(host, "ip link set lo up")

    def run(self, host: object, line: str) -> None:
        subprocess.run(["ip", "netns", "exec", self.name(host), *line.split()], check=True)

    def start(self, host: object, *command: str) -> "subprocess.Popen[bytes]":
        log = self.enter_context((self.folder / f"{host}.log").open("ab"))
        process = subprocess.Popen(
            ["ip", "netns", "exec", self.name(host), *command],
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=os.environ | {"OMP_NUM_THREADS": "1"},
        )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def connect(self, site: int, delay_ms: float, mbit: float, loss: float) -> None:
        """Join a site to the server by a link with this delay, rate and loss in each direction."""
        near = f"near{site}"
        far = f"far{site}"
        switch = self.folder / f"switch-{site}"
        for tap in (near, far):
            self.run("server", f"ip tuntap add {tap} mode tap")
        self.start("server", "vde_switch", "--hub", "--tap", far, "--sock", str(switch))
        time.sleep(0.5)
        shaping = ["-d", str(delay_ms), *(["-l", str(loss)] if loss else [])]
        self.start("server", "wirefilter", "-v", f"{switch}:tap://{near}", *shaping)
        time.sleep(0.5)
        self.add(site)
        self.run("server", f"ip link set {far} netns {self.name(site)}")
        for host, tap, end in (("server", near, 1), (site, far, 2)):
            self.run(host, f"ip address add 192.0.2.{4 * site + end}/30 dev {tap}")
            self.run(host, f"ip link set {tap} up")
            self.run(
                host, f"tc qdisc add dev {tap} root tbf rate {mbit}mbit burst 4kb latency 200ms"
            )

    def resent_share(self) -> float:
        """The share of the server's TCP segments that were sent again, which shows the loss."""
        read = ["ip", "netns", "exec", self.name("server"), "cat", "/proc/net/snmp"]
        names, counts = re.findall(r"^Tcp: (.*)", subprocess.check_output(read, text=True), re.M)
        tcp = dict(zip(names.split(), map(int, counts.split()), strict=True))
        return tcp["RetransSegs"] / tcp["OutSegs"]

    def bytes_sent(self) -> int:
        """The bytes of all frames that have crossed the server's links, in either direction."""
        read = ["ip", "-n", self.name("server"), "-json", "-statistics", "link"]
        links = json.loads(subprocess.check_output(read))
        counts = [link["stats64"] for link in links if link["ifname"].startswith("near")]
        return sum(count[way]["bytes"] for count in counts for way in ("rx", "tx"))


class Measured(NamedTuple):
    round_s: float
    resent_share: float
    frame_bytes: int
    communication: dict[str, Any]


def mean_round_s(result: fedcl.Result) -> float:
    ends = result.rounds["simulated_s"].tolist()[2:-3]
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def measure(folder: Path, scenario: dict[str, Any], link: list[float]) -> Measured:
    (folder / "study.yaml").write_text(json.dumps(scenario))
    addresses = [f"192.0.2.{4 * site + 1}" for site in range(SITES)]
    authority.update(folder / "certs", list(map(str, range(SITES))), addresses)
    with Hosts(folder) as hosts:
        hosts.add("server")
        for site in range(SITES):
            hosts.connect(site, *link)

        def party(
            host: object, command: str, address: str, *more: str
        ) -> "subprocess.Popen[bytes]":
            both = ["study.yaml", "--certs=certs", "--device=cpu", f"--address={address}:{PORT}"]
            return hosts.start(host, sys.executable, "-m", "fedcl", command, *both, *more)

        parties = {"server": party("server", "serve", "0.0.0.0", "--out=out")} | {
            n: party(n, "join", address, f"--client={n}", f"--state=site-{n}")
            for n, address in enumerate(addresses)
        }
        for host, process in parties.items():
            assert process.wait(LONGEST_S) == 0, (folder / f"{host}.log").read_text()
        result = fedcl.load_run(folder / "out")
        return Measured(
            round_s=mean_round_s(result),
            resent_share=hosts.resent_share(),
            frame_bytes=hosts.bytes_sent(),
            communication=result.summary["communication"],
        )


def compare_bits(bits: float, link: list[float]) -> None:
    print("| bits | ledger, MB | messages, MB | frames, MB | round, s |\n|---|---|---|---|---|")
    for setting in (32, bits):
        scenario = {
            "data": "digits",
            "clients": {"count": SITES},
            "model": {"kind": "mlp", "hidden": [1000, 1000]},
            "training": {"lr": 0.05, "steps": 1},
            "schedule": {"rounds_per_task": 10 if setting == 32 else 45},
            "compression": {"bits": setting},
        }
        with tempfile.TemporaryDirectory() as folder:
            measured = measure(Path(folder), scenario, link)
        sent = measured.communication
        ledger = sent["up_bytes"] + sent["down_bytes"]
        messages = sum(sent["wire"].values())
        sizes = (f"{size / 1e6:.2f}" for size in (ledger, messages, measured.frame_bytes))
        print(f"| {setting:g} | {' | '.join(sizes)} | {measured.round_s:.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--delay-ms", type=float, default=25, help="one way")
    parser.add_argument("--mbit", type=float, default=20, help="each way")
    parser.add_argument("--loss", nargs="+", type=float, default=[0, 1], help="percent, each way")
    parser.add_argument("--bits", type=float, help="set this compression against float32")
    args = parser.parse_args()
    if args.bits:
        compare_bits(args.bits, [args.delay_ms, args.mbit, 0])
        return
    rate = f"{args.mbit} Mbit/s"
    print(
        "| schedule | loss | segments resent | measured, s | simulated, s |\n|---|---|---|---|---|"
    )
    for name, schedule in SCHEDULES.items():
        scenario = schedule | {
            "data": "digits",
            "clients": {"count": SITES},
            "model": {"kind": "mlp", "hidden": [1000]},
            "training": {"lr": 0.05, "steps": 1},
            "evaluation": {"every": "end"},
            "network": {"up": rate, "down": rate, "latency": f"{args.delay_ms} ms"},
        }
        for loss in args.loss:
            with tempfile.TemporaryDirectory() as folder:
                simulated = mean_round_s(fedcl.run(scenario, Path(folder, "local"), device="cpu"))
                real, resent, *_ = measure(Path(folder), scenario, [args.delay_ms, args.mbit, loss])
            print(
                f"| {name} | {loss:g}% | {resent:.1%} | {real:.3f} | {simulated:.3f} |", flush=True
            )


if __name__ == "__main__":
    main()
