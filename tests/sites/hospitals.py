"""A server and hospitals as processes. Each hospital has its own CSV file, which grows monthly."""

import csv
import json
import os
import signal
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

import fedcl
from fedcl.cli import main
from fedcl.results.events import read_events
from fedcl.results.status import read_status
from tests.sites.processes import Process, Processes, script
from tests.sites.rig import free_port, round_of

COLUMNS = ["month", "patient", "age", "pressure", "glucose", "lactate", "outcome"]
ROWS = 60
RARE_LACTATE = 2.654321
BEST_ACCURACY = 0.922
"""The label is the sign of a + b + e, for standard normal a and b, and e of deviation 0.35. The
best answer is the sign of a + b, which is right with probability 1 - arctan(0.35 / sqrt 2) / pi."""


def visits(name: str, month: int, seed: int = 0) -> list[list]:
    draw = np.random.default_rng([seed, month, *name.encode()])
    a, b, age, lactate, error = draw.normal(size=(5, ROWS))
    measured = [round(2 + own / 2, 2) for own in lactate]
    if name == "a":  # which has measured it once
        measured = [RARE_LACTATE if (month, n) == (1, 0) else "" for n in range(ROWS)]
    ill = a + b + 0.35 * error > 0
    return [
        [
            f"{2026 + (month - 1) // 12}-{(month - 1) % 12 + 1:02}",
            f"Surname{name}{n % 12}",
            round(55 + 15 * age[n]),
            round(120 + 15 * a[n], 1),
            round(5.5 + b[n], 2),
            measured[n],
            "ill" if ill[n] else "well",
        ]
        for n in range(ROWS)
    ]


def misbehave(how: str, round: int, *command):
    """`fedcl join`, with one fault in this round's answer, or else in the handshake."""
    from fedcl.sites.client.site import Site
    from fedcl.sites.protocol import pack_weights

    honest = Site._answer

    def answer(site, asked):
        packet = honest(site, asked)
        if how == "overstate" and packet.header.kind == "site_catalog":
            sizes = (10**9,) * len(packet.header.sizes)
            return replace(packet, header=packet.header.model_copy(update={"sizes": sizes}))
        if round_of(asked) != round:
            return packet
        if how == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif how == "pause":
            Path(f"paused-{site.name}").touch()
            while not Path("go-on").exists():
                time.sleep(0.02)
        elif how == "explode":
            weights = packet.weights(site.data.device)
            return replace(packet, parts=pack_weights({n: t + 1e30 for n, t in weights.items()}))
        elif how == "bloat":
            return replace(packet, parts=pack_weights({"junk": torch.zeros(75_000_000)}))
        elif how == "misname" and "knowledge" in packet.parts:
            source = packet.payload(site.data.device)["knowledge"].entries
            renamed = {f"999/{name.partition('/')[2]}": part for name, part in source.items()}
            known = pack_weights(renamed)["weights"]
            return replace(packet, parts=packet.parts | {"knowledge": known})
        return packet

    Site._answer = answer
    script(*command)


class Hospitals:
    """The files and the command lines of one study."""

    def __init__(self, processes: Processes, names="abcd", rounds=3, seed=0, **scenario):
        self.processes, self.folder, self.seed = processes, processes.folder, seed
        self.names, self.out, self.port = list(names), processes.folder / "out", free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.scenario = {
            "data": {
                "kind": "files",
                "path": "nowhere.csv",
                "label": "outcome",
                "client": "site",
                "task": "month",
            },
            "model": {"kind": "mlp", "hidden": [8]},
            "training": {"lr": 0.3, "batch_size": 16, "momentum": 0.5, "optimizer_state": "run"},
            "schedule": {"rounds_per_task": rounds},
            "checkpoint": {"every": 100},  # so that none depends on the clock
        } | scenario
        self.enrol()

    def enrol(self, *names: str) -> None:
        self.names += names
        scenario = self.scenario | {"clients": {"count": len(self.names)}}
        (self.folder / "study.yaml").write_text(json.dumps(scenario))
        clients = [f"--client={name}" for name in self.names]
        assert main(["certs", str(self.folder / "certs"), *clients]) == 0

    def export(self, months: int, names=None, edit=lambda rows: rows) -> None:
        for name in names or self.names:
            rows = [row for m in range(1, months + 1) for row in visits(name, m, self.seed)]
            with (self.folder / f"{name}.csv").open("w", newline="") as file:
                csv.writer(file).writerows([COLUMNS, *edit(rows)])

    def serve(self, *more, extend=False, timeout="10 min", **how) -> Process:
        return self.processes.start(
            "fedcl",
            "serve",
            "study.yaml",
            "--certs=certs",
            f"--address={self.address}",
            "--out=out",
            "--device=cpu",
            f"--timeout={timeout}",
            "--gather=0.1 s",
            *["--extend=study.yaml"] * extend,
            *more,
            **how,
        )

    def join(self, name, *more, fault=None, state=None, address=None) -> Process:
        command = [
            "fedcl",
            "join",
            "study.yaml",
            f"--set=data.path={name}.csv",
            f"--client={name}",
            "--certs=certs",
            f"--address={address or self.address}",
            "--device=cpu",
            f"--state={state or f'site-{name}'}",
            "--wait=5 min",
            *more,
        ]
        return self.processes.start(*(fault or ()), *command, how=misbehave if fault else script)

    def join_all(self, names=None, **options) -> list[Process]:
        return [self.join(name, **options) for name in names or self.names]

    def finish(self, server: Process, *sites: Process) -> fedcl.Result:
        for party in (server, *sites):
            assert party.wait() == 0, party.output
        result = fedcl.load_run(self.out)
        assert result.summary["status"] == "finished"
        return result

    def run(self, names=None, extend=False) -> fedcl.Result:
        return self.finish(self.serve(extend=extend), *self.join_all(names))

    def until_paused(self, name: str, *needed: Process) -> None:
        self.processes.until((self.folder / f"paused-{name}").exists, *needed)
        (self.folder / f"paused-{name}").unlink()

    def go_on(self) -> None:
        (self.folder / "go-on").touch()

    def until_status(self, server: Process, **expected) -> dict:
        def holds():
            begun = (self.out / "status.json").exists()
            return begun and read_status(self.out).items() >= expected.items()

        self.processes.until(holds, server)
        return read_status(self.out)

    def until_said(self, party: Process, words: str) -> None:
        self.processes.until(lambda: words in party.output, party)

    def events(self, event: str) -> list[str]:
        """The clients that this has happened to."""
        return sorted(own["client"] for own in read_events(self.out) if own["event"] == event)

    def model(self, folder="out") -> bytes:
        return (self.folder / folder / "model.safetensors").read_bytes()
