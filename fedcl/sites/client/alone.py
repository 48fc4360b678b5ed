"""The model that a site would have without its federation, for its report to compare with."""

import math
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedcl.client.messages import Job
from fedcl.client.state import ClientState
from fedcl.core import archive
from fedcl.core.disk import deny_others
from fedcl.core.tensors import Tensors
from fedcl.data import Streams
from fedcl.executor import ClientExecutor
from fedcl.inference.predictor import Predictor
from fedcl.scenario import Scenario
from fedcl.scenario.resolved import ResolvedScenario, resolve

ALONE = "alone.safetensors"
MOST_PERIODS = 12
"""A model that starts afresh, as after a new label, gets the steps of at most so many periods."""


def train_alone(
    site: Path, resolved: ResolvedScenario, streams: Streams, client: int, begun: int
) -> Predictor:
    """Go on training the site's own model, which is never sent.

    Each period adds as many steps as the site has taken for the federation, on batches from all its
    rows so far. So the model forgets nothing, and a period costs no more as the years go by.
    """
    scenario = _without_federation(resolved, streams, client, begun)
    alone = resolve(scenario, resolved.catalog, resolved.roster, resolved.layout.device)
    record = resolved.catalog.record
    shapes = {name: list(tensor.shape) for name, tensor in alone.layout.initial(client).items()}
    form = archive.digest([record["columns"], record["scaling"], record.get("targets"), shapes])
    weights, learned = _read(site / ALONE, form, alone)
    rounds_per_period = math.ceil(resolved.rounds / len(resolved.roster.orders[client]))
    rounds = rounds_per_period * min(max(begun - learned, 1), MOST_PERIODS)
    executor = ClientExecutor(alone, streams, client=client)
    state = ClientState(weights=weights)
    job = Job(
        serial=0, client=client, round=0, repeat=0, position=begun - 1, closes=False, payload={}
    )
    for done in range(rounds):
        progress = done, rounds
        job = replace(job, round=done, repeat=begun, of_task=progress, of_run=progress)
        [(_, state)] = executor.train([(job, state)])
    archive.replace({"form": form, "periods": begun, "weights": state.weights}, site / ALONE)
    deny_others(site / ALONE)
    trained = alone.layout.initial(client) | state.weights
    return Predictor(alone.layout, (), alone.layout.state_dict(trained, client))


def _without_federation(
    resolved: ResolvedScenario, streams: Streams, client: int, begun: int
) -> Scenario:
    scenario = resolved.scenario
    recent = range(max(begun - MOST_PERIODS, 0), begun)
    sizes = [len(streams.rows(client, position, "train")) for position in recent]
    usual = int(np.median([rows for rows in sizes if rows] or [1]))
    batch = scenario.training.batch_rows(usual)
    work = {"batch_size": batch, "steps": math.ceil(scenario.training.examples(usual) / batch)}
    values = {
        **{key: getattr(scenario, key) for key in ("seed", "data", "tasks", "model")},
        "training": scenario.training.model_copy(update=work),
        "clients": {"count": resolved.clients, "partition": scenario.clients.partition},
        "strategy": "local",
        "learner": "cumulative",
    }
    return Scenario.model_validate(values, context={"base": scenario.base})


def _read(file: Path, form: str, alone: ResolvedScenario) -> tuple[Tensors, int]:
    """The weights so far, and how many periods they have learned. Nothing if they no longer fit."""
    try:
        saved = archive.read(file, (), alone.layout.device) if file.is_file() else None
    except archive.DamagedError:
        saved = None
    if saved is None or saved["form"] != form:
        return {}, 0
    is_finite = all(tensor.isfinite().all() for tensor in saved["weights"].values())
    return (saved["weights"], saved["periods"]) if is_finite else ({}, 0)
