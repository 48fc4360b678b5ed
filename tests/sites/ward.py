"""One site with a table that grows by the month, to which a test hands models of its choice."""

import json

import numpy as np
import pandas as pd
import torch

import fedcl
from fedcl.data.placements import beside
from fedcl.executor import prepare
from fedcl.sites.client.gate import Gate, Offer
from fedcl.training.context import TrainingContext

CPU = torch.device("cpu")


def month_of(number, rows=200):
    """A row is `high` exactly if its pulse is over 100. Its dose is a tenth of its pulse."""
    draw = np.random.default_rng(number)
    pulse = 100 + draw.choice([-1, 1], rows) * draw.uniform(10, 30, rows).round(1)
    return pd.DataFrame(
        {
            "site": "north",
            "month": f"m{number:03}",
            "pulse": pulse,
            "weight": draw.normal(70, 10, rows).round(1),
            "state": np.where(pulse > 100, "high", "low"),
            "dose": pulse / 10 + draw.normal(0, 0.1, rows),
        }
    )


def rule(slope=1.0):
    """A linear model of (pulse, weight) that is always right, or wrong if `slope` is negative."""
    weight = torch.tensor([[slope, 0.0], [-slope, 0.0]])
    return {"head.weight": weight, "head.bias": torch.zeros(2)}


class Ward:
    def __init__(self, folder, data=None, **sections):
        self.file = folder / "north.csv"
        self.state = folder / "state"
        self.state.mkdir()
        (self.state / "site.json").write_text(json.dumps({"format": 2, "client": "north"}))
        source = {"kind": "files", "path": str(self.file), "client": "site", "task": "month"}
        source |= data or {"label": "state", "features": ["pulse", "weight"]}
        self.settings = {"data": source, "model": "linear", "schedule": {"rounds_per_task": 2}}
        self.settings |= sections
        self.months = []
        self.notes = []
        self.agreement = None

    def add(self, *months):
        self.months += months
        pd.concat(self.months).to_csv(self.file, index=False)
        resolved, streams = prepare(fedcl.load_scenario(self.settings), CPU, self.agreement)
        agreement = resolved.catalog.record["agreement"]
        tasks = [task.name for task in resolved.catalog.tasks]
        memory = {name: rows.with_trained(tasks) for name, rows in streams.placements.items()}
        self.agreement = beside(agreement, memory)
        self.context = TrainingContext(resolved, streams)
        return self

    def offer(self, weights, final_models=(), **more):
        gate = Gate(self.state, self.context, 0, self.notes.append)
        begun = len(self.months)
        return gate.offer(Offer(weights=weights, final_models=final_models, begun=begun, **more))
