"""Scores a finished run's models again, after they have been saved and loaded as a user's are."""

from collections.abc import Iterator
from dataclasses import replace
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from fedcl.client.messages import Scored
from fedcl.client.scoring import Question, mean_scores
from fedcl.client.site import Site
from fedcl.data.scaling import Scaling
from fedcl.results import RunFolder
from fedcl.results.trained import TrainedModel, TrainedRun
from fedcl.server.outputs import write_models
from fedcl.testing.federation import Federation


def reloaded_scores(run: Federation) -> Iterator[tuple[str, float, float]]:
    """For each of the last round's scores: what was scored, the record, and the loaded model's."""
    plan, last = run.plan, run.coordinator.standing.round
    site = Site(run.streams, plan.layout, plan.scenario.training, plan.shared, reference=True)
    begun = plan.timeline.begun(run.coordinator.standing.register.clock).tolist()
    with TemporaryDirectory(prefix="fedcl-") as path:
        folder = RunFolder(path)
        folder.write_json("data.json", plan.catalog.record)
        legacies = dict(run.coordinator.legacies()) if plan.keeps_weights else {}
        write_models(folder, plan, run.weights, legacies.items())
        saved = TrainedRun(path, scenario=plan.filled)
        for row in run.tables["evaluations"]:
            client, position = plan.roster.names.index(row["client"]), row["position"] - 1
            if row["round"] != last or row["score"] is None or position >= begun[client]:
                continue
            kind: Scored = row["model"]
            if kind != "global" and client not in legacies:
                continue  # a client that never trained has no model to save
            model = saved.model(row["client"], row["task"], kind)
            model.to(plan.layout.device)
            known = range(begun[client])
            rows = site.rows(client, [position], row["split"])
            question = Question(plan.layout.initial(), rows, None, client=client, known=known)
            which = f"the {kind} model of client {row['client']} on task {row['task']}"
            yield which, row["score"], _score(site, saved.scaling, model, question)


@torch.no_grad()
def _score(site: Site, scaling: Scaling, model: TrainedModel, question: Question) -> float:
    if site.objective.supervised:
        # The model must close the outputs of other tasks by itself.
        x, y, _ = site.fetch(question.rows)
        return float(site.objective.scores([model(_unscaled(scaling, x))], x, y).double().mean())
    if site.layout.model.variants > 1:  # a module's `forward` gives only the first of them
        return mean_scores(site, [replace(question, weights=model.network.state_dict())], 1)[0]
    asked = replace(question, predict=lambda net, weights, x: model(_unscaled(scaling, x)))
    return mean_scores(site, [asked], 1)[0]


def _unscaled(scaling: Scaling, x: Tensor) -> Tensor:
    """The values that a user would give for the scaled inputs `x`."""
    scaler, x = scaling.on(x.shape[1:], x.device, torch.float64), x.double()
    x = x if scaler.divisor is None else x * scaler.divisor
    return x if scaler.shift is None else x + scaler.shift
