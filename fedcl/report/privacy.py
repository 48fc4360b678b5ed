"""How reports show differential privacy: a run's guarantee, and a comparison's price for it."""

from collections import defaultdict
from collections.abc import Sequence

from fedcl.core.formatting import size
from fedcl.report import charts
from fedcl.report.comparison_figures import ComparisonFigures, SavedRow
from fedcl.report.formatting import pairs
from fedcl.report.page import Figure, HtmlTable, Tile
from fedcl.report.saved_run import SavedRun
from fedcl.results.privacy import NO_PRIVACY, statement

_NOISE = ("privacy", "privacy.epsilon", "privacy.noise_multiplier")
"""The varied keys that move a row along the axis of epsilon."""


def tiles(run: SavedRun) -> list[Tile]:
    """The headline figure of a private run."""
    if not (privacy := run.summary.get("privacy")):
        return []
    detail = f"for each {privacy['unit']}, at delta {privacy['delta']:g}"
    if privacy["simulated"]:
        detail += ", simulated"
    return [Tile("Epsilon", f"{privacy['epsilon']:.3g}", detail)]


def alerts(run: SavedRun) -> list[str]:
    """What the top of a private simulation's report must say."""
    return [NO_PRIVACY] if run.summary.get("privacy", {}).get("simulated") else []


def table(run: SavedRun) -> HtmlTable | None:
    """The guarantee of a private run, and the numbers from which it follows."""
    if not (privacy := run.summary.get("privacy")):
        return None
    numbers = {key: f"{v:.6g}" if isinstance(v, float) else v for key, v in privacy.items()}
    numbers.pop("statement", None)
    return HtmlTable("Privacy", pairs(numbers), caption=statement(privacy))


def against_epsilon(drawn: ComparisonFigures) -> Figure | None:
    """The score against the epsilon that was spent, with a line for rows that differ only in it."""
    lines: dict[tuple[str, str], list[SavedRow]] = defaultdict(list)
    for entry in drawn.entries:
        if entry.get("score") is not None:
            lines[_series(entry), entry.row.get("privacy_unit") or "none"].append(entry)
    units = {unit for _, unit in lines}
    private = charts.ChartData()
    plain = charts.ChartData()
    for (name, unit), entries in lines.items():
        if unit == "none":
            said = "no privacy"
        elif len(units - {"none"}) > 1:
            said = unit
        else:
            said = ""
        series = f"{', '.join(filter(None, [name, said]))}: {_bytes(entries)}"
        for entry in entries:
            point = entry.estimate("score", "mean", "ci") | {"series": series}
            point |= {"epsilon": entry.row.get("privacy_epsilon"), "sent": _bytes([entry])}
            (plain if unit == "none" else private).append(point)
    if len(private) < 2:
        return None
    ticks = sorted({float(f"{point['epsilon']:.2g}") for point in private})
    x = charts.number(
        "epsilon",
        "epsilon spent (lower is more private)",
        scale={"type": "log", "padding": 20, "nice": False},
        axis={"values": ticks, "format": "~g"},
    )
    reach = [point[key] for point in (*private, *plain) for key in ("low", "mean", "high")]
    y = charts.scored("mean", drawn.score, reach)
    names = [point["series"] for point in (*private, *plain)]
    legend = {"orient": "bottom", "direction": "vertical", "labelLimit": charts.HALF}
    told_apart = charts.series("series", names, "bytes sent", legend=legend)
    shared = {"y": y, "color": told_apart["color"]}
    tooltip = charts.tips("row", "sent", epsilon=".3~g", mean=drawn.score.format)
    ends = {"y": y | {"field": "low"}, "y2": {"field": "high"}}
    layers = [
        charts.chart(private, charts.dotted_line(1), x=x, y=y, tooltip=tooltip, **told_apart),
        charts.chart(plain, {"type": "rule", "strokeDash": [4, 3]}, **shared),
        charts.chart([p for p in private if p["low"] is not None], "rule", x=x, **shared | ends),
    ]
    caption = "Means over seeds, with 95% confidence intervals where there are several."
    caption += f" {NO_PRIVACY}"
    spec = {"layer": [layer for layer in layers if layer["data"]["values"]]}
    return Figure(f"privacy{drawn.suffix}", "Score against privacy", caption + drawn.basis(), spec)


def _series(entry: SavedRow) -> str:
    varied = entry.row["variation"].items()
    others = [f"{key.rsplit('.')[-1]}={value}" for key, value in varied if key not in _NOISE]
    return ", ".join([entry.row["method"], *others])


def _bytes(entries: Sequence[SavedRow]) -> str:
    sent = sorted(entry.get("total_bytes") or 0 for entry in entries)
    return " to ".join(dict.fromkeys([size(sent[0]), size(sent[-1])]))
