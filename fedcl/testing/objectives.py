"""What holds for every objective."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedcl.core.randomness import generator
from fedcl.executor import prepare
from fedcl.metrics.names import is_loss
from fedcl.objectives.base import Objective
from fedcl.objectives.known import OBJECTIVES
from fedcl.scenario import load_scenario
from fedcl.testing.contract import require

_ROWS = 24
_STEPS = 100


def check_objective(
    objective: Any,
    *,
    data: Mapping[str, Any] | None = None,
    model: Any = None,
    base: str | os.PathLike[str] = ".",
) -> None:
    """Check an objective, given as in a scenario or as an instance.

    Each row must have a finite loss and a score of its own, also when clients are batched. The
    statistics of two halves must add up to those of the whole. Outputs that lower the loss must
    improve the score. `data` and `model` are a scenario's keys, for targets that the made-up rows
    do not have, such as arrays.
    """
    built = OBJECTIVES.build(objective, {"base": Path(base)})
    has_masks = built.takes == ("masks",)
    with TemporaryDirectory(prefix="fedcl-") as folder:
        values = {
            "base": os.fspath(base),
            "data": data or _made_up(built, Path(folder)),
            "clients": {"count": 1, "partition": "iid"},
            "model": model or ("unet" if has_masks else "linear"),
            "objective": built,
        }
        resolved, streams = prepare(load_scenario(values), torch.device("cpu"))
        x, y = (each[:_ROWS] for each in streams.pooled("train"))
    bound = resolved.layout.objective
    draws = generator(0, "objective check").normal(size=(len(x), *bound.output_shape))
    outputs = torch.from_numpy(draws).float()
    _check_rows(bound, outputs, x, y)
    _check_statistics(bound, outputs, x, y)
    _check_direction(bound, outputs, x, y)


def _made_up(objective: Objective, folder: Path) -> dict[str, Any]:
    """A scenario's `data`, of the first kind that the objective takes."""
    if not objective.takes:
        return {"kind": "digits"}
    draw = generator(0, "made-up rows")
    x = draw.normal(size=(200, 1, 6, 6))
    first, second = x[:, 0, 0, :2].T
    arrays: dict[str, Any] = {"x": x, "a": first > 0, "b": second > 0, "mask": x[:, 0] > 0}
    arrays |= {"number": 10 + 3 * first, "days": np.exp(second)}
    np.savez(folder / "rows.npz", **arrays)
    keys: dict[str, dict[str, Any]] = {
        "numbers": {"target": "number"},
        "labels": {"label": ["a", "b"]},
        "survival": {"event": "a", "duration": "days"},
        "masks": {"label": "mask"},
        "tensor": {"target": "mask"},
    }
    return {"kind": "files", "path": str(folder / "rows.npz"), **keys[objective.takes[0]]}


def _check_rows(objective: Objective, outputs: Tensor, x: Tensor, y: Tensor) -> None:
    rows = outputs, x, y
    for name in ("losses", "scores"):
        function = getattr(objective, name)
        given = [each.clone() for each in rows]
        whole = function(*given)
        require(all(map(torch.equal, given, rows)), f"`{name}` changes its arguments in place")
        shape = tuple(getattr(whole, "shape", ()))
        require(shape == (len(x),), f"`{name}` gives the shape {shape} for {len(x)} rows")
        require(bool(whole.isfinite().all()), f"`{name}` gives a value that is not finite")
        alone = torch.cat([function(*(each[[row]] for each in rows)) for row in range(len(x))])
        require(_are_close(alone, whole), f"in `{name}` a row's value depends on the other rows")
    try:
        torch.func.vmap(objective.losses)(*(each[:, None] for each in rows))
    except RuntimeError as error:
        cause = "`losses` cannot run for several clients at once. Choose with torch.where, not `if`"
        raise AssertionError(f"{cause}: {error}") from error


def _check_statistics(objective: Objective, outputs: Tensor, x: Tensor, y: Tensor) -> None:
    whole, first, second = (
        objective.statistics(outputs[part], x[part], y[part])
        for part in (slice(None), slice(5), slice(5, None))
    )
    if whole is not None and first is not None and second is not None:
        require(whole.shape == first.shape, "the shape of `statistics` depends on the rows")
        require(_are_close(first + second, whole), "`statistics` do not add up over rows")


def _check_direction(objective: Objective, outputs: Tensor, x: Tensor, y: Tensor) -> None:
    fitted = outputs.clone().requires_grad_()
    optimizer = torch.optim.Adam([fitted], 0.1)
    for _ in range(_STEPS):
        optimizer.zero_grad()
        loss = objective.losses(fitted, x, y).mean()
        require(loss.requires_grad, "`losses` has no gradient in the outputs")
        loss.backward()
        optimizer.step()
    before, after = (objective.score_of_rows(each, x, y) for each in (outputs, fitted.detach()))
    gain = math.nan if before is None or after is None else after - before
    require(
        gain < 0 if is_loss(objective.score) else gain > 0,
        f"as the loss falls, the {objective.score} goes from {before} to {after}. A score's name "
        "ends in _loss or _error if less is better, and in _score if more is.",
    )


def _are_close(one: Tensor, other: Tensor) -> bool:
    return torch.allclose(one.double(), other.double(), rtol=1e-4, atol=1e-5)
