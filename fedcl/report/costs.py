"""The figures that come from `rounds.csv` and from the count of bytes."""

from collections.abc import Collection
from dataclasses import dataclass, field

from fedcl.report.charts import Rows, category, chart, hues, number, scored, sized, tips, whole
from fedcl.report.downsampling import stretch
from fedcl.report.formatting import size
from fedcl.report.page import Figure
from fedcl.report.record import Record
from fedcl.results.tables import read_rows

DIRECTIONS = {"up": "up", "down": "down", "peer": "between peers"}


@dataclass
class Progress:
    losses: Rows = field(default_factory=list)
    scores: Rows = field(default_factory=list)
    """Each with the bytes and the simulated time spent up to it."""
    clock: dict[int, float] = field(default_factory=dict)


def read_progress(run: Record, timed: Collection[int] = ()) -> Progress:
    """The last round of each stretch, and the clock at the end of the `timed` rounds."""
    losses, scores, clock, spent = {}, {}, {}, 0
    names = ("round", "train_loss", "score", "simulated_s", "up_bytes", "down_bytes", "peer_bytes")
    for round, loss, score, time, *sizes in read_rows(run.path, "rounds", *names):
        spent += sum(filter(None, sizes))
        place = stretch(round, run.rounds)
        if loss is not None and loss - loss == 0:
            losses[place] = {"round": round, "loss": loss}
        if score is not None and score - score == 0:
            scores[place] = {"round": round, "score": score, "bytes": spent, "seconds": time}
        if round in timed:
            clock[round] = time
    return Progress(list(losses.values()), list(scores.values()), clock)


def loss(progress: Progress) -> Figure | None:
    if len(progress.losses) < 2:
        return None
    spec = chart(
        progress.losses,
        "line",
        x=whole("round", "round", scale={"nice": False}),
        y=number("loss", "training loss", scale={"zero": False}),
        tooltip=tips("round", loss=".4~f"),
    )
    return Figure("loss", "Training loss", "Of the merged clients, weighted by their rows.", spec)


def against(run: Record, progress: Progress, cost: str) -> Figure | None:
    """The score against `bytes` or `seconds`."""
    rows = progress.scores
    if len(rows) < 2 or not rows[-1][cost]:
        return None
    what = "bytes sent" if cost == "bytes" else run.clock
    spec = chart(
        rows,
        {"type": "line", "point": {"size": 36 if len(rows) < 25 else 6}},
        x=sized(cost, what) if cost == "bytes" else number(cost, f"{what} (s)"),
        y=scored("score", run.score),
        tooltip=tips("round", score=run.score.format, **{cost: ",.3~s"}),
    )
    caption = "Over the tasks begun so far, in the rounds in which every client was scored."
    name = "score-bytes" if cost == "bytes" else "score-time"
    return Figure(name, f"Score against {what}", caption, spec)


def parts(run: Record) -> Figure | None:
    traffic = run.summary["communication"]
    rows = [
        {"direction": DIRECTIONS.get(way, way), "part": part, "bytes": sent, "size": size(sent)}
        for way, sizes in traffic["parts"].items()
        for part, sent in sizes.items()
    ]
    if not rows:
        return None
    spec = chart(
        rows,
        {"type": "bar", "height": {"band": 0.6}},
        x=sized("bytes", "bytes sent"),
        y=category("direction", (row["direction"] for row in rows)),
        color=hues("part", [row["part"] for row in rows], "part"),
        tooltip=tips("direction", "part", "size"),
    )
    caption = "Encoded lengths of all training traffic, with indices, scales and headers."
    return Figure("bytes", "Bytes by direction and part", caption, spec)
