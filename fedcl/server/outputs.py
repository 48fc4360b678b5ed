"""The files that a run leaves beside its tables: the summary and the models."""

import platform
from collections import defaultdict
from collections.abc import Iterable, Mapping
from importlib.metadata import version
from typing import Any, Literal

import torch

from fedcl.client.examiner import Legacy
from fedcl.client.inspector import why_no_features
from fedcl.core.errors import suggest
from fedcl.core.metric_names import NEED_CLASSIFIER, NEED_REFERENCE
from fedcl.core.tensors import Tensors
from fedcl.network import WEIGHTS
from fedcl.results import FORMAT, RunFolder, summarise
from fedcl.results.captions import missing_clients
from fedcl.results.summary import Classified
from fedcl.results.tables import read_rows
from fedcl.results.trained import file_names
from fedcl.scenario import dump_scenario
from fedcl.server.plan import Plan

Status = Literal["finished", "interrupted", "failed"]
_CARD = ("kind", "stores", "reveals", "rehearses", "generative", "needs_task_labels")


def write_inputs(folder: RunFolder, plan: Plan) -> None:
    folder.write_text("scenario.yaml", dump_scenario(plan.filled))
    folder.write_json("data.json", plan.catalog.record)


def write_summary(
    folder: RunFolder,
    plan: Plan,
    status: Status,
    wall_s: float,
    facts: dict[str, Any],
    notes: Iterable[str],
    classified: Mapping[str, Classified],
    error: str | None = None,
) -> list[str]:
    """Write `summary.json`. Returns the notes that it has beyond `notes`, which are about it."""
    summary = summarise(
        folder, plan.layout.model.objective.score, plan.models[0], finished=status == "finished",
        clients=map(str, plan.roster.names), classified=classified,
    )  # fmt: skip
    added = [missing] if (missing := missing_clients(summary)) else []
    summary["time"]["wall_s"] = wall_s
    summary["unmeasured"] = {
        name: _why_unmeasured(name, folder, plan, "wire" in facts)
        for name in plan.scenario.evaluation.asked
        if status == "finished" and summary["metrics"][name] is None
    }
    if "wire" in facts:
        summary["communication"]["wire"] = facts["wire"]
    device = plan.layout.device
    environment = {
        **{package: version(package) for package in ("fedcl", "torch", "flwr", "numpy")},
        "python": platform.python_version(),
        "platform": platform.platform(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
        "threads": torch.get_num_threads(),
        **{key: value for key, value in facts.items() if key not in ("notes", "wire")},
    }
    head = {"format": FORMAT, "name": plan.scenario.name, "status": status, "error": error}
    notes = [*notes, *added]
    tail = {"parameters": plan.layout.parameters, "notes": notes, "environment": environment}
    methods = [{key: getattr(method, key) for key in _CARD} for method in plan.methods]
    folder.write_json("summary.json", head | summary | {"methods": methods} | tail)
    return added


def unsent_parts(folder: RunFolder, plan: Plan) -> list[str]:
    """A strategy names its parts only by sending them, so a misspelt one shows only at the end."""
    named = plan.scenario.compression.parts
    if not named:
        return []
    sent = {part for [part] in read_rows(folder.path, "messages", "part")} - {WEIGHTS}
    return [
        f"compression.parts names '{name}', and no such part was sent. {suggest(name, sent)}"
        for name in sorted(named.keys() - sent)
    ]


def _why_unmeasured(metric: str, folder: RunFolder, plan: Plan, deployed: bool) -> str:
    if metric in NEED_CLASSIFIER and plan.layout.model.objective.score != "accuracy":
        return "it is defined only where the score is accuracy"
    if metric in NEED_REFERENCE and deployed:
        return "it needs a second run as its reference, which real sites are not asked for"
    if metric in NEED_REFERENCE and not (folder.path / "reference.csv").is_file():
        return "the reference could not be trained"
    if metric == "trace_overlap" and (reason := why_no_features(plan.layout, plan.methods)):
        return reason
    if plan.timeline.tasks.max() == 1:
        return "it is not defined for this one task"
    if plan.scenario.evaluation.every == "end":
        return "evaluation.every: end leaves out the scores that it needs"
    return "the figures that it needs are missing, or not finite"


def write_models(
    folder: RunFolder, plan: Plan, weights: Tensors, legacies: Iterable[tuple[int, Legacy]]
) -> None:
    if plan.has_global:
        folder.write_tensors("model.safetensors", plan.layout.state_dict(weights))
    tables: dict[str, list[dict[str, Any]]] = defaultdict(list)
    client_files = file_names(plan.roster.names)
    task_files = file_names(task.name for task in plan.catalog.tasks)
    for client, legacy in legacies if plan.keeps_weights else ():
        name = plan.roster.names[client]
        stem = f"clients/{client_files[name]}"
        folder.write_tensors(f"{stem}.safetensors", legacy.model)
        for position, model in legacy.tasks.items():
            task = plan.catalog.tasks[plan.roster.orders[client][position]].name
            folder.write_tensors(f"{stem}/{task_files[task]}.safetensors", model)
        for table, rows in legacy.tables.items():
            tables[table] += [{"client": name} | row for row in rows]
    for table, rows in tables.items():
        folder.write_table(f"{table}.csv", list(rows[0]), [list(row.values()) for row in rows])
