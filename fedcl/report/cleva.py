"""What a run assumed and measured, on the axes of the CLEVA-Compass (Mundt et al., ICLR 2022)."""

from typing import NamedTuple

from fedcl.report.formatting import count, leaves
from fedcl.report.record import Record

NO, SUPERVISED, UNSUPERVISED = range(3)
LEVELS = ("no", "supervised", "unsupervised")


class Finding(NamedTuple):
    level: int
    reason: str


def assumed(run: Record) -> dict[str, Finding]:
    """The inner star."""
    by_labels = SUPERVISED if run.score.is_accuracy else UNSUPERVISED
    return {
        "multiple models": _models(run),
        "federated": _federated(run),
        "online": _online(run, by_labels),
        "open world": Finding(NO, "No unknown inputs are to be rejected."),
        "multiple modalities": Finding(NO, "All tasks have one kind of input."),
        "active data query": Finding(NO, "The learner does not choose its rows."),
        "task order discovery": Finding(NO, "The scenario sets the order."),
        "task agnostic": _agnostic(run),
        "episodic memory": _declared(run, "rehearses", by_labels, "trains on past rows"),
        "generative": _declared(run, "generative", SUPERVISED, "trains on generated rows")
        if run.score.is_accuracy
        else Finding(UNSUPERVISED, "The model is a density of the inputs."),
        "uncertainty": Finding(NO, "No uncertainty is estimated."),
    }


def measured(run: Record) -> dict[str, bool]:
    """The outer ring: whether the folder holds each measure."""
    summary = run.summary
    known = {key for key, _ in leaves(summary["metrics"])}
    resources = " ".join(key for key, _ in leaves(summary.get("resources") or {}))
    return {
        "compute time": summary["time"].get("wall_s") is not None,
        "MAC operations": "operations" in resources or "compute_efficiency" in known,
        "communication": "communication" in summary,
        "forgetting": "forgetting" in known,
        "forward transfer": "forward_transfer" in known,
        "backward transfer": "backward_transfer" in known,
        "openness": False,
        "parameters": summary.get("parameters") is not None,
        "memory": "model_bytes" in resources or "model_size_efficiency" in known,
        "stored data": "stored" in resources or "sample_storage_efficiency" in known,
        "generated data": False,
        "optimisation steps": False,
        "per-task metrics": any(score is not None for score in summary["tasks"].values()),
        "task order": run.has("holdings"),
        "data per task": run.has("holdings"),
    }


def _who(run: Record, trait: str) -> str:
    return " and ".join(m["kind"] for m in run.summary.get("methods", ()) if m.get(trait))


def _declared(run: Record, trait: str, level: int, deed: str) -> Finding:
    if who := _who(run, trait):
        return Finding(level, f"{who} {deed}.")
    return Finding(NO, f"No method declares that it {deed}.")


def _keeps_tasks_apart(run: Record) -> bool:
    per_task = any((run.path / "clients").glob("*/*.safetensors"))
    return per_task and run.summary["scored"]["model"] == "local"


def _models(run: Record) -> Finding:
    if _keeps_tasks_apart(run):
        return Finding(SUPERVISED, "The task's label picks its own parameters.")
    if run.summary["scored"]["model"] != "global" and run.scenario["clients"]["count"] > 1:
        return Finding(UNSUPERVISED, "Each client is scored with its own model.")
    return Finding(NO, "One model is scored on every task.")


def _federated(run: Record) -> Finding:
    clients = run.scenario["clients"]["count"]
    if clients > 1 and run.sent:
        return Finding(UNSUPERVISED, f"{count(clients, 'client')} exchange updates, not rows.")
    return Finding(NO, "Nothing passes between clients.")


def _online(run: Record, level: int) -> Finding:
    training, rounds = run.scenario["training"], run.scenario["schedule"]["rounds_per_task"]
    one_round = set(rounds if isinstance(rounds, list) else [rounds]) == {1}
    one_pass = training["steps"] is None and training["epochs"] in (None, 1)
    if one_round and one_pass and run.scenario["schedule"]["kind"] == "sync":
        return Finding(level, "A task is one pass over its rows.")
    return Finding(NO, "A task's rows may be seen many times.")


def _agnostic(run: Record) -> Finding:
    if len(run.summary["tasks"]) < 2:
        return Finding(NO, "No second task was scored.")
    own_outputs = run.scenario["tasks"]["setting"] == "task" and run.score.is_accuracy
    if own_outputs or _keeps_tasks_apart(run):
        return Finding(NO, "Scoring is told the task.")
    if who := _who(run, "needs_task_labels"):
        return Finding(NO, f"{who} must be told the task.")
    return Finding(SUPERVISED, "Scoring is not told the task, but training is.")
