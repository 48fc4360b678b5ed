"""The look that all charts share, and pieces of Vega-Lite specifications.

Users' names appear only as data and in scale domains, never in an expression or as a field's name.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from fedcl.report.formatting import Score

Spec = dict[str, Any]
Rows = list[dict[str, Any]]

HALF, WHOLE = 532, 1110
INK, SOFT, FAINT = "#1c2430", "#5b6675", "#e1e5eb"
BLUE, ORANGE, GREEN, RED = "#2563a8", "#e08a1e", "#2a9d78", "#cc4444"
COLOURS = [
    BLUE, ORANGE, GREEN, RED, "#8561c5", "#4fb3d9", "#8c6240", "#d673b0", "#9aa52c", "#6b7785"
]  # fmt: skip

CONFIG: Spec = {
    "font": "Helvetica, Arial, sans-serif",
    "aria": False,
    "view": {"stroke": None},
    "mark": {"color": BLUE},
    "range": {"category": COLOURS},
    "axis": {
        "labelColor": SOFT,
        "titleColor": SOFT,
        "titleFontWeight": "normal",
        "labelFontSize": 11,
        "titleFontSize": 12,
        "gridColor": "#eef0f4",
        "domainColor": FAINT,
        "tickColor": FAINT,
        "labelLimit": 200,
    },
    "axisQuantitative": {"tickCount": 6},
    "axisDiscrete": {"ticks": False, "domain": False, "labelPadding": 6},
    "legend": {
        "labelColor": SOFT,
        "titleColor": SOFT,
        "titleFontWeight": "normal",
        "labelFontSize": 11,
        "labelLimit": 170,
        "gradientThickness": 10,
        "symbolOpacity": 1,
    },
}


def chart(rows: Rows, mark: str | Spec, **encoding: Any) -> Spec:
    return {"data": {"values": rows}, **layer(mark, **encoding)}


def layer(mark: str | Spec, **encoding: Any) -> Spec:
    return {"mark": mark, "encoding": encoding}


def number(field: str, title: str | None = None, **more: Any) -> Spec:
    return {"field": field, "type": "quantitative", "title": title, **more}


def whole(field: str, title: str, **more: Any) -> Spec:
    return number(field, title, axis={"tickMinStep": 1, "format": ",d"}, **more)


def category(field: str, names: Iterable[Any], title: str | None = None, **more: Any) -> Spec:
    """Names, in the order given."""
    scale = {"domain": list(dict.fromkeys(names)), **more.pop("scale", {})}
    return {"field": field, "type": "nominal", "title": title, "scale": scale, **more}


def columns(field: str, names: Sequence[str], title: str | None) -> Spec:
    """Names along the bottom, turned if they are long and thinned if they are many."""
    angle = -40 if len(names) * max(map(len, names), default=0) > 64 and len(names) < 50 else 0
    axis = {"labelAngle": angle, "labelOverlap": not angle, "labelSeparation": 4, "labelLimit": 90}
    return category(field, names, title, axis=axis)


def hues(field: str, names: Sequence[str], title: str | None = None, **more: Any) -> Spec:
    """A colour for each name. Past the palette's end, a gradient keeps them apart."""
    many = {"scheme": "turbo"} if len(set(names)) > len(COLOURS) else {}
    return category(field, names, title, scale=many, **more)


def scored(field: str, score: Score) -> Spec:
    axis = {"format": "~%"} if score.is_accuracy else {}
    return number(field, score.title, scale={"zero": False}, axis=axis)


def sized(field: str, title: str, **more: Any) -> Spec:
    label = r"replace(format(datum.value, '~s'), /([\d.]+)/, '$1 ') + 'B'"
    return number(field, title, axis={"labelExpr": label, "labelOverlap": True}, **more)


def tips(*fields: str, **formats: str) -> list[Spec]:
    shown = [{"field": field, "type": "nominal"} for field in fields]
    return shown + [number(field, field, format=format) for field, format in formats.items()]


def heatmap(cells: Rows, x: Spec, y: Spec, colour: Spec, tooltip: list[Spec], step: int) -> Spec:
    """Cells may have a `text`, which is written in white on those that are `dark`."""
    ink = {"condition": {"test": "datum.dark", "value": "white"}, "value": INK}
    border = {"stroke": "white", "strokeWidth": 1 if len(x["scale"]["domain"]) < 50 else 0}
    layers = [layer({"type": "rect", **border}, color=colour, tooltip=tooltip)]
    if any("text" in cell for cell in cells):
        mark = {"type": "text", "fontSize": 11, "limit": 70}
        layers.append(layer(mark, text={"field": "text"}, color=ink, tooltip=tooltip))
    return {
        "data": {"values": cells},
        "height": step * len(y["scale"]["domain"]),
        "encoding": {"x": x, "y": y},
        "layer": layers,
    }


def histogram(values: Sequence[float], x: Spec, bins: int = 30) -> Spec:
    """How many clients have each value. `x` is the axis, on the field `from`."""
    low, high = min(values), max(values)
    width = (high - low) / bins or abs(low) / 100 or 0.01
    if all(isinstance(value, int) for value in values):
        low, width = low - 0.5, math.ceil((high - low + 1) / bins)
    counts = Counter(min(int((value - low) / width), bins - 1) for value in values)
    rows = [
        {"from": low + place * width, "to": low + (place + 1) * width, "clients": clients}
        for place, clients in sorted(counts.items())
    ]
    return chart(
        rows,
        {"type": "rect", "stroke": "white"},
        x=x,
        x2={"field": "to"},
        y=whole("clients", "clients"),
        y2={"datum": 0},
        tooltip=tips("clients", **{"from": ".3~f", "to": ".3~f"}),
    )
