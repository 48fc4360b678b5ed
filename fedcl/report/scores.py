"""The figures that come from `evaluations.csv`."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from fedcl.report import charts
from fedcl.report.charts import category, chart, columns, hues, number, scored, tips, whole
from fedcl.report.downsampling import evenly, natural, stretch
from fedcl.report.formatting import Score, count, ordinal
from fedcl.report.page import Figure
from fedcl.report.record import Record
from fedcl.results.tables import read_rows

MOST_TASKS = 20
MOST_BARS = 20


@dataclass
class Mean:
    """A mean from which a value can be taken again. One that is not finite hides it meanwhile."""

    total: float = 0.0
    terms: int = 0
    broken: int = 0

    def add(self, value: float, times: int = 1) -> None:
        self.terms += times
        if math.isfinite(value):
            self.total += times * value
        else:
            self.broken += times

    @property
    def value(self) -> float | None:
        return self.total / self.terms if self.terms and not self.broken else None


class Scores:
    """The headline model's scores, by a task's position in each client's own order."""

    def __init__(self, run: Record, watched: Collection[str] = ()) -> None:
        self.score = run.score
        self.curve: dict[int, tuple[int, dict[int, float | None]]] = {}
        self.matrix: defaultdict[tuple[int, int], Mean] = defaultdict(Mean)
        self.changes: set[tuple[str, int]] = set()
        """The rounds in which the `watched` clients left a task for the next."""
        self.latest: defaultdict[str, dict[int, float]] = defaultdict(dict)
        self.begun: dict[str, int] = {}
        self._names: dict[int, str | None] = {}
        self._now: defaultdict[int, Mean] = defaultdict(Mean)
        self._scored_in: dict[str, int] = {}
        self._read(run, watched)

    def _read(self, run: Record, watched: Collection[str]) -> None:
        wanted, moment, ends = run.summary["scored"]["model"], None, []
        names = ("model", "round", "client", "stage", "boundary", "position", "task", "score")
        for row in read_rows(run.path, "evaluations", *names):
            model, round, client, stage, boundary, position, task, score = row
            if model != wanted:
                continue
            if round != moment:
                self._plot(moment, run.rounds)
                moment = round
            self._scored_in[client] = round
            if self._names.setdefault(position, task) != task:
                self._names[position] = None
            self.begun[client] = max(self.begun.get(client, 0), stage if boundary else position)
            if boundary and stage == position and client in watched:
                ends.append((client, round, stage))
            if score is None:
                continue
            if boundary:
                self.matrix[stage, position].add(score)
            if position <= stage + 1:  # round 0 also scores tasks that are far ahead
                if position in self.latest[client]:
                    self._now[position].add(self.latest[client][position], -1)
                self.latest[client][position] = score
                self._now[position].add(score)
        finished = run.summary["status"] == "finished"
        last = run.summary["scored"].get("round", moment) if finished else moment
        # As in the summary, the final figures leave out a client's scores of an earlier model.
        for client in [name for name, round in self._scored_in.items() if round != last]:
            earlier = self.latest.pop(client, {})
            for position, score in earlier.items() if finished and moment == last else ():
                self._now[position].add(score, -1)
        self._plot(moment, run.rounds)
        self.changes = {(who, when) for who, when, stage in ends if stage < self.begun[who]}

    def _plot(self, round: int | None, last: int) -> None:
        if round is not None:
            means = {position: mean.value for position, mean in self._now.items()}
            self.curve[stretch(round, last)] = round, means

    @property
    def tasks(self) -> int:
        return max(self.begun.values(), default=0)

    @property
    def same_order(self) -> bool:
        return None not in self._names.values()

    def label(self, position: int) -> str:
        name = self._names.get(position)
        return name if self.same_order and name is not None else ordinal(position)

    def long_label(self, position: int) -> str:
        label = self.label(position)
        return f"task {label}" if label.isdecimal() else label

    def last(self) -> tuple[dict[str, float], dict[int, float | None]]:
        """The last scores of the tasks begun: the means by client, and by position."""
        clients: defaultdict[str, Mean] = defaultdict(Mean)
        positions: defaultdict[int, Mean] = defaultdict(Mean)
        for client, scores in self.latest.items():
            for position, score in scores.items():
                if position <= self.begun[client]:
                    clients[client].add(score)
                    positions[position].add(score)
        finite = {name: mean.value for name, mean in clients.items() if mean.value is not None}
        return finite, {position: mean.value for position, mean in positions.items()}

    def shown(self) -> tuple[list[int], str]:
        """The positions that fit in a chart, and what to say of them."""
        positions = evenly(range(1, self.tasks + 1), MOST_TASKS)
        note = "" if self.same_order else " Clients have their own orders, so tasks go by place."
        if len(positions) < self.tasks:
            note += f" {len(positions)} of {self.tasks} tasks are shown."
        return positions, note


