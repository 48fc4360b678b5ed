"""DP-SGD against Opacus, on the first row of its published MNIST table.

    python -m benchmarks.privacy [--rounds N] [--seed N] [--alone]

One client's round is one pass. With 15 rounds the published accuracy is 94.6%.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedcl
from benchmarks.contenders.ours import play
from benchmarks.turns import Run, take_turns
from fedcl.scenario.resolved import load_streams

NOISE = 1.3
CLIP = 1.5
LR = 0.25
BATCH = 240


def network(input_shape: tuple[int, ...], outputs: int) -> nn.Module:
    """The network of that table."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, stride=2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, stride=2), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, outputs)),
    )


def scenario(rounds: int, seed: int) -> dict[str, Any]:
    return {
        "seed": seed,
        "data": {"kind": "mnist", "standardize": True},
        "clients": {"count": 1},
        "model": "benchmarks.privacy:network",
        "training": {"lr": LR, "batch_size": BATCH},
        "privacy": {"unit": "example", "noise_multiplier": NOISE, "clip": CLIP},
        "schedule": {"rounds_per_task": rounds},
        "evaluation": {"every": "end"},
        "checkpoint": {"every": "never"},
    }


class _Rows(TensorDataset):
    """Hands over a batch at once, so that Opacus's time is not that of a slow loader."""

    def __getitems__(self, rows: list[int]) -> tuple[torch.Tensor, ...]:
        return self[rows]


def with_opacus(rounds: int, seed: int, tick: Callable[[], None]) -> float:
    from opacus import PrivacyEngine

    warnings.simplefilter("ignore")
    streams = load_streams(fedcl.load_scenario(scenario(rounds, seed)))
    train, (x, y) = (
        streams.fetch(rows, 0 * rows)
        for rows in (streams.rows(0, 0, "train"), streams.rows(0, 0, "test"))
    )
    torch.manual_seed(seed)
    model = network((1, 28, 28), 10)
    model, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=LR),
        data_loader=DataLoader(_Rows(*train), BATCH),
        noise_multiplier=NOISE,
        max_grad_norm=CLIP,
    )
    loader.collate_fn = tuple
    tick()
    for _ in range(rounds):
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        tick()
    with torch.no_grad():
        return (model.eval()(x).argmax(1) == y).double().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--alone", action="store_true", help="without Opacus")
    args = parser.parse_args()
    runs: dict[str, Run] = {
        "fedcl": partial(play, scenario(args.rounds, args.seed), {}, "cpu", None)
    }
    if not args.alone:
        runs["Opacus"] = partial(with_opacus, args.rounds, args.seed)
    found = take_turns(runs)
    for name, timing in found.items():
        ratio = found["fedcl"].round_s / timing.round_s
        print(f"{name}: {timing.round_s:.2f} s a round, ratio {ratio:.2f}, {timing.score:.2%}")


if __name__ == "__main__":
    main()
