"""The score of a saved model on a file whose answers are known."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedcl.core.errors import InputError, suggest
from fedcl.data import Catalog, Indices
from fedcl.data.holdings import Shares
from fedcl.data.own.groups import first_row
from fedcl.data.own.records import Records
from fedcl.inference.predictions import assign
from fedcl.inference.trained import TrainedModel, TrainedRun, in_blocks
from fedcl.metrics.totals import TargetMetrics
from fedcl.objectives.final import FinalCounts, StatisticSums, add_up, figures

_log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """What `fedcl evaluate --json` prints."""

    version: str | None
    """The model's version. None if the rows were answered by several `versions`."""
    versions: list[str]
    rows: int
    score: str
    """The name of the score."""
    metrics: dict[str, float | None]
    """`pooled` is the score over all rows. The others are as in a run's summary."""
    targets: TargetMetrics | None


@torch.no_grad()
def evaluate(run: TrainedRun, file: Path, client: str | None, task: str | None) -> Evaluation:
    """Score each row of `file` with the model that `predict` would use for it."""
    assigned = assign(run, file, client, task, answered=True)
    unseen = assigned.unseen
    catalog = _with_unknown_labels(run.catalog, unseen.records)
    objective = run.layout.objective.for_data(catalog)
    shares = Shares.of(np.arange(len(unseen.rows)), assigned.groups, len(assigned.models))
    targets = unseen.targets.standardised() if unseen.targets else None
    versions = []
    scores = []
    answers = []
    counts: list[FinalCounts] = []
    for group in assigned.models:
        model = assigned.model_of(group)
        versions.append(model.version)
        for inputs, stored in in_blocks(model, unseen.inputs, shares[group]):
            x = model.scaled(stored)
            rows = unseen.rows[inputs]
            if targets is None:
                y = _answers(model, catalog, unseen.records, rows)
            else:
                y = torch.from_numpy(targets[rows])
                y = y if y.is_floating_point() else y.long()
            outputs = model.masked(model.unmasked(x))
            outputs = _with_closed_outputs(outputs, catalog.outputs - run.catalog.outputs)
            scores.append(objective.scores(outputs, x, y).double())
            if objective.tally:
                answers.append(objective.answers(outputs, x, y))
            if (statistics := objective.statistics(outputs, x, y)) is not None:
                counts.append(StatisticSums.of("global", statistics.double()))
    if tally := objective.tally:
        by_row = torch.cat(answers).numpy().T
        as_one_job = np.vstack([np.zeros_like(by_row[:1]), by_row])
        counts.append(tally.count("global", as_one_job, np.zeros(1, np.int64), catalog))
    found = figures(objective, add_up(objective, counts, 1))
    metrics: dict[str, float | None] = {
        "pooled": objective.mean_score(float(torch.cat(scores).mean()))
    }
    metrics |= {str(name): value for name, value in found.metrics.items()}
    distinct = list(dict.fromkeys(versions))
    return Evaluation(
        version=distinct[0] if len(distinct) == 1 else None,
        versions=distinct,
        rows=len(unseen.rows),
        score=objective.score,
        metrics=metrics,
        targets=found.targets,
    )


def _with_unknown_labels(catalog: Catalog, records: Records) -> Catalog:
    """The catalog with an output for each label that the model has none for, and never gives."""
    labels = records.roles.get("label")
    if labels is None:
        return catalog
    known = catalog.record["labels"]
    unknown = [labels.names[code] for code in np.unique(labels.codes)]
    unknown = [name for name in unknown if name not in set(known)]
    rows = np.isin(labels.codes, [labels.names.index(name) for name in unknown])
    if unknown:
        where = records.place(first_row(labels, labels.names.index(unknown[0])))
        cause = f"{where}: the model does not know the label '{unknown[0]}'"
        hint = suggest(unknown[0], known[:50])
        if rows.all():
            raise InputError(f"{cause}, nor any other of this file. {hint}", "data.label")
        _log.warning("%s. Such rows count as wrong (%d of them). %s", cause, rows.sum(), hint)
    absent = [name for name in labels.names if name not in catalog.output_names]
    return replace(catalog, output_names=(*catalog.output_names, *absent))


def _with_closed_outputs(outputs: Tensor, added: int) -> Tensor:
    return functional.pad(outputs, (0, added), value=-torch.inf) if added else outputs


def _answers(model: TrainedModel, catalog: Catalog, records: Records, rows: Indices) -> Tensor:
    """The rows' labels as training gives them to the objective."""
    if not model.labels:  # The inputs are their own answers.
        return torch.zeros(len(rows), dtype=torch.int64)
    # Where a label has several outputs, those that are open to this model come last, and so count.
    outputs = {name: at for at, name in enumerate(catalog.output_names)}
    for task in catalog.record["model"]["tasks"]:
        outputs |= {name: at for at, name in enumerate(task.get("labels", ()))}
    is_open = model.masked(torch.zeros(len(model.labels))).isfinite().tolist()
    outputs |= {name: at for at, name in enumerate(model.labels) if is_open[at]}
    labels = records.roles["label"]
    return torch.tensor([outputs[name] for name in labels.names])[labels.codes[rows]]
