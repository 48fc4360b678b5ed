"""From a scenario to its plan and its data, on a device."""

from typing import Any

import torch

from fedcl.core.errors import InputError
from fedcl.data import Streams, build_streams
from fedcl.scenario import Scenario
from fedcl.scenario.resolved import ResolvedScenario


def prepare(
    scenario: Scenario,
    device: torch.device,
    agreed: dict[str, Any] | None = None,
    site: str | None = None,
) -> tuple[ResolvedScenario, Streams]:
    """`agreed` keeps the columns and scaling of own files as they were settled. `site` is the one
    client whose rows are here."""
    clients = scenario.clients
    streams = build_streams(
        scenario.data,
        scenario.tasks,
        clients.partition,
        clients.count,
        scenario.seed,
        agreed=agreed,
        site=site,
    )
    return ResolvedScenario(scenario, streams.catalog, streams.roster, device, streams), streams


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"unknown device '{name}'. Choose from: auto, cpu, cuda.")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda was asked for, but torch finds no CUDA device")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())
