"""The chart of a comparison that varies `compression.bits`: a line for each method."""

from fedcl.report import charts
from fedcl.report.charts import ChartData, chart, scored, sized, tips
from fedcl.report.comparison_figures import ComparisonFigures, SavedRow
from fedcl.report.page import Figure

_BITS = "compression.bits"


def frontier(drawn: ComparisonFigures) -> Figure | None:
    """The score against the bytes both ways. None unless the bits were varied."""
    entries = [
        entry
        for entry in drawn.entries
        if _BITS in entry.row["variation"]
        and entry.get("total_bytes")
        and entry.get("score") is not None
    ]
    if not entries:
        return None
    rows: ChartData = [
        {
            "method": _line(entry),
            "bits": entry.row["variation"][_BITS],
            "bytes": entry.get("total_bytes"),
            "score": entry.get("score"),
            "cheapest": bool(entry.row.get("cheapest")),
        }
        for entry in entries
    ]
    x = sized(
        "bytes", "bytes sent, up and down", scale={"type": "log", "padding": 24, "nice": False}
    )
    y = scored("score", drawn.score, (row["score"] for row in rows))
    series = charts.series("method", [_line(entry) for entry in drawn.everyone])
    tooltip = tips("method", "bits", score=drawn.score.format, bytes=".3~s")
    ring = {"type": "point", "size": 300, "color": charts.INK, "strokeWidth": 1}
    label = {"type": "text", "dy": -15, "fontSize": 10}
    layers = [
        chart(rows, "line", x=x, y=y, color=series["color"]),
        chart(rows, charts.point(70), x=x, y=y, tooltip=tooltip, **series),
        chart(rows, label, x=x, y=y, color=series["color"], text={"field": "bits"}),
    ]
    if cheapest := [row for row in rows if row["cheapest"]]:
        layers.append(chart(cheapest, ring, x=x, y=y))
    caption = (
        "Each point is labelled with its bits for each value. A ring marks a method's cheapest "
        f"setting that scores nearly as well as its best.{drawn.basis()}"
    )
    return Figure(f"frontier{drawn.suffix}", "Score against bytes sent", caption, {"layer": layers})


def _line(entry: SavedRow) -> str:
    """The method, and the varied keys other than the bits."""
    others = (f"{key}={value}" for key, value in entry.row["variation"].items() if key != _BITS)
    return ", ".join([entry.row["method"], *others])
