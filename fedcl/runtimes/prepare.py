"""From a scenario to its plan and its data, on a device."""

import torch

from fedcl.core.errors import InputError
from fedcl.data import Streams, build_streams
from fedcl.scenario import Scenario
from fedcl.server import Plan


def prepare(scenario: Scenario, device: torch.device) -> tuple[Plan, Streams]:
    clients = scenario.clients
    streams = build_streams(
        scenario.data, scenario.tasks, clients.partition, clients.count, scenario.seed
    )
    return Plan(scenario, streams.catalog, streams.roster, device), streams


def choose_device(name: str) -> torch.device:
    if name not in ("auto", "cpu", "cuda"):
        raise InputError(f"unknown device '{name}'. Choose from: auto, cpu, cuda.")
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda was asked for, but torch finds no CUDA device")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())
