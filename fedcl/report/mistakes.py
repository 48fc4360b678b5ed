"""The figures that show what a final model gets wrong: by label, or by predicted value."""

from collections import Counter

from fedcl.core.formats import read_json
from fedcl.report import charts
from fedcl.report.charts import category, chart, columns, number, tips
from fedcl.report.downsampling import natural
from fedcl.report.formatting import ScoreFormat, plain
from fedcl.report.page import Figure, HtmlTable
from fedcl.report.saved_run import SavedRun
from fedcl.results.record import is_deployed
from fedcl.results.tables import CONFUSION, read_rows

MOST_LABELS = 20
_RECALL = ScoreFormat("accuracy")


def blocks(run: SavedRun) -> list[Figure | HtmlTable | None]:
    """What a finished run has to show, be it a classifier or a regression."""
    if not run.finished:
        return []
    return _of_labels(run) if run.has("confusion") else [*_of_values(run), _targets(run)]


def _of_labels(run: SavedRun) -> list[Figure | HtmlTable | None]:
    cells = Counter[tuple[str, str]]()
    totals = Counter[str]()
    for label, predicted, rows in read_rows(run.path, "confusion", *CONFUSION):
        cells[label, predicted] += rows
        totals[label] += rows
    if not totals:
        return []
    recalls = {label: cells[label, label] / rows for label, rows in totals.items()}
    shown = sorted(sorted(recalls, key=recalls.__getitem__)[:MOST_LABELS], key=natural)
    note = ""
    if len(shown) < len(totals):
        note = f" Of {len(totals):,} labels, the {len(shown)} with the lowest scores are shown."
    scores = charts.dots({label: recalls[label] for label in shown}, "label", _RECALL)
    caption = "The share of each label's rows that are answered rightly, over all clients."
    by_label = Figure("labels", "Accuracy on each label", caption + note, scores)
    return [by_label, _confusion(cells, totals, shown, note)]


def _confusion(
    cells: Counter[tuple[str, str]], totals: Counter[str], shown: list[str], note: str
) -> Figure:
    rest = "(others)"
    kept = Counter[tuple[str, str]]()
    for (label, predicted), rows in cells.items():
        if label in shown:
            kept[label, predicted if predicted in shown else rest] += rows
    answers = list(shown)
    if any(predicted == rest for _, predicted in kept):
        answers.append(rest)
    grid = [
        {"label": label, "predicted": predicted, "rows": rows, "share": rows / totals[label]}
        | {"dark": rows > 0.55 * totals[label]}
        | ({"text": f"{rows:,}"} if len(shown) <= 10 else {})
        for (label, predicted), rows in kept.items()
    ]
    shade = {"scale": {"scheme": "blues", "domain": [0, 1]}, "legend": {"format": "~%"}}
    spec = charts.heatmap(
        grid,
        x=columns("predicted", answers, "predicted label"),
        y=category("label", shown, "true label"),
        colour=number("share", "of the label", **shade),
        tooltip=tips("label", "predicted", rows=",", share=".1%"),
        step=charts.row_height(len(shown)),
    )
    caption = "Scored rows by their true and their predicted label. The diagonal is right."
    return Figure("confusion", "Confusion matrix", caption + note, spec)


def _of_values(run: SavedRun) -> list[Figure]:
    file = run.path / "predictions.json"
    if not file.is_file() or (saved := read_json(file))["round"] != run.rounds:
        return []
    target = saved["target"]
    others = len(run.summary.get("targets", ())) > 1
    note = " This is the first target." if others else ""
    if (total := run.summary["scored"]["clients"]) > saved["clients"]:
        note += f" These are the rows of {saved['clients']} of {total:,} clients."
    edges = saved["edges"]
    cells = [
        {"actual": edges[x], "actual to": edges[x + 1], "rows": rows}
        | {"predicted": edges[y], "predicted to": edges[y + 1]}
        for x, y, rows in saved["cells"]
    ]
    scale = {"domain": [edges[0], edges[-1]], "nice": False, "zero": False}
    axes = {
        "x": number("actual", f"actual {target}", scale=scale),
        "y": number("predicted", f"predicted {target}", scale=scale),
    }
    shade = number("rows", "rows", scale={"scheme": "blues", "type": "sqrt"})
    sides = {"x2": {"field": "actual to"}, "y2": {"field": "predicted to"}}
    diagonal = [{"actual": end, "predicted": end} for end in (edges[0], edges[-1])]
    layers = [
        chart(cells, "rect", color=shade, tooltip=tips("rows"), **axes, **sides),
        chart(diagonal, {"type": "line", "color": charts.ORANGE, "strokeDash": [4, 3]}, **axes),
    ]
    caption = "Scored rows, counted in a grid. A right prediction lies on the dashed line." + note
    found = [Figure("predictions", "Predicted against actual", caption, {"layer": layers})]
    for place, course in enumerate(saved["over_time"], 1):
        points = [
            {"row": row, "line": line, "value": value}
            for line in ("actual", "predicted")
            for row, value in zip(course["row"], course[line], strict=True)
        ]
        names = ["actual", "predicted"]
        spec = chart(
            points,
            {"type": "line", "strokeWidth": 1.5},
            x=charts.whole("row", "scored rows, in order of time", scale={"nice": False}),
            y=number("value", target, scale={"zero": False}),
            color=charts.hues("line", names),
            strokeDash=category("line", names),
        )
        caption = f"Each point is the mean of about {course['rows']} successive scored rows."
        if len(saved["over_time"]) < total:
            caption += f" {len(saved['over_time'])} of {total:,} clients have such a chart."
        found.append(Figure(f"course-{place}", f"Over time at {course['client']}", caption, spec))
    return found


def _targets(run: SavedRun) -> HtmlTable | None:
    if not (targets := run.summary.get("targets")):
        return None
    rows = [
        (name, *(plain(errors[key]) for key in ("rmse", "mae", "r2")))
        for name, errors in targets.items()
    ]
    caption = "Over all scored rows, in each target's own unit."
    if is_deployed(run.summary):
        caption += " Sites send only sums of errors, so no chart shows their predictions."
    return HtmlTable("Error on each target", rows, ("target", "RMSE", "MAE", "R²"), 3, caption)
