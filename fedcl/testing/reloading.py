"""Scores a finished run's models again, after they have been saved and loaded as a user's are."""

from collections.abc import Iterator
from dataclasses import replace
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from fedcl.data.scaling import Scaling
from fedcl.evaluation.scoring import ScoringJob, job_scores
from fedcl.inference.trained import TrainedModel, TrainedRun
from fedcl.metrics.names import ScoredModel
from fedcl.results import RunFolder
from fedcl.server.outputs import write_models
from fedcl.testing.federation import Federation
from fedcl.training.context import TrainingContext


def reloaded_scores(run: Federation) -> Iterator[tuple[str, float, float | None]]:
    """For each of the last round's scores: what was scored, the record, and the loaded model's."""
    resolved = run.resolved
    last = run.coordinator.state.round
    context = TrainingContext(resolved, run.streams, reference=True)
    begun = resolved.timeline.begun(run.coordinator.state.client_table.clock).tolist()
    with TemporaryDirectory(prefix="fedcl-") as path:
        folder = RunFolder(path)
        folder.write_json("data.json", resolved.catalog.record)
        final_models = dict(run.coordinator.final_models()) if resolved.keeps_weights else {}
        write_models(folder, resolved, run.weights, final_models.items())
        saved = TrainedRun(path, scenario=resolved.filled)
        for row in run.tables["evaluations"]:
            client = resolved.roster.names.index(row["client"])
            position = row["position"] - 1
            if row["round"] != last or row["score"] is None or position >= begun[client]:
                continue
            kind: ScoredModel = row["model"]
            if kind != "global" and client not in final_models:
                continue  # a client that never trained has no model to save
            model = saved.model(row["client"], row["task"], kind)
            model.to(resolved.layout.device)
            known = range(begun[client])
            rows = context.rows(client, [position], row["split"])
            job = ScoringJob(resolved.layout.initial(), rows, None, client=client, known=known)
            which = f"the {kind} model of client {row['client']} on task {row['task']}"
            yield which, row["score"], _score(context, saved.scaling, model, job)


@torch.no_grad()
def _score(
    context: TrainingContext, scaling: Scaling, model: TrainedModel, job: ScoringJob
) -> float | None:
    if context.layout.model.variants > 1:  # a module's `forward` gives only the first of them
        return job_scores(context, [replace(job, weights=model.network.state_dict())], 1)[0]
    if not context.objective.probe:
        # The model must close the outputs of other tasks by itself.
        x, y, _ = context.fetch(job.rows)
        outputs = model.masked(model.unmasked(model.scaled(_unscaled(scaling, x))))
        return context.objective.score_of_rows(outputs, x, y)
    asked = replace(job, predict=lambda net, weights, x: model.from_stored(_unscaled(scaling, x)))
    return job_scores(context, [asked], 1)[0]


def _unscaled(scaling: Scaling, x: Tensor) -> Tensor:
    """The stored values behind the scaled inputs `x`."""
    scaler = scaling.on(x.shape[1:], x.device, torch.float64)
    x = x.double()
    x = x if scaler.divisor is None else x * scaler.divisor
    return x if scaler.shift is None else x + scaler.shift
