"""The model and the data. Nothing here knows of fedcl."""

import torch
from flwr.app import Context
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import Dataset, TensorDataset, random_split


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 10))


def load_tasks(context: Context) -> list[list[Dataset]]:
    """The node's training and test rows of the digits 0 to 4, and then of 5 to 9."""
    share = slice(int(context.node_config["partition-id"]), None, int(context.run_config["nodes"]))
    pixels, labels = load_digits(return_X_y=True)
    x = torch.tensor(pixels[share] / 16, dtype=torch.float32)
    y = torch.tensor(labels[share])
    seeded = torch.Generator().manual_seed(0)
    return [random_split(TensorDataset(x[t], y[t]), [0.8, 0.2], seeded) for t in (y < 5, y >= 5)]
