"""The FedAvg workloads on MNIST that every speed figure is measured on."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import fedcl
from fedcl.core.randomness import generator
from fedcl.data import build_streams
from fedcl.data.examples import Examples
from fedcl.data.sources.mnist import Mnist
from fedcl.methods import Layout


class Sample(Mnist):
    """The first `train` and `test` images of MNIST, resized to `shape`."""

    train: int
    test: int
    shape: tuple[int, int, int] = (1, 28, 28)

    def read(self) -> Examples:
        whole = super().read()
        rows = np.r_[: self.train, np.flatnonzero(whole.is_test)[: self.test]]
        images = torch.from_numpy(np.asarray(whole.inputs)[rows])
        images = nn.functional.interpolate(images, self.shape[1:], mode="bilinear")
        inputs = images.repeat(1, self.shape[0], 1, 1).numpy()
        return replace(whole, inputs=inputs, labels=whole.labels[rows], is_test=whole.is_test[rows])


class Transformer(nn.Module):
    """Two of torch's encoder layers over the rows of an image, as a user would write it."""

    def __init__(self, input_shape: tuple[int, ...], outputs: int) -> None:
        super().__init__()
        self.embed = nn.Linear(input_shape[2], 64)
        self.places = nn.Parameter(0.02 * torch.randn(input_shape[1], 64))
        layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
        self.blocks = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.head = nn.Linear(64, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.embed(x[:, 0]) + self.places).mean(1))


@dataclass(frozen=True, eq=False)
class Workload:
    model: str
    clients: int
    per_round: int
    batch_size: int
    training: Mapping[str, Any]
    rounds: int
    """How many rounds a measurement plays."""
    sample: Mapping[str, Any] | None = None
    """The options of `Sample`, or None for all of MNIST."""

    def scenario(self, rounds: int) -> dict[str, Any]:
        return {
            "data": {"kind": f"{__name__}:Sample", **self.sample} if self.sample else "mnist",
            "clients": {"count": self.clients, "sampling": {"per_round": self.per_round}},
            "model": self.model,
            "training": {**self.training, "batch_size": self.batch_size},
            "schedule": {"rounds_per_task": rounds},
            "evaluation": {"every": "end"},
            "checkpoint": {"every": "never"},
        }


SGD = {"lr": 0.05}
MOMENTUM = {"lr": 0.01, "momentum": 0.9}
ADAM = {"optimizer": "adam", "lr": 1e-3}
_DIGITS = {"train": 20 * 600, "test": 2000}
_SEQUENCES = {"train": 20 * 80, "test": 2000, "shape": (1, 16, 16)}
_PHOTOS = {"train": 4 * 96, "test": 100, "shape": (3, 32, 32)}
WORKLOADS = {
    "silo": Workload("mlp", 100, 100, 10, SGD, 3),
    "device": Workload("mlp", 1000, 100, 10, SGD, 7),
    "conv": Workload("cnn", 500, 50, 20, SGD, 5),
    "momentum": Workload("mlp", 20, 20, 10, MOMENTUM, 5, _DIGITS),
    "adam": Workload("mlp", 20, 20, 10, ADAM, 5, _DIGITS),
    "transformer": Workload(f"{__name__}:Transformer", 20, 20, 8, ADAM, 5, _SEQUENCES),
    "resnet18": Workload("resnet18", 4, 4, 32, MOMENTUM, 3, _PHOTOS),
}


class Problem:
    """A workload as the peers take it: fedcl's own partition, first weights and batches, as plain
    torch objects that stay on the device."""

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
        self.model: nn.Module = layout.module.train()

    def optimizer(self, parameters: Iterable[Tensor], **_: object) -> torch.optim.Optimizer:
        """A new optimiser with the workload's settings."""
        settings = dict(self.work.training)
        if settings.pop("optimizer", "sgd") == "adam":
            return torch.optim.Adam(parameters, **settings, fused=True)
        return torch.optim.SGD(parameters, **settings)

    def shuffled(self, client: int, round: int) -> tuple[Tensor, Tensor]:
        """A client's rows, in the order in which fedcl takes them in that round."""
        x, y = self.shards[client]
        order = generator(0, "batches", client, round, 0).permutation(len(y))
        rows = torch.from_numpy(order).to(y.device)
        return x[rows], y[rows]

    def train(self, client: int, round: int = 1) -> int:
        """One epoch of `model` on a client's rows, as anyone would write it."""
        x, y = self.shuffled(client, round)
        optimizer = self.optimizer(self.model.parameters())
        size = self.work.batch_size
        for inputs, labels in zip(x.split(size), y.split(size), strict=True):
            loss = nn.functional.cross_entropy(self.model(inputs), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        return len(y)

    @torch.no_grad()
    def accuracy(self) -> float:
        x, y = self.test
        return (self.model.eval()(x).argmax(1) == y).double().mean().item()
