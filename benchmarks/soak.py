"""A year of twelve hospitals as real processes, with a seeded mishap in every month.

    python -m benchmarks.soak [--seed 0]

After the first month come twelve extensions. Only fedcl's commands touch its folders. The soak
fails unless the summary names every mishap, and the final model is close to the best possible one
on rows that no site has had.
"""

import argparse
import csv
import shutil
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

import fedcl
from fedcl.cli import main as command
from tests.sites.hospitals import BEST_ACCURACY, COLUMNS, Hospitals, visits
from tests.sites.processes import Processes
from tests.sites.rig import Proxy

ROUNDS = 3
Expected = list[tuple[str, str]]
"""The (event, client) pairs that a mishap must leave in the summary."""


class Year:
    """Plays one month at a time. Each mishap is a method that is given the victims, in order."""

    def __init__(self, study: Hospitals) -> None:
        self.study = study
        self.month = 1
        self.active = list(study.names)

    @property
    def middle(self) -> int:
        return ROUNDS * (self.month - 1) + 2

    def others(self, *names: str) -> list:
        return [self.study.join(name) for name in self.active if name not in names]

    def kill_site(self, name: str, *_: str) -> Expected:
        study = self.study
        server = study.serve(extend=True)
        sites = self.others(name)
        assert study.join(name, fault=("die", self.middle)).wait() == -9
        study.finish(server, *sites, study.join(name))
        return [("cut_off", name), ("returned", name)]

    def kill_server(self, name: str, *_: str) -> Expected:
        study = self.study
        server = study.serve(extend=True)
        sites = [*self.others(name), study.join(name, fault=("pause", self.middle))]
        study.until_paused(name, server)
        server.kill()
        study.go_on()
        study.finish(study.serve(extend=True), *sites)
        return [("resumed", "")]

    def partition(self, size: int, witness: str, *victims: str) -> Expected:
        study = self.study
        cut = victims[:size]
        with Proxy(study.port) as link:
            server = study.serve(extend=True, timeout="2 s")
            far = study.join_all(cut, address=link.address)
            near = [*self.others(witness, *cut), study.join(witness, fault=("pause", self.middle))]
            study.until_paused(witness, server)
            link.part()
            study.go_on()
            if 2 * size >= len(self.active):
                study.until_status(server, state="waiting", waiting_for=sorted(cut))
                link.heal()
                study.finish(server, *near, *far)
                return [("waiting", ""), *(("returned", name) for name in cut)]
            study.finish(server, *near)
            for site in far:
                site.kill()
        return [("left_out", name) for name in cut]

    def freeze(self, name: str, *_: str) -> Expected:
        frozen = self.study.join(name, fault=("pause", self.middle))
        self.study.finish(self.study.serve(extend=True, timeout="5 s"), *self.others(name))
        frozen.kill()
        (self.study.folder / f"paused-{name}").unlink()
        return [("stuck", name)]

    def depart(self, name: str, *_: str) -> Expected:
        self.active.remove(name)
        assert command(["retire", str(self.study.out), name]) == 0
        self.study.run(self.active, extend=True)
        return [("retired", name)]

    def arrive(self, *_: str) -> Expected:
        self.active.append("m")
        self.study.enrol("m")
        self.study.export(self.month, "m")
        self.study.run(self.active, extend=True)
        return [("arrived", "m")]

    def lose_folder(self, name: str, *_: str) -> Expected:
        shutil.rmtree(self.study.folder / f"site-{name}")
        self.study.run(self.active, extend=True)
        return [("started_afresh", name)]

    def export_badly(self, name: str, *_: str) -> Expected:
        def wrong_unit(rows: list) -> list:
            return [[*r[:4], r[4] * 1000, *r[5:]] if r[0] == rows[-1][0] else r for r in rows]

        self.study.export(self.month, name, wrong_unit)
        bad = self.study.join(name)
        self.study.finish(self.study.serve(extend=True), *self.others(name))
        assert bad.wait() == 2
        return [("stopped", name)]

    def explode(self, name: str, *_: str) -> Expected:
        sites = [*self.others(name), self.study.join(name, fault=("explode", self.middle))]
        self.study.finish(self.study.serve(extend=True), *sites)
        return [("rejected", name)]


def accuracy(study: Hospitals) -> float:
    """Of the final model, on 6,000 rows from a hospital that never took part."""
    rows = [row for n in range(100) for row in visits(f"z{n}", 1)]
    file = study.folder / "new.csv"
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows([COLUMNS[:-1], *(row[:-1] for row in rows)])
    answers = study.folder / "answers.csv"
    assert command(["predict", str(study.out), str(file), "--out", str(answers)]) == 0
    said = [
        row["prediction"] for row in csv.DictReader(answers.read_text("utf-8-sig").splitlines())
    ]
    return float(np.mean([answer == row[-1] for answer, row in zip(said, rows, strict=True)]))


def soak(study: Hospitals, seed: int) -> None:
    draw = np.random.default_rng(seed)
    year = Year(study)
    mishaps: list[tuple[str, Callable[..., Expected]]] = [
        *[("a site is killed", year.kill_site)] * 2,
        *[("the server is killed", year.kill_server)] * 2,
        ("3 sites are cut off", partial(year.partition, 3)),
        ("8 sites are cut off", partial(year.partition, 8)),
        ("a site freezes", year.freeze),
        ("a site leaves", year.depart),
        ("a site arrives", year.arrive),
        ("a state folder is lost", year.lose_folder),
        ("an export is in the wrong unit", year.export_badly),
        ("an update is 1e30", year.explode),
    ]
    study.export(1)
    study.run()
    for place in draw.permutation(len(mishaps)):
        what, play = mishaps[place]
        known = len(fedcl.load_run(study.out).summary["sites"]["events"])
        year.month += 1
        study.export(year.month, year.active)
        (study.folder / "go-on").unlink(missing_ok=True)
        expected = play(*draw.permutation(year.active).tolist())
        summary = fedcl.load_run(study.out).summary
        named = {(event["event"], event["client"]) for event in summary["sites"]["events"][known:]}
        assert named >= set(expected), (what, expected, named)
        print(f"month {year.month}: {what}; final {summary['metrics']['final']:.3f}", flush=True)
    result = fedcl.load_run(study.out)
    score = accuracy(study)
    assert result.rounds["outcome"].tolist() == ["merged"] * 13 * ROUNDS
    print(
        f"{len(result.rounds)} rounds, each of {result.rounds['clients'].min()} sites or more. "
        f"{len(result.summary['sites']['events'])} events. Accuracy on new rows {score:.3f}; the "
        f"best possible is {BEST_ACCURACY}."
    )
    assert score > BEST_ACCURACY - 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, closing(Processes(Path(folder))) as processes:
        soak(Hospitals(processes, "abcdefghijkl", ROUNDS, seed), seed)
        processes.started.clear()  # Their logs are shown only after a failure.
    print(f"It took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
