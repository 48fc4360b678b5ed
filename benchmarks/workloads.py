"""The FedAvg workloads on MNIST that every speed figure is measured on."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fedcl
from fedcl.data import build_streams
from fedcl.methods import Layout

LR = 0.05


@dataclass(frozen=True)
class Workload:
    model: str
    clients: int
    per_round: int
    batch_size: int

    def scenario(self, rounds: int) -> dict[str, Any]:
        return {
            "data": "mnist",
            "clients": {"count": self.clients, "sampling": {"per_round": self.per_round}},
            "model": self.model,
            "training": {"lr": LR, "batch_size": self.batch_size},
            "schedule": {"rounds_per_task": rounds},
            "evaluation": {"every": "end"},
            "checkpoint": {"every": "never"},
        }


WORKLOADS = {
    "silo": Workload("mlp", clients=100, per_round=100, batch_size=10),
    "device": Workload("mlp", clients=1000, per_round=100, batch_size=10),
    "conv": Workload("cnn", clients=500, per_round=50, batch_size=20),
}


class Problem:
    """A workload as the peers take it: fedcl's own partition and first weights, as plain torch
    objects that stay on the device."""

    def __init__(self, work: Workload, device: str) -> None:
        scenario = fedcl.load_scenario(work.scenario(1))
        streams = build_streams(
            scenario.data, scenario.tasks, scenario.clients.partition, work.clients, 0
        ).to(torch.device(device), torch.float32)

        def read(rows: np.ndarray) -> tuple[Tensor, Tensor]:
            return streams.fetch(rows, np.zeros_like(rows))

        everyone = range(work.clients)
        self.work = work
        self.shards = [read(streams.rows(client, 0, "train")) for client in everyone]
        self.test = read(np.concatenate([streams.rows(client, 0, "test") for client in everyone]))
        layout = Layout(scenario.model, streams.catalog, 0, torch.device(device), torch.float32)
        self.model: nn.Module = layout.module

    def train(self, client: int) -> int:
        """One epoch of `model` on a client's rows, as anyone would write it."""
        x, y = self.shards[client]
        sgd = torch.optim.SGD(self.model.parameters(), lr=LR)
        for rows in torch.randperm(len(y), device=y.device).split(self.work.batch_size):
            loss = nn.functional.cross_entropy(self.model(x[rows]), y[rows])
            sgd.zero_grad()
            loss.backward()
            sgd.step()
        return len(y)

    @torch.no_grad()
    def accuracy(self) -> float:
        x, y = self.test
        return (self.model(x).argmax(1) == y).double().mean().item()
