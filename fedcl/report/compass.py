"""The CLEVA-Compass as a chart: a star and a ring for each method."""

import math
from collections.abc import Mapping
from typing import Any

from fedcl.report import cleva
from fedcl.report.charts import (
    COLOURS,
    FAINT,
    HALF,
    INK,
    SOFT,
    ChartData,
    Spec,
    category,
    chart,
    number,
)
from fedcl.report.page import Figure, HtmlTable
from fedcl.report.saved_run import SavedRun

MOST = 6
HEIGHT = 460
RADII = (7, 48, 92)
"""Of the three levels. The first is above 0, so that a lone spoke has a width."""
RING = (170, 190)


def figure(runs: Mapping[str, SavedRun]) -> Figure | None:
    """The compass of the first few runs, each under its method's name."""
    if not runs:
        return None
    shown = dict(list(runs.items())[:MOST])
    stars = {name: cleva.assumed(run) for name, run in shown.items()}
    rings = {name: cleva.measured(run) for name, run in shown.items()}
    axes = list(next(iter(stars.values())))
    measures = list(next(iter(rings.values())))
    legend = {"orient": "bottom", "columns": 3, "offset": 0} if len(shown) > 1 else None
    colour = category("method", shown, scale={"range": COLOURS}, legend=legend)
    dashes = category("method", shown, legend=legend)
    told_apart = {"stroke": colour, "fill": colour, "strokeDash": dashes}
    corners = [
        _at(place / len(axes), RADII[finding.level], method=name, place=place)
        for name, star in stars.items()
        for place, finding in enumerate(star.values())
    ]
    outline = {"type": "line", "interpolate": "linear-closed", "strokeJoin": "round"}
    order = {"field": "place", "type": "quantitative"}
    layers = [
        *_web(len(axes), outline, order),
        *_ring(rings),
        _drawn(corners, outline | {"fillOpacity": 0.18}, **told_apart, order=order),
        _labels(axes, 0, RADII[-1] + 7, INK),
        _labels(measures, 0.5, RING[1] + 7, SOFT),
    ]
    caption = (
        "The star is what was assumed: the inner level is supervised, and the outer unsupervised. "
        "The ring is filled for what was measured."
    )
    if len(shown) > 1:
        caption += " Its lanes are the methods in order, from the inside."
    if len(shown) < len(runs):
        caption += f" The first {MOST} of {len(runs)} methods are shown."
    spec = {"layer": layers, "height": HEIGHT, "autosize": "pad", "padding": 0}
    return Figure("compass", "CLEVA-Compass", caption, spec, pictorial=True)


def reasons(run: SavedRun) -> HtmlTable:
    """The table that explains one run's level on each axis."""
    rows = [(axis, cleva.LEVELS[f.level], f.reason) for axis, f in cleva.assumed(run).items()]
    missing = ", ".join(name for name, known in cleva.measured(run).items() if not known)
    caption = f"Read from the run's files. Not measured: {missing}."
    return HtmlTable(
        "Why the compass looks so", rows, ("axis", "level", "because"), caption=caption
    )


def levels(runs: Mapping[str, SavedRun]) -> HtmlTable | None:
    """The table of several methods' levels side by side."""
    stars = {name: cleva.assumed(run) for name, run in list(runs.items())[:MOST]}
    if not stars:
        return None
    rows = [
        (axis, *(cleva.LEVELS[star[axis].level] for star in stars.values()))
        for axis in next(iter(stars.values()))
    ]
    caption = "From each method's first run. Where they differ, the scores are not like for like."
    if len(stars) < len(runs):
        caption += f" The first {MOST} of {len(runs)} methods are shown."
    return HtmlTable("What each method assumed", rows, ("axis", *stars), caption=caption)


def _at(turn: float, radius: float, **more: Any) -> dict[str, Any]:
    """The point at a fraction of a turn, clockwise from the top, and a radius in pixels."""
    x = radius * math.sin(turn * math.tau)
    y = radius * math.cos(turn * math.tau)
    return {"x": round(x, 1), "y": round(y, 1), **more}


def _drawn(rows: ChartData, mark: Spec, **encoding: Any) -> Spec:
    """A layer whose `x` and `y` are in pixels from the centre."""
    x, y = (
        number(name, axis=None, scale={"domain": [-side / 2, side / 2], "nice": False})
        for name, side in (("x", HALF), ("y", HEIGHT))
    )
    return chart(rows, mark, x=x, y=y, **encoding)


def _web(axes: int, outline: Spec, order: Spec) -> list[Spec]:
    levels = [_at(p / axes, r, level=r, place=p) for r in RADII[1:] for p in range(axes)]
    spokes = [_at(place / axes, RADII[-1]) for place in range(axes)]
    thin = {"stroke": "#c9d0da", "strokeWidth": 1}
    return [
        _drawn(spokes, {"type": "rule", **thin}, x2={"datum": 0}, y2={"datum": 0}),
        _drawn(levels, outline | thin, detail={"field": "level"}, order=order),
    ]


def _ring(rings: Mapping[str, dict[str, bool]]) -> list[Spec]:
    depth = (RING[1] - RING[0]) / len(rings)
    rows = [
        {
            "from": math.tau * (place + 0.03) / len(ring),
            "to": math.tau * (place + 0.97) / len(ring),
            "inner": RING[0] + depth * lane,
            "outer": RING[0] + depth * (lane + 1) - 0.7,
            "paint": COLOURS[lane] if known else FAINT,
        }
        for lane, ring in enumerate(rings.values())
        for place, known in enumerate(ring.values())
    ]
    fields = {"theta": "from", "theta2": "to", "radius": "outer", "radius2": "inner"}
    mark = {channel: {"expr": f"datum['{field}']"} for channel, field in fields.items()}
    return [chart(rows, {"type": "arc", **mark, "fill": {"expr": "datum.paint"}})]


def _labels(labels: list[str], offset: float, radius: float, colour: str) -> Spec:
    """Labels spaced around a circle, facing outwards. `offset` turns them by part of a step."""
    rows = []
    for place, text in enumerate(labels):
        lines = text.rsplit(" ", 1)
        row = _at((place + offset) / len(labels), radius)
        side = "left" if row["x"] > 15 else "right" if row["x"] < -15 else "center"
        lift = 6 * (len(lines) - 1) + 6 * len(lines) * row["y"] / radius
        rows.append(row | {"y": row["y"] + lift, "text": lines, "side": side})
    mark = {"type": "text", "fontSize": 11, "lineHeight": 12, "color": colour}
    return _drawn(rows, mark | {"align": {"expr": "datum.side"}}, text={"field": "text"})
