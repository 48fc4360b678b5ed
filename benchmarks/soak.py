"""Two years of a federation that follows its files, with a seeded mishap in most months.

    python -m benchmarks.soak [--private] [--seed 0]

The server and each hospital are started once, as processes. After that the soak only writes the
hospitals' files, makes one new certificate, and starts again what a mishap has killed. It fails if
a hospital's live model ever falls beyond chance on fresh rows, if more than one honest month in
twenty is held back, if a sound row is never learned, or if a process keeps growing.
"""

import argparse
import json
import math
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import fedcl
from benchmarks import soak_parties
from benchmarks.soak_data import (
    BEST_ACCURACY,
    LABELS,
    ROWS,
    WARDS,
    Visit,
    draw_visits,
    period_of,
    write_visits,
)
from fedcl.cli import main as command
from fedcl.inference.in_use import read_verdicts
from fedcl.results.events import read_events
from fedcl.results.tables import read_rows
from fedcl.sites.server.handover import Handover
from fedcl.sites.server.setbacks import rows_to_set_aside
from tests.sites.processes import Process, Processes
from tests.sites.rig import Proxy, free_port

MONTHS = 24
NAMES = ("east", "north", "south", "west")
FRESH_ROWS = 2000
CHANCE = 3 * math.sqrt(2 * BEST_ACCURACY * (1 - BEST_ACCURACY) / FRESH_ROWS)
"""Three standard errors of the difference between two accuracies on so many rows."""
MOST_HELD_OUT = 0.25
SHORTEST_LIFE = 8
"""How many months a process must have lived for its growth to be judged."""
MOST_GROWTH_MB = 2
MOST_NEW_THREADS = 4


def scenario(private: bool) -> dict[str, Any]:
    """What every party runs, from the first month to the last."""
    data = {
        "kind": "files",
        "path": "nowhere.csv",
        "label": "outcome",
        "client": "site",
        "task": "date",
        "period": "month",
        "categorical": ["ward"],
    }
    values = {
        "data": data,
        "clients": {"count": len(NAMES)},
        "model": "linear",
        "training": {"lr": 0.3, "batch_size": 40, "dtype": "float64"},
        "schedule": {"rounds_per_task": 3},
    }
    if not private:
        return values
    public = {
        "rows": ROWS * 4 // 5,
        "labels": LABELS,
        "id": "visit",
        "calendar": {"first": period_of(1), "grace_days": 7},
        "ranges": {"age": [25, 85], "pressure": [95, 145], "glucose": [4, 7], "lactate": [0, 5]},
        "categories": {"ward": WARDS},
    }
    privacy = {"unit": "example", "epsilon": 8}
    return values | {
        "data": data | {"public": public},
        "privacy": privacy,
        "secure_aggregation": True,
    }


class Study:
    """The parties' processes and files, and what can be read from their folders."""

    def __init__(self, processes: Processes, link: Proxy, port: int, private: bool) -> None:
        self.processes = processes
        self.folder = processes.folder
        self.out = self.folder / "out"
        self.link = link
        self.private = private
        self.sites: dict[str, Process] = {}
        self._port = port
        (self.folder / "study.yaml").write_text(json.dumps(scenario(private)))
        self.set_day(f"{period_of(1)}-01")
        self.certify(*NAMES)
        self.server = self.serve()

    def certify(self, *names: str) -> None:
        clients = [f"--client={name}" for name in names]
        assert command(["certs", str(self.folder / "certs"), *clients]) == 0

    def serve(self) -> Process:
        options = [f"--address=127.0.0.1:{self._port}", "--out=out", "--gather=10 s"]
        self.server = self._start("serve", options, soak_parties.server)
        return self.server

    def join(self, name: str) -> None:
        options = [
            f"--address={self.link.address}",
            f"--client={name}",
            f"--set=data.path={name}.csv",
            f"--state=site-{name}",
            "--settle=1 s",
        ]
        self.sites[name] = self._start("join", options, soak_parties.site)

    def set_day(self, day: str) -> None:
        draft = self.folder / "day"
        draft.write_text(day)
        draft.replace(self.folder / soak_parties.TODAY)

    def order(self, name: str, what: str) -> None:
        """Have a site misbehave once, in the last round of the next period."""
        (self.folder / f"order-{name}").write_text(what)

    def until(self, condition: Callable[[], object], *dying: str) -> None:
        """Wait for a condition. No party may exit meanwhile but the `dying` sites."""
        alive = [site for name, site in self.sites.items() if name not in dying]
        self.processes.until(condition, self.server, *alive)

    def until_said(self, party: Process, words: str, since: int = 0) -> None:
        self.until(lambda: words in party.output[since:])

    def has_judged(self, period: str) -> bool:
        """Whether the server waits for rows again, with this period trained or held back."""
        with suppress(FileNotFoundError):  # A period is being taken back.
            handover = Handover.read(self.out)
            if self._read("status.json")["state"] != "waiting for rows" or handover.judged_until:
                return False
            if setbacks := handover.setbacks:
                retries = rows_to_set_aside(setbacks) != rows_to_set_aside(setbacks[:-1])
                return setbacks[-1].period == period and not retries
            return self._read("summary.json")["status"] == "finished" and period in self.periods
        return False

    @property
    def periods(self) -> list[str]:
        return [task["name"] for task in self._read("data.json")["agreement"]["tasks"]]

    def _start(self, verb: str, options: list[str], how: Callable[..., None]) -> Process:
        common = ["study.yaml", "--follow", "--certs=certs", "--device=cpu"]
        return self.processes.start("fedcl", verb, *common, *options, how=how)

    def _read(self, name: str) -> Any:
        return json.loads((self.out / name).read_text())


