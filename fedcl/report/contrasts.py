"""The figures of a comparison."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from fedcl.report import costs
from fedcl.report.charts import (
    INK,
    SOFT,
    Rows,
    Spec,
    category,
    chart,
    hues,
    number,
    scored,
    sized,
    tips,
    whole,
)
from fedcl.report.formatting import Score, size
from fedcl.report.page import Figure
from fedcl.report.record import Record

_FRONTS = {"total_bytes": "pareto_bytes", "simulated_s": "pareto_time"}


@dataclass(frozen=True)
class Entry:
    """A row of `comparison.json`, and its finished runs."""

    label: str
    row: dict[str, Any]
    records: Sequence[Record]

    @property
    def model(self) -> str | None:
        """The model that was scored. An earlier release's table leaves that to the runs."""
        return self._scored("model")

    @property
    def split(self) -> str | None:
        """Whether `test` or `validation` rows were scored."""
        return self._scored("split")

    @property
    def common(self) -> bool:
        """Whether its score is on all clients' rows together."""
        return self.row.get("scored_rows") == "common"

    @property
    def owner(self) -> str:
        """Whether its model is `global` or `personal`. It is empty if that is not known."""
        return "" if self.model is None else "global" if self.model == "global" else "personal"

    def _scored(self, key: str) -> str | None:
        recorded = (record.summary["scored"][key] for record in self.records)
        return self.row.get(f"scored_{key}") or next(recorded, None)

    def get(self, figure: str, statistic: str = "mean") -> float | None:
        return self.row.get(f"{figure}_{statistic}")

    def by_seed(self, figure: str) -> dict[int, float]:
        values = {run["seed"]: run["figures"].get(figure) for run in self.row["runs"]}
        return {seed: value for seed, value in values.items() if value is not None}


