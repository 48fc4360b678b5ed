"""The figures that come from `messages.csv`: who worked when, and what came of it."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from fedcl.report.charts import (
    INK,
    ORANGE,
    RED,
    ChartData,
    Spec,
    category,
    chart,
    number,
    tips,
    whole,
)
from fedcl.report.downsampling import NameSample, stretch
from fedcl.report.page import Figure
from fedcl.report.saved_run import SavedRun
from fedcl.results.tables import read_rows

LANES = 24
BARS = 60
BINS_PER_DOUBLING = 4
OUTCOMES = {
    "merged": "#7ba4d4",
    "late": ORANGE,
    "stale": "#8561c5",
    "dropped": RED,
    "rejected": "#8c6240",
    "abandoned": "#d673b0",
    "empty": "#c3cad4",
    "unfinished": "#8894a3",
}


@dataclass
class JobSpan:
    """One client's job, from its download to its last message, and what became of its update."""

    round: int
    client: str
    outcome: str
    start: float
    end: float
    answered: bool = False


@dataclass
class ClientLane:
    """One client's jobs. Those of one outcome that start too close to tell apart share a bar."""

    bars: dict[tuple[int, str], tuple[float, float]] = field(default_factory=dict)
    busy: float = 0.0
    answers: int = 0


class JobHistory:
    """The jobs of a run, counted by round and by duration, with lanes for a sample of clients."""

    def __init__(self, run: SavedRun) -> None:
        ends = read_rows(run.path, "rounds", "simulated_s")
        self.span: float = max((row[0] or 0.0 for row in ends), default=0.0)
        self.rounds, self.axis = run.rounds, f"{run.clock} (s)"
        self.lanes = NameSample(LANES, ClientLane)
        self.outcomes: Counter[tuple[int, str]] = Counter()
        self.lengths: Counter[tuple[int, str]] = Counter()
        self.stride = -(-run.rounds // BARS) or 1
        for job in _jobs(run):
            self.outcomes[(job.round - 1) // self.stride, job.outcome] += 1
            if job.answered and job.end > job.start:
                place = math.floor(BINS_PER_DOUBLING * math.log2(job.end - job.start))
                self.lengths[place, job.outcome] += 1
            if lane := self.lanes.get(job.client):
                start, end = (job.start, job.end) if self.span else (job.round - 1, job.round)
                key = stretch(start, self.span or run.rounds), job.outcome
                first, last = lane.bars.get(key, (start, end))
                lane.bars[key] = min(first, start), max(last, end)
                lane.busy += job.answered * (job.end - job.start)
                lane.answers += job.answered


def _jobs(run: SavedRun) -> Iterator[JobSpan]:
    """A job's rows are adjacent: its parts down, then its parts up."""
    job, first = None, None
    names = ("round", "client", "outcome", "direction", "part", "sent_s", "arrived_s")
    for round, client, outcome, way, part, sent, arrived in read_rows(run.path, "messages", *names):
        # Under `async` one client may end several jobs in a round. Each repeats its first part.
        again = (way, part) == first and way != "peer"
        if job is None or again or (job.client, job.round, job.outcome) != (client, round, outcome):
            if job is not None:
                yield job
            job, first = JobSpan(round, client, outcome, sent or 0.0, sent or 0.0), (way, part)
        job.end = max(job.end, arrived or sent or 0.0)
        job.answered = way != "down"
    if job is not None:
        yield job


def lanes(
    jobs: JobHistory, changes: set[tuple[str, int]], clock: dict[int, float]
) -> Figure | None:
    """The timeline: a lane of jobs for each sampled client, with ticks where its task changes."""
    kept, names = jobs.lanes.kept, jobs.lanes.names()
    if not kept:
        return None
    names.sort(key=lambda name: round(kept[name].busy / (kept[name].answers or 1), 6))
    rows = [
        {"client": name, "outcome": outcome, "from": start, "to": end}
        for name, lane in kept.items()
        for (_, outcome), (start, end) in lane.bars.items()
    ]
    x = number("from", jobs.axis) if jobs.span else whole("from", "round")
    x["scale"] = {"nice": False}
    y = category("client", names, "client", scale={"paddingInner": 0.25})
    shared: Spec = {"x": x, "y": y, "color": _colour(rows)}
    shared["tooltip"] = tips("client", "outcome", **{"from": ".4~r", "to": ".4~r"})
    crowded = max(len(lane.bars) for lane in kept.values()) > 120
    bar = {"type": "bar", "stroke": "white", "strokeWidth": 0 if crowded else 0.8}
    # The table does not say when a dropped job stopped, so a bar would have no true end.
    lost = [row for row in rows if jobs.span and row["outcome"] == "dropped"]
    bars = [row for row in rows if not jobs.span or row["outcome"] != "dropped"]
    layers = [chart(bars, bar, x2={"field": "to"}, **shared)]
    timed = ", from its download to its upload, and the slowest clients are lowest"
    caption = f"Each bar is a job{timed if jobs.span else ''}."
    if lost:
        cross = {"type": "point", "shape": "cross", "angle": 45, "filled": True, "opacity": 1}
        layers.append(chart(lost, cross | {"size": 90}, **shared | {"x": x | {"field": "to"}}))
        caption += " A cross is a job that was dropped."
    moments = [
        (who, clock.get(when, jobs.span) if jobs.span else when) for who, when in sorted(changes)
    ]
    end = jobs.span or jobs.rounds
    if ticks := {(who, stretch(when, end)): {"client": who, "from": when} for who, when in moments}:
        step = {"type": "tick", "color": INK, "thickness": 2, "size": 17, "opacity": 1}
        layers.append(chart(list(ticks.values()), step, x=x, y=y))
        caption += " A black tick is a change of task."
    if jobs.lanes.partial:
        caption += f" These are {len(names)} clients, sampled from those that were asked."
    spec = {"layer": layers, "height": 17 * max(len(names), 4)}
    return Figure("timeline", "Timeline", caption, spec, wide=True)


def outcomes(jobs: JobHistory) -> Figure | None:
    """The jobs of each round, stacked by outcome, if any job was not merged."""
    wasted = sum(ended for (_, outcome), ended in jobs.outcomes.items() if outcome != "merged")
    if not wasted:
        return None
    x = whole("from", "round", scale={"nice": False})
    spec = _stacks(jobs.outcomes, lambda place: min(place * jobs.stride, jobs.rounds), x)
    caption = f"Over all clients, {wasted:,} of {jobs.outcomes.total():,} jobs were not merged."
    return Figure("outcomes", "What became of the jobs", caption, spec)


def lengths(jobs: JobHistory) -> Figure | None:
    """A histogram of all jobs' durations, which shows stragglers that the sampled lanes miss."""
    if len({place for place, _ in jobs.lengths}) < 2:
        return None
    x = number("from", jobs.axis, scale={"type": "log", "nice": False})
    spec = _stacks(jobs.lengths, lambda place: 2 ** (place / BINS_PER_DOUBLING), x)
    caption = "Every job that uploaded, on a logarithmic scale. Stragglers are on the right."
    return Figure("job-times", "How long the jobs took", caption, spec)


def _stacks(jobs: Counter[tuple[int, str]], edge: Callable[[int], float], x: Spec) -> Spec:
    """Bars of jobs by bin and outcome. `edge` says where a bin begins."""
    rows, stacked = [], Counter[int]()
    for place, outcome in sorted(jobs, key=lambda key: (key[1] != "merged", key)):
        ended, span = jobs[place, outcome], {"from": edge(place), "to": edge(place + 1)}
        height = {"low": stacked[place], "high": stacked[place] + ended}
        rows.append({"outcome": outcome, "jobs": ended, **span, **height})
        stacked[place] += ended
    sides = {"x": x, "x2": {"field": "to"}, "y": whole("low", "jobs"), "y2": {"field": "high"}}
    bar, tooltip = {"type": "rect", "stroke": "white", "strokeWidth": 0.4}, tips("outcome", "jobs")
    return chart(rows, bar, color=_colour(rows), tooltip=tooltip, **sides) | {"height": 170}


def _colour(rows: ChartData) -> Spec:
    seen = {row["outcome"] for row in rows}
    names = [name for name in OUTCOMES if name in seen] + sorted(seen - OUTCOMES.keys())
    colours = [OUTCOMES.get(name, INK) for name in names]
    return category("outcome", names, "outcome", scale={"range": colours})