Expected = list[tuple[str, str]]
"""The (event, client) pairs that a mishap must leave on the run's record."""


class Months:
    """Plays one month at a time. Each mishap is a method that is given the hospital that has it."""

    def __init__(self, study: Study, random: np.random.Generator) -> None:
        self.study = study
        self.random = random
        self.month = 0
        self.files: dict[str, list[Visit]] = {name: [] for name in NAMES}
        self.unsound: set[tuple[float, float]] = set()
        self.spoiled_months: set[int] = set()
        self._wider: set[str] = set()
        self._critical = False
        self._annex = False

    def draw(self, rows: int = ROWS, ahead: int = 0) -> list[Visit]:
        month = self.month + ahead
        return draw_visits(self.random, month, rows, critical=self._critical, annex=self._annex)

    def export(self, name: str, added: Sequence[Visit]) -> None:
        self.files[name] += added
        file = self.study.folder / f"{name}.csv"
        write_visits(file, self.files[name], name in self._wider, with_ids=self.study.private)

    def export_month(self, *but: str) -> None:
        """The month is over, and the hospitals export its rows."""
        for name in self.files.keys() - but:
            self.export(name, self._rows[name])
        self.study.set_day(f"{period_of(self.month + 1)}-10")

    def begin_month(self) -> None:
        self.month += 1
        self._rows = {name: self.draw() for name in self.files}

    def until_judged(self) -> None:
        self.study.until(lambda: self.study.has_judged(period_of(self.month)))

    def ordinary(self, _: str) -> Expected:
        self.export_month()
        return []

    def swap_labels(self, name: str) -> Expected:
        """A large export with two codes confused comes first, and is never corrected."""
        study = self.study
        swapped = [visit.swapped() for visit in self.draw(8 * ROWS)]
        self.unsound.update(visit.key for visit in swapped)
        self.spoiled_months.add(self.month)
        said = len(study.server.output)
        self.export(name, swapped)
        if not study.private:
            study.until_said(study.server, period_of(self.month), said)
            assert period_of(self.month) not in study.periods
        self.export_month(name)
        return [] if study.private else [("held_back", "")]

    def export_seconds_late(self, name: str) -> Expected:
        self.export_month(name)
        time.sleep(3)
        self.export(name, self._rows[name])
        return []

    def export_weeks_late(self, name: str) -> Expected:
        self.export_month(name)
        self.until_judged()
        self.export(name, self._rows[name])
        return []

    def export_early_rows(self, name: str) -> Expected:
        self._rows[name] += self.draw(4, ahead=1)
        return self.ordinary(name)

    def mistype_a_year(self, name: str) -> Expected:
        [visit] = self.draw(1)
        self.unsound.add(visit.key)
        self._rows[name].append(replace(visit, date=f"2041{visit.date[4:]}"))
        return self.ordinary(name)

    def correct_old_rows(self, name: str) -> Expected:
        visits = self.files[name]
        visits[:30] = [replace(visit, age=visit.age + 1) for visit in visits[15:30]]
        return self.ordinary(name)

    def add_a_column(self, name: str) -> Expected:
        self._wider.add(name)
        return self.ordinary(name)

    def add_a_label(self, name: str) -> Expected:
        self._critical = True
        self._rows = {site: self.draw() for site in self.files}
        return self.ordinary(name)

    def add_a_category(self, name: str) -> Expected:
        self._annex = True
        self._rows = {site: self.draw() for site in self.files}
        return self.ordinary(name)

    def add_a_site(self, name: str) -> Expected:
        study = self.study
        self.files["new"] = []
        self.export("new", self.draw())
        study.certify("new")
        study.join("new")
        study.until_said(study.server, "Client new has described")
        self.export_month("new")
        return [("arrived", "new")]

    def export_in_another_unit(self, name: str) -> Expected:
        """The file is mended only after the others have trained the month."""
        study = self.study
        said = len(study.sites[name].output)
        wrong = [replace(visit, glucose=1000 * visit.glucose) for visit in self._rows[name]]
        write_visits(study.folder / f"{name}.csv", self.files[name] + wrong, name in self._wider)
        study.until_said(study.sites[name], "glucose", said)
        return self.export_weeks_late(name)

    def export_slowly(self, name: str) -> Expected:
        """The export breaks off in the middle of a line, and is run again."""
        study = self.study
        file = study.folder / f"{name}.csv"
        text = file.read_text()
        file.write_text(text[: text.index(",", len(text) // 2)])
        time.sleep(3)
        return self.ordinary(name)

    def send_a_wild_update(self, name: str) -> Expected:
        self.study.order(name, "explode")
        self.export_month()
        return [("rejected", name)]

    def kill_a_site(self, name: str) -> Expected:
        study = self.study
        study.order(name, "die")
        self.export_month()
        study.until(lambda: not study.sites[name].running, name)
        study.join(name)
        return [("cut_off", name), ("returned", name)]

    def kill_the_server(self, name: str) -> Expected:
        def restart() -> None:
            self.study.server.kill()
            self.study.serve()

        self._in_the_last_round(name, restart)
        return [("resumed", "")]

    def cut_all_links(self, name: str) -> Expected:
        self._in_the_last_round(name, self.study.link.cut)
        return [("returned", name)]

    def kill_everyone_at_rest(self, name: str) -> Expected:
        study = self.study
        for party in (study.server, *study.sites.values()):
            party.kill()
        self.export_month()
        study.serve()
        for site in study.sites:
            study.join(site)
        return []

    def lose_the_states(self, name: str) -> Expected:
        study = self.study
        study.sites[name].kill()
        shutil.rmtree(study.folder / f"site-{name}" / "states")
        study.join(name)
        study.until_said(study.sites[name], "Described its data")
        self.export_month()
        return [("started_afresh", name)]

    def _in_the_last_round(self, name: str, act: Callable[[], None]) -> None:
        paused = self.study.folder / f"paused-{name}"
        self.study.order(name, "pause")
        self.export_month()
        self.study.until(paused.exists)
        act()
        paused.unlink()


Mishap = Callable[[Months, str], Expected]
MISHAPS: tuple[Mishap, ...] = (
    Months.swap_labels,
    Months.export_seconds_late,
    Months.export_weeks_late,
    Months.export_early_rows,
    Months.mistype_a_year,
    Months.correct_old_rows,
    Months.add_a_column,
    Months.add_a_label,
    Months.add_a_category,
    Months.add_a_site,
    Months.export_slowly,
    Months.kill_a_site,
    Months.kill_the_server,
    Months.cut_all_links,
    Months.kill_everyone_at_rest,
    Months.lose_the_states,
)
OPEN_MISHAPS: tuple[Mishap, ...] = (Months.export_in_another_unit, Months.send_a_wild_update)
"""Under privacy no one may look across a site's rows, and a secure sum hides each update."""


class Audit:
    """Judges the federation from outside, by rows that no hospital has had."""

    def __init__(self, study: Study, random: np.random.Generator) -> None:
        self._study = study
        fresh = draw_visits(random, 1, FRESH_ROWS, critical=True, annex=False)
        self._answers = np.array([visit.outcome for visit in fresh])
        self._file = study.folder / "fresh.csv"
        write_visits(self._file, fresh)
        self.accuracies: dict[str, list[float]] = defaultdict(list)
        self.largest_fall = 0.0
        self.held_back: dict[int, list[str]] = {}
        """By month, the sites that ended it with an older model in use than they were offered."""
        self._usage: dict[int, list[tuple[float, int]]] = defaultdict(list)

    def after_month(self, month: int) -> None:
        study = self._study
        self.held_back[month] = []
        for name in study.sites:
            folder = study.folder / f"site-{name}"
            predictions = fedcl.load_run(folder).model().predict(self._file)
            accuracy = float(np.mean(self._answers == predictions))
            self.accuracies[name].append(accuracy)
            fall = max(self.accuracies[name]) - accuracy
            assert fall <= CHANCE, f"{name}'s live model has fallen: {self.accuracies[name]}"
            self.largest_fall = max(self.largest_fall, fall)
            verdict = read_verdicts(folder)[-1]
            if verdict.held_back and verdict.period == period_of(month):
                self.held_back[month].append(name)
        for party in (study.server, *study.sites.values()):
            process = psutil.Process(party.pid)
            self._usage[party.pid].append((process.memory_info().rss / 1e6, process.num_threads()))

    def check_held_back(self, spoiled_months: set[int]) -> str:
        honest = [sites for month, sites in self.held_back.items() if month not in spoiled_months]
        held_back = sum(map(bool, honest))
        assert held_back <= len(honest) // 20, f"held back: {self.held_back}"
        return f"{held_back} of {len(honest)} honest months were held back at any site."

    def check_rows(self, months: Months) -> str:
        """Each sound row was in a job that the final run has merged, or is always held out."""
        study = self._study
        columns = ("round", "client", "direction", "outcome")
        merged = {
            (round, str(client))
            for round, client, way, outcome in read_rows(study.out, "messages", *columns)
            if (way, outcome) == ("up", "merged")
        }
        learned = held_out = 0
        for name, visits in months.files.items():
            lines = (study.folder / f"jobs-{name}.jsonl").read_text().splitlines()
            # A round that was taken back is played again, and then only its last job counts.
            jobs = {job["round"]: job for job in map(json.loads, lines)}
            trained = {
                tuple(key)
                for round, job in jobs.items()
                if (round, name) in merged
                for key in job["train"]
            }
            tested = {tuple(key) for job in jobs.values() for key in job["test"]}
            sound = {visit.key for visit in visits} - months.unsound
            lost = [visit for visit in visits if visit.key in sound - trained - tested]
            assert not lost, f"{len(lost)} rows of {name} were never learned, such as {lost[0]}"
            assert not trained & tested, f"rows of {name} have changed sides"
            learned += len(sound & trained)
            held_out += len(sound & tested)
        assert held_out <= MOST_HELD_OUT * (learned + held_out)
        return (
            f"Of {learned + held_out:,} sound rows, {learned:,} were learned and the rest held out."
        )

    def check_growth(self) -> str:
        """Memory is judged by the median month, since a library may be loaded at any time."""
        lives = [np.array(usage) for usage in self._usage.values() if len(usage) >= SHORTEST_LIFE]
        if not lives:
            return "No process has lived long enough for its growth to be judged."
        memory = max(np.median(np.diff(life[:, 0])) for life in lives)
        threads = max(life[-1, 1] - life[0, 1] for life in lives)
        assert memory <= MOST_GROWTH_MB and threads <= MOST_NEW_THREADS, dict(self._usage)
        return (
            f"No process grew by over {memory:.1f} MB a month, or gained over {threads:g} threads."
        )


def soak(processes: Processes, plan: Sequence[Mishap], *, private: bool, seed: int) -> Audit:
    """Play a first month, and then a month for each entry of the `plan`."""
    random = np.random.default_rng(seed)
    port = free_port()
    with Proxy(port) as link:
        study = Study(processes, link, port, private)
        months = Months(study, random)
        audit = Audit(study, random)
        for mishap in (Months.ordinary, *plan):
            known = len(read_events(study.out))
            victim = NAMES[random.integers(len(NAMES))]
            months.begin_month()
            expected = mishap(months, victim)
            if not study.sites:
                for name in NAMES:
                    study.join(name)
            months.until_judged()
            named = {(event["event"], event["client"]) for event in read_events(study.out)[known:]}
            assert named >= set(expected), (mishap.__name__, expected, named)
            assert study.periods[-1] <= period_of(months.month)
            audit.after_month(months.month)
            scores = " ".join(f"{series[-1]:.3f}" for series in audit.accuracies.values())
            what = mishap.__name__.replace("_", " ")
            print(f"{period_of(months.month)}  {what:24}  {scores}", flush=True)
        print(f"No live model fell by over {audit.largest_fall:.3f}; chance allows {CHANCE:.3f}.")
        print(audit.check_held_back(months.spoiled_months))
        print(audit.check_rows(months))
        print(audit.check_growth())
    return audit


def draw_plan(private: bool, seed: int) -> list[Mishap]:
    """Every mishap in a seeded order. The last months are ordinary, so that late rows are due."""
    mishaps = [*MISHAPS, *(() if private else OPEN_MISHAPS)]
    mishaps += [Months.ordinary] * (MONTHS - 3 - len(mishaps))
    order = np.random.default_rng(seed).permutation(len(mishaps))
    return [*(mishaps[place] for place in order), Months.ordinary, Months.ordinary]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--private", action="store_true", help="with privacy and secure sums")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, help="a new folder in which to keep all files and logs")
    options = parser.parse_args()
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.out or Path(scratch)).absolute()
        folder.mkdir(exist_ok=True)
        with closing(Processes(folder)) as processes:
            plan = draw_plan(options.private, options.seed)
            soak(processes, plan, private=options.private, seed=options.seed)
            processes.close(show_logs=False)
    print(f"It took {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
