"""Who is measured after a round, and the rows of `resources.csv` that come of it."""

from typing import Any

import numpy as np

from fedcl.client.inspector import why_no_features
from fedcl.client.messages import Inspection
from fedcl.server.plan import Plan
from fedcl.server.runtime import Runtime
from fedcl.server.standing import Standing


def inspect(plan: Plan, standing: Standing, runtime: Runtime) -> list[tuple[Any, ...]]:
    """A row for each task that has just ended, of each client that has ever trained.

    This comes before `evaluate`, which takes note of those ends.
    """
    register, roster = standing.register, plan.roster
    stage = plan.timeline.finished(register.clock)
    due = np.flatnonzero((stage > register.stage) & (register.position >= 0)).tolist()
    if not due:
        return []
    wanted = "trace_overlap" in plan.scenario.evaluation.asked
    model = plan.models[0] if wanted and not why_no_features(plan.layout, plan.methods) else None
    weights = standing.weights if model == "global" else {}
    inspections = [
        Inspection(client, position, model, weights)
        for client in due
        for position in range(register.stage[client], stage[client])
    ]
    rows = []
    for asked, used in zip(inspections, runtime.inspect(inspections), strict=True):
        if used is None:
            continue
        task = plan.catalog.tasks[roster.orders[asked.client][asked.position]].name
        rows.append((
            standing.round, roster.names[asked.client], asked.position + 1, task, used.parameters,
            used.model_bytes, used.state_bytes, used.stored_bytes, used.data_bytes,
            used.operations, used.pass_operations, " ".join(map(str, used.curve)),
            used.trace_overlap,
        ))  # fmt: skip
    return rows
