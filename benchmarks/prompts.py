"""Prompts and adapters against a federated head, on real pretrained weights and a CPU.

    python -m benchmarks.prompts [METHOD ...]

ViT-S/16 at 112 pixels learns CIFAR-100's first 20 classes in four tasks, from four clients. Each
method is trained at each of its rates. The rate is chosen on validation rows, and only that model
sees the test rows.
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar

import numpy as np
import torch

import fedcl
from fedcl.data.sources.cifar import Cifar100

WEIGHTS = "timm/vit_small_patch16_224.augreg_in21k"
SIZE = 112
CLASSES = 20
TRAIN = 40
VALIDATION = 10
TEST = 30
"""The last three are rows of each class."""
SCENARIO: dict[str, Any] = {
    "tasks": {"kind": "split", "count": 4, "setting": "class"},
    "clients": {"count": 4, "partition": {"kind": "dirichlet", "alpha": 0.5}},
    "model": {"kind": "vit", "weights": WEIGHTS, "size": SIZE},
    "training": {"optimizer": "adam", "batch_size": 8, "precision": "bfloat16"},
    "schedule": {"rounds_per_task": 2},
    "evaluation": {"every": "end", "split": "validation"},
}


class CurrentClasses(fedcl.Learner):
    """Fine-tuning whose loss leaves out earlier tasks' outputs, as the five methods' does."""

    masks_past_classes: ClassVar[bool] = True


def rates(*values: float) -> list[dict[str, Any]]:
    """One trial for each learning rate."""
    return [{"training.lr": value} for value in values]


HEAD = {"model.freeze": ["*", "!head"]}
METHODS: dict[str, tuple[dict[str, Any], list[dict[str, Any]]]] = {
    "head": (HEAD, rates(0.003, 0.01, 0.03)),
    "head-masked": (HEAD | {"learner": CurrentClasses()}, rates(0.01, 0.03, 0.1)),
    "head-replay": (HEAD | {"learner": "replay"}, rates(0.01, 0.03)),
    "fedncm": ({"strategy": "fedncm"}, [{}]),
    "ranpac": ({"strategy": {"kind": "ranpac", "projection": 2000}}, [{}]),
    "l2p": ({"learner": "l2p"}, rates(0.01, 0.03)),
    "dualprompt": ({"learner": "dualprompt"}, rates(0.01, 0.03)),
    "coda-prompt": ({"learner": "coda-prompt"}, rates(0.01, 0.03)),
    "pilora": ({"strategy": "pilora"}, rates(0.1, 0.3)),
    "lorm": ({"strategy": "lorm"}, rates(0.0003, 0.001, 0.003)),
}


def subset(folder: Path) -> tuple[dict[str, Any], torch.Tensor, torch.Tensor]:
    """The scenario's `data`, written to `folder`, and the test images and labels."""
    examples = Cifar100().read()
    for name, among, each in (
        ("train", ~examples.is_test, TRAIN + VALIDATION),
        ("test", examples.is_test, TEST),
    ):
        rows = np.concatenate(
            [np.flatnonzero(among & (examples.labels == c))[:each] for c in range(CLASSES)]
        )
        x = examples.inputs[rows]
        y = examples.labels[rows]
        np.savez(folder / f"{name}.npz", x=x, y=y)
    data = {
        "kind": "files",
        "path": str(folder / "train.npz"),
        "test_path": str(folder / "test.npz"),
        "validation_fraction": VALIDATION / (TRAIN + VALIDATION),
    }
    return data, torch.from_numpy(x), torch.from_numpy(y)


def main(names: list[str]) -> None:
    """Print each trial, and then the chosen one's accuracy on the test rows."""
    with TemporaryDirectory() as path:
        data, _, labels = subset(Path(path))
        for name in names or METHODS:
            keys, trials = METHODS[name]
            started = time.process_time()
            results = []
            for number, trial in enumerate(trials):
                scenario = fedcl.load_scenario(SCENARIO | {"data": data}, overrides=keys | trial)
                results.append(fedcl.run(scenario, Path(path, f"{name}-{number}")))
                print(f"  {name} {trial}: {results[-1].metrics['pooled']:.1%} on validation rows")
            best = max(results, key=lambda result: result.metrics["pooled"] or 0)
            said = np.array(best.model().predict(data["test_path"]), dtype=int)
            sent = best.messages.groupby("direction")["bytes"].sum() / 1e6
            print(
                f"{name} {trials[results.index(best)]}: {(said == labels.numpy()).mean():.1%}, "
                f"{sent['up']:.2f} MB up, {sent['down']:.2f} MB down, "
                f"{time.process_time() - started:.0f} CPU s"
            )


if __name__ == "__main__":
    main(sys.argv[1:])