def over_time(scores: Scores) -> Figure | None:
    positions, note = scores.shown()
    # Where later tasks cannot be scored ahead, the first one's climb would only squash the rest.
    ahead = scores.tasks == 1 or (1, 2) in scores.matrix
    rows = [
        {"round": round, "task": scores.label(position), "score": means[position]}
        for round, means in scores.curve.values()
        for position in positions
        if means.get(position) is not None and (round or ahead)
    ]
    if not rows:
        return None
    several = len(positions) > 1
    labels = [scores.label(position) for position in positions]
    spec = chart(
        rows,
        {"type": "line", "point": {"size": 36 if len(scores.curve) < 25 else 6}},
        x=whole("round", "round", scale={"nice": False}),
        y=scored("score", scores.score),
        color=hues("task", labels, "task", **({} if several else {"legend": None})),
        tooltip=tips("task", "round", score=scores.score.format),
    )
    if not several:
        return Figure("scores", "Score over time", "The mean over clients.", spec)
    since = ", from just before each task begins" if ahead else ""
    caption = f"The mean of the clients' latest scores{since}."
    return Figure("scores", "Score on each task over time", caption + note, spec)


def matrix(scores: Scores) -> Figure | None:
    positions, note = scores.shown()
    if len(positions) < 2:
        return None
    score, (_, last) = scores.score, scores.last()
    stages = {0: "untrained"} | {p: f"after {scores.long_label(p)}" for p in positions[:-1]}
    values = {
        (stages[stage], position): mean.value
        for (stage, position), mean in sorted(scores.matrix.items())
        if stage in stages
    } | {("at the end", position): value for position, value in last.items()}
    known = {key: v for key, v in values.items() if v is not None and key[1] in positions}
    if not known:
        return None
    low, high = (0.0, 1.0) if score.is_accuracy else (min(known.values()), max(known.values()))
    cells = [
        {"when": when, "task": scores.label(position), "score": value}
        | ({"text": _short(score, value)} if len(positions) <= 10 else {})
        | {"dark": (value - low if score.is_accuracy else high - value) > 0.55 * (high - low)}
        for (when, position), value in known.items()
    ]
    scale = {"scheme": "blues", "domain": [low, high], "reverse": not score.is_accuracy}
    legend = {"format": "~%"} if score.is_accuracy else {}
    y = category("when", (when for when, _ in known))
    spec = charts.heatmap(
        cells,
        columns("task", [scores.label(position) for position in positions], "scored task"),
        y,
        number("score", score.name, scale=scale, legend=legend),
        tips("when", "task", score=score.format),
        step=min(60, 240 // len(y["scale"]["domain"])),
    )
    caption = "Read down a column to see a task learnt, then kept or forgotten. Darker is better."
    return Figure("matrix", "Task matrix", caption + note, spec)


def by_client(scores: Scores) -> Figure | None:
    finals, score = scores.last()[0], scores.score
    if len(finals) < 2:
        return None
    if len(finals) > MOST_BARS:
        spec = charts.histogram(list(finals.values()), scored("from", score))
    else:
        spec = _dots({name: finals[name] for name in sorted(finals, key=natural)}, "client", score)
    caption = f"The mean over its own tasks, for each of {count(len(finals), 'client')}."
    return Figure("clients", "Final score of each client", caption, spec)


def by_task(run: Record, scores: Scores) -> Figure | None:
    """Only where the other charts, which go by position, cannot name the tasks."""
    known = [(task, value) for task, value in run.summary["tasks"].items() if value is not None]
    if scores.same_order or not known:
        return None
    shown = dict(evenly(known, MOST_TASKS))
    note = f" {len(shown)} of {len(known)} tasks are shown." if len(shown) < len(known) else ""
    caption = "The mean over the clients that began it." + note
    return Figure("tasks", "Final score on each task", caption, _dots(shown, "task", run.score))


def _dots(values: dict[str, float], kind: str, score: Score) -> charts.Spec:
    x = scored("score", score)
    x["scale"]["padding"] = 48
    label = {"type": "text", "align": "left", "dx": 9, "fontSize": 11, "color": charts.INK}
    return {
        "data": {"values": [{kind: name, "score": value} for name, value in values.items()]},
        "encoding": {"x": x, "y": category(kind, values, kind, axis={"grid": True})},
        "layer": [
            charts.layer({"type": "circle", "size": 90, "opacity": 1}, tooltip=tips(kind)),
            charts.layer(label, text=number("score", format=score.format)),
        ],
    }


def _short(score: Score, value: float) -> str:
    return f"{100 * value:.1f}" if score.is_accuracy else f"{value:.1f}"