@dataclass(frozen=True)
class Contrasts:
    """Entries that were scored alike. `everyone` sets the colours, so that all figures agree."""

    entries: Sequence[Entry]
    score: Score
    everyone: Sequence[Entry]
    suffix: str

    def basis(self, figure: str = "score") -> str:
        """A sentence on the models and the rows behind a figure. Only `score` has common rows."""
        first, owners = self.entries[0], sorted({entry.owner for entry in self.entries} - {""})
        if not owners:
            return ""
        models = f" Of {' and '.join(owners)} models"
        if first.common and figure == "score":
            return f"{models}, on all clients' {first.split} rows together."
        unlike = ", which favour personal models" if len(owners) > 1 else ""
        return f"{models}, on each client's own {first.split} rows{unlike}."

    def estimates(self, figure: str) -> Figure | None:
        means = [
            {
                "row": e.label,
                "mean": mean,
                "low": e.get(figure, "ci_low"),
                "high": e.get(figure, "ci_high"),
            }
            for e in self.entries
            if (mean := e.get(figure)) is not None
        ]
        if not means:
            return None
        seeds = [
            {"row": entry.label, "mean": value}
            for entry in self.entries
            if entry.get(figure) is not None
            for value in entry.by_seed(figure).values()
        ]
        x = scored("mean", self.score) if figure == "score" else self._gap("forgetting")
        title = f"Final {self.score.name}" if figure == "score" else "Forgetting"
        caption = "The dot is the mean, the line its 95% confidence interval, and each tick a seed."
        caption = caption if len(seeds) > len(means) else "One seed each."
        caption += self.basis(figure)
        return Figure(figure + self.suffix, title, caption, self._intervals(means, seeds, x))

    def differences(self) -> Figure | None:
        baseline = next((entry for entry in self.entries if entry.row.get("baseline")), None)
        others = [
            e for e in self.entries if e is not baseline and e.get("score", "diff") is not None
        ]
        if baseline is None or not others:
            return None
        fields = {"mean": "diff", "low": "diff_ci_low", "high": "diff_ci_high"}
        means = [
            {"row": e.label} | {k: e.get("score", f) for k, f in fields.items()} for e in others
        ]
        base = baseline.by_seed("score")
        seeds = [
            {"row": entry.label, "mean": value - base[seed]}
            for entry in others
            for seed, value in entry.by_seed("score").items()
            if seed in base
        ]
        spec = self._intervals(means, seeds, self._gap(f"difference in {self.score.title}"))
        zero = chart([{}], {"type": "rule", "color": SOFT, "strokeDash": [3, 3]}, x={"datum": 0})
        spec["layer"].append(zero)
        caption = "Seed by seed. An interval that crosses 0 does not show a difference."
        caption = caption if len(seeds) > len(means) else "One seed each, so it may be chance."
        caption += self.basis()
        title = f"Paired difference from {baseline.label}"
        return Figure(f"differences{self.suffix}", title, caption, spec)

    def curves(self) -> Figure | None:
        rows = []
        for entry in self.entries:
            scores = defaultdict(list)
            for record in entry.records:
                for point in costs.read_progress(record).scores:
                    scores[point["round"]].append(point["score"])
            rows += [
                {"row": entry.label, "round": round, "score": sum(values) / len(values)}
                | {"low": min(values), "high": max(values)}
                for round, values in scores.items()
                if len(values) == entry.row["seeds_finished"]
            ]
        rounds = len({row["round"] for row in rows})
        if rounds < 2:
            return None
        x, y = whole("round", "round", scale={"nice": False}), scored("score", self.score)
        band = {"x": x, "y": y | {"field": "low"}, "y2": {"field": "high"}, "color": self._colour()}
        line = {"type": "line", "point": {"size": 36 if rounds < 25 else 6}}
        tooltip = tips("row", "round", score=self.score.format)
        layers = [
            {"mark": {"type": "area", "opacity": 0.15}, "encoding": band},
            {
                "mark": line,
                "encoding": {"x": x, "y": y, "color": self._colour(), "tooltip": tooltip},
            },
        ]
        caption = "Over the tasks begun so far. The band runs from the lowest seed to the highest."
        caption += self.basis("curve")
        spec = {"data": {"values": rows}, "layer": layers}
        return Figure(f"curves{self.suffix}", "Score over time", caption, spec)

    def front(self, cost: str) -> Figure | None:
        rows: Rows = [
            {"row": entry.label, "score": entry.get("score"), "cost": entry.get(cost), "front": on}
            for entry in self.entries
            if (on := entry.row.get(_FRONTS[cost])) is not None
        ]
        if not any(row["cost"] for row in rows):
            return None
        spent = [row["cost"] for row in rows]
        wide = min(spent) > 0 and max(spent) > 30 * min(spent)
        scale = {"padding": 16, "nice": False} | ({"type": "log"} if wide else {"zero": False})
        name, what = (
            ("bytes", "bytes sent") if cost == "total_bytes" else ("time", "simulated time")
        )
        x = sized("cost", what) if cost == "total_bytes" else number("cost", f"{what} (s)")
        x["scale"], y = scale, scored("score", self.score)
        y["scale"]["padding"] = 16
        best = [row for row in rows if row["front"]]
        stairs = {"type": "line", "interpolate": "step-after", "color": SOFT, "strokeDash": [4, 3]}
        layers = [
            chart(best, stairs | {"strokeWidth": 1}, x=x, y=y),
            chart(best, {"type": "point", "size": 300, "color": INK, "strokeWidth": 1}, x=x, y=y),
            chart(
                rows,
                {"type": "circle", "size": 120, "opacity": 0.9},
                x=x,
                y=y,
                color=self._colour(),
                tooltip=tips("row", score=self.score.format, cost=".3~s"),
            ),
        ]
        caption = "Ringed points are the Pareto front: nothing else scores as well for less."
        caption += self.basis()
        title = f"Score against {what}"
        return Figure(f"pareto-{name}{self.suffix}", title, caption, {"layer": layers})

    def _gap(self, title: str) -> Spec:
        if not self.score.is_accuracy:
            return number("mean", title, scale={})
        axis = {"labelExpr": "format(100 * datum.value, '~g')"}
        return number("mean", f"{title} (percentage points)", scale={}, axis=axis)

    def _colour(self, **more: Any) -> Spec:
        legend: Spec = {"legend": {"values": [entry.label for entry in self.entries]}} | more
        return hues("row", [entry.label for entry in self.everyone], **legend)

    def _intervals(self, means: Rows, seeds: Rows, x: Spec) -> Spec:
        x["scale"]["padding"] = 12
        y = category("row", (row["row"] for row in means), axis={"grid": True})
        colour, shown = self._colour(legend=None), self.score.format
        ranged = [row for row in means if row["low"] is not None]
        dot, tooltip = {"type": "circle", "size": 130, "opacity": 1}, tips("row", mean=shown)
        layers = [
            chart(seeds, {"type": "tick", "color": SOFT, "size": 14, "thickness": 1}, x=x, y=y),
            chart(means, dot, x=x, y=y, color=colour, tooltip=tooltip),
        ]
        if ranged:
            ends = {"x": x | {"field": "low"}, "x2": {"field": "high"}}
            layers.insert(0, chart(ranged, {"type": "rule", "size": 3}, y=y, color=colour, **ends))
        return {"layer": layers, "height": _height(len(self.entries))}


def traffic(entries: Sequence[Entry]) -> Figure | None:
    rows: Rows = [
        {"row": entry.label, "direction": name, "bytes": sent, "size": size(sent)}
        for entry in entries
        for way, name in costs.DIRECTIONS.items()
        if (sent := entry.get(f"{way}_bytes"))
    ]
    if not rows:
        return None
    greys = {"range": ["#3d4a5c", "#9aa7b8", "#3b8f99"]}
    spec = chart(
        rows,
        {"type": "bar", "height": {"band": 0.6}},
        x=sized("bytes", "bytes sent"),
        y=category("row", (entry.label for entry in entries if entry.row["seeds_finished"])),
        color=category("direction", (row["direction"] for row in rows), "direction", scale=greys),
        tooltip=tips("row", "direction", "size"),
    ) | {"height": _height(len(entries))}
    return Figure("bytes", "Bytes by direction", "Means over the finished seeds.", spec)


def _height(rows: int) -> int:
    return max(200, 22 * rows)
